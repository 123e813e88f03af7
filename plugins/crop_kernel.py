"""The CUDA crop kernel, with one thread for each output pixel. crop_job.py defines its input.

Devices run the PTX that `python -m edgekit.plugins.ptx` compiles from this module, and need no Numba.
"""

from typing import Any, NamedTuple

from numba import cuda, float32, int32, int64, uint8
from numba.types import float16

from edgekit.plugins import crop_job as job
from edgekit.plugins.cuda_pointers import as_pointer
from edgekit.plugins.sampling import HALF, ONE, ZERO, Float32, device_function

Colour = tuple[Float32, Float32, Float32]


class SamplingGrid(NamedTuple):
    first: Float32
    step: Float32
    minimum: Float32
    maximum: Float32


class CropSourceFields(NamedTuple):
    origin: int
    row_table: int
    row_stride: int
    pixel_stride: int
    channel_stride: int
    left: int
    top: int
    right: int
    bottom: int
    fill: Colour


@device_function
def _load_grid(floats: Any, start: int) -> SamplingGrid:
    return SamplingGrid(floats[start], floats[start + 1], floats[start + 2], floats[start + 3])


@device_function
def _load_colour(floats: Any, start: int) -> Colour:
    return floats[start], floats[start + 1], floats[start + 2]


@device_function
def _load_source(address: int) -> CropSourceFields:
    addresses = as_pointer(address, int64)
    words = as_pointer(address, int32)
    return CropSourceFields(
        addresses[0],
        addresses[1],
        words[job.STRIDES],
        words[job.STRIDES + 1],
        words[job.STRIDES + 2],
        words[job.BOUNDS],
        words[job.BOUNDS + 1],
        words[job.BOUNDS + 2],
        words[job.BOUNDS + 3],
        _load_colour(as_pointer(address, float32), job.FILL),
    )


@device_function
def _locate_sample(grid: SamplingGrid, index: int) -> tuple[int, Float32]:
    """Return the pixel at or before sample `index` of `grid`, and the weight of the next pixel."""
    position = min(max(grid.first + float32(int32(index)) * grid.step, grid.minimum), grid.maximum)
    pixel = int32(position)
    if float32(pixel) > position:
        pixel = int32(pixel - 1)
    return pixel, position - float32(pixel)


@device_function
def _add_weighted(total: Colour, colour: Colour, weight: Float32) -> Colour:
    return total[0] + colour[0] * weight, total[1] + colour[1] * weight, total[2] + colour[2] * weight


@device_function
def _read_pixel(source: CropSourceFields, x: int, y: int) -> Colour:
    """Return pixel (`x`, `y`), or `source.fill` outside the bounds. This is the only access to the frame."""
    if x < source.left or x >= source.right or y < source.top or y >= source.bottom:
        return source.fill
    row = int32(y - source.top)
    if source.row_table:
        row = as_pointer(source.row_table, int32)[row]
    column = int32(x - source.left)
    blue = source.origin + int64(row) * source.row_stride + int64(column) * source.pixel_stride
    green = blue + source.channel_stride
    red = green + source.channel_stride
    return (
        float32(as_pointer(blue, uint8)[0]),
        float32(as_pointer(green, uint8)[0]),
        float32(as_pointer(red, uint8)[0]),
    )


@device_function
def _sample_pixel(
    source: CropSourceFields,
    grid_x: SamplingGrid,
    grid_y: SamplingGrid,
    taps_x: int,
    taps_y: int,
    x: int,
    y: int,
) -> Colour:
    """Return the sum of the bilinear samples of pixel (`x`, `y`) of the sampling stage."""
    total = (ZERO, ZERO, ZERO)
    for tap_y in range(taps_y):
        top, fraction_y = _locate_sample(grid_y, y * taps_y + tap_y)
        for tap_x in range(taps_x):
            left, fraction_x = _locate_sample(grid_x, x * taps_x + tap_x)
            total = _add_weighted(
                total, _read_pixel(source, left, top), (ONE - fraction_x) * (ONE - fraction_y)
            )
            total = _add_weighted(
                total, _read_pixel(source, int32(left + 1), top), fraction_x * (ONE - fraction_y)
            )
            total = _add_weighted(
                total, _read_pixel(source, left, int32(top + 1)), (ONE - fraction_x) * fraction_y
            )
            total = _add_weighted(
                total, _read_pixel(source, int32(left + 1), int32(top + 1)), fraction_x * fraction_y
            )
    return total


