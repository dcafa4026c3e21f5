"""What the models have in common."""

import torch
from torch import nn


def as_images(x: torch.Tensor, first_layer: nn.Module) -> torch.Tensor:
    """Give grey images their channel axis, and any images the dtype of the weights."""
    return (x.unsqueeze(1) if x.ndim == 3 else x).to(next(first_layer.parameters()).dtype)


def full_precision(logits: torch.Tensor) -> torch.Tensor:
    """Probabilities in 16 bits are too coarse for a loss."""
    return logits.float() if logits.itemsize < 4 else logits


def convolution(channels: int, width: int) -> nn.Conv2d:
    return nn.Conv2d(channels, width, 3, padding=1)
