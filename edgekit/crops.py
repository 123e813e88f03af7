"""Crop requests. A model describes the crop that it needs from a frame, and its backend extracts it.

`extract` and `extract_into` use OpenCV: they are the CPU path, and the reference for the GPU kernel. A request refers
to its frame and does not copy it, so extract the crop before the frame is modified.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import cv2
import numpy as np

from edgekit.arrays import Array
from edgekit.frame import Frame, FrameLike, to_frame
from edgekit.frame import unchanged as unchanged

Colour = tuple[float, float, float]
Point = tuple[float, float]
Size = tuple[int, int]  # Width and height.
Rect = tuple[int, int, int, int]  # Left, top, width and height.
Filter = Literal["linear", "halving", "pillow"]

BLACK = 0, 0, 0
_LETTERBOX_GREY = 114, 114, 114
# Above this side length, in pixels, building a padded patch takes longer than GPU inference.
_MAX_PADDED_PATCH_SIDE = 1024
# Above this step, in frame pixels per output pixel, a stretched crop is supersampled.
_ALIASING_STEP = 1.8
# A frame's mean colour is estimated from about this many rows.
_MEAN_SAMPLE_ROW_COUNT = 96


class Crop(ABC):
    """A request for one image of `size`: width and height in pixels."""

    __slots__ = ()
    size: Size

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size[1], self.size[0], 3

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.get_source_frame().dtype

    @abstractmethod
    def get_source_frame(self) -> Frame: ...

    @abstractmethod
    def extract_into(self, out: Array) -> None:
        """Write the crop to `out`, a contiguous array with this request's `shape` and `dtype`."""

    def extract(self) -> Array:
        """Return the crop as a new host array. A crop of a device frame is extracted on the GPU."""
        frame = self.get_source_frame()
        if frame.is_on_device:
            return frame.pixels.extract(self)
        out = np.empty(self.shape, self.dtype)
        self.extract_into(out)
        return out


