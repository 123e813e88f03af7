"""The operations that the Siamese trackers' graphs share, written in operators that every TensorRT release supports."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.bundle.settings import Pixels
from edgekit.export.family import REFERENCE, Network, NormalisedNetwork, rename_keys
from edgekit.export.models.cir import KEY_RENAMES, CIRNet, Design, UnpaddedCIRNet

TINY = 1e-12


class SiamDW(Network):
    """A CIR backbone, under the key prefix of the SiamDW authors' checkpoints."""

    FORMS = ("unpadded",)

    def __init__(self, **design: Any) -> None:
        super().__init__()
        self.features = nn.ModuleDict({"features": CIRNet(Design(**design))})

    @staticmethod
    def adapt_checkpoint(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return rename_keys(tensors, KEY_RENAMES)

    @property
    def backbone(self) -> CIRNet:
        backbone = self.features["features"]
        assert isinstance(backbone, CIRNet)
        return backbone

    def create_backbone(self, form: str, pixels: Pixels) -> nn.Module:
        return (NormalisedNetwork if form == REFERENCE else UnpaddedCIRNet)(self.backbone, pixels)


def to_nchw(crops: Tensor, size: int) -> Tensor:
    """Crops of [..., size, size, 3] as one NCHW batch of floats. TensorRT requires the cast to come first."""
    return crops.float().reshape(-1, size, size, 3).permute(0, 3, 1, 2)


@torch.no_grad()
def compute_feature_shape(backbone: nn.Module, size: int) -> tuple[int, int]:
    """Channels and side, as Python numbers, so that a graph computes no shape at run time."""
    _, channels, side, _ = backbone(torch.zeros(1, 3, size, size)).shape
    return int(channels), int(side)


def to_float_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).float()


def create_hann_window(size: int) -> np.ndarray:
    return np.outer(np.hanning(size), np.hanning(size))


def correlate_each(kernels: Tensor, features: Tensor) -> Tensor:
    """Correlate each row of `features` with the same row of `kernels`, which may stack several along its channels."""
    batch, channels = features.shape[:2]
    maps = functional.conv2d(
        features.flatten(0, 1)[None], kernels.reshape(-1, channels, *kernels.shape[2:]), groups=batch
    )
    return maps[0].unflatten(0, (batch, -1))


class Correlation(nn.Module):
    """Cross-correlation as one matrix product and a shifted sum.

    A convolution by the template would fix the batch size, and has too few output channels to occupy a GPU.
    """

    def __init__(self, channels: int, kernel_side: int, search_side: int, gain: float = 1.0) -> None:
        super().__init__()
        self.channels, self.gain = channels, gain
        self.kernel_side, self.search_side = kernel_side, search_side
        self.size = search_side - kernel_side + 1

    def forward(self, kernels: Tensor, features: Tensor, maps: int, scales: int = 1) -> Tensor:
        """[batch, maps, size, size] from kernels of [batch, 1 or scales, n x taps, channels]; maps = n x scales."""
        kernel, side, size = self.kernel_side, self.search_side, self.size
        products = kernels @ features.reshape(-1, scales, self.channels, side**2)
        # Cut into rows that are n too long, each row starts n further in: by a line of the map, then by a cell.
        flat = functional.pad(products.reshape(-1, (kernel * side) ** 2), (0, kernel * side))
        lines = flat.reshape(-1, kernel, kernel * side**2 + side).sum(1)
        cells = lines[:, : kernel * (side**2 + 1)].reshape(-1, kernel, side**2 + 1).sum(1)
        return self.gain * cells[:, : size * side].reshape(-1, maps, size, side)[..., :size]


class Peak(nn.Module):
    """Upsamples response maps, and finds the best scale and the peak in them."""

    upsampler: Tensor
    padded: Tensor
    window: Tensor
    penalties: Tensor

    def __init__(
        self, upsampler: np.ndarray, pixels_per_step: float, influence: float, penalty: float
    ) -> None:
        super().__init__()
        self.size = len(upsampler)
        self.pixels_per_step, self.influence = pixels_per_step, influence
        self.register_buffer("upsampler", to_float_tensor(upsampler))
        # TensorRT pads each factor to rows of 16 bytes, with a launch for each. Here the maps are padded once.
        self.spare = -upsampler.shape[1] % 4
        self.register_buffer("padded", functional.pad(self.upsampler, (0, self.spare)))
        self.register_buffer(
            "window",
            to_float_tensor(influence * create_hann_window(self.size) / create_hann_window(self.size).sum()),
        )
        self.register_buffer("penalties", torch.tensor([penalty, 1, penalty], dtype=torch.float32))

    def upsample(self, maps: Tensor) -> Tensor:
        return self.padded @ functional.pad(maps, (0, self.spare, 0, self.spare)) @ self.padded.T

    def select_scale(self, responses: Tensor) -> tuple[Tensor, Tensor]:
        """The scale with the highest peak, and its upsampled map."""
        fine = self.upsample(responses)
        scale = (fine.amax((2, 3)) * self.penalties).argmax(1)
        return scale, select_option(fine, scale, len(self.penalties))

    def locate(self, fine: Tensor) -> tuple[Tensor, Tensor]:
        """Row and column in an upsampled map, after blending with the cosine window."""
        shifted = fine - fine.amin((1, 2), keepdim=True)
        blended = shifted * ((1 - self.influence) / (shifted.sum((1, 2), keepdim=True) + TINY)) + self.window
        # Two short searches are cheaper than one long one.
        row = blended.amax(2).argmax(1)
        return row, select_option(blended, row, self.size).argmax(1)

    def interpolate_at(self, maps: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return (self.upsampler[row][:, :, None] * maps * self.upsampler[column][:, None]).sum((1, 2))

    def shift(self, row: Tensor, column: Tensor) -> Tensor:
        """[batch, (x, y)] in pixels of the search crop."""
        return (torch.stack([column.float(), row.float()], 1) - self.size // 2) * self.pixels_per_step


def compute_soft_norm(vectors: Tensor) -> Tensor:
    """The L2 norm along the last axis, kept above zero."""
    return ((vectors * vectors).sum(-1, keepdim=True) + 1e-6).sqrt()


def encode_one_hot(index: Tensor, count: int) -> Tensor:
    return (index.float()[:, None] == torch.arange(count, dtype=torch.float32)).float()


def select_option(options: Tensor, index: Tensor, count: int) -> Tensor:
    """options[b, index[b]] for each b, as a masked sum."""
    return (options * encode_one_hot(index, count).reshape(-1, count, *[1] * (options.dim() - 2))).sum(1)


def select_least_used(usage: Tensor, slots: int) -> Tensor:
    """One-hot. Unused slots tie, and TensorRT does not promise which of them an arg-min takes."""
    tied = (usage <= usage.amin(1, keepdim=True) * (1 + 1e-6)).float()
    return encode_one_hot((tied * torch.arange(slots, 0, -1, dtype=torch.float32)).argmax(1), slots)


def compute_update_gate(learn: Tensor, score: Tensor, lost_below: float) -> Tensor:
    """Return 1 for each target whose state may change, because `learn` is set and `score >= lost_below`."""
    return learn * (score >= lost_below).float()
