"""VGG16."""

from collections.abc import Sequence

import keras
from keras import layers

from fepipe.architectures._shapes import VGG16_STAGES, image_shape
from fepipe.architectures.tensorflow._parts import batch_norm, classifier, convolution


def VGG16(input_size: Sequence[int] = (32, 32, 3), classes: int = 10) -> keras.Model:
    """The form for small images: 13 convolutions with batch norm and ReLU, and a dense layer with softmax."""
    x = images = keras.Input(image_shape("input_size", input_size, False, 32))
    for number, widths in enumerate(VGG16_STAGES, 1):
        units = [layer for width in widths for layer in (convolution(width), batch_norm(0.9), layers.ReLU())]
        x = keras.Sequential([*units, layers.MaxPool2D()], name=f"stage{number}")(x)
    return keras.Model(images, classifier(layers.Flatten()(x), classes, "fc"))