@device_function
def _resample_pixel(address: int, x: int, y: int) -> Colour:
    floats = as_pointer(address, float32)
    words = as_pointer(address, int32)
    source = _load_source(address)
    grid_x, grid_y = _load_grid(floats, job.X_AXIS), _load_grid(floats, job.Y_AXIS)
    taps_x, taps_y = words[job.X_AXIS + job.TAPS], words[job.Y_AXIS + job.TAPS]
    left, fraction_x = _locate_sample(_load_grid(floats, job.X_AXIS + job.RESAMPLING), x)
    top, fraction_y = _locate_sample(_load_grid(floats, job.Y_AXIS + job.RESAMPLING), y)
    tap_weight = ONE / float32(int32(taps_x * taps_y))
    total = (ZERO, ZERO, ZERO)
    # If resampling is the identity, only one of the four neighbours has a non-zero weight.
    for dy in range(2 if fraction_y > ZERO else 1):
        row_weight = tap_weight * (fraction_y if dy else ONE - fraction_y)
        for dx in range(2 if fraction_x > ZERO else 1):
            colour = _sample_pixel(source, grid_x, grid_y, taps_x, taps_y, left + dx, top + dy)
            total = _add_weighted(total, colour, row_weight * (fraction_x if dx else ONE - fraction_x))
    return total


@device_function
def _compute_output_pixel(address: int, column: int, row: int) -> Colour:
    words = as_pointer(address, int32)
    x, y = column - words[job.X_AXIS + job.OFFSET], row - words[job.Y_AXIS + job.OFFSET]
    width, height = words[job.X_AXIS + job.LENGTH], words[job.Y_AXIS + job.LENGTH]
    if words[job.REPEATS]:
        x, y = min(max(x, 0), width - 1), min(max(y, 0), height - 1)
    if x < 0 or x >= width or y < 0 or y >= height:
        return _load_colour(as_pointer(address, float32), job.BORDER)
    return _resample_pixel(address, x, y)


@device_function
def _store_planes(planes: Any, start: int, area: int, address: int, levels: tuple[int, int, int]) -> None:
    scale = as_pointer(address, float32)[job.SCALE]
    rgb = as_pointer(address, int32)[job.RGB]
    planes[start] = float32(levels[2] if rgb else levels[0]) * scale
    planes[start + area] = float32(levels[1]) * scale
    planes[start + 2 * area] = float32(levels[0] if rgb else levels[2]) * scale


@cuda.jit
def cut_crops(jobs: int, out: int, width: int, height: int, layout: int) -> None:
    """Write one `width` x `height` crop for each job at address `jobs` to address `out`.

    `layout` is one of the output layouts of crop_job.py. The grid's x and y cover a crop, and z is the job index.
    """
    column, row, job_index = cuda.grid(3)
    if column >= width or row >= height:
        return
    address = jobs + job_index * job.JOB_BYTES
    blue, green, red = _compute_output_pixel(address, column, row)
    levels = int32(blue + HALF), int32(green + HALF), int32(red + HALF)
    area = width * height
    pixel = row * width + column
    if layout == job.FLOAT32_PLANES:
        _store_planes(as_pointer(out, float32), 3 * job_index * area + pixel, area, address, levels)
    elif layout == job.FLOAT16_PLANES:
        _store_planes(as_pointer(out, float16), 3 * job_index * area + pixel, area, address, levels)
    else:
        pixels = as_pointer(out + 3 * (job_index * area + pixel), uint8)
        pixels[0], pixels[1], pixels[2] = levels
