"""Models for PyTorch, which take images as (channel, height, width)."""

from fepipe.backends._registry import import_framework as _import_framework

_import_framework("torch")

from fepipe.architectures.torch._lenet import LeNet  # noqa: E402
from fepipe.architectures.torch._resnet9 import ResNet9  # noqa: E402
from fepipe.architectures.torch._unet import UNet  # noqa: E402
from fepipe.architectures.torch._vgg16 import VGG16  # noqa: E402

__all__ = ["VGG16", "LeNet", "ResNet9", "UNet"]
