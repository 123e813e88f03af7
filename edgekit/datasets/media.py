"""The images or video that a label file describes, and the lookup of its frames by name."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import islice, product
from pathlib import Path, PureWindowsPath

import numpy as np
from PIL import Image

from edgekit.arrays import Array, BgrImage
from edgekit.errors import EdgekitError
from edgekit.media.frames import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    Source,
    create_image_source,
    find_images,
    get_natural_sort_key,
    list_files,
    open_source,
    read_image,
)
from edgekit.media.ordering import require_single_sequence

_EXIF_ORIENTATION_TAG = 274
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)


@dataclass(frozen=True)
class Media:
    """Image files in frame order, or one video file."""

    images: tuple[Path, ...] = ()
    video: Path | None = None

    @cached_property
    def source(self) -> Source:
        """All the frames."""
        return open_source(self.video) if self.video else create_image_source(self.images)

    def count_frames(self, expected_count: int) -> int:
        """Return the frame count. A video's header is an estimate, so it is trusted only if it has `expected_count`."""
        if self.video and self.source.length != expected_count:
            return sum(1 for _ in self.source)
        return self.source.length or 0

    def get_frame_size(self, frame_index: int) -> tuple[int, int]:
        """Return one frame's width and height, in pixels."""
        return self._video_size if self.video else _read_image_size(self.images[frame_index])

    @cached_property
    def _video_size(self) -> tuple[int, int]:
        height, width = next(iter(self.source)).shape[:2]
        return width, height

    def require_frame_size(self, frame_index: int, size: tuple[int, ...], label_path: Path) -> None:
        """Raise unless a frame has the width and height `size` that `label_path` states. 0 means unstated."""
        if all(size) and size != (actual := self.get_frame_size(frame_index)):
            raise EdgekitError(
                f"{label_path} labels frames of {size[0]}x{size[1]}, "
                f"but {self.video or self.images[frame_index]} is {actual[0]}x{actual[1]}.",
                "Use the frames that the labels were made on.",
            )

    def open_range(self, start: int, stop: int) -> Source:
        """Return the frames whose indices are in `[start, stop)`."""
        if not self.video:
            return create_image_source(self.images[start:stop])

        def iterate_frames() -> Iterator[BgrImage]:
            frames = islice(self.source, start, stop)
            for _ in range(start, stop):
                if (frame := next(frames, None)) is None:
                    raise EdgekitError(
                        f"{self.video} ends before its labels do, at frame {stop}.",
                        "Put the labels beside the video that they were made on.",
                    )
                yield frame

        return Source(iterate_frames, stop - start, self.source.fps)

    def read_frames(self, frame_indices: Collection[int]) -> Iterator[tuple[int, BgrImage]]:
        """Yield `(index, frame)` for each of `frame_indices`, in ascending order."""
        if not self.video:
            return ((index, read_image(self.images[index])) for index in sorted(frame_indices))
        frames = enumerate(self.open_range(0, max(frame_indices) + 1))
        return ((index, frame) for index, frame in frames if index in frame_indices)

    def find_frame_index(self, name: str, label_path: Path) -> int:
        """Return the index of the frame that `label_path` calls `name`, in any case, with or without its extension."""
        if self.video:
            return _parse_video_frame_name(self.video, name, label_path)
        indices = self.indices_by_name.get(name.lower(), [])
        if len(indices) != 1:
            problem = "matches several images" if indices else "is missing"
            raise EdgekitError(
                f"{label_path} labels {name}, which {problem}.", "Give each labelled name exactly one image."
            )
        return indices[0]

    def match_frame_numbers(self, numbers: Array, label_path: Path) -> Array:
        """Convert the 1-based frame `numbers` of `label_path` to indices, by name if the images are numbered."""
        require_single_sequence(self.images)
        if not (image_numbers := self.source.frame_numbers):
            return numbers - 1
        # If there is an image 0, it is frame 1.
        offset = int(image_numbers[0] == 0)
        indices = {number + offset: index for index, number in enumerate(image_numbers)}
        # Images that are named by timestamp, or by their number in a longer video, share no number with the labels.
        if numbers.max(initial=1) < min(indices) and numbers.max(initial=0) <= len(indices):
            return numbers - 1
        if missing := set(numbers.tolist()) - indices.keys():
            raise EdgekitError(
                f"{label_path} labels frame {min(missing):g}, whose image is missing from {self.images[0].parent}.",
                "Add that image, or number the images from 1 without gaps.",
            )
        return np.array([indices[number] for number in numbers.tolist()])

    @cached_property
    def indices_by_name(self) -> dict[str, list[int]]:
        """The images' indices by lower-case file name, and by stem."""
        indices = defaultdict(list)
        for index, image in enumerate(self.images):
            indices[image.name.lower()].append(index)
            indices[image.stem.lower()].append(index)
        return dict(indices)


