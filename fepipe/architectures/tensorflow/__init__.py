"""Models for TensorFlow, which take images as (height, width, channel)."""

from fepipe.backends._registry import import_framework as _import_framework

_import_framework("tensorflow")

from fepipe.architectures.tensorflow._lenet import LeNet  # noqa: E402
from fepipe.architectures.tensorflow._resnet9 import ResNet9  # noqa: E402
from fepipe.architectures.tensorflow._unet import UNet  # noqa: E402
from fepipe.architectures.tensorflow._vgg16 import VGG16  # noqa: E402

__all__ = ["VGG16", "LeNet", "ResNet9", "UNet"]
