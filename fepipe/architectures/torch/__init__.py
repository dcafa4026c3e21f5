"""Models for PyTorch, which take images as (channel, height, width)."""

from fepipe.backends._registry import import_framework as _import_framework

_import_framework("torch")

from fepipe.architectures.torch._layers import Cropping2D, HadamardCode  # noqa: E402
from fepipe.architectures.torch._models import VGG16, LeNet, ResNet9, UNet  # noqa: E402

__all__ = ["VGG16", "Cropping2D", "HadamardCode", "LeNet", "ResNet9", "UNet"]
