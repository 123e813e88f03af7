"""edgetrack's backbone: ResNet-18's first two stages as CIR units, with no padding and no normalisation."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from edgekit.export.folding import MID_GREY
from edgekit.export.models.cir import trim_border

STRIDE, RECEPTIVE_FIELD = 8, 99
WIDTHS, _COLOURS = (64, 64, 64, 128, 128), 12
# Scales the colour channels to the magnitude of the features, since both have one INT8 range.
_COLOUR_GAIN = 3
CHANNELS = WIDTHS[4] + WIDTHS[2] + _COLOURS


class BasicCIRUnit(nn.Module):
    """Two 3x3 convolutions, and a side path cropped to the cells that they leave."""

    def __init__(self, inputs: int, inner: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.conv2 = nn.Conv2d(inputs, inner, 3, stride), nn.Conv2d(inner, outputs, 3)
        self.downsample = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        self.border = 1 + stride

    def forward(self, x: Tensor) -> Tensor:
        return (self.conv2(self.conv1(x).relu()) + self.downsample(trim_border(x, self.border))).relu()


class BasicCIRNet(nn.Module):
    """Takes BGR pixels from 0 to 255, and gives each cell the features of both stages and its own colours.

    `inner` is the width inside each of the four units.
    """

    # The input side, in pixels, that gives a 1x1 output.
    first_cell = RECEPTIVE_FIELD

    def __init__(self, inner: Sequence[int]) -> None:
        super().__init__()
        self.stem, self.colours = nn.Conv2d(3, WIDTHS[0], 7, 2), nn.Conv2d(3, _COLOURS, STRIDE, STRIDE)
        self.units = nn.Sequential(*map(BasicCIRUnit, WIDTHS, inner, WIDTHS[1:]))
        # The mean colour of each quarter of a cell.
        quarters = torch.eye(_COLOURS).reshape(-1, 3, 2, 2).kron(torch.ones(1, 1, 4, 4) / 16)
        self.colours.load_state_dict(
            {"weight": quarters * _COLOUR_GAIN / MID_GREY, "bias": torch.zeros(_COLOURS)}
        )

    def compute_stem(self, centred: Tensor) -> Tensor:
        return nn.functional.max_pool2d(self.stem(centred).relu(), 3, 2)

    def forward(self, bgr: Tensor) -> Tensor:
        centred = bgr - MID_GREY
        fine = self.units[1](self.units[0](self.compute_stem(centred)))
        coarse = self.units[3](self.units[2](fine))
        # Each is trimmed so that its cells have the same centres as the second stage's.
        colours = self.colours(trim_border(centred, (RECEPTIVE_FIELD - STRIDE) // 2))
        return torch.cat([coarse, nn.functional.max_pool2d(trim_border(fine, 6), 3, 2), colours], 1)
