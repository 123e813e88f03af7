"""The common form of multi-object labels, whichever tool wrote them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from edgekit.arrays import Array
from edgekit.datasets.media import Media
from edgekit.errors import EdgekitError

NO_TRACK_ID = -1
# The columns of `Labels.rows`, which are those of MOTChallenge.
FRAME, TRACK_ID, BOX, SIZE, IS_SCORED, CLASS = 0, 1, slice(2, 6), slice(4, 6), 6, 7
# Benchmarks keep a few boxes of objects that have left the frame.
_MAX_OUTSIDE_FRACTION = 0.1
_REMEDY = "Export the labels again, with the frames that they were made on."


@dataclass(frozen=True)
class Labels:
    """`rows`, [N, 8], of frame, track id, x, y, w, h, whether the box is scored, and class.

    Frames and pixels count from 0. The class indexes `class_names`, which is empty if the files name no classes.
    `normalised` boxes are fractions of the frame size, which is read only when it is needed.
    """

    path: Path
    format: str
    media: Media
    rows: Array
    class_names: tuple[str, ...] = ()
    normalised: bool = False

    def get_rows(self, frame_index: int) -> Array:
        """Return one frame's rows, in pixels."""
        rows = self.rows[self._row_indices.get(frame_index, [])]
        if self.normalised and len(rows):
            rows[:, BOX] *= self.media.get_frame_size(frame_index) * 2
        return rows

    @cached_property
    def _row_indices(self) -> dict[int, list[int]]:
        indices = defaultdict(list)
        for row_index, frame_index in enumerate(self.rows[:, FRAME].astype(int).tolist()):
            indices[frame_index].append(row_index)
        return indices

    @property
    def frame_indices(self) -> list[int]:
        """The sorted indices of the frames that have a box."""
        return sorted(self._row_indices)


def stack_rows(rows: Sequence[Sequence[float]]) -> Array:
    """Return `rows` as an [N, 8] array."""
    return np.array(rows, float).reshape(-1, 8)


def validate_labels(labels: Labels) -> Labels:
    """Return `labels`, or raise an `EdgekitError` if they cannot belong to their frames."""
    path, rows, media = labels.path, labels.rows, labels.media
    if not np.isfinite(rows).all() or (rows[:, SIZE] < 0).any():
        raise EdgekitError(f"{path} has a box that is not finite, or has a negative size.", _REMEDY)
    if not len(rows):
        return labels
    required_count = labels.frame_indices[-1] + 1
    if required_count > (media.source.length or 0) and required_count > (
        frame_count := media.count_frames(required_count)
    ):
        raise EdgekitError(f"{path} labels {required_count} frames, but there are {frame_count}.", _REMEDY)
    tracked_rows = rows[rows[:, TRACK_ID] != NO_TRACK_ID]
    if len(np.unique(tracked_rows[:, [FRAME, TRACK_ID]], axis=0)) < len(tracked_rows):
        raise EdgekitError(f"{path} gives one identity to two boxes in a frame.", _REMEDY)
    if labels.class_names and not np.isin(rows[:, CLASS], range(len(labels.class_names))).all():
        raise EdgekitError(
            f"{path} has a class id without a name: there are only {len(labels.class_names)} class names.",
            _REMEDY,
        )
    if not labels.normalised:
        sizes = {index: media.get_frame_size(index) for index in labels.frame_indices}
        validate_pixel_boxes(rows[:, BOX], [sizes[index] for index in rows[:, FRAME].tolist()], path)
    return labels


def validate_pixel_boxes(boxes: Array, frame_sizes: Sequence[tuple[int, int]], path: Path) -> None:
    """Raise unless the [N, 4] `boxes` of `path` are pixels within `frame_sizes`: one for all, or one for each."""
    if boxes[:, 2:].max() <= 1:
        raise EdgekitError(f"The boxes in {path} look like fractions of the image.", "Give them in pixels.")
    outside_count = (boxes[:, :2] >= frame_sizes).any(1).sum()
    if outside_count > _MAX_OUTSIDE_FRACTION * len(boxes):
        raise EdgekitError(
            f"{outside_count} of the {len(boxes)} boxes in {path} are outside their frames.", _REMEDY
        )
