"""Models for PyTorch, which take images as (channel, height, width)."""

from fepipe.backends._registry import import_framework as _import_framework

_import_framework("torch")

from fepipe.architectures.torch._lenet import LeNet  # noqa: E402

__all__ = ["LeNet"]
