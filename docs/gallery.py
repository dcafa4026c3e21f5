"""Draw the gallery of image ops: python docs/gallery.py [OUTPUT.jpg].

The photograph is "china.jpg" by danielbuechele (CC BY 2.0), which scikit-learn ships.
"""

import inspect
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from sklearn.datasets import load_sample_image

from fepipe.ops import numpyop

WIDTH, HEIGHT, COLUMNS, CAPTION, GAP = 160, 120, 8, 20, 6
SEED = 4
SIZE = {"height": 90, "width": 90}
# Stronger than the defaults in places, so that each effect shows in a small picture.
GALLERY = {
    # Tone
    "Brightness": {"limit": (-0.4, -0.4)},
    "Contrast": {"limit": (-0.5, -0.5)},
    "RandomBrightnessContrast": {"brightness_limit": (-0.3, -0.3), "contrast_limit": (0.5, 0.5)},
    "RandomGamma": {"gamma_limit": 50},
    "AutoContrast": {},
    "Equalize": {},
    "CLAHE": {"clip_limit": (4, 4), "tile_grid_size": (4, 3)},
    "Posterize": {"num_bits": 2},
    "Solarize": {},
    "InvertImg": {},
    # Colour
    "Color": {"limit": (1.5, 1.5)},
    "ColorJitter": {"hue": (0.2, 0.3), "saturation": (1.5, 2)},
    "HueSaturationValue": {"hue_shift_limit": (-40, -30), "sat_shift_limit": (40, 60)},
    "RGBShift": {"r_shift_limit": (30, 40), "b_shift_limit": (-40, -30)},
    "ChannelShuffle": {},
    "ToGray": {},
    "ToSepia": {},
    # Blur
    "Blur": {"blur_limit": (5, 5)},
    "GaussianBlur": {"blur_limit": (7, 7)},
    "MedianBlur": {"blur_limit": (5, 5)},
    "MotionBlur": {"blur_limit": (11, 11)},
    "Defocus": {"radius": (3, 3)},
    "ZoomBlur": {"max_factor": (1.15, 1.15)},
    "Sharpness": {"limit": (3, 3)},
    # Noise and dropout
    "GaussianNoise": {"var_limit": (900, 900)},
    "ISONoise": {"color_shift": (0.1, 0.1), "intensity": (1, 1)},
    "MultiplicativeNoise": {"multiplier": (0.6, 1.4), "elementwise": True},
    "ImageCompression": {"quality_lower": 5, "quality_upper": 5},
    "Downscale": {},
    "CoarseDropout": {"max_height": 16, "max_width": 16},
    "ChannelDropout": {},
    "RandomShapes": {"max_shapes": 8, "max_size": 70, "transparency_range": 0.7},
    "RUA": {},
    # Weather
    **{name: {} for name in ("RandomFog", "RandomShadow", "RandomSnow")},
    "RandomRain": {"blur_value": 2, "rain_type": "heavy"},
    "RandomSunFlare": {"src_radius": 150},
    # Flips and warps
    **{name: {} for name in ("HorizontalFlip", "VerticalFlip", "Flip", "Transpose", "RandomRotate90")},
    "Rotate": {"limit": (25, 25)},
    "ShiftScaleRotate": {"rotate_limit": (-20, -10), "scale_limit": (-0.3, -0.2)},
    "Affine": {"rotate": (10, 10), "shear": (15, 15), "scale": (0.8, 0.8)},
    **{name: {"shear_coef": (0.3, 0.3)} for name in ("ShearX", "ShearY")},
    **{name: {"shift_limit": (0.2, 0.2)} for name in ("TranslateX", "TranslateY")},
    "ElasticTransform": {"alpha": 80, "alpha_affine": 0},
    "GridDistortion": {"distort_limit": 0.6},
    "OpticalDistortion": {"distort_limit": (0.8, 0.8)},
    "RandomGridShuffle": {"grid": (3, 4)},
    # Crops and sizes
    "Resize": {"height": 60, "width": 150},
    "LongestMaxSize": {"max_size": 100},
    "SmallestMaxSize": {"max_size": 100},
    "RandomScale": {"scale_limit": (-0.4, -0.2)},
    "Crop": {"x_min": 10, "y_min": 0, "x_max": 120, "y_max": 80},
    **dict.fromkeys(("CenterCrop", "RandomCrop", "RandomResizedCrop"), SIZE),
    "RandomSizedCrop": SIZE | {"min_max_height": (50, 80)},
    "RandomCropFromBorders": {"crop_left": 0.2, "crop_right": 0.4, "crop_top": 0.3},
    "CropAndPad": {"px": 15},
    "PadIfNeeded": {"min_height": 180, "min_width": 240},
    "CropNonEmptyMaskIfExists": {"height": 60, "width": 60, "mask_in": "mask"},
    "BBoxSafeRandomCrop": {},
    "RandomSizedBBoxSafeCrop": SIZE,
    "RandomCropNearBBox": {"cropping_bbox_in": "box"},
    "MaskDropout": {"mask_in": "mask"},
}


def make_sample():
    photo = ImageOps.fit(Image.fromarray(load_sample_image("china.jpg")), (WIDTH, HEIGHT))
    left, top, right, bottom = box = (18, 6, 92, 98)
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[top:bottom, left:right] = 1
    return {"x": np.array(photo), "mask": mask, "box": np.array(box), "boxes": np.array([box])}


def framed(image, boxes):
    picture = Image.fromarray(image)
    for left, top, right, bottom in boxes:
        ImageDraw.Draw(picture).rectangle((left, top, right - 1, bottom - 1), outline="yellow", width=2)
    picture.thumbnail((WIDTH, HEIGHT))
    return picture


def tile(name, arguments, sample):
    op_class = getattr(numpyop, name)
    parameters = inspect.signature(op_class.__init__).parameters
    keys = {"image_in": "x"} if "image_in" in parameters else {"inputs": "x", "outputs": "x"}
    if "bbox_in" in parameters:
        keys |= {"bbox_in": "boxes", "bbox_params": "pascal_voc"}
    result = op_class(**keys, **arguments).transform(sample, seed=SEED)
    return framed(result["x"], result["boxes"] if "bbox_in" in keys else [])


def draw_gallery():
    sample = make_sample()
    tiles = [("(input)", framed(sample["x"], sample["boxes"]))]
    tiles += [(name, tile(name, arguments, sample)) for name, arguments in GALLERY.items()]
    across, down = WIDTH + GAP, HEIGHT + CAPTION + GAP
    sheet = Image.new("RGB", (COLUMNS * across + GAP, -(-len(tiles) // COLUMNS) * down + GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for number, (name, picture) in enumerate(tiles):
        left, top = GAP + number % COLUMNS * across, GAP + number // COLUMNS * down
        sheet.paste(picture, (left + (WIDTH - picture.width) // 2, top + (HEIGHT - picture.height) // 2))
        pen.text((left + WIDTH // 2, top + HEIGHT + 3), name, "black", font, "ma")
    return sheet


if __name__ == "__main__":
    draw_gallery().save(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_suffix(".jpg"), quality=85)
