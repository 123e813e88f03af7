"""edgetrack's compact backbone, which has a third of the arithmetic of `BasicCIRNet`.

It reads each run of four pixels as twelve channels, since integer kernels are slow on three channels. Its later
layers are padded, so a smaller crop gives as many cells.
"""

from torch import Tensor, nn

from edgekit.export.folding import MID_GREY
from edgekit.export.models.basic_cir import CHANNELS, STRIDE
from edgekit.export.models.cir import trim_border

_RUN = 4
_FINE, _COARSE = 64, 128


class Unit(nn.Module):
    """A residual unit whose hidden layer has `width // 2` channels."""

    def __init__(self, width: int, padding: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, width // 2, 3, padding=padding)
        self.conv2 = nn.Conv2d(width // 2, width, 3, padding=padding)
        self.padded = bool(padding)

    def forward(self, x: Tensor) -> Tensor:
        return (self.conv2(self.conv1(x).relu()) + (x if self.padded else trim_border(x, 2))).relu()


class CompactNet(nn.Module):
    """Takes BGR pixels from 0 to 255."""

    # The input side, in pixels, that gives a 1x1 output.
    first_cell = 32

    def __init__(self) -> None:
        super().__init__()
        # In pixels, this is 8x8 with a stride of 4.
        self.blocks = nn.Conv2d(3 * _RUN, _FINE, (2 * _RUN, 2), (_RUN, 1))
        self.fine = Unit(_FINE, padding=0)
        self.down = nn.Conv2d(_FINE, _COARSE, 3, 2)
        self.coarse = nn.Sequential(Unit(_COARSE, padding=1), Unit(_COARSE, padding=1))
        self.output = nn.Conv2d(_COARSE, CHANNELS, 1)

    def forward(self, bgr: Tensor) -> Tensor:
        x = self.fine(self.blocks(_fold_pixels_into_channels(bgr) - MID_GREY).relu())
        return self.output(self.coarse(self.down(x).relu())).relu()


def _fold_pixels_into_channels(bgr: Tensor) -> Tensor:
    """Fold `_RUN` horizontal pixels into channels (no copy in NHWC), after a centre crop to a multiple of `STRIDE`."""
    size = int(bgr.shape[2])
    pixels = bgr.permute(0, 2, 3, 1)
    if spare := size % STRIDE:
        size -= spare
        window = slice(spare // 2, spare // 2 + size)
        pixels = pixels[:, window, window]
    return pixels.reshape(-1, size, size // _RUN, 3 * _RUN).permute(0, 3, 1, 2)
