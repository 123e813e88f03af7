"""Resumable labelling of one video into an OTB-style directory."""

import hashlib
import io
import json
import zipfile
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Protocol

import cv2
import numpy as np

from edgekit.arrays import Array, BgrImage, Box
from edgekit.backends.input_checks import validate_visible_box
from edgekit.errors import EdgekitError
from edgekit.files import read_text, require_writable, write_atomically
from edgekit.media.frames import open_source, read_image
from edgekit.media.source import DEFAULT_FPS
from edgekit.media.video import BoxAnnotation, VideoWriter, draw_annotations
from edgekit.progress import Progress, ignore_progress

DEFAULT_MODEL = "facebook/sam2.1-hiera-tiny"
MAX_OBJECT_COUNT = 32
_JOB, _SOURCE, _CHECKPOINT, _PREVIEW = ".job", ".source", ".checkpoint", "preview.mp4"
_CHECKPOINT_SECONDS = 20
_JPEG_QUALITY = 95


class Labeller(Protocol):
    def update(self, index: int, frame: BgrImage) -> Array: ...

    def get_state(self) -> bytes: ...

    def restore(self, state: bytes) -> None: ...


@dataclass(frozen=True)
class LabellingResult:
    """`boxes` is [frames, objects, 4], with NaN where an object is absent."""

    directory: Path
    preview: Path
    boxes: Array
    resumed_at: int


def label_video(
    video: Path,
    boxes: Sequence[Sequence[float]],
    output: Path,
    load: Callable[[list[Box]], Labeller],
    *,
    model: str = DEFAULT_MODEL,
    start: int = 0,
    stride: int = 1,
    frames: int | None = None,
    force: bool = False,
    stopped: Callable[[], object] = bool,
    progress: Progress = ignore_progress,
) -> LabellingResult:
    """Track `boxes` through `video`, and write the frames and labels to a subdirectory of `output`.

    Args:
        video: A video file or an image directory.
        boxes: Each object's x, y, w, h in frame `start`, in 0-based pixels.
        output: The parent of the directory that is written.
        load: Creates the labeller for the given boxes.
        model: The labeller's name, which is recorded.
        start: The index of the first frame to label.
        stride: The interval between labelled frames.
        frames: The maximum number of labelled frames.
        force: Replace this source's labels instead of resuming them.
        stopped: Polled after each frame; a true result ends the run.
        progress: Receives the number of labelled frames.
    """
    if not 0 < len(boxes) <= MAX_OBJECT_COUNT:
        raise EdgekitError(
            f"There are {len(boxes)} boxes.", f"Give --box X,Y,W,H 1 to {MAX_OBJECT_COUNT} times."
        )
    source = open_source(video)
    first_frame = next(islice(source, start, None), None)
    if first_frame is None:
        raise EdgekitError(f"{video} has no frame {start}.", "Give a --start within it, counted from 0.")
    targets = [validate_visible_box(box, first_frame) for box in boxes]
    directory = output / video.resolve().stem
    job = {
        "first frame": hashlib.sha256(first_frame.tobytes()).hexdigest(),
        "boxes": targets,
        "stride": stride,
        "model": model,
    }
    source_digest = hashlib.sha256(bytes(video.resolve()) + next(iter(source)).tobytes()).hexdigest()
    _validate_directory(directory, video, json.dumps(job), source_digest, force)

    rows, state = ([], b"") if force or not _list_label_files(directory) else _read_checkpoint(directory)
    resumed_at = len(rows)
    total = None if source.length is None else len(range(start, source.length, stride))
    total = min(filter(None, (total, frames)), default=None)
    labeller = None
    save_time = monotonic()
    try:
        for index, frame in islice(enumerate(islice(source, start, None, stride)), resumed_at, frames):
            if labeller is None:
                labeller = load(targets)
                if rows:
                    labeller.restore(state)
            progress("Labelling", index, total)
            frame_boxes = labeller.update(index, frame)
            if not rows:
                # Earlier labels are deleted only once the model has loaded and run.
                _start_job(directory, json.dumps(job), source_digest)
            jpeg = cv2.imencode(".jpg", frame, (cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY))[1]
            write_atomically(_get_image_path(directory, index), jpeg.tobytes())
            state = labeller.get_state()
            rows.append(frame_boxes if index else np.array(targets))
            progress("Labelling", index + 1, total)
            if stopped():
                break
            if monotonic() - save_time > _CHECKPOINT_SECONDS:
                _save_progress(directory, rows, state)
                save_time = monotonic()
    finally:
        if rows:
            _save_progress(directory, rows, state)
    readme = (
        f"Model-labelled by {model}, from frame {start} of {video.name} with a stride of {stride}.\n"
        "Only the first frame's boxes were given. Watch preview.mp4 before relying on the rest.\n"
    )
    write_atomically(directory / "README.md", readme.encode(errors="replace"))
    _write_preview(directory, rows, (source.fps or DEFAULT_FPS) / stride)
    return LabellingResult(directory, directory / _PREVIEW, np.array(rows), resumed_at)


