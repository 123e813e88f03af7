"""Single-target benchmarks: OTB, LaSOT, VOT, GOT-10k and UAV123."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgekit.arrays import Array
from edgekit.datasets.columns import Header, convert_to_xywh
from edgekit.datasets.media import Media, find_media, list_subdirectories
from edgekit.datasets.tables import Table, read_table
from edgekit.errors import EdgekitError
from edgekit.files import read_text
from edgekit.media.frames import get_natural_sort_key, require_images

_REMEDY = "Each line is one frame: x,y,w,h or the four corners of a polygon."
_ABSENCE_FILES = ("absence.label", "full_occlusion.txt", "out_of_view.txt")
_POLYGON_NAMES = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
# OTB labels only these frames of five sequences, counted from 1.
_OTB_FRAME_RANGES = {
    "david": (300, 770),
    "diving": (1, 215),
    "football1": (1, 74),
    "freeman3": (1, 460),
    "freeman4": (1, 283),
}
_UAV123_ENTRY = re.compile(r"'name'\s*,\s*'([^']+)'.*?'startFrame'\s*,\s*(\d+)\s*,\s*'endFrame'\s*,\s*(\d+)")


@dataclass(frozen=True)
class TargetLabels:
    """One target's `boxes` from the file `path`: [frames, 4] as 0-based x, y, w, h, with NaN where it is absent."""

    name: str
    media: Media
    boxes: Array
    path: Path


def read_boxes(path: Path, origin: int) -> Array:
    """Return [frames, 4] as 0-based x, y, w, h, with NaN where the target is absent.

    `origin` is the first pixel's coordinate in the rectangles of `path`. VOT's polygons always count from 0, and
    become their enclosing boxes.
    """
    table = read_table(path)
    roles: tuple[str, ...] = ("x", "y", "w", "h")
    columns = None
    if table.header and tuple(name.lower() for name in table.header) != _POLYGON_NAMES:
        header = Header(path, table.header)
        roles, columns = header.find_box()
        _require_consecutive_frames(table, header)
    rows = []
    for row in table.iterate_rows():
        values = np.array(table.parse_numbers(row, columns))
        if 0 < np.isnan(values).sum() < len(values) and "" in row.cells:
            raise table.create_error(row.line_number, "a cell of the box is empty", _REMEDY)
        if len(values) == 4:
            convert_to_xywh(values[None], roles)
            rows.append(values - (origin, origin, 0, 0))
        elif len(values) == 8:
            corners = values.reshape(4, 2)
            rows.append(np.concatenate([corners.min(0), np.ptp(corners, axis=0)]))
        else:
            raise table.create_error(
                row.line_number, f"expected 4 or 8 numbers, found {len(values)}", _REMEDY
            )
    if not rows:
        raise EdgekitError(f"{path} holds no boxes.", _REMEDY)
    return mask_absent_boxes(np.array(rows))


def mask_absent_boxes(boxes: Array) -> Array:
    """Return `boxes`, [N, 4], with NaN in place of each box that is not finite or has no area."""
    is_present = np.isfinite(boxes).all(1) & (boxes[:, 2:] > 0).all(1)
    return np.where(np.expand_dims(is_present, 1), boxes, np.nan)


def read_ground_truth(path: Path) -> TargetLabels:
    """Read the groundtruth.txt or groundtruth_rect.txt at `path`, with the frames and absence flags beside it."""
    directory = path.parent
    name = directory.resolve().name
    media = find_media(directory, path)
    # OTB and LaSOT, the layouts with an img/ directory, count pixels from 1.
    has_img_directory = bool(media.images) and media.images[0].parent == directory / "img"
    boxes = read_boxes(path, origin=int("_rect" in path.name.lower() or has_img_directory))
    first, last = _OTB_FRAME_RANGES.get(name.lower(), (1, len(media.images)))
    if len(media.images) > len(boxes) == last - first + 1:
        media = Media(media.images[first - 1 : last])
    for flags_path in (directory / file_name for file_name in _ABSENCE_FILES):
        if flags_path.exists():
            table = read_table(flags_path)
            flags = np.array([flag for row in table.iterate_rows() for flag in table.parse_numbers(row)])
            if len(flags) != len(boxes):
                raise EdgekitError(
                    f"{flags_path} has {len(flags)} flags for {len(boxes)} boxes.",
                    "Give one flag for each box.",
                )
            boxes[flags > 0] = np.nan
    return TargetLabels(name + "".join(path.suffixes[:-1]), media, boxes, path)


def read_uav123(root: Path) -> Iterator[TargetLabels]:
    """Yield each sequence in `root`. Only configSeqs.m records the frame range of a part such as `bird1_2`."""
    config_path = root / "configSeqs.m"
    frame_ranges = _UAV123_ENTRY.findall(read_text(config_path)) if config_path.exists() else []
    subsets = [
        path.name for path in list_subdirectories(root / "data_seq") if (root / "anno" / path.name).is_dir()
    ]
    for subset in subsets or [""]:
        for path in sorted((root / "anno" / subset).glob("[!.]*.txt"), key=get_natural_sort_key):
            clips = root / "data_seq" / subset
            clip_name = path.stem if (clips / path.stem).is_dir() else re.sub(r"_\d+$", "", path.stem)
            images = require_images(clips / clip_name)
            boxes = read_boxes(path, origin=1)
            for name, first, last in frame_ranges:
                if name == path.stem and int(last) - int(first) + 1 == len(boxes):
                    images = images[int(first) - 1 : int(last)]
                    break
            if len(images) != len(boxes) and clip_name != path.stem:
                raise EdgekitError(
                    f"{path} labels an unknown frame range of {clips / clip_name}.",
                    f"Put UAV123's configSeqs.m in {root}.",
                )
            yield TargetLabels(path.stem, Media(tuple(images)), boxes, path)


def _require_consecutive_frames(table: Table, header: Header) -> None:
    if (column := header.find_index("frame")) is None:
        return
    frames = [table.parse_numbers(row, [column])[0] for row in table.iterate_rows()]
    if (np.diff(frames) != 1).any():
        raise EdgekitError(
            f"The frame numbers in {table.path} are not consecutive.", "Give one row a frame, in order."
        )
