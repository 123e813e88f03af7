"""`Frame`: one image in host or device memory, with its converted copy and its upload to the GPU."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Protocol, get_args

import numpy as np

from edgekit.arrays import Array
from edgekit.errors import EdgekitError

PixelFormat = Literal["bgr"]
_PIXEL_FORMATS = get_args(PixelFormat)


class DeviceImage(ABC):
    """Pixels in GPU memory, wrapped by the backend that can read them."""

    dtype = np.dtype(np.uint8)
    shape: tuple[int, ...]

    @abstractmethod
    def extract(self, request: Any) -> Array:
        """Extract the crop `request` on the GPU, and return it in host memory."""

    @abstractmethod
    def download(self) -> Array:
        """Return a copy of the whole image in host memory."""


class Upload(Protocol):
    """A backend's copy of parts of a frame, in memory that the GPU reads."""

    def release(self) -> None: ...


class UploadSlot:
    """Stores a frame's upload between calls. A call removes it, so two CUDA streams never use it concurrently."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._upload: Upload | None = None
        self._is_closed = False

    def take(self) -> Any:
        """Remove and return the upload. Return None if there is none, or if another call has it."""
        with self._lock:
            upload, self._upload = self._upload, None
        return upload

    def put(self, upload: Upload) -> None:
        """Store `upload`, whose copies must have completed. Release it if the slot is occupied or closed."""
        with self._lock:
            if self._upload is None and not self._is_closed:
                self._upload = upload
                return
        upload.release()

    def close(self) -> None:
        self._is_closed = True
        if (upload := self.take()) is not None:
            upload.release()


class Frame:
    """An image on the host or the device. It refers to `pixels` and does not copy them.

    Args:
        pixels: [height, width, 3], as a NumPy array, a `DeviceImage` or an array with `__cuda_array_interface__`.
        pixel_format: The layout of `pixels`.

    Attributes:
        upload_slot: Where a backend caches its upload during an `unchanged` block. None outside one.
    """

    __slots__ = ("_bgr", "pixel_format", "pixels", "upload_slot")

    def __init__(self, pixels: Any, pixel_format: PixelFormat = "bgr") -> None:
        if pixel_format not in _PIXEL_FORMATS:
            raise EdgekitError(
                f"pixel_format={pixel_format!r} is not supported.",
                f"Use one of: {', '.join(_PIXEL_FORMATS)}.",
            )
        self.pixels = pixels
        self.pixel_format = pixel_format
        self.upload_slot: UploadSlot | None = None
        self._bgr: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the BGR image: height, width, 3."""
        return self.pixels.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.pixels.dtype

    @property
    def is_on_device(self) -> bool:
        return not isinstance(self.pixels, np.ndarray)

    def to_bgr(self) -> Array:
        """Return the image as a BGR array in host memory. A device image is downloaded once."""
        if isinstance(self.pixels, np.ndarray):
            return self.pixels
        if self._bgr is None:
            self._bgr = self.pixels.download()
        return self._bgr


FrameLike = Frame | Array
"""A `Frame`, or a bare BGR array of [height, width, 3]."""

# The frames of the open `unchanged` blocks, by `id(frame.pixels)`, so that a bare array resolves to its frame.
_unchanged_frames: dict[int, Frame] = {}
_unchanged_frames_lock = threading.Lock()


def to_frame(image: FrameLike) -> Frame:
    """Return `image` as a `Frame`. Within `unchanged(image)`, that is the same frame each time."""
    if isinstance(image, Frame):
        return image
    return _unchanged_frames.get(id(image)) or Frame(image)


@contextmanager
def unchanged(frame: FrameLike) -> Iterator[None]:
    """Declare that no thread writes to `frame` in this block, so that all models share one upload to the GPU."""
    owner = to_frame(frame)
    key = id(owner.pixels)
    slot = None
    with _unchanged_frames_lock:
        if key not in _unchanged_frames:
            _unchanged_frames[key] = owner
            slot = owner.upload_slot = UploadSlot()
    try:
        yield
    finally:
        if slot is not None:
            owner.upload_slot = None
            del _unchanged_frames[key]
            slot.close()