def _validate_directory(directory: Path, video: Path, job: str, source_digest: str, force: bool) -> None:
    """Raise unless `directory` is unused, holds this `job`, or holds labels of this source that `force` replaces."""
    remedy = "Choose another --output."
    if video.resolve().is_relative_to(directory.resolve()):
        raise EdgekitError(f"The labels would be written over {video}.", remedy)
    if directory.exists() and not (directory / _JOB).exists() and any(directory.iterdir()):
        raise EdgekitError(f"{directory} exists, and `edgekit label` did not write it.", remedy)
    require_writable(directory / _JOB)
    if not _list_label_files(directory):
        return
    if not force and (directory / _CHECKPOINT).exists() and read_text(directory / _JOB) == job:
        return
    if not (directory / _SOURCE).exists() or read_text(directory / _SOURCE) != source_digest:
        raise EdgekitError(
            f"{directory} holds the labels of a source other than {video}, which --force does not replace.",
            "Choose another --output, or delete that directory.",
        )
    if not force:
        raise EdgekitError(
            f"{directory} holds labels for other boxes or options, or has no checkpoint.",
            "Repeat that command to continue it, choose another --output, or add --force to start again.",
        )


def _start_job(directory: Path, job: str, source_digest: str) -> None:
    """Delete the labels of any earlier job, and record the new one. The user's other files are preserved."""
    for path in (directory / _CHECKPOINT, directory / _PREVIEW, *_list_label_files(directory)):
        path.unlink(missing_ok=True)
    write_atomically(directory / _JOB, job.encode())
    write_atomically(directory / _SOURCE, source_digest.encode())
    (directory / "img").mkdir(exist_ok=True)


def _list_label_files(directory: Path) -> list[Path]:
    return [path for path in directory.glob("groundtruth_rect.*.txt") if path.suffixes[-2][1:].isdecimal()]


def _read_checkpoint(directory: Path) -> tuple[list[Array], bytes]:
    try:
        with np.load(directory / _CHECKPOINT) as checkpoint:
            return list(checkpoint["boxes"]), checkpoint["state"].tobytes()
    except (EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise EdgekitError(f"{directory / _CHECKPOINT} is damaged.", "Add --force to start again.") from error


def _save_progress(directory: Path, rows: list[Array], state: bytes) -> None:
    """Write the labels and the checkpoint. Existing lines are preserved, since the user may have corrected them."""
    boxes = np.array(rows)
    for number in range(boxes.shape[1]):
        path = directory / f"groundtruth_rect.{number + 1}.txt"
        existing_lines = (
            list(filter(str.strip, read_text(path).splitlines()))[: len(rows)] if path.exists() else []
        )
        # OTB counts pixels from 1, and marks an absent object with zeros.
        new_boxes = np.nan_to_num(boxes[len(existing_lines) :, number] + (1, 1, 0, 0))
        lines = existing_lines + [",".join(f"{value:g}" for value in box) for box in new_boxes]
        write_atomically(path, "".join(f"{line}\n" for line in lines).encode())
    checkpoint = io.BytesIO()
    np.savez(checkpoint, boxes=boxes, state=np.frombuffer(state, np.uint8))
    write_atomically(directory / _CHECKPOINT, checkpoint.getvalue())
    # A run that was killed leaves frames past its last checkpoint.
    for image in (directory / "img").glob("[0-9]*.jpg"):
        if image.stem.isdecimal() and int(image.stem) > len(rows):
            image.unlink()


def _write_preview(directory: Path, rows: list[Array], fps: float) -> None:
    with closing(VideoWriter(directory / _PREVIEW, max(fps, 1))) as writer:
        for index, boxes in enumerate(rows):
            frame = read_image(_get_image_path(directory, index))
            present = [(number, box) for number, box in enumerate(boxes, 1) if not np.isnan(box[0])]
            draw_annotations(
                frame,
                [BoxAnnotation(number, Box(*box), f"{number}, line {index + 1}") for number, box in present],
            )
            writer.write(frame)


def _get_image_path(directory: Path, index: int) -> Path:
    return directory / "img" / f"{index + 1:06}.jpg"
