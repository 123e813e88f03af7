"""The CUDA kernels. They read and write float32 or float16, and compute in float32.

Neighbouring threads write neighbouring elements. The grid's y and z axes are limited to 65535
blocks, so every kernel is indexed along x alone. Devices run the compiled PTX in ptx/.
"""

from numba import cuda, float32, int32, uint32, uint64
from numpy.typing import NDArray

from edgekit.plugins.cuda_launch import CHANNELS_PER_THREAD, PACK_CHANNELS
from edgekit.plugins.cuda_pointers import load_halves
from edgekit.plugins.kernel_params import ConvParams, PoolParams
from edgekit.plugins.sampling import (
    ONE,
    ZERO,
    Corners,
    Float32,
    compute_bin_corners,
    compute_bin_gain,
    compute_bin_samples,
    compute_tap_corners,
    device_function,
    get_tap_origin,
)


@device_function
def _divide_index(index: int, size: int) -> tuple[int, int]:
    """Return `divmod(index, size)` in 32 bits, several times faster on a GPU. Arrays have under 2**31 elements."""
    quotient = int32(uint32(index) // uint32(size))
    return quotient, index - quotient * size


@device_function
def _interpolate_sample(values: NDArray, start: int, sample: Corners) -> Float32:
    """Interpolate the plane of `values` at `start`. Flat unsigned indices avoid 64-bit products and sign checks."""
    (a, b, c, d), weights = sample
    return (
        float32(values[start + uint64(a)]) * weights[0]
        + float32(values[start + uint64(b)]) * weights[1]
        + float32(values[start + uint64(c)]) * weights[2]
        + float32(values[start + uint64(d)]) * weights[3]
    )


@device_function
def _initialise_output(index: int, bias: NDArray, out: NDArray) -> None:
    """Set element `index` of `out` [image, channel, pixel] to its bias, or to zero if `bias` is empty."""
    quotient, pixel = _divide_index(index, out.shape[2])
    image, channel = _divide_index(quotient, out.shape[1])
    if image < out.shape[0]:
        out[image, channel, pixel] = float32(bias[channel]) if bias.size else ZERO


@device_function
def _get_thread_work(
    params: ConvParams, channels: int, out_width: int, offset: NDArray, mask: NDArray
) -> tuple[Corners, int, int, int]:
    """Return this thread's sample corners, first input plane, plane count and first index in the columns."""
    sources, _, pixels = offset.shape
    quotient, pixel = _divide_index(cuda.grid(1), pixels)
    quotient, tap = _divide_index(quotient, params.taps)
    chunk, source = _divide_index(quotient, sources)
    row, column = _divide_index(pixel, out_width)
    dy, dx = float32(offset[source, 2 * tap, pixel]), float32(offset[source, 2 * tap + 1, pixel])
    gain = float32(mask[source, tap, pixel]) if params.masked else ONE
    sample = compute_tap_corners(params, get_tap_origin(params, tap), row, column, dy, dx, gain)
    first = chunk * CHANNELS_PER_THREAD
    plane = source * channels + first
    count = min(CHANNELS_PER_THREAD, channels - first)
    return sample, plane, count, uint64((plane * params.taps + tap) * pixels + pixel)


@cuda.jit
def sample_columns(
    params: ConvParams,
    channels: int,
    out_width: int,
    sampling_threads: int,
    input: NDArray,
    offset: NDArray,
    mask: NDArray,
    columns: NDArray,
    bias: NDArray,
    out: NDArray,
) -> None:
    """Sample flat `input` [source, channel, pixel] into flat `columns` [source, channel, tap, output pixel].

    A source is one offset group of one image, with `channels` channels. `offset` is [source, 2 x tap, output
    pixel] and `mask` is [source, tap, output pixel], in rows of `out_width`. Threads from index
    `sampling_threads` initialise `out` [image, channel, pixel] with `bias`, which saves a launch.
    """
    if cuda.grid(1) >= sampling_threads:
        _initialise_output(cuda.grid(1) - sampling_threads, bias, out)
        return
    sample, plane, count, write_index = _get_thread_work(params, channels, out_width, offset, mask)
    area = uint64(params.height * params.width)
    read_index = uint64(plane) * area
    stop = read_index + uint64(count) * area
    while read_index < stop:
        columns[write_index] = _interpolate_sample(input, read_index, sample)
        read_index += area
        write_index += uint64(params.taps * offset.shape[2])


@cuda.jit
def pack_channels(area: int, input: NDArray, packed: NDArray) -> None:
    """Transpose flat `input` [pack, channel, pixel] to `packed` [pack, pixel, channel], for `area` pixels."""
    index = cuda.grid(1)
    if index * PACK_CHANNELS >= input.size:
        return
    pack, pixel = _divide_index(index, area)
    for channel in range(PACK_CHANNELS):
        packed[uint64(index * PACK_CHANNELS + channel)] = input[
            uint64((pack * PACK_CHANNELS + channel) * area + pixel)
        ]


@cuda.jit
def sample_packed_columns(
    params: ConvParams,
    channels: int,
    out_width: int,
    sampling_threads: int,
    packed: NDArray,
    offset: NDArray,
    mask: NDArray,
    columns: NDArray,
    bias: NDArray,
    out: NDArray,
) -> None:
    """Compute `sample_columns` from `packed`, with an eighth of the scattered loads: each fetches a whole pack."""
    if cuda.grid(1) >= sampling_threads:
        _initialise_output(cuda.grid(1) - sampling_threads, bias, out)
        return
    ((a, b, c, d), weights), plane, count, write_index = _get_thread_work(
        params, channels, out_width, offset, mask
    )
    area = params.height * params.width
    read_index = plane * area
    stop = read_index + count * area
    while read_index < stop:
        upper_left = load_halves(packed, read_index + a * PACK_CHANNELS)
        upper_right = load_halves(packed, read_index + b * PACK_CHANNELS)
        lower_left = load_halves(packed, read_index + c * PACK_CHANNELS)
        lower_right = load_halves(packed, read_index + d * PACK_CHANNELS)
        for channel in range(PACK_CHANNELS):
            columns[write_index] = (
                upper_left[channel] * weights[0]
                + upper_right[channel] * weights[1]
                + lower_left[channel] * weights[2]
                + lower_right[channel] * weights[3]
            )
            write_index += uint64(params.taps * offset.shape[2])
        read_index += PACK_CHANNELS * area


@cuda.jit
def pool_bins(params: PoolParams, input: NDArray, rois: NDArray, offset: NDArray, out: NDArray) -> None:
    """Pool flat `input` [image, channel, pixel] into `out` [RoI, channel, row, column].

    `rois` is [RoI, 5], and `offset` is [RoI, 2 x classes, parts, parts].
    """
    count, channels, bins_y, bins_x = out.shape
    quotient, column = _divide_index(cuda.grid(1), bins_x)
    quotient, row = _divide_index(quotient, bins_y)
    roi, channel = _divide_index(quotient, channels)
    if roi >= count:
        return
    class_index, _ = _divide_index(channel, channels // params.classes)
    image, part, rows, columns = compute_bin_samples(params, rois, offset, roi, class_index, row, column)
    total = float32(ZERO)
    if image >= 0:
        plane = (image * channels + channel) * params.group_size * params.group_size + part
        start = uint64(plane * params.height * params.width)
        gain = compute_bin_gain(params, rows, columns)
        for y in range(rows.visited_count):
            for x in range(columns.visited_count):
                total += _interpolate_sample(
                    input, start, compute_bin_corners(params, rows, columns, y, x, gain)
                )
    out[roi, channel, row, column] = total


@cuda.jit
def add_product(weight: NDArray, columns: NDArray, out: NDArray) -> None:
    """out[image, group] += weight[group] @ columns[image, group], for machines without cuBLAS."""
    images, groups, outputs, pixels = out.shape
    quotient, pixel = _divide_index(cuda.grid(1), pixels)
    quotient, row = _divide_index(quotient, outputs)
    image, group = _divide_index(quotient, groups)
    if image >= images:
        return
    total = float32(out[image, group, row, pixel])
    for step in range(weight.shape[2]):
        total += float32(weight[group, row, step]) * float32(columns[image, group, step, pixel])
    out[image, group, row, pixel] = total
