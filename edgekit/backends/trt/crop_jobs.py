"""Conversion of crop requests to jobs for the crop kernel. `edgekit.plugins.crop_job` defines the fields."""

from dataclasses import dataclass
from math import floor

import numpy as np

from edgekit.crops import (
    BLACK,
    Colour,
    Crop,
    CropBatch,
    FrameMean,
    Padded,
    Planar,
    Resize,
    Warp,
    count_halvings,
)
from edgekit.frame import Frame
from edgekit.plugins import crop_job

Axis = tuple[float, float, float, float, float, float, float, float, int, int, int]
Bounds = tuple[int, int, int, int]  # Left, top, right and bottom.

_PLANAR_LAYOUTS = {np.dtype("f4"): crop_job.FLOAT32_PLANES, np.dtype("f2"): crop_job.FLOAT16_PLANES}
_UINT8 = np.dtype("u1")


@dataclass(slots=True, eq=False)
class CropJob:
    """The kernel's parameters for one crop of `frame`. `x` and `y` define the sample positions on each axis."""

    frame: Frame
    x: Axis
    y: Axis
    fill: Colour
    border: Colour = BLACK
    scale: float = 1.0
    rgb: bool = False
    repeats_edge: bool = False

    def get_fields(self) -> tuple[float, ...]:
        """Return the fields of `crop_job.JOB_STRUCT` that follow the source descriptor."""
        return *self.fill, *self.border, self.scale, self.rgb, self.repeats_edge, *self.x, *self.y

    def get_bounds(self) -> Bounds:
        """Return the region of the frame that the job reads, in pixels. It may be empty."""
        height, width, _ = self.frame.shape
        # Items 2 and 3 of an `Axis` are its minimum and maximum positions. A bilinear sample also reads the next pixel.
        left, right = floor(self.x[2]), floor(self.x[3]) + 2
        top, bottom = floor(self.y[2]), floor(self.y[3]) + 2
        return max(left, 0), max(top, 0), min(right, width), min(bottom, height)

    @property
    def row_step(self) -> float:
        return self.y[1]

    def get_sampled_rows(self) -> np.ndarray:
        """Return the index of the upper of the two frame rows that each bilinear sample reads."""
        first, step, min_position, max_position, _, _, _, last_pixel, taps, _, _ = self.y
        positions = first + step * np.arange((last_pixel + 1) * taps)
        return np.floor(positions.clip(min_position, max_position)).astype(int)


def create_crop_jobs(crops: CropBatch) -> list[CropJob] | None:
    """Return one job for each request in `crops`.

    Return None if the kernel does not support one of them, such as a Pillow resize or a float frame.
    """
    jobs = []
    for request in crops.requests:
        job = _create_job(request)
        if job is None or job.frame.dtype != _UINT8:
            return None
        jobs.append(job)
    return jobs


def get_output_layout(crops: CropBatch) -> int:
    """Return the kernel's output layout for the dtype of `crops`: float planes, or interleaved uint8 pixels."""
    return _PLANAR_LAYOUTS.get(crops.dtype, crop_job.PIXELS)


def _create_job(request: Crop) -> CropJob | None:
    if type(request) is Warp:
        return _create_warp_job(request)
    if type(request) is Resize:
        return _create_resize_job(request, (0, 0))
    if type(request) is Padded:
        job = _create_resize_job(request.crop, request.offset)
        if job is not None:
            job.border = request.fill or BLACK
            job.repeats_edge = request.fill is None
        return job
    if type(request) is Planar and request.dtype in _PLANAR_LAYOUTS:
        job = _create_job(request.crop)
        if job is not None:
            job.scale = request.scale
            job.rgb = request.rgb
        return job
    return None


def _create_warp_job(warp: Warp) -> CropJob | None:
    step_x, step_y = warp.steps
    if step_x <= 0 or step_y <= 0:
        return None
    left, top, width, height = warp.window or (0, 0, *warp.size)
    x = _create_warp_axis(warp.first[0], step_x, warp.samples, left, width)
    y = _create_warp_axis(warp.first[1], step_y, warp.samples, top, height)
    fill = warp.fill.estimate if isinstance(warp.fill, FrameMean) else warp.fill
    return CropJob(warp.get_source_frame(), x, y, fill)


def _create_warp_axis(first: float, step: float, taps: int, offset: int, length: int) -> Axis:
    first += step * taps * offset
    last = first + step * (taps * length - 1)
    return first, step, first, last, 0, 1, 0, length - 1, taps, offset, length


def _create_resize_job(resize: Resize, offset: tuple[int, int]) -> CropJob | None:
    source = resize.source
    if isinstance(source, Resize):
        return _create_two_stage_job(source, resize, offset)
    if resize.filter == "pillow":
        return None
    left, top, width, height = resize.rect
    create_axis = _create_halving_axis if resize.filter == "halving" else _create_linear_axis
    x = create_axis(left, width, resize.size[0], offset[0])
    y = create_axis(top, height, resize.size[1], offset[1])
    return CropJob(resize.get_source_frame(), x, y, resize.fill)


def _create_two_stage_job(
    first_resize: Resize, second_resize: Resize, offset: tuple[int, int]
) -> CropJob | None:
    left, top, width, height = second_resize.rect
    is_within = min(left, top, first_resize.size[0] - left - width, first_resize.size[1] - top - height) >= 0
    if (
        isinstance(first_resize.source, Resize)
        or not is_within
        or not first_resize.filter == second_resize.filter == "linear"
    ):
        return None
    columns = _compute_resize_grid(first_resize.rect[0], first_resize.rect[2], first_resize.size[0])
    rows = _compute_resize_grid(first_resize.rect[1], first_resize.rect[3], first_resize.size[1])
    x = (
        *columns,
        *_compute_resize_grid(left, width, second_resize.size[0]),
        1,
        offset[0],
        second_resize.size[0],
    )
    y = (
        *rows,
        *_compute_resize_grid(top, height, second_resize.size[1]),
        1,
        offset[1],
        second_resize.size[1],
    )
    return CropJob(first_resize.get_source_frame(), x, y, first_resize.fill)


def _create_linear_axis(start: int, side: int, length: int, offset: int) -> Axis:
    return *_compute_resize_grid(start, side, length), 0, 1, 0, length - 1, 1, offset, length


def _create_halving_axis(start: int, side: int, length: int, offset: int) -> Axis:
    """Return the axis for the `halving` filter.

    One bilinear sample between two pixels is the first halving. Each further halving doubles the samples averaged.
    """
    halving_count = count_halvings(side, length)
    if not halving_count:
        return _create_linear_axis(start, side, length, offset)
    halved_side = side >> halving_count
    taps = 1 << (halving_count - 1)
    return (
        *_compute_resize_grid(start, side, halved_side * taps),
        *_compute_resize_grid(0, halved_side, length),
        taps,
        offset,
        length,
    )


def _compute_resize_grid(start: int, side: int, length: int) -> tuple[float, float, float, float]:
    """Return where `cv2.resize` samples when it resizes the `side` pixels from `start` to `length` pixels.

    The tuple is the first position, the step, and the minimum and maximum positions.
    """
    step = side / length
    return start + step / 2 - 0.5, step, start, start + side - 1
