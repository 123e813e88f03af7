"""YOLO labels: one text file of normalised boxes for each image."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from edgekit.arrays import Array
from edgekit.datasets.classes import read_class_names
from edgekit.datasets.columns import Header, convert_to_xywh
from edgekit.datasets.labels import (
    BOX,
    FRAME,
    NO_TRACK_ID,
    TRACK_ID,
    Labels,
    stack_rows,
    validate_labels,
)
from edgekit.datasets.media import Media, find_media, list_images
from edgekit.datasets.tables import read_table
from edgekit.errors import EdgekitError
from edgekit.files import read_text
from edgekit.media.frames import list_files

_REMEDY = "Each line is: class, centre x, centre y, width, height as fractions of the image, and optionally a track id."
# Tools leave boxes slightly outside the image. Pixel coordinates would far exceed this.
_MAX_COORDINATE = 1.5
_NAME_FILE = re.compile(r"(classes|labels)\.txt|.*\.(names|labels|ya?ml)", re.IGNORECASE)
_CVAT_DIRECTORY = re.compile(r"obj_.+_data")
# Files without boxes that tools write beside their labels.
AUXILIARY_FILE = re.compile(
    r"(classes|labels|train|val|valid|test)\.txt|(captions|person_keypoints|image_info)_.*", re.IGNORECASE
)
_FIRST_ROW = re.compile(rb"\W*\d+(\s+[01]\.\d+){4}")


def find_yolo_labels(directory: Path) -> Iterator[Labels]:
    """Yield the labels beside the images of `directory`, in its labels/ tree, or in CVAT's obj_SUBSET_data/."""
    stems = {image.stem.lower() for image in list_images(directory)}
    paths = _list_label_files(directory)
    if any(path.stem.lower() in stems for path in paths):
        label_paths = [path for path in paths if path.stem.lower() in stems or is_yolo_file(path)]
        yield read_yolo(label_paths, Media(tuple(list_images(directory))), directory)
    elif paths and _CVAT_DIRECTORY.fullmatch(directory.name):
        yield read_yolo(paths, find_media(directory.parent, directory), directory)
    elif (root := directory / "labels").is_dir():
        for child in (root, *sorted(path for path in root.rglob("*") if path.is_dir())):
            image_directory = directory / "images" / child.relative_to(root)
            if paths := _list_label_files(child):
                media = find_media(image_directory if image_directory.is_dir() else directory, child)
                yield read_yolo(paths, media, directory)


def is_yolo_file(path: Path) -> bool:
    """Return whether `path` is a text file that starts with a class id and a normalised box."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".txt" and _FIRST_ROW.match(file.read(256)) is not None


def read_yolo(paths: Sequence[Path], media: Media, directory: Path) -> Labels:
    """Read the label files `paths` for `media`, with the class names beside them, in `directory` or above it."""
    rows = np.concatenate([_read_rows(path, media.find_frame_index(path.stem, path)) for path in paths])
    if not _has_track_ids(rows, media):
        rows[:, TRACK_ID] = NO_TRACK_ID
    export_roots = [path.parent for path in directory.parents if _CVAT_DIRECTORY.fullmatch(path.name)]
    name_directories = (paths[0].parent, directory, directory / "..", *export_roots)
    class_names = next(filter(None, map(_find_class_names, name_directories)), ())
    return validate_labels(Labels(paths[0].parent, "YOLO", media, rows, class_names, normalised=True))


def _list_label_files(directory: Path) -> list[Path]:
    return [
        path for path in list_files(directory, frozenset({".txt"})) if not AUXILIARY_FILE.fullmatch(path.name)
    ]


def _read_rows(path: Path, frame_index: int) -> Array:
    table = read_table(path)
    header = Header(path, table.header or ("class", "cx", "cy", "w", "h", "id"))
    roles, columns = header.find_box()
    if (class_column := header.find_index("class")) is None:
        raise header.create_error("names no class", _REMEDY)
    id_column = header.find_track_id_index()
    rows = []
    for row in table.iterate_rows():
        if not table.header and len(row.cells) not in (5, 6):
            raise table.create_error(
                row.line_number, f"expected 5 or 6 numbers, found {len(row.cells)}", _REMEDY
            )
        class_id, *box = table.parse_numbers(row, [class_column, *columns])
        if not class_id.is_integer() or class_id < 0 or max(map(abs, box)) > _MAX_COORDINATE:
            raise table.create_error(row.line_number, "this is not a class id and a normalised box", _REMEDY)
        track_id: float = NO_TRACK_ID
        if id_column is not None and id_column < len(row.cells):
            (track_id,) = table.parse_numbers(row, [id_column])
        rows.append((frame_index, track_id, *box, 1, class_id))
    if not rows and not table.header and re.search(r"(?m)^\s*[^#\s]", table.text):
        raise EdgekitError(f"{path} has text in place of YOLO's numbers.", _REMEDY)
    stacked_rows = stack_rows(rows)
    # In this format, plain x and y are the centre.
    convert_to_xywh(stacked_rows[:, BOX], ("cx",) if roles == ("x", "y", "w", "h") else roles)
    return stacked_rows


def _has_track_ids(rows: Array, media: Media) -> bool:
    """The sixth column may hold scores instead, even if they are all 1. The frames of a track have one size."""
    track_ids = rows[:, TRACK_ID]
    if (track_ids < 0).all() or (track_ids % 1).any():
        return False
    if len(np.unique(rows[:, [FRAME, TRACK_ID]], axis=0)) < len(rows):
        return False
    return len({media.get_frame_size(index) for index in set(rows[:, FRAME].astype(int))}) == 1


def _find_class_names(directory: Path) -> tuple[str, ...]:
    """Return the class names that the files in `directory` list, if any. Files that disagree are an error."""
    paths = (
        path for path in sorted(directory.glob("[!.]*")) if _NAME_FILE.fullmatch(path.name) and path.is_file()
    )
    path_by_names = {names: path for path in paths if (names := _read_names(path))}
    if len(path_by_names) > 1:
        first, second, *_ = path_by_names.values()
        raise EdgekitError(
            f"{first} and {second.name} list different classes.", "Move away the one that is unused."
        )
    return next(iter(path_by_names), ())


def _read_names(path: Path) -> tuple[str, ...]:
    if path.suffix.lower() not in (".yaml", ".yml"):
        return read_class_names(path)
    if not re.search(rb"""\bnames["']? *:""", path.read_bytes()):
        return ()
    import yaml

    try:
        names = yaml.load(read_text(path), yaml.BaseLoader).get("names", [])
        return tuple(
            str(names[str(index) if isinstance(names, dict) else index]) for index in range(len(names))
        )
    except (yaml.YAMLError, AttributeError, KeyError) as error:
        raise EdgekitError(
            f"The class names in {path} cannot be read: {error}.", "List them under `names`, numbered from 0."
        ) from error
