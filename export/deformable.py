"""Trainable deformable layers, each with the branch that predicts its offsets.

Every branch starts at zero, so a new layer starts with no deformation. Parameter names are those of
mmcv's "Pack" layers, whose state dicts load as they are.
"""

from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

from edgekit.export.deformable_ops import apply_operator, register_torchvision_symbolic
from edgekit.plugins.operators import (
    DeformConv,
    DeformPool,
    Pair,
    create_authors_pool,
    is_legacy,
    to_pair,
    to_symmetric_pads,
)

__all__ = ["DeformConv2d", "DeformPSRoIPool", "DeformRoIPool", "register_torchvision_symbolic"]


class DeformConv2d(nn.Module):
    """A replacement for `nn.Conv2d`, with its arguments from `in_channels` to `bias` and its parameter names.

    `offset_groups` is the number of channel groups with separate offsets. `modulated` selects version 2, with a
    mask of `mask_gain` x sigmoid. mmcv's gain is 1; the authors' is 2, with which a new layer equals the ordinary
    convolution. `border="legacy"` selects the border rule of the authors' 2017 operator.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        offset_groups: int = 1,
        modulated: bool = True,
        mask_gain: float = 1.0,
        border: Literal["zero", "legacy"] = "zero",
    ) -> None:
        super().__init__()
        kernel, strides, dilations = to_pair(kernel_size), to_pair(stride), to_pair(dilation)
        self.op = DeformConv(
            kernel, strides, to_symmetric_pads(padding), dilations, groups, offset_groups, is_legacy(border)
        )
        self.modulated, self.mask_gain = modulated, mask_gain
        geometry: tuple = (kernel, strides, to_pair(padding), dilations)
        ordinary = nn.Conv2d(in_channels, out_channels, *geometry, groups=groups, bias=bias)  # type: ignore[misc]
        self.weight, self.bias = ordinary.weight, ordinary.bias
        self.points = offset_groups * self.op.taps
        self.conv_offset = _zero_parameters(
            nn.Conv2d(in_channels, (3 if modulated else 2) * self.points, *geometry)
        )

    def forward(self, input: Tensor) -> Tensor:
        """Map `input` [N, in_channels, H, W] to [N, out_channels, oH, oW]."""
        offset = self.conv_offset(input)
        mask = None
        if self.modulated:
            offset, logits = offset.split([2 * self.points, self.points], dim=1)
            mask = logits.sigmoid() if self.mask_gain == 1 else logits.sigmoid() * self.mask_gain
        return apply_operator(self.op, input, self.weight, offset, self.bias, mask)


class DeformRoIPool(nn.Module):
    """RoI pooling that pools once to predict each bin's offset, and again with the offsets.

    `channels` is the input's channel count, and `hidden` the width of the predicting MLPs. `output_size`,
    `spatial_scale`, `sampling_ratio` and `gamma` are as for `deform_roi_pool`. `form="authors"` pools as Dai et
    al. do, with `sampling_ratio` as their `sample_per_part` and `gamma` as their `trans_std`. `modulated` also
    scales each bin by a predicted sigmoid.
    """

    def __init__(
        self,
        channels: int,
        output_size: Pair,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
        *,
        hidden: int = 1024,
        modulated: bool = False,
        form: Literal["mmcv", "authors"] = "mmcv",
    ) -> None:
        super().__init__()
        if form not in ("mmcv", "authors"):
            raise ValueError(f"form: expected 'mmcv' or 'authors', got {form!r}")
        self.op = DeformPool(
            to_pair(output_size), spatial_scale, gamma, sampling_ratio, authors_form=form == "authors"
        )
        bins = self.op.output_size[0] * self.op.output_size[1]
        self.offset_fc = _create_mlp(channels * bins, hidden, hidden, 2 * bins)
        self.mask_fc = _create_mlp(channels * bins, hidden, bins) if modulated else None

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        """Pool `input` [N, C, H, W] over `rois` [R, 5], rows of (image, x1, y1, x2, y2), to [R, C, *output_size]."""
        features = apply_operator(self.op, input, rois).flatten(1)
        pooled = apply_operator(
            self.op, input, rois, self.offset_fc(features).reshape(-1, 2, *self.op.output_size)
        )
        if self.mask_fc is None:
            return pooled
        return pooled * self.mask_fc(features).sigmoid().reshape(-1, 1, *self.op.output_size)


class DeformPSRoIPool(nn.Module):
    """R-FCN's deformable head. 1x1 convolutions compute position-sensitive score maps and offset maps.

    Each RoI has `group_size` x `group_size` bins. The `out_channels` are divided into `classes` equal groups,
    each with its own offsets. `spatial_scale`, `sample_per_part` and `trans_std` are as for `deform_psroi_pool`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        group_size: int,
        spatial_scale: float = 1.0,
        sample_per_part: int = 4,
        trans_std: float = 0.1,
        *,
        classes: int = 1,
    ) -> None:
        super().__init__()
        self.op = create_authors_pool(group_size, spatial_scale, group_size, sample_per_part, trans_std)
        self.conv_score = nn.Conv2d(in_channels, out_channels * group_size**2, 1)
        self.conv_offset = _zero_parameters(nn.Conv2d(in_channels, 2 * classes * group_size**2, 1))

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        """Pool `input` [N, in_channels, H, W] over `rois` [R, 5] to [R, out_channels, group_size, group_size]."""
        offset = apply_operator(self.op, self.conv_offset(input), rois)
        return apply_operator(self.op, self.conv_score(input), rois, offset)


def _create_mlp(*widths: int) -> nn.Sequential:
    hidden = [layer for a, b in pairwise(widths[:-1]) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*hidden, _zero_parameters(nn.Linear(widths[-2], widths[-1])))


def _zero_parameters(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
