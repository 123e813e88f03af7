"""The parameter records that the CPU and CUDA kernels take.

This module must not import Numba: the TensorRT plugins use it to launch the shipped PTX.
"""

from typing import NamedTuple

import numpy as np

from edgekit.plugins.operators import DeformConv, DeformPool, Shape


class ConvParams(NamedTuple):
    """A `DeformConv` and its input size, as scalars. The last four fields are those of `Border`."""

    height: int
    width: int
    kernel_width: int
    taps: int
    offset_groups: int
    stride_y: int
    stride_x: int
    pad_y: int
    pad_x: int
    dilation_y: int
    dilation_x: int
    masked: bool
    start: np.float32
    end: np.float32
    closed: bool
    clamps: bool


class PoolParams(NamedTuple):
    """A `DeformPool` and its input sizes, as scalars. The last four fields are those of `Border`."""

    images: int
    height: int
    width: int
    bins_y: int
    bins_x: int
    group_size: int
    samples: int
    classes: int
    shifted: bool
    authors_form: bool
    spatial_scale: np.float32
    offset_scale: np.float32
    phase: np.float32
    start: np.float32
    end: np.float32
    closed: bool
    clamps: bool


def create_conv_params(op: DeformConv, input_shape: Shape, masked: bool) -> ConvParams:
    """Return the kernel parameters of `op` for `input_shape` [N, C, H, W]. `masked` is True if there is a mask."""
    sizes = (*input_shape[2:], op.kernel_shape[1], op.taps, op.offset_group)
    integers = map(int, (*sizes, *op.strides, *op.pads[:2], *op.dilations))
    return ConvParams._make((*integers, masked, *op.border))


def create_pool_params(op: DeformPool, input_shape: Shape, offset_shape: Shape | None) -> PoolParams:
    """Return the kernel parameters of `op` for `input_shape` [N, C, H, W].

    `offset_shape` is [R, 2 x classes, parts, parts], or None if there is no offset input.
    """
    classes = 1 if offset_shape is None else offset_shape[1] // 2
    integers = (input_shape[0], *input_shape[2:], *op.output_size, op.group_size, op.samples, classes)
    scales = map(np.float32, (op.spatial_scale, op.offset_scale, op.phase))
    return PoolParams._make(
        (*map(int, integers), offset_shape is not None, op.authors_form, *scales, *op.border)
    )
