"""Exact rewrites that move constant arithmetic into a convolution's weights."""

import copy

import torch
from torch import Tensor, nn

from edgekit.bundle.settings import Pixels

# The input offset. Pixels minus this value fit int8 exactly, and cause less cancellation error in FP16.
MID_GREY = 128.0


def normalise_pixels(bgr: Tensor, pixels: Pixels) -> Tensor:
    """Convert `bgr`, [batch, 3, height, width] in the range 0 to 255, to the input format that `pixels` describes."""
    reordered = bgr.flip(1) if pixels.order == "rgb" else bgr
    mean, std = (bgr.new_tensor(values).view(1, 3, 1, 1) for values in (pixels.mean, pixels.std))
    return (reordered * (pixels.white / 255) - mean) / std


def fold_batch_norm(conv: nn.Module, norm: nn.Module) -> nn.Conv2d:
    """Return one convolution that is equivalent to `conv` followed by the batch norm `norm` in eval mode."""
    assert isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
    return nn.utils.fuse_conv_bn_eval(conv, norm)


@torch.no_grad()
def fold_channel_scales(conv: nn.Conv2d, pixels: Pixels) -> tuple[nn.Conv2d, Tensor]:
    """Fold the channel order and scales of `pixels` into a copy of `conv`.

    Returns that copy and a [1, 3, 1, 1] mean. The copy's input is BGR in the range 0 to 255, minus the mean.
    """
    range_scale = 255 / pixels.white
    mean, std = (torch.tensor(values).view(1, 3, 1, 1) * range_scale for values in (pixels.mean, pixels.std))
    weight = conv.weight / std
    if pixels.order == "rgb":
        weight, mean = weight.flip(1), mean.flip(1)
    folded = copy.deepcopy(conv)
    folded.weight = nn.Parameter(weight)
    return folded, mean


@torch.no_grad()
def fold_pixels(conv: nn.Conv2d, pixels: Pixels) -> nn.Conv2d:
    """Fold the whole normalisation in `pixels` into a copy of `conv`, whose input is BGR pixels minus MID_GREY.

    The result is exact for every output that does not depend on padding.
    """
    folded, mean = fold_channel_scales(conv, pixels)
    assert folded.bias is not None
    folded.bias += (folded.weight.double() * (MID_GREY - mean)).sum((1, 2, 3))
    return folded


def create_convolution(weight: Tensor, bias: Tensor | None, groups: int = 1) -> nn.Conv2d:
    """Return a convolution with `groups` groups that is padded to preserve the input size.

    `weight` is [output channels, input channels / groups, size, size]. `bias` is [output channels], or None.
    """
    output_channels, channels_per_group, kernel_size, _ = weight.shape
    conv = nn.Conv2d(
        channels_per_group * groups,
        output_channels,
        kernel_size,
        padding=kernel_size // 2,
        groups=groups,
        bias=False,
    )
    conv.weight = nn.Parameter(weight.detach())
    conv.bias = None if bias is None else nn.Parameter(bias.detach())
    return conv
