"""The deformable operators as functions of NumPy arrays or CUDA arrays."""

import threading
from functools import cache, lru_cache
from typing import Any, Literal

import numpy as np

from edgekit.plugins import cpu_conv, cpu_pool
from edgekit.plugins.operators import (
    DeformConv,
    Operator,
    Pair,
    Shape,
    create_authors_pool,
    create_mmcv_pool,
    get_allowed_dtypes,
    infer_conv_operator,
    to_pair,
)

Array = Any

# Calls share scratch memory and a cuBLAS handle, and Numba's fallback thread pool aborts the
# process if two threads enter it. One call occupies every core anyway.
_call_lock = threading.Lock()


def deform_conv2d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array = None,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    mask: Array = None,
    *,
    border: Literal["zero", "legacy"] = "zero",
) -> Array:
    """Compute a deformable convolution, as `torchvision.ops.deform_conv2d` does, and return [N, O, oH, oW].

    `input` is [N, C, H, W], `weight` [O, C / groups, kH, kW] and `bias` [O] or None. `offset` is [N, 2 x G x kH x
    kW, oH, oW], in pixels with dy first, for G offset groups. `mask` is [N, G x kH x kW, oH, oW] for version 2,
    or None for version 1. Both group counts are inferred from the shapes.

    `stride`, `padding` and `dilation` are in pixels, as one int or (height, width). Use `border="legacy"` for
    models trained with the authors' 2017 operator.
    """
    arrays = _prepare_arrays({"input": input, "weight": weight, "offset": offset}, bias=bias, mask=mask)
    shapes = [array.shape for array in arrays[:3]]
    return _run_operator(
        _get_conv_operator(*shapes, to_pair(stride), to_pair(padding), to_pair(dilation), border), arrays
    )


def deform_roi_pool(
    input: Array,
    rois: Array,
    offset: Array,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Array:
    """Compute mmcv's deformable RoI pooling of `input` [N, C, H, W], and return [R, C, *output_size].

    `rois` is [R, 5], with rows (image, x1, y1, x2, y2), and `spatial_scale` converts these coordinates to pixels
    of `input`. `offset` is [R, 2, *output_size] with dx first, or None; `gamma` converts it to fractions of the
    RoI's size. `sampling_ratio` is the sample count per bin and axis, or 0 for about one per pixel.
    """
    op = create_mmcv_pool(output_size, spatial_scale, sampling_ratio, gamma)
    return _run_operator(op, _prepare_arrays({"input": input, "rois": rois}, offset=offset))


def deform_psroi_pool(
    input: Array,
    rois: Array,
    offset: Array,
    pooled_size: int,
    spatial_scale: float = 1.0,
    group_size: int = 1,
    sample_per_part: int = 1,
    trans_std: float = 0.1,
) -> Array:
    """Compute the authors' deformable position-sensitive RoI pooling, and return [R, D, pooled_size,
    pooled_size].

    `input` is [N, D x group_size^2, H, W]; `group_size=1` gives their plain pooling. `rois` is [R, 5], with rows
    (image, x1, y1, x2, y2), and `spatial_scale` converts these coordinates to pixels of `input`. `offset`, their
    `trans`, is [R, 2 x classes, parts, parts] with dx first, or None; `trans_std` converts it to fractions of the
    RoI's size. `sample_per_part` is the sample count per bin and axis.
    """
    op = create_authors_pool(pooled_size, spatial_scale, group_size, sample_per_part, trans_std)
    return _run_operator(op, _prepare_arrays({"input": input, "rois": rois}, offset=offset))


# Shape validation takes as long as a small layer does on a GPU, so its results are cached.
@lru_cache(maxsize=256)
def _get_conv_operator(
    input: Shape, weight: Shape, offset: Shape, stride: Pair, padding: Pair, dilation: Pair, border: str
) -> DeformConv:
    return infer_conv_operator(
        input, weight, offset, stride=stride, padding=padding, dilation=dilation, border=border
    )


@lru_cache(maxsize=256)
def _get_output_shape(op: Operator, *shapes: Any) -> Shape:
    return op.get_output_shape(*shapes)


def _run_operator(op: Operator, arrays: list[Array]) -> Array:
    shape = _get_output_shape(op, *[None if array is None else array.shape for array in arrays])
    with _call_lock:
        if not isinstance(arrays[0], np.ndarray):
            return _import_cuda_arrays().apply_operator(op, shape, arrays)
        out = np.empty(shape, arrays[0].dtype)
        if not out.size:
            return out
        if isinstance(op, DeformConv):
            cpu_conv.compute_deform_conv(op, out, *arrays)
        else:
            cpu_pool.compute_deform_pool(op, out, *arrays)
        return out


def _prepare_arrays(required: dict[str, Array], **optional: Array) -> list[Array]:
    """Validate the arrays' device and dtypes, and return them as the kernels take them, with None for absent
    ones.
    """
    arrays = required | {name: array for name, array in optional.items() if array is not None}
    on_gpu = not isinstance(arrays["input"], np.ndarray)
    prepared = {name: _prepare_array(name, array, on_gpu) for name, array in arrays.items()}
    is_float16 = on_gpu and prepared["input"].dtype == np.float16
    for name, array in prepared.items():
        allowed = get_allowed_dtypes(name, "float16" if is_float16 else "float32")
        if array.dtype not in allowed:
            raise TypeError(f"{name}: expected {' or '.join(allowed)}, got {array.dtype}")
    return [prepared.get(name) for name in (*required, *optional)]


def _prepare_array(name: str, array: Array, on_gpu: bool) -> Array:
    if on_gpu and (interface := getattr(array, "__cuda_array_interface__", None)):
        return _import_cuda_arrays().wrap_cuda_array(name, interface)
    if not on_gpu and isinstance(array, np.ndarray):
        return cpu_conv.as_read_only(np.asarray(array, order="C"))
    like_input = f"a {'CUDA' if on_gpu else 'NumPy'} array, like input"
    expected = "a NumPy or CUDA array" if name == "input" else like_input
    raise TypeError(f"{name}: expected {expected}, got {type(array).__name__}")


@cache
def _import_cuda_arrays() -> Any:
    """Import `cuda_arrays` on first use, since it needs numba-cuda."""
    from edgekit.plugins import cuda_arrays

    return cuda_arrays
