"""VGG16."""

from collections.abc import Sequence

import torch
from torch import nn

from fepipe._core import checks
from fepipe.architectures._shapes import VGG16_STAGES, image_shape
from fepipe.architectures.torch._parts import as_images, convolution, full_precision


class VGG16(nn.Module):
    """The form for small images: 13 convolutions with batch norm and in-place ReLU, and a dense layer with softmax."""

    def __init__(self, input_size: Sequence[int] = (3, 32, 32), classes: int = 10) -> None:
        super().__init__()
        *sides, channels = image_shape("input_size", input_size, True, 32)
        self.stages = nn.Sequential()
        for number, widths in enumerate(VGG16_STAGES, 1):
            stage = nn.Sequential()
            for width in widths:
                stage.extend([convolution(channels, width), nn.BatchNorm2d(width), nn.ReLU(inplace=True)])
                channels = width
            self.stages.add_module(f"stage{number}", stage.append(nn.MaxPool2d(2)))
        self.fc = nn.Linear(channels * (sides[0] // 32) * (sides[1] // 32), checks.whole_number("classes", classes))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return full_precision(self.fc(self.stages(as_images(x, self.stages)).flatten(1))).softmax(-1)
