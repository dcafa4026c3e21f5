"""Ops for a Pipeline: they read files, augment images and prepare text, one sample of NumPy arrays at a time.

`op.transform(sample)` tries an op on one sample, and `op.transform(sample, "eval")` shows what evaluation gets.

## What every built-in op promises

- It leaves its input untouched, and it pickles.
- A seed repeats its random choices, and a sample's result is bit-identical alone and in any batch.
- It keeps the dtype and the channel axis, unless changing them is its job. Byte order never changes a result.
- In training, a random op always applies, and treats all its inputs alike. Wrap it in `Sometimes` for a chance.
- A limit that means ±L also takes a pair (low, high).
- A wrong argument fails when the op is made. Data that the op cannot handle gets an error that says what it needs.

## Outside training

A built-in op with no `mode` is random only in training. To augment another mode, name it, as in
`mode=("train", "test")`. Your own ops run wherever their `mode` says.

| With no `mode` | In evaluation, test and `predict` |
|---|---|
| a random op, or RUA | is left out. An output under a new key is a copy of the input. |
| RandomCrop, CropNonEmptyMaskIfExists, RandomResizedCrop | take the middle of the image |
| RandomSizedBBoxSafeCrop | resizes the whole image |
| RandomSizedCrop, RandomCropNearBBox, CropAndPad without `keep_size`, CLAHE | take the middle of each range |
| a list of `max_size`s, a RandomScale that never gives 1 | take the middle, too |
| an op with no choice to make, such as `Affine(rotate=90)` or a bare HorizontalFlip | runs as in training |

## Ops that change values

They take `inputs` and `outputs`, one output for each input. Images are (H, W) or (H, W, C), and uint8, uint16 or float.

| Family | Any number of channels | Grey or RGB | RGB |
|---|---|---|---|
| Tone | Brightness, Contrast, RandomBrightnessContrast, RandomGamma, AutoContrast, Equalize | CLAHE | |
| Levels | Posterize, Solarize, InvertImg | | |
| Colour | ChannelShuffle (2 or more) | Color, ColorJitter, HueSaturationValue, ToGray | RGBShift, ToSepia |
| Blur | Blur, GaussianBlur, MedianBlur, MotionBlur, Defocus, ZoomBlur, Sharpness | | |
| Noise | MultiplicativeNoise, GaussianNoise, Downscale | ISONoise, ImageCompression | |
| Dropout | CoarseDropout, ChannelDropout (2 or more), RandomShapes | | |
| Style | FDA, HistogramMatching, PixelDistributionAdaptation | | |
| Weather | | | RandomFog, RandomRain, RandomShadow, RandomSnow, RandomSunFlare |

- Put them before `Normalize`. White is 255, 65535 or 1.0, results are clipped to it, and a float below -0.5 or above
  1.5 is an error. Downscale, CoarseDropout, the two channel ops and the blurs but Sharpness take any numbers.
- Put them, and geometric ops, before `ChannelTranspose`. An op that needs the channels last raises an error after it,
  and for a shape of (1, H, W) or (3, H, W) with sides of 16 or more. Tone curves such as Brightness take either order.
- Amounts are in 8-bit levels for every dtype, so `Solarize(threshold=128)` is always the middle. A `fill_value` is in
  the image's own units.

`Pipeline.explain` shows which ops are fused into one pass. The range check of a float image ends such a pass, unless
`ToFloat` or another of these ops has just set its range.

## Geometric ops

A geometric op moves an image together with its masks, boxes and keypoints.

| Family | Ops |
|---|---|
| Flips | HorizontalFlip, VerticalFlip, Flip, Transpose, RandomRotate90 |
| Crops and padding | Crop, CenterCrop, RandomCrop, RandomCropFromBorders, CropAndPad, PadIfNeeded |
| Sizes | Resize, LongestMaxSize, SmallestMaxSize, RandomScale, RandomResizedCrop, RandomSizedCrop |
| Warps | Rotate, ShiftScaleRotate, Affine |
| Guided by labels | CropNonEmptyMaskIfExists, BBoxSafeRandomCrop, RandomSizedBBoxSafeCrop, RandomCropNearBBox |
| Images and masks only | ElasticTransform, GridDistortion, OpticalDistortion, RandomGridShuffle, MaskDropout |
| With `inputs` and `outputs` instead; always bilinear | ShearX, ShearY, TranslateX, TranslateY |

Name each key by its role. Each `*_out` defaults to its `*_in`. At least one of the first three is needed, and they must
agree in height and width.

| Key | Takes | Gives |
|---|---|---|
| `image_in` | (H, W) or (H, W, C), of any dtype and any number of channels | the same dtype and axes |
| `mask_in` | the same | the same, by nearest pixel centre, so that no new class appears |
| `masks_in` | a list of masks, or an array (N, H, W) | a list or an array, as given |
| `bbox_in` | rows of four coordinates, then any labels; see `BboxParams` | an array (N, 4 + labels) |
| `keypoints_in` | rows of two to four coordinates, then any labels; see `KeypointParams` | an array of such rows |

With no objects left, N is 0, and an empty list of boxes gives (0, 4). Rows with text labels give the dtype `object`.
Floats keep their dtype. Integers become float64, except int32 and int64 arrays under whole-pixel ops, so store
coordinates as floats if a resampling op stands under `Sometimes`. To batch different numbers of objects, put
`Batch(pad_value=...)` after the geometric ops.

For a volume, `plane` names the axes of the rows and the columns, and all slices move alike. Without it, three axes are
read as (H, W, C), and a mask may add a fourth to those. Any other array of four axes is an error.

```python
import numpy as np

from fepipe.ops.numpyop import Crop, RandomCrop

crop = Crop(0, 0, 40, 50, image_in="x", bbox_in="boxes", bbox_params="coco")
sample = {"x": np.zeros((50, 100, 3), np.uint8), "boxes": [(20, 10, 30, 20, "bird"), (60, 20, 20, 10, "dog")]}
print(crop.transform(sample)["boxes"])  # [[20.0 10.0 20.0 20.0 'bird']]

volume = {"x": np.zeros((40, 90, 90, 2)), "y": np.zeros((40, 90, 90))}  # depth, height, width
print(RandomCrop(64, 64, image_in="x", mask_in="y", plane=(1, 2)).transform(volume)["x"].shape)  # (40, 64, 64, 2)
```

`interpolation` and `border_mode` take OpenCV's codes. `Affine` and `CropAndPad` also take the names.

| Code | Interpolation | Border, to the left of abcd |
|---|---|---|
| 0 | `nearest_neighbor` | `constant`: the fill value |
| 1 | `bilinear` | `edge`: aaa |
| 2 | `bicubic` | `symmetric`: cba |
| 3 | area, for shrinking | `wrap`: bcd |
| 4 | Lanczos | `reflect`: dcb |

A mask's fill defaults to 0, never to the image's, which would add a class. The default border, 4, mirrors objects into
the padding: masks show those copies, but they get no boxes. For detection, use `border_mode=0`.

## Other ops

| Job | Ops |
|---|---|
| Files | ReadImage, ReadArray, ReadMat |
| Ranges and dtypes | Normalize, Minmax, ToFloat, FromFloat, Binarize, ToArray |
| Axes | ExpandDims, ChannelTranspose, Reshape |
| Labels and scores | Onehot, Hadamard, Calibrate |
| Text | Tokenize, WordtoId, PadSequence, Pack |
| Your own code | LambdaOp, RemoveIf, or a subclass of NumpyOp |
| Control | Sometimes, OneOf, Repeat, Fuse, RUA, Delete, Batch, Cache |
"""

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
