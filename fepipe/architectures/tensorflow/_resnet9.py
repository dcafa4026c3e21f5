"""ResNet9."""

from collections.abc import Sequence

import keras
from keras import layers

from fepipe.architectures._shapes import RESNET9_STAGES, image_shape
from fepipe.architectures.tensorflow._parts import batch_norm, classifier, convolution


def _unit(width: int, pool: bool = False) -> list[layers.Layer]:
    return [convolution(width), *([layers.MaxPool2D()] if pool else []), batch_norm(0.8), layers.LeakyReLU(0.1)]


def ResNet9(input_size: Sequence[int] = (32, 32, 3), classes: int = 10) -> keras.Model:
    """A stem, three pooling stages with two residual branches, global max-pooling and a dense layer with softmax."""
    images = keras.Input(image_shape("input_size", input_size, False, 16))
    x = keras.Sequential(_unit(64), name="stem")(images)
    for number, (width, has_branch) in enumerate(RESNET9_STAGES, 1):
        x = keras.Sequential(_unit(width, pool=True), name=f"stage{number}")(x)
        if has_branch:
            x = layers.Add()([x, keras.Sequential([*_unit(width), *_unit(width)], name=f"residual{number}")(x)])
    return keras.Model(images, classifier(layers.GlobalMaxPool2D()(x), classes, "fc"))