def find_media(directory: Path, label_path: Path) -> Media:
    """Return the frames in `directory`: its images, or the video that is alone or has the stem of `label_path`."""
    images = find_images(directory) or list_images(directory / "images")
    videos = list_files(directory, VIDEO_SUFFIXES)
    named_videos = [video for video in videos if video.stem == label_path.stem]
    # A single image beside a video is a thumbnail.
    if images and not (named_videos or (videos and len(images) == 1)):
        return Media(tuple(images))
    if len(named_videos or videos) == 1:
        return Media(video=(named_videos or videos)[0])
    contents = f"{len(videos)} videos" if videos else "no images and no video"
    raise EdgekitError(
        f"There are {contents} in {directory}, so the frames that {label_path.name} labels are not known.",
        "Put the label file in one directory with its frames or its video, or name it after the video.",
    )


def find_named_frames(names: Sequence[str], label_path: Path, directory: Path) -> tuple[Media, list[int]]:
    """Return the images called `names`, or else the video in `directory`, and each name's frame index.

    `names` are POSIX or Windows paths with one parent, of which the longest tail that exists is used.
    """
    paths = [PureWindowsPath(name) for name in names]
    parents = [part for part in paths[0].parent.parts if part not in (paths[0].anchor, "..")]
    split = label_path.stem.rpartition("_")[2]  # instances_train2017.json labels train2017/.
    roots = (("images", split), (split,), (), ("images",), ("img1",), ("img",), ("data",))
    for start, root in product(range(len(parents) + 1), roots):
        image_directory = reduce(_join_ignoring_case, (*root, *parents[start:]), directory)
        candidates = Media(tuple(list_images(image_directory)))
        if any(path.name.lower() in candidates.indices_by_name for path in paths):
            indices = [candidates.find_frame_index(path.name, label_path) for path in paths]
            ranks = {index: rank for rank, index in enumerate(sorted(set(indices)))}
            images = tuple(candidates.images[index] for index in ranks)
            return Media(images), [ranks[index] for index in indices]
    if list_files(directory, VIDEO_SUFFIXES) and (media := find_media(directory, label_path)).video:
        return media, [media.find_frame_index(path.name, label_path) for path in paths]
    raise EdgekitError(
        f"{label_path} labels {names[0]}, which is not in {directory} or its images/ directory.",
        "Put the images there, or the video that they came from.",
    )


def list_images(directory: Path) -> list[Path]:
    """Return the images directly in `directory`, in frame order; none if it does not exist."""
    return list_files(directory, IMAGE_SUFFIXES) if directory.is_dir() else []


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories of `directory` in natural order, except those that start with . or _."""
    paths = (path for path in directory.iterdir() if path.name[0] not in "._" and path.is_dir())
    return sorted(paths, key=get_natural_sort_key)


def _join_ignoring_case(directory: Path, name: str) -> Path:
    """Return the child `name` of `directory`, in any case, as Windows would resolve it."""
    if (directory / name).exists() or not directory.is_dir():
        return directory / name
    return next((path for path in directory.iterdir() if path.name.lower() == name.lower()), directory / name)


def _parse_video_frame_name(video: Path, name: str, label_path: Path) -> int:
    """CVAT counts a video's frames from frame_000000, and Ultralytics from VIDEO_1."""
    if match := re.fullmatch(r"frame_(\d{6,})(\.\w+)?", name):
        return int(match[1])
    if match := re.fullmatch(rf"{re.escape(video.stem)}_([1-9]\d*)(\.\w+)?", name):
        return int(match[1]) - 1
    raise EdgekitError(
        f"{label_path} labels {name}, which does not identify a frame of {video.name}.",
        f"Put the images beside it, or name frames from frame_000000 or from {video.stem}_1.",
    )


def _read_image_size(path: Path) -> tuple[int, int]:
    """Return the displayed width and height, from the image's header."""
    try:
        with Image.open(path) as image:
            width, height = image.size
            # getexif() would decode a PNG that has no EXIF block.
            orientation = image.getexif().get(_EXIF_ORIENTATION_TAG) if "exif" in image.info else None
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise EdgekitError(f"{path} is damaged or is not an image.", "Replace or remove the file.") from error
    return (height, width) if orientation in _TRANSPOSED_ORIENTATIONS else (width, height)
