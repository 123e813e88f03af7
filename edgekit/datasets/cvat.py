"""CVAT's XML: for video, which has tracks, or for images."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from edgekit.arrays import Array
from edgekit.datasets.labels import NO_TRACK_ID, Labels, stack_rows, validate_labels
from edgekit.datasets.media import Media, find_media, find_named_frames
from edgekit.errors import EdgekitError
from edgekit.media.ordering import require_single_sequence

_SIDES = ("width", "height")


def read_cvat(path: Path, directory: Path) -> list[Labels]:
    """Read the XML at `path` for the frames in `directory`. Each directory of images gives one result."""
    try:
        root = ElementTree.parse(path).getroot()
        shapes = (*root.findall("track/*"), *root.findall("image/*"))
        if other_tags := {shape.tag for shape in shapes} - {"box", "tag", "attribute"}:
            raise ValueError(f"it has a <{min(other_tags)}>")
        if any(float(shape.get("rotation", 0)) for shape in shapes):
            raise ValueError("it has a rotated box")
        if len({track.get("task_id") for track in root.findall("track")}) > 1:
            raise ValueError("it holds several tasks")
        names = tuple(sorted({element.get("label", "") for element in root.iterfind(".//*[@label]")} | {""}))
        read_clips = _read_images if root.findall("image") else _read_tracks
        clips = list(read_clips(root, names, path, directory))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise EdgekitError(
            f"{path} is not CVAT's XML of boxes: {error}.",
            "Export one task as `CVAT for video 1.1`, with rectangles.",
        ) from error
    return [validate_labels(Labels(path, "CVAT", media, rows, names)) for media, rows in clips]


def _parse_box(box: Element) -> Array:
    left, top, right, bottom = (float(box.attrib[name]) for name in ("xtl", "ytl", "xbr", "ybr"))
    return np.array([left, top, right - left, bottom - top])


def _read_images(
    root: Element, class_names: tuple[str, ...], path: Path, directory: Path
) -> Iterator[tuple[Media, Array]]:
    clips = defaultdict(list)
    for image in root.findall("image"):
        clips[PureWindowsPath(image.attrib["name"]).parent].append(image)
    for images in clips.values():
        media, frame_indices = find_named_frames([image.attrib["name"] for image in images], path, directory)
        rows = []
        for index, image in zip(frame_indices, images, strict=True):
            media.require_frame_size(index, tuple(int(image.get(side, 0)) for side in _SIDES), path)
            for box in image.findall("box"):
                rows.append(
                    (index, NO_TRACK_ID, *_parse_box(box), 1, class_names.index(box.get("label", "")))
                )
        yield media, stack_rows(rows)


def _read_tracks(
    root: Element, class_names: tuple[str, ...], path: Path, directory: Path
) -> Iterator[tuple[Media, Array]]:
    """Boxes are interpolated linearly between a track's key frames, unless either is marked as outside."""
    media = find_media(directory, path)
    require_single_sequence(media.images)
    size = tuple(int(root.findtext(f"meta//original_size/{side}", "0")) for side in _SIDES)
    media.require_frame_size(0, size, path)
    # CVAT names exported images by their frame number in the video, and a task may have only some of them.
    matches = [re.fullmatch(r"frame_(\d{6,})", image.stem) for image in media.images]
    indices = {int(match[1]): index for index, match in enumerate(matches) if match}

    def get_frame_index(box: Element) -> int:
        number = int(box.attrib["frame"])
        if number < 0 or (indices and number not in indices):
            raise ValueError(f"it labels frame {number}, which is missing")
        return indices.get(number, number)

    rows = []
    for track in root.findall("track"):
        class_id = class_names.index(track.get("label", ""))
        key_boxes = sorted(track.findall("box"), key=lambda box: int(box.attrib["frame"]))
        for box, next_box in pairwise([*key_boxes, None]):
            if box is None or box.get("outside") == "1":
                continue
            start = get_frame_index(box)
            boxes = [_parse_box(box)]
            if next_box is not None and next_box.get("outside") != "1":
                count = min(get_frame_index(next_box) - start, media.source.length or 1)
                boxes = list(np.linspace(boxes[0], _parse_box(next_box), max(count, 1), endpoint=False))
            for index, coordinates in enumerate(boxes, start):
                rows.append((index, int(track.attrib["id"]), *coordinates, 1, class_id))
    yield media, stack_rows(rows)
