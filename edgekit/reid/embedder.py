"""Re-identification: unit-length embeddings of the people in a frame."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from edgekit.arrays import Array
from edgekit.backends.input_checks import as_boxes, as_frame, compute_pixel_bounds, require_frame
from edgekit.backends.model import Model
from edgekit.backends.protocol import Backend
from edgekit.bundle.settings import ReidSettings
from edgekit.crops import BLACK, Crop, Rect, Resize, create_whole_frame_crop
from edgekit.errors import EdgekitError
from edgekit.frame import FrameLike

EMBEDDING_SIZE = 512


class Embedder(Model):
    """A re-ID model. It is thread-safe. Frames and crops are BGR uint8, [height, width, 3]."""

    __slots__ = ("_settings",)

    def __init__(self, backend: Backend, settings: ReidSettings) -> None:
        super().__init__(backend)
        self._settings = settings

    @property
    def settings(self) -> ReidSettings:
        return self._settings

    def warm_up(self) -> None:
        for power in range(self.backend.get_max_batch_size("embed").bit_length()):
            self.embed_crops([np.zeros((1, 1, 3), np.uint8)] * 2**power)

    def embed(self, frame: FrameLike, boxes: ArrayLike) -> Array:
        """Return [N, 512] embeddings of `boxes`, [N, 4] as x, y, w, h in pixels. Each is clipped to `frame`."""
        return self.embed_frames([(frame, boxes)])[0]

    def embed_frames(self, scenes: Iterable[tuple[FrameLike, ArrayLike]]) -> list[Array]:
        """Return the result of `embed` for each `(frame, boxes)` in `scenes`, batched across the frames."""
        self._batcher.stage_timer.start()
        settings = self._settings
        requests: list[Crop] = []
        frame_slices = []
        for frame, boxes in scenes:
            frame = as_frame(frame, self.backend)
            rects = compute_visible_rects(frame, boxes)
            frame_slices.append(slice(len(requests), len(requests) + len(rects)))
            requests += [Resize(frame, rect, settings.size, BLACK, settings.filter) for rect in rects]
        embeddings = self._embed_requests(requests)
        return [embeddings[frame_slice] for frame_slice in frame_slices]

    def embed_crops(self, crops: Sequence[FrameLike]) -> Array:
        """Return [N, 512] embeddings of N `crops`, each an image of one person, of any size."""
        self._batcher.stage_timer.start()
        frames = [as_frame(crop, self.backend) for crop in crops]
        return self._embed_requests(
            [create_whole_frame_crop(frame, self._settings.size, self._settings.filter) for frame in frames]
        )

    def _embed_requests(self, requests: Sequence[Crop]) -> Array:
        self._batcher.require_open()
        if requests:
            embeddings = self._batcher.run_rows("embed", [{"crops": crop} for crop in requests])["embeddings"]
        else:
            embeddings = np.empty((0, EMBEDDING_SIZE), np.float32)
        if not np.isfinite(embeddings).all():
            raise EdgekitError("The network's output overflowed.", "Export the model with --precision fp32.")
        self._batcher.stage_timer.finish("crop")
        return embeddings


def compute_visible_rects(frame: FrameLike, boxes: ArrayLike) -> list[Rect]:
    """Return each of `boxes`, [N, 4], rounded to integer pixels and clipped to `frame`."""
    require_frame(frame)
    values = as_boxes(boxes)
    bounds, visible = compute_pixel_bounds(values, frame)
    if not visible.all():
        index = int(visible.argmin())
        raise EdgekitError(
            f"Box {index}, {values[index].tolist()}, covers no pixel of the {frame.shape[1]}x{frame.shape[0]} frame.",
            "Pass boxes as x, y, width, height, and omit those that are entirely outside the frame.",
        )
    return [(left, top, right - left, bottom - top) for left, top, right, bottom in bounds.tolist()]


def extract_crops(frame: Array, boxes: ArrayLike) -> list[Array]:
    """Return a view of `frame` for each of `boxes`, [N, 4] as x, y, w, h."""
    return [frame[top : top + h, left : left + w] for left, top, w, h in compute_visible_rects(frame, boxes)]


def resize_crop_into(destination: Array, crop: FrameLike, settings: ReidSettings) -> None:
    """Resize `crop` into `destination`, with the size and filter of `settings`."""
    create_whole_frame_crop(crop, settings.size, settings.filter).extract_into(destination)
