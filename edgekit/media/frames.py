"""Frames from a video file or an image directory."""

import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path

import cv2
import numpy as np

from edgekit.arrays import BgrImage
from edgekit.errors import EdgekitError
from edgekit.files import read_text
from edgekit.media import limits
from edgekit.media.contrast import ContrastWindow
from edgekit.media.ordering import (
    get_name_pattern,
    parse_frame_numbers,
    require_single_sequence,
    sort_numbered_files,
    split_numbers,
)
from edgekit.media.source import DEFAULT_FPS as DEFAULT_FPS
from edgekit.media.source import Source as Source

log = logging.getLogger("edgekit")

IMAGE_SUFFIXES = frozenset(
    {".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)
VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv"})
_UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {".avif", ".dng", ".exr", ".gif", ".heic", ".heif", ".jp2", ".jxl", ".tga"}
)
# Where OTB, VOT and MOTChallenge keep a sequence's frames.
_FRAME_SUBDIRECTORIES = ("img", "color", "img1")


def open_source(path: Path) -> Source:
    """Return the frames of the video file, pipe or image directory at `path`."""
    if not path.exists():
        raise EdgekitError(f"{path} does not exist.", "Name a video file or a directory of images.")
    if not path.is_dir():
        return _open_video_file(path)
    paths = require_images(path)
    require_single_sequence(paths)
    _require_supported_formats(paths)
    return create_image_source(paths, _read_seqinfo_fps(paths[0].parent))


def _open_video_file(path: Path) -> Source:
    from edgekit.media.decoding import open_video

    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise EdgekitError(f"{path} is a single image.", "Name the directory that contains all the frames.")
    if path.is_file() and path.stat().st_size == 0:
        raise EdgekitError(f"{path} is empty.", "Record or copy the video again.")
    return open_video(path)


def _require_supported_formats(paths: Sequence[Path]) -> None:
    """Raise EdgekitError if a frame of the sequence `paths` exists only in an unsupported format."""
    stems = {path.stem for path in paths}
    for path in list_files(paths[0].parent, _UNSUPPORTED_IMAGE_SUFFIXES):
        if path.stem not in stems and get_name_pattern(path) == get_name_pattern(paths[0]):
            raise EdgekitError(f"{path} is a frame in an unsupported format.", "Convert it to PNG or JPEG.")


def _read_seqinfo_fps(directory: Path) -> float | None:
    """Return `frameRate` from MOTChallenge's seqinfo.ini, in `directory` or its parent."""
    for path in (directory / "seqinfo.ini", directory.resolve().parent / "seqinfo.ini"):
        if path.is_file() and (match := re.search(r"(?im)^\W*frameRate\W+(\d+([.,]\d+)?)", read_text(path))):
            fps = float(match[1].replace(",", "."))
            return limits.require_frame_rate(fps, path) if fps else None
    return None


def create_image_source(paths: Sequence[Path], fps: float | None = None) -> Source:
    """Return a source that reads the image files `paths` in order, at `fps` frames per second."""

    def read_frames() -> Iterator[BgrImage]:
        contrast = ContrastWindow()
        return (read_image(path, contrast) for path in paths)

    return Source(read_frames, len(paths), fps, frame_numbers=parse_frame_numbers(paths))


def find_images(directory: Path) -> list[Path]:
    """Return the images in `directory`, or in its img/, color/ or img1/, in numeric order.

    A single image beside a sequence, such as a preview, is skipped with a warning. Two sequences are an error.
    """
    candidates = (*(directory / name for name in _FRAME_SUBDIRECTORIES), directory)
    groups = [paths for path in candidates if path.is_dir() and (paths := list_files(path, IMAGE_SUFFIXES))]
    paths, *other_groups = sorted(groups, key=len, reverse=True) or [[]]
    for others in other_groups:
        if len(others) > 1:
            raise EdgekitError(
                f"There are {len(paths)} images in {paths[0].parent}, and {len(others)} in {others[0].parent}.",
                "Name the subdirectory that contains the frames, or move the other images away.",
            )
        log.warning("Warning: %s is skipped, as the frames are in %s.", others[0], paths[0].parent)
    return paths


def require_images(directory: Path) -> list[Path]:
    """Return `find_images(directory)`, or raise EdgekitError if it is empty."""
    if paths := find_images(directory):
        return paths
    raise EdgekitError(
        f"There are no images in {directory}.",
        f"Name a directory of {', '.join(sorted(IMAGE_SUFFIXES))} files.",
    )


def list_files(directory: Path, suffixes: frozenset[str]) -> list[Path]:
    """Return the non-hidden files in `directory` with one of the lower-case `suffixes`, in numeric order."""
    paths = [path for path in directory.iterdir() if path.suffix.lower() in suffixes and path.name[0] != "."]
    return sort_numbered_files(paths)


def get_natural_sort_key(path: Path) -> tuple[Decimal | str, ...]:
    """Return a sort key for the name of `path` that puts 2 before 10."""
    return split_numbers(path.name)


def read_image(path: Path, contrast: ContrastWindow | None = None) -> BgrImage:
    """Return the image at `path` as BGR uint8, of shape [height, width, 3].

    `contrast` converts images of more than 8 bits. Pass the same one for every frame of a sequence.
    """
    content = path.read_bytes()
    _validate_image_header(content, path)
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)
    except cv2.error:
        image = None
    if image is None or _is_truncated_jpeg(content):
        raise EdgekitError(f"{path} is damaged or is not an image.", "Replace the file, or move it away.")
    return (contrast or ContrastWindow()).convert_to_bgr(image)


def _is_truncated_jpeg(content: bytes) -> bool:
    """JetPack's OpenCV decodes a truncated JPEG without an error. An intact one may have data after its end marker."""
    from PIL import Image

    if not content.startswith(b"\xff\xd8") or content.endswith(b"\xff\xd9"):
        return False
    try:
        Image.open(io.BytesIO(content)).load()
    except OSError:
        return True
    return False


def _validate_image_header(content: bytes, path: Path) -> None:
    """Reject an oversized image before OpenCV allocates it, and a multi-frame one, of which it reads only the first."""
    from PIL import Image

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(io.BytesIO(content))
            size = image.size
            limits.require_frame_size(*size, path)
            # The extra images of a JPEG (MPO), and the smaller pages of a TIFF, are previews.
            if image.format == "MPO" or not getattr(image, "is_animated", False):
                return
            image.seek(1)
    except Image.DecompressionBombError as error:
        raise limits.create_frame_size_error(path) from error
    except (OSError, ValueError, EOFError):
        return  # OpenCV reads some files that Pillow does not.
    if image.size == size:
        raise EdgekitError(
            f"{path} contains more than one frame.",
            f"Split it into one file per frame: convert {path.name} %06d.png",
        )
