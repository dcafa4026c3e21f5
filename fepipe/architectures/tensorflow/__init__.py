"""Models for TensorFlow, which take images as (height, width, channel).

They have the same layers, parameter counts and least sizes as those of `fepipe.architectures.torch`.
"""

from fepipe.backends._registry import import_framework as _import_framework

_import_framework("tensorflow")

from fepipe.architectures.tensorflow._layers import HadamardCode, InstanceNormalization, ReflectionPadding2D  # noqa: E402
from fepipe.architectures.tensorflow._models import VGG16, LeNet, ResNet9, UNet  # noqa: E402

__all__ = ["VGG16", "HadamardCode", "InstanceNormalization", "LeNet", "ReflectionPadding2D", "ResNet9", "UNet"]
