"""Ops for a Pipeline. They work on NumPy arrays, one sample at a time as far as their users can tell."""

from typing import TYPE_CHECKING

from fepipe._core.lazy import on_first_use

if TYPE_CHECKING:
    from fepipe.ops.numpyop._affine import Affine, Rotate, ShearX, ShearY, ShiftScaleRotate, TranslateX, TranslateY
    from fepipe.ops.numpyop._arrays import ReadArray, ReadMat
    from fepipe.ops.numpyop._base import NumpyOp
    from fepipe.ops.numpyop._basic import Batch, Cache, Delete, LambdaOp, RemoveIf
    from fepipe.ops.numpyop._blur import Blur, Defocus, GaussianBlur, MedianBlur, MotionBlur, Sharpness, ZoomBlur
    from fepipe.ops.numpyop._boxes import BboxParams
    from fepipe.ops.numpyop._calibrate import Calibrate
    from fepipe.ops.numpyop._colour import (
        ChannelShuffle,
        Color,
        ColorJitter,
        HueSaturationValue,
        RGBShift,
        ToGray,
        ToSepia,
    )
    from fepipe.ops.numpyop._conditions import (
        FDA,
        HistogramMatching,
        PixelDistributionAdaptation,
        RandomFog,
        RandomRain,
        RandomShadow,
        RandomSnow,
        RandomSunFlare,
    )
    from fepipe.ops.numpyop._crops import CenterCrop, Crop, CropAndPad, PadIfNeeded, RandomCrop, RandomCropFromBorders
    from fepipe.ops.numpyop._distortions import ElasticTransform, GridDistortion, OpticalDistortion, RandomGridShuffle
    from fepipe.ops.numpyop._dropout import ChannelDropout, CoarseDropout, RandomShapes
    from fepipe.ops.numpyop._flips import Flip, HorizontalFlip, RandomRotate90, Transpose, VerticalFlip
    from fepipe.ops.numpyop._guided import (
        BBoxSafeRandomCrop,
        CropNonEmptyMaskIfExists,
        MaskDropout,
        RandomCropNearBBox,
        RandomSizedBBoxSafeCrop,
    )
    from fepipe.ops.numpyop._hadamard import Hadamard
    from fepipe.ops.numpyop._histograms import CLAHE, AutoContrast, Contrast, Equalize
    from fepipe.ops.numpyop._keypoints import KeypointParams
    from fepipe.ops.numpyop._meta import Fuse, OneOf, Repeat, Sometimes
    from fepipe.ops.numpyop._noise import Downscale, GaussianNoise, ImageCompression, ISONoise, MultiplicativeNoise
    from fepipe.ops.numpyop._packing import Pack
    from fepipe.ops.numpyop._reading import ReadImage
    from fepipe.ops.numpyop._resizing import (
        LongestMaxSize,
        RandomResizedCrop,
        RandomScale,
        RandomSizedCrop,
        Resize,
        SmallestMaxSize,
    )
    from fepipe.ops.numpyop._rows import FilteredData
    from fepipe.ops.numpyop._rua import RUA
    from fepipe.ops.numpyop._scaling import Binarize, FromFloat, Minmax, Normalize, Onehot, ToArray, ToFloat
    from fepipe.ops.numpyop._shaping import ChannelTranspose, ExpandDims, Reshape
    from fepipe.ops.numpyop._text import PadSequence, Tokenize, WordtoId
    from fepipe.ops.numpyop._tone import (
        Brightness,
        InvertImg,
        Posterize,
        RandomBrightnessContrast,
        RandomGamma,
        Solarize,
    )
else:
    __getattr__, __dir__ = on_first_use()

__all__ = [
    "CLAHE",
    "FDA",
    "RUA",
    "Affine",
    "AutoContrast",
    "BBoxSafeRandomCrop",
    "Batch",
    "BboxParams",
    "Binarize",
    "Blur",
    "Brightness",
    "Cache",
    "Calibrate",
    "CenterCrop",
    "ChannelDropout",
    "ChannelShuffle",
    "ChannelTranspose",
    "CoarseDropout",
    "Color",
    "ColorJitter",
    "Contrast",
    "Crop",
    "CropAndPad",
    "CropNonEmptyMaskIfExists",
    "Defocus",
    "Delete",
    "Downscale",
    "ElasticTransform",
    "Equalize",
    "ExpandDims",
    "FilteredData",
    "Flip",
    "FromFloat",
    "Fuse",
    "GaussianBlur",
    "GaussianNoise",
    "GridDistortion",
    "Hadamard",
    "HistogramMatching",
    "HorizontalFlip",
    "HueSaturationValue",
    "ISONoise",
    "ImageCompression",
    "InvertImg",
    "KeypointParams",
    "LambdaOp",
    "LongestMaxSize",
    "MaskDropout",
    "MedianBlur",
    "Minmax",
    "MotionBlur",
    "MultiplicativeNoise",
    "Normalize",
    "NumpyOp",
    "OneOf",
    "Onehot",
    "OpticalDistortion",
    "Pack",
    "PadIfNeeded",
    "PadSequence",
    "PixelDistributionAdaptation",
    "Posterize",
    "RGBShift",
    "RandomBrightnessContrast",
    "RandomCrop",
    "RandomCropFromBorders",
    "RandomCropNearBBox",
    "RandomFog",
    "RandomGamma",
    "RandomGridShuffle",
    "RandomRain",
    "RandomResizedCrop",
    "RandomRotate90",
    "RandomScale",
    "RandomShadow",
    "RandomShapes",
    "RandomSizedBBoxSafeCrop",
    "RandomSizedCrop",
    "RandomSnow",
    "RandomSunFlare",
    "ReadArray",
    "ReadImage",
    "ReadMat",
    "RemoveIf",
    "Repeat",
    "Reshape",
    "Resize",
    "Rotate",
    "Sharpness",
    "ShearX",
    "ShearY",
    "ShiftScaleRotate",
    "SmallestMaxSize",
    "Solarize",
    "Sometimes",
    "ToArray",
    "ToFloat",
    "ToGray",
    "ToSepia",
    "Tokenize",
    "TranslateX",
    "TranslateY",
    "Transpose",
    "VerticalFlip",
    "WordtoId",
    "ZoomBlur",
]
