"""A data set's labels as single-target sequences and still images."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from edgekit.arrays import Array, Box
from edgekit.datasets.labels import BOX, FRAME, IS_SCORED, NO_TRACK_ID, SIZE, TRACK_ID, Labels
from edgekit.datasets.media import Media
from edgekit.media.frames import Source


@dataclass(frozen=True)
class LabelledSequence:
    """One target's `frames`, from the first that shows it, and `boxes`: [frames, 4] as 0-based x, y, w, h.

    The frames are the files `images`, or those of `video` from the index `first_frame`. A box of NaN means that
    the target is absent or, if the labels are `sparse`, that the frame was not labelled.
    """

    name: str
    frames: Source
    boxes: Array
    images: tuple[Path, ...] = ()
    video: Path | None = None
    first_frame: int = 0
    sparse: bool = False


@dataclass(frozen=True)
class Still:
    """The `boxes` that belong to no track, in the frame of `media` at `frame_index`."""

    media: Media
    frame_index: int
    boxes: tuple[Box, ...]


@dataclass
class Dataset:
    """Benchmarks' `single_targets`, multi-object `labels`, and the `unlabelled` images and videos."""

    single_targets: list[LabelledSequence] = field(default_factory=list)
    labels: list[Labels] = field(default_factory=list)
    unlabelled: list[Path] = field(default_factory=list)

    @cached_property
    def sequences(self) -> list[LabelledSequence]:
        """One sequence for each benchmark target, and for each track id that is in two or more frames."""
        return self.single_targets + [track for labels in self.labels for track in _iterate_tracks(labels)]

    def iterate_stills(self) -> Iterator[Still]:
        """Yield each frame that has boxes outside any track."""
        for labels in self.labels:
            track_ids = _find_track_ids(labels)
            for index in labels.frame_indices:
                rows = _select_scored_rows(labels.get_rows(index))
                if boxes := [Box(*row[BOX].tolist()) for row in rows if row[TRACK_ID] not in track_ids]:
                    yield Still(labels.media, index, tuple(boxes))

    def __str__(self) -> str:
        clips = {sequence.video or sequence.images[0].parent for sequence in self.sequences}
        tracked_count = _count_boxes(self.sequences)
        total_count = _count_boxes(self.single_targets)
        total_count += sum(len(_select_scored_rows(labels.rows)) for labels in self.labels)
        empty_count = sum(
            max(len(labels.media.images) - len(labels.frame_indices), 0) for labels in self.labels
        )
        clips_text, objects_text = (
            _format_count(len(clips), "clip"),
            _format_count(len(self.sequences), "object"),
        )
        parts = [f"{clips_text}, {objects_text}, {tracked_count} boxes"]
        if total_count > tracked_count:
            parts.append(f"{total_count - tracked_count} boxes in no track")
        if empty_count:
            parts.append(f"{empty_count} images with no box")
        if self.unlabelled:
            parts.append(f"{len(self.unlabelled)} images or videos with no labels")
        formats = ", ".join(dict.fromkeys(labels.format for labels in self.labels))
        return "; ".join(parts) + (f" ({formats})" if formats else "")


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _count_boxes(sequences: list[LabelledSequence]) -> int:
    return sum(int((sequence.boxes[:, 2] > 0).sum()) for sequence in sequences)


def _select_scored_rows(rows: Array) -> Array:
    return rows[(rows[:, IS_SCORED] != 0) & (rows[:, SIZE] > 0).all(1)]


def _find_track_ids(labels: Labels) -> set[int]:
    track_ids, counts = np.unique(
        _select_scored_rows(labels.rows)[:, TRACK_ID].astype(int), return_counts=True
    )
    return set(track_ids[counts > 1].tolist()) - {NO_TRACK_ID}


def _iterate_tracks(labels: Labels) -> Iterator[LabelledSequence]:
    """Yield each track from its first box to its last. It is sparse if most of its boxes follow a gap."""
    media = labels.media
    scored_rows = _select_scored_rows(labels.rows)
    for track_id in sorted(_find_track_ids(labels)):
        rows = scored_rows[scored_rows[:, TRACK_ID] == track_id]
        indices = rows[:, FRAME].astype(int)
        start, stop = int(indices.min()), int(indices.max()) + 1
        boxes = np.full((stop - start, 4), np.nan)
        boxes[indices - start] = rows[:, BOX] * (media.get_frame_size(start) * 2 if labels.normalised else 1)
        name = f"{_get_clip_name(media)}.{track_id}"
        sparse = bool(np.median(np.diff(np.sort(indices))) > 1)
        frames = media.open_range(start, stop)
        yield LabelledSequence(name, frames, boxes, media.images[start:stop], media.video, start, sparse)


def _get_clip_name(media: Media) -> str:
    if media.video:
        return media.video.stem
    directory = media.images[0].parent.resolve()
    return (directory.parent if directory.name in ("images", "img", "img1") else directory).name
