"""Models for PyTorch, which take images as (channel, height, width).

All end in an activation, so they pair with `from_logits=False`. An image's sides must be at least 18 for LeNet, 16 for
ResNet9 and 32 for VGG16, and multiples of 16 for UNet.
"""

from fepipe.backends._registry import import_framework as _import_framework

_import_framework("torch")

from fepipe.architectures.torch._layers import Cropping2D, HadamardCode  # noqa: E402
from fepipe.architectures.torch._models import VGG16, LeNet, ResNet9, UNet  # noqa: E402

__all__ = ["VGG16", "Cropping2D", "HadamardCode", "LeNet", "ResNet9", "UNet"]
