"""LeNet."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from fepipe._core import checks
from fepipe.architectures._shapes import image_shape
from fepipe.architectures.torch._parts import as_images, full_precision


class LeNet(nn.Module):
    """Three convolutions and two dense layers, ending in softmax. Grey images may come with no channel axis."""

    def __init__(self, input_shape: Sequence[int] = (1, 28, 28), classes: int = 10) -> None:
        super().__init__()
        *sides, channels = image_shape("input_shape", input_shape, True, 18)
        height, width = (((side - 2) // 2 - 2) // 2 - 2 for side in sides)
        self.conv1 = nn.Conv2d(channels, 32, 3)
        self.conv2 = nn.Conv2d(32, 64, 3)
        self.conv3 = nn.Conv2d(64, 64, 3)
        self.fc1 = nn.Linear(64 * height * width, 64)
        self.fc2 = nn.Linear(64, checks.whole_number("classes", classes))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = as_images(x, self.conv1)
        for convolution in (self.conv1, self.conv2):
            x = functional.max_pool2d(convolution(x).relu(), 2)
        return full_precision(self.fc2(self.fc1(self.conv3(x).relu().flatten(1)).relu())).softmax(-1)
