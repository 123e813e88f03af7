"""A tracker's calibration data as clips, each with a target to track."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from edgekit.arrays import Array, BgrImage
from edgekit.calib.calibration_set import interleave_sources, log, parse_data_paths
from edgekit.datasets.discovery import find_dataset, find_sequences
from edgekit.datasets.media import list_subdirectories
from edgekit.errors import EdgekitError
from edgekit.media.frames import VIDEO_SUFFIXES, Source, find_images, list_files, open_source

_MAX_CLIP_COUNT = 30
_MAX_STREAMED_FRAMES = 60


@dataclass(frozen=True)
class Clip:
    """`boxes` has one row for each frame if the clip is labelled, and otherwise only the initial box."""

    name: str
    frames: Source
    boxes: Array

    @property
    def is_labelled(self) -> bool:
        return len(self.boxes) > 1


def find_clips(data: Any, box: Sequence[float] | None = None, guess_boxes: bool = False) -> list[Clip]:
    """Return up to _MAX_CLIP_COUNT clips of `data`: one or more paths, or an iterable of (frames, boxes) pairs.

    `box` is the initial box of a single unlabelled clip. With `guess_boxes`, unlabelled clips get a guessed one.
    """
    paths = parse_data_paths(data)
    if paths is None:
        return [_convert_to_clip(index, pair) for index, pair in enumerate(islice(data, _MAX_CLIP_COUNT))]
    if box is not None and len(paths) > 1:
        raise _create_ambiguous_box_error(f"--data is given {len(paths)} times")
    groups = [_find_clips_at(path, box, guess_boxes) for path in paths]
    groups = [clips[:: math.ceil(len(clips) / _MAX_CLIP_COUNT)] for clips in groups]
    # Clips alternate between calibration and validation, so those of one path have to stay adjacent.
    selected_ids = set(map(id, interleave_sources(groups, _MAX_CLIP_COUNT)))
    return [clip for clips in groups for clip in clips if id(clip) in selected_ids]


def find_video_sources(root: Path) -> list[Path]:
    """Return the videos and the image directories at or below `root`."""
    if paths := list(_walk_video_sources(root)) if root.is_dir() else [root]:
        return paths
    raise EdgekitError(
        f"There are no videos or image directories in {root}.",
        "Give --data a video, a directory of frames, or a directory of those, like the deployment inputs.",
    )


def guess_target_box(frame: BgrImage) -> tuple[float, float, float, float]:
    """Return the square with the most detail that is not at an edge of `frame`, as x, y, w, h in pixels."""
    grid_size = 30
    box_cells = 5
    thumbnail = cv2.resize(frame, (8 * grid_size, 8 * grid_size), interpolation=cv2.INTER_AREA)
    edges = np.abs(cv2.Laplacian(cv2.cvtColor(thumbnail, cv2.COLOR_BGR2GRAY), cv2.CV_32F))
    detail = cv2.resize(edges, (grid_size, grid_size), interpolation=cv2.INTER_AREA)
    interior = cv2.blur(detail, (box_cells, box_cells))[box_cells:-box_cells, box_cells:-box_cells]
    row, column = np.unravel_index(interior.argmax(), interior.shape)
    height, width = frame.shape[:2]
    size = min(height, width) * box_cells / grid_size
    centre_x = (int(column) + box_cells + 0.5) * width / grid_size
    centre_y = (int(row) + box_cells + 0.5) * height / grid_size
    return centre_x - size / 2, centre_y - size / 2, size, size


def _find_clips_at(root: Path, box: Sequence[float] | None, guess_boxes: bool) -> list[Clip]:
    """Return the labelled sequences at `root`, or else its videos and image directories."""
    if box is None:
        # Boxes with no identities define no target, which is an error unless one may be guessed.
        sequences = find_dataset(root, True).sequences if guess_boxes else find_sequences(root, True)
        if sequences:
            return [Clip(sequence.name, sequence.frames, sequence.boxes) for sequence in sequences]
    paths = find_video_sources(root)
    if box is not None and len(paths) > 1:
        raise _create_ambiguous_box_error(f"{root} contains {len(paths)}")
    if box is None and not guess_boxes:
        raise EdgekitError(
            f"There are no labels in {root}, so the target is unknown.",
            "Give its first box with --box, or add --guess-boxes to track the most detailed patch of each clip.",
        )
    log.info("Tracking %s in %d unlabelled clips.", "--box" if box else "a guessed box", len(paths))
    sources = {path: open_source(path) for path in paths}
    return [
        Clip(path.name, source, np.array([box or guess_target_box(next(iter(source)))], float))
        for path, source in sources.items()
    ]


def _create_ambiguous_box_error(detail: str) -> EdgekitError:
    return EdgekitError(
        f"--box describes one clip, but {detail}.",
        "Omit it, and put a groundtruth.txt with the first box beside each clip's frames or add --guess-boxes.",
    )


def _convert_to_clip(index: int, pair: Any) -> Clip:
    try:
        frames, boxes = pair
        # An iterator can be read only once, so its first frames are copied.
        if not hasattr(frames, "__len__"):
            frames = [frame.copy() for frame in islice(frames, _MAX_STREAMED_FRAMES)]
        rows = np.array([guess_target_box(frames[0])] if boxes is None else boxes, float).reshape(-1, 4)
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise EdgekitError(
            f"Item {index} of the data is not a clip.",
            "Give (frames, boxes) pairs, where boxes is the first box, one box for each frame, or None.",
        ) from error
    length = len(frames) if len(rows) == 1 else min(len(frames), len(rows))
    return Clip(f"clip {index}", Source(lambda: islice(frames, length), length), rows[:length])


def _walk_video_sources(directory: Path, depth: int = 2) -> Iterator[Path]:
    yield from list_files(directory, VIDEO_SUFFIXES)
    images = find_images(directory)
    # A single image is a thumbnail, not a clip.
    if len(images) > 1:
        yield directory
    if depth:
        for child in list_subdirectories(directory):
            if not images or child != images[0].parent:
                yield from _walk_video_sources(child, depth - 1)
