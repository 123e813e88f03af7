"""Finding a tracker's training data, and splitting off a validation set."""

import hashlib
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2

from edgekit.datasets.dataset import LabelledSequence, Still
from edgekit.datasets.discovery import find_dataset
from edgekit.datasets.media import Media
from edgekit.errors import EdgekitError
from edgekit.export.training.stills import Photo
from edgekit.media.frames import IMAGE_SUFFIXES, get_natural_sort_key

_VALIDATION_INTERVAL = 5
_SHORTEST_CLIP_TO_CUT = 8
_JPEG_QUALITY = 95


@dataclass(frozen=True)
class TrackingData:
    clips: list[LabelledSequence]
    photos: list[Photo]

    @property
    def files(self) -> list[Path]:
        return [*(path for clip in self.clips for path in clip.images), *(p.path for p in self.photos)]

    def __str__(self) -> str:
        parts = []
        if self.clips:
            parts.append(f"{len(self.clips)} clips ({sum(len(clip.images) for clip in self.clips)} frames)")
        if self.photos:
            parts.append(f"{len(self.photos)} still images")
        return " and ".join(parts)


def find_tracking_data(roots: Iterable[Path], guess_boxes: bool = False) -> TrackingData:
    """Each track as a clip, and each image with other boxes as a still. `guess_boxes` adds those with none."""
    clips: dict[tuple[Path, str], LabelledSequence] = {}
    photos: dict[Path, Photo] = {}
    for root in roots:
        dataset = find_dataset(root)
        stills = list(dataset.iterate_stills())
        _extract_frames(dataset.sequences, stills)
        sequences = [_with_images(sequence) for sequence in dataset.sequences]
        boxed = {photo.path: photo for photo in map(_create_photo, stills)}
        images = [path for labels in dataset.labels for path in labels.media.images]
        images += [path for path in dataset.unlabelled if path.suffix.lower() in IMAGE_SUFFIXES]
        in_clips = {path for clip in sequences for path in clip.images}
        if guess_boxes:
            boxed = {path: Photo(path) for path in images if path not in in_clips} | boxed
        if not (sequences or boxed):
            raise _create_no_labels_error(root, has_images=bool(images))
        clips |= {(_get_video_directory(clip), clip.name): clip for clip in sequences}
        photos |= {path.resolve(): photo for path, photo in boxed.items()}
    return TrackingData(list(clips.values()), list(photos.values()))


def _create_no_labels_error(root: Path, has_images: bool) -> EdgekitError:
    remedy = "Name the directory that holds both frames and labels, or label a video with `edgekit label`."
    if has_images:
        remedy += " If each image shows one object in its middle, add --guess-boxes."
    return EdgekitError(f"There is no labelled clip and no box on any image in {root}.", remedy)


def _create_photo(still: Still) -> Photo:
    media = still.media
    path = _get_frame_path(media.video, still.frame_index) if media.video else media.images[still.frame_index]
    width, height = media.get_frame_size(still.frame_index)
    for box in still.boxes:
        if not (-box.w < box.x < width and -box.h < box.y < height):
            raise EdgekitError(
                f"The box {list(box)} lies outside {media.video or path} ({width}x{height}).",
                "Use the images that the labels were made on, with boxes in their pixels.",
            )
    return Photo(path, still.boxes)


def _with_images(sequence: LabelledSequence) -> LabelledSequence:
    if not (video := sequence.video):
        return sequence
    return replace(
        sequence, images=tuple(_get_frame_path(video, frame) for frame in _get_frame_indices(sequence))
    )


def _get_frame_indices(sequence: LabelledSequence) -> Collection[int]:
    return range(sequence.first_frame, sequence.first_frame + len(sequence.boxes))


def _extract_frames(sequences: list[LabelledSequence], stills: list[Still]) -> None:
    """Training reads frames in any order, so the labelled ones of each video are first saved as images."""
    frame_indices: dict[Path | None, set[int]] = {}
    for sequence in sequences:
        frame_indices.setdefault(sequence.video, set()).update(_get_frame_indices(sequence))
    for still in stills:
        frame_indices.setdefault(still.media.video, set()).add(still.frame_index)
    for video in filter(None, frame_indices):
        _get_frame_path(video, 0).parent.mkdir(exist_ok=True)
        for index, frame in Media(video=video).read_frames(frame_indices[video]):
            _, content = cv2.imencode(".jpg", frame, (cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY))
            _get_frame_path(video, index).write_bytes(content.tobytes())


def _get_frame_path(video: Path, frame: int) -> Path:
    digest = hashlib.sha256(os.fsencode(video.resolve()) + b"%d" % video.stat().st_mtime_ns).hexdigest()
    return Path(_get_temporary_directory().name, f"{video.stem}-{digest[:8]}", f"{frame:06}.jpg")


@cache
def _get_temporary_directory() -> TemporaryDirectory[str]:
    """Return a directory that is removed when the process exits."""
    return TemporaryDirectory(prefix="edgekit-frames-")


def split_validation(data: TrackingData) -> tuple[TrackingData, TrackingData]:
    """Return (training, validation). Validation is every fifth video, the end of a single one, or every fifth still."""
    videos = list(dict.fromkeys(map(_get_video_directory, data.clips)))
    if len(videos) > 1:
        validation_videos = set(videos[::-_VALIDATION_INTERVAL])
        training = [clip for clip in data.clips if _get_video_directory(clip) not in validation_videos]
        held_out = [clip for clip in data.clips if _get_video_directory(clip) in validation_videos]
        photos = [photo for photo in data.photos if photo.path.parent.resolve() not in validation_videos]
        return TrackingData(training, photos), TrackingData(held_out, [])
    frames = sorted({path for clip in data.clips for path in clip.images}, key=get_natural_sort_key)
    if len(frames) >= _SHORTEST_CLIP_TO_CUT:
        late = set(frames[-len(frames) // 4 :])
        training = [part for clip in data.clips if (part := _select_frames(clip, late, inside=False))]
        held_out = [part for clip in data.clips if (part := _select_frames(clip, late, inside=True))]
        if training and held_out:
            photos = [photo for photo in data.photos if photo.path not in late]
            return TrackingData(training, photos), TrackingData(held_out, [])
    if len(data.photos) > 1:
        validation_set = data.photos[::-_VALIDATION_INTERVAL]
        return TrackingData(
            data.clips, sorted(set(data.photos) - set(validation_set), key=str)
        ), TrackingData([], validation_set)
    raise EdgekitError(
        "There is too little data to split off a validation set.",
        f"Give two clips, one of {_SHORTEST_CLIP_TO_CUT} frames or more, or two images; or add --val PATH.",
    )


def _get_video_directory(clip: LabelledSequence) -> Path:
    """Clips of several targets, or of several stretches, may share one directory of frames."""
    return clip.images[0].parent.resolve()


def _select_frames(clip: LabelledSequence, frames: set[Path], inside: bool) -> LabelledSequence | None:
    selected = [index for index, path in enumerate(clip.images) if (path in frames) == inside]
    if not (clip.boxes[selected, 2] > 0).any():
        return None
    return replace(clip, boxes=clip.boxes[selected], images=tuple(clip.images[index] for index in selected))
