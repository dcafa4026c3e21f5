"""UNet."""

from collections.abc import Sequence

import keras
from keras import layers

from fepipe._core import checks
from fepipe.architectures._shapes import UNET_WIDTHS, image_shape
from fepipe.architectures.tensorflow._parts import convolution, final_activation


def _unit(width: int) -> layers.Layer:
    return convolution(width, activation="relu", kernel_initializer="he_normal")


def _pair(width: int, name: str) -> keras.Model:
    return keras.Sequential([_unit(width), _unit(width)], name=name)


def UNet(input_size: Sequence[int] = (128, 128, 1), output_channel: int = 1) -> keras.Model:
    """Four levels down and up with skip connections, ending in a sigmoid for each pixel and output channel."""
    x = images = keras.Input(image_shape("input_size", input_size, False, 16, multiple=16))
    channels, skips = checks.whole_number("output_channel", output_channel), []
    for level, width in enumerate(UNET_WIDTHS, 1):
        skips.append(_pair(width, f"encoder{level}")(x))
        x = layers.MaxPool2D()(skips[-1])
    x = _pair(2 * width, "bottom")(x)
    for level, width in reversed(list(enumerate(UNET_WIDTHS, 1))):
        x = keras.Sequential([layers.UpSampling2D(), _unit(width)], name=f"up{level}")(x)
        x = _pair(width, f"decoder{level}")(layers.Concatenate()([skips.pop(), x]))
    logits = layers.Conv2D(channels, 1, kernel_initializer="he_normal", name="head")(x)
    return keras.Model(images, final_activation(logits, "sigmoid"))