class FrameMean:
    """The mean BGR colour of `frame`, for use as a fill. It is computed on first use."""

    def __init__(self, frame: FrameLike) -> None:
        self._frame = to_frame(frame)

    @cached_property
    def exact(self) -> Colour:
        blue, green, red, _ = cv2.mean(self._frame.to_bgr())
        return blue, green, red

    @cached_property
    def estimate(self) -> Colour:
        """The mean of a subsample, since reading a whole frame takes longer than GPU inference."""
        if self._frame.is_on_device:
            sample = create_whole_frame_crop(
                self._frame, (2 * _MEAN_SAMPLE_ROW_COUNT, _MEAN_SAMPLE_ROW_COUNT)
            ).extract()
        else:
            step = max(self._frame.shape[0] // _MEAN_SAMPLE_ROW_COUNT, 1)
            sample = self._frame.to_bgr()[step // 2 :: step]
        blue, green, red, _ = cv2.mean(sample)
        return blue, green, red


@dataclass(slots=True, eq=False)
class Resize(Crop):
    """An integer rectangle of an image, resized.

    Args:
        source: A frame, or another `Resize`.
        rect: Left, top, width and height, in pixels of `source`.
        size: The output width and height, in pixels.
        fill: The BGR colour of positions outside `source`.
        filter: `linear` is OpenCV's bilinear filter, and `pillow` is Pillow's. `halving` approximates `pillow` ten
            times faster: it halves each side while that is at least twice the output's, then interpolates.
    """

    source: "FrameLike | Resize"
    rect: Rect
    size: Size
    fill: Colour = BLACK
    filter: Filter = "linear"

    def get_source_frame(self) -> Frame:
        return self.source.get_source_frame() if isinstance(self.source, Resize) else to_frame(self.source)

    def extract_into(self, out: Array) -> None:
        image = self.source.extract() if isinstance(self.source, Resize) else to_host_array(self.source)
        left, top, width, height = self.rect
        patch = image[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
        if patch.size == 0:
            out[...] = self.fill
            return
        if patch.shape[:2] != (height, width):
            pad_left, pad_top = max(-left, 0), max(-top, 0)
            if max(width, height) > _MAX_PADDED_PATCH_SIDE and self.filter == "linear":
                # Sample at the same positions as `cv2.resize`. Rounding may differ in the last bits.
                step_x, step_y = width / self.size[0], height / self.size[1]
                first = -pad_left + step_x / 2 - 0.5, -pad_top + step_y / 2 - 0.5
                Warp(patch, first, (step_x, step_y), self.size, self.fill).extract_into(out)
                return
            pad_right, pad_bottom = width - pad_left - patch.shape[1], height - pad_top - patch.shape[0]
            patch = cv2.copyMakeBorder(
                patch, pad_top, pad_bottom, pad_left, pad_right, cv2.BORDER_CONSTANT, value=self.fill
            )
        if self.filter == "pillow":
            from PIL import Image

            out[...] = Image.fromarray(patch).resize(self.size, Image.Resampling.BILINEAR)
            return
        while self.filter == "halving" and (width >= 2 * self.size[0] or height >= 2 * self.size[1]):
            width, height = _halve_side(width, self.size[0]), _halve_side(height, self.size[1])
            patch = cv2.resize(patch, (width, height))
        cv2.resize(patch, self.size, out)


def count_halvings(side: int, target_side: int) -> int:
    """Return how many times the `halving` filter halves `side` pixels when resizing to `target_side` pixels."""
    return max((side // target_side).bit_length() - 1, 0)


def _halve_side(side: int, target_side: int) -> int:
    return side // 2 if count_halvings(side, target_side) else side


@dataclass(slots=True, eq=False)
class Warp(Crop):
    """Bilinear samples of a frame on an axis-aligned grid. Pixel centres have integer coordinates.

    Args:
        frame: The image to sample.
        first: The x and y of the first grid point, in frame pixels.
        steps: The x and y distance between grid points, in frame pixels.
        size: The output width and height, in pixels.
        fill: The BGR colour of positions outside `frame`.
        samples: Each output pixel is the mean of `samples` x `samples` grid points.
        window: Left, top, width and height in output pixels. If given, the output outside it is black.
    """

    frame: FrameLike
    first: Point
    steps: Point
    size: Size
    fill: Colour | FrameMean = BLACK
    samples: int = 1
    window: Rect | None = None

    def get_source_frame(self) -> Frame:
        return to_frame(self.frame)

    def extract_into(self, out: Array) -> None:
        output_to_frame = np.array(
            [[self.steps[0], 0, self.first[0]], [0, self.steps[1], self.first[1]]], float
        )
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        frame = to_host_array(self.frame)
        fill = self.fill.exact if isinstance(self.fill, FrameMean) else self.fill
        if self.samples == 1:
            cv2.warpAffine(frame, output_to_frame, self.size, out, flags, borderValue=fill)
        else:
            grid_size = self.size[0] * self.samples, self.size[1] * self.samples
            supersampled = cv2.warpAffine(frame, output_to_frame, grid_size, flags=flags, borderValue=fill)
            cv2.resize(supersampled, self.size, out, interpolation=cv2.INTER_AREA)
        if self.window:
            left, top, width, height = self.window
            out[:top] = out[top + height :] = out[:, :left] = out[:, left + width :] = 0


@dataclass(slots=True, eq=False)
class Padded(Crop):
    """`crop` at `offset` (x, y) on a canvas of `size` (width, height), both in pixels.

    The border has the BGR colour `fill`. If `fill` is None, it replicates the crop's edge pixels.
    """

    crop: Resize
    offset: tuple[int, int]
    size: Size
    fill: Colour | None = None

    def get_source_frame(self) -> Frame:
        return self.crop.get_source_frame()

    def extract_into(self, out: Array) -> None:
        left, top = self.offset
        right, bottom = self.size[0] - left - self.crop.size[0], self.size[1] - top - self.crop.size[1]
        border = cv2.BORDER_REPLICATE if self.fill is None else cv2.BORDER_CONSTANT
        cv2.copyMakeBorder(self.crop.extract(), top, bottom, left, right, border, out, self.fill or BLACK)


class Planar(Crop):
    """`crop` as a float [3, height, width] array, for a graph that does not accept uint8 pixels.

    The values have type `dtype`, and are multiplied by `scale`. The channel order is RGB if `rgb`, and otherwise BGR.
    """

    __slots__ = ("_dtype", "crop", "rgb", "scale", "size")

    def __init__(self, crop: Crop, dtype: str = "float32", scale: float = 1.0, rgb: bool = False) -> None:
        self.crop = crop
        self.size = crop.size
        self.scale = scale
        self.rgb = rgb
        self._dtype = np.dtype(dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return 3, self.size[1], self.size[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def get_source_frame(self) -> Frame:
        return self.crop.get_source_frame()

    def extract_into(self, out: Array) -> None:
        planes = cv2.split(self.crop.extract())
        for target, plane in zip(out, planes[::-1] if self.rgb else planes, strict=True):
            np.multiply(plane, np.float32(self.scale), out=target, dtype=np.float32, casting="unsafe")


@dataclass(slots=True, eq=False)
class CropBatch:
    """One graph input of `shape`, filled with `requests` of equal shape. Unused slots are zero padding."""

    requests: Sequence[Crop]
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.requests[0].dtype

    def extract_into(self, out: Array) -> None:
        slots = out.reshape(-1, *self.requests[0].shape)
        sources: dict[Resize, Array] = {}
        for request, slot in zip(self.requests, slots, strict=False):
            # The scales of a pyramid share their first resize, so extract it once.
            if isinstance(request, Resize) and isinstance(request.source, Resize):
                if request.source not in sources:
                    sources[request.source] = request.source.extract()
                request = replace(request, source=sources[request.source])
            request.extract_into(slot)
        slots[len(self.requests) :] = 0

    def extract(self) -> Array:
        out = np.empty(self.shape, self.dtype)
        self.extract_into(out)
        return out


# `Inputs` is a graph's batched inputs, and `Row` is one row of them, with no batch dimension. Python numbers are
# converted to float32.
Inputs = Mapping[str, Array | CropBatch]
Row = dict[str, Array | float | tuple[float, ...] | Crop | list[Crop]]


def to_host_array(frame: FrameLike) -> Array:
    """Return `frame` as a BGR array in host memory."""
    return frame.to_bgr() if isinstance(frame, Frame) else frame


def compute_mean_colour(frame: FrameLike) -> Colour:
    """Return the mean BGR colour of `frame`, truncated to integers. For a device frame, it is an estimate."""
    mean = FrameMean(frame)
    blue, green, red = mean.estimate if to_frame(frame).is_on_device else mean.exact
    return int(blue), int(green), int(red)


def create_square_crop(
    source: FrameLike | Resize, centre: Point, side: int, size: int, fill: Colour
) -> Resize:
    """Return a request for a square crop, with its corner rounded as in the SiamDW authors' code.

    Args:
        source: A frame, or a `Resize`.
        centre: The x and y of the square's centre, in source pixels.
        side: The square's side, in source pixels.
        size: The output side, in pixels.
        fill: The BGR colour of positions outside `source`.
    """
    half_side = (side + 1) / 2
    return Resize(
        source, (round(centre[0] - half_side), round(centre[1] - half_side), side, side), (size, size), fill
    )


def create_stretched_crop(frame: FrameLike, centre: Point, steps: Point, size: int, fill: Colour) -> Warp:
    """Return a request for a square output with sub-pixel positioning, and a separate scale on each axis.

    Args:
        frame: The image to sample.
        centre: The x and y of the crop's centre, in frame pixels.
        steps: The width and height of one output pixel, in frame pixels.
        size: The output side, in pixels.
        fill: The BGR colour of positions outside `frame`.
    """
    # Supersample when downscaling: bilinear interpolation alone skips pixels, and the aliasing varies between frames.
    samples = 2 if steps[0] * steps[1] > _ALIASING_STEP**2 else 1
    step_x, step_y = steps[0] / samples, steps[1] / samples
    half_extent = (size * samples - 1) / 2
    first = centre[0] - 0.5 - step_x * half_extent, centre[1] - 0.5 - step_y * half_extent
    return Warp(frame, first, (step_x, step_y), (size, size), fill, samples)


def create_whole_frame_crop(frame: FrameLike, size: Size, filter: Filter = "linear") -> Resize:
    """Return a request for all of `frame`, resized to `size` (width and height in pixels) with `filter`."""
    return Resize(frame, (0, 0, frame.shape[1], frame.shape[0]), size, BLACK, filter)


def create_letterbox_crop(frame: FrameLike, size: Size) -> Padded:
    """Return a request for `frame`, scaled uniformly to fit `size` (width and height in pixels).

    The image is at the top left, and the padding is grey.
    """
    height, width = frame.shape[:2]
    scale = min(size[0] / width, size[1] / height)
    scaled_size = max(int(width * scale), 1), max(int(height * scale), 1)
    return Padded(create_whole_frame_crop(frame, scaled_size), (0, 0), size, _LETTERBOX_GREY)
