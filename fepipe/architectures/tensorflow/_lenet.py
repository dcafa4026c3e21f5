"""LeNet."""

from collections.abc import Sequence

import keras
from keras import layers

from fepipe.architectures._shapes import image_shape
from fepipe.architectures.tensorflow._parts import classifier


def LeNet(input_shape: Sequence[int] = (28, 28, 1), classes: int = 10) -> keras.Model:
    """Three convolutions and two dense layers, ending in softmax. Grey images may come with no channel axis."""
    x = images = keras.Input(image_shape("input_shape", input_shape, False, 18))
    x = layers.MaxPool2D()(layers.Conv2D(32, 3, activation="relu", name="conv1")(x))
    x = layers.MaxPool2D()(layers.Conv2D(64, 3, activation="relu", name="conv2")(x))
    x = layers.Flatten()(layers.Conv2D(64, 3, activation="relu", name="conv3")(x))
    x = layers.Dense(64, "relu", name="fc1")(x)
    return keras.Model(images, classifier(x, classes, "fc2"))
