"""Layers that PyTorch lacks."""

from collections.abc import Sequence

import torch
from torch import nn

from fepipe._core import checks
from fepipe._core.hadamard import hadamard_codes, head_widths, least_distance
from fepipe._core.keys import to_list
from fepipe.errors import ShapeError


class Cropping2D(nn.Module):
    """Cut rows and columns off the edges: one count, (rows, columns), or ((top, bottom), (left, right))."""

    def __init__(self, cropping: int | Sequence[int | Sequence[int]] = 0) -> None:
        super().__init__()
        self.cropping = [[checks.whole_number("cropping", x, 0) for x in _both(axis)] for axis in _both(cropping)]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        (top, bottom), (left, right) = self.cropping
        if top + bottom >= x.shape[-2] or left + right >= x.shape[-1]:
            raise ShapeError(f"cropping={self.cropping} leaves nothing of the shape {tuple(x.shape)}.")
        return x[..., top : x.shape[-2] - bottom, left : x.shape[-1] - right]


def _both(value: object) -> Sequence[object]:
    return checks.pair("cropping", value, "of counts") if isinstance(value, list | tuple) else (value, value)


class HadamardCode(nn.Module):
    """A last layer that predicts an error-correcting code, and gives each class a probability by its code's distance.

    Args:
        in_features: the input's width. With a list of widths, each input predicts its own part of the code.
        code_length: a power of 2 that is at least `n_classes`. By default it is the smallest from 16 on.
        max_prob: the probability of a class whose code is met exactly.
        power: probabilities go by 1 / distance ** power.
    """

    def __init__(
        self,
        in_features: int | Sequence[int],
        n_classes: int,
        code_length: int | None = None,
        max_prob: float = 0.95,
        power: float = 1.0,
    ) -> None:
        super().__init__()
        codes, widths = hadamard_codes(n_classes, code_length, 16), to_list(in_features)
        self.n_classes, self.code_length = codes.shape
        self.register_buffer("eps", torch.tensor(least_distance(n_classes, self.code_length, max_prob, power)))
        self.register_buffer("power", torch.tensor(float(power)))
        self.register_buffer("labels", torch.tensor(codes[:, 1:]))
        self.heads = nn.ModuleList(map(nn.Linear, widths, head_widths(self.code_length, len(widths))))

    def forward(self, x: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor:
        parts = x if isinstance(x, list | tuple) else [x]
        if len(parts) != len(self.heads):
            raise ShapeError(f"in_features has {len(self.heads)} width(s), but the layer got {len(parts)} input(s).")
        code = torch.cat([head(part) for head, part in zip(self.heads, parts, strict=True)], -1).tanh()
        distances = (code.unsqueeze(-2) - self.labels).abs().sum(-1).maximum(self.eps)
        return (-self.power * distances.log()).softmax(-1)
