"""The multi-object tracker: speed against a plain OSNet baseline, accuracy, scaling and memory.

python -m benchmarks.multi_object speed OSNET_X0_25.pth MOT_SEQUENCES [--backend tensorrt]
python -m benchmarks.multi_object accuracy OSNET_BUNDLE MOT_SEQUENCES
python -m benchmarks.multi_object crowd IMAGE
python -m benchmarks.multi_object memory OSNET_BUNDLE DETECTOR.onnx CLIP
"""

import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from time import perf_counter

import cv2
import numpy as np
import typer

import edgekit
from benchmarks.timing import cycle_frames, describe_machine, measure_steps
from edgekit.arrays import Array, BgrImage
from edgekit.camera_motion import CameraMotionEstimator
from edgekit.cli.console import print_table
from edgekit.datasets.annotations import read_detections
from edgekit.evaluation import mot
from edgekit.frame import FrameLike
from edgekit.media.frames import read_image
from edgekit.media.video import VideoWriter
from edgekit.mot.detections import Detections
from edgekit.mot.multi_tracker import MultiTracker

app = typer.Typer()
FramesWithDetections = list[tuple[BgrImage, Array, Array]]


class EmbedAllTracker(MultiTracker):
    """The baseline tracker, which embeds every detection in every frame."""

    def _embed_detections(
        self, frame: FrameLike, detections: Detections, mask: Array, embeddings: dict[int, Array]
    ) -> None:
        super()._embed_detections(frame, detections, np.ones_like(mask), embeddings)


def measure_ms_per_frame(tracker: MultiTracker, inputs: FramesWithDetections, fps: float) -> float:
    start_time = perf_counter()
    for index, (frame, boxes, scores) in enumerate(inputs):
        tracker.update(frame, boxes, scores, index / fps)
    return (perf_counter() - start_time) / len(inputs) * 1e3


@app.command("speed")
def measure_speed(weights: Path, sequences: Path, backend: str = "onnxruntime") -> None:
    """Time tracking from detection files, with camera-motion compensation. The baseline embeds every detection."""
    from benchmarks.people import create_embedders

    with tempfile.TemporaryDirectory() as temporary_directory:
        models = create_embedders("osnet_x0_25", str(weights), backend, Path(temporary_directory))
    print(f"{describe_machine()}; {models['edgekit'].backend.description}")
    configurations = [
        (EmbedAllTracker, models["plain export"]),
        (MultiTracker, models["edgekit"]),
        (MultiTracker, None),
    ]
    rows = []
    for sequence in mot.find_mot_sequences(sequences):
        detections = read_detections(sequence.detections_path)
        inputs = [(frame, *detections.get_detections(index)) for index, frame in enumerate(sequence.frames)]
        # The first pass exports the baseline's graph for each batch size.
        plain_ms, edgekit_ms, motion_only_ms = (
            min(measure_ms_per_frame(tracker_class(model), inputs, sequence.frames.fps) for _ in range(2))
            for tracker_class, model in configurations
        )
        rows.append((sequence.directory.name, plain_ms, edgekit_ms, plain_ms / edgekit_ms, motion_only_ms))
    print_table(("Tracking", "Plain ms", "edgekit ms", "x plain", "Without OSNet ms"), rows, digits=2)


@app.command("accuracy")
def measure_accuracy(bundle: Path, sequences: Path) -> None:
    mot_sequences = mot.find_mot_sequences(sequences)
    with edgekit.load(bundle) as reid:
        reports = {
            "Motion only": mot.evaluate_sequences(None, mot_sequences),
            "With OSNet": mot.evaluate_sequences(reid, mot_sequences),
            "With OSNet, every 5th frame": mot.evaluate_sequences(reid, mot_sequences, detect_every=5),
        }
    rows = []
    for name, report in reports.items():
        embedded = np.mean([clip["embedded"] for clip in report["sequences"]])
        hota_scores = [clip["hota"] for clip in report["sequences"]]
        rows.append((name, *(report[metric] for metric in mot.METRICS), embedded, *hota_scores))
    print_table(("Tracker", *mot.METRICS, "Embedded", *(clip.directory.name for clip in mot_sequences)), rows)


@app.command("crowd")
def measure_scaling(image: Path) -> None:
    """Time tracking at 1080p with a panning camera and no OSNet. Boxes are 60 pixels tall, at random positions."""
    scene = cv2.resize(read_image(image), (2040, 1080))
    frames = [scene[:, 4 * index : 4 * index + 1920].copy() for index in range(30)]
    rng = np.random.default_rng(0)
    rows = [
        ("Camera motion alone", measure_steps({"": cycle_frames(CameraMotionEstimator().update, frames)})[""])
    ]
    for count in (10, 100, 1000):
        initial_positions = rng.uniform(0, (2000, 1020), (count, 2))
        velocities = rng.normal((-4, 0), 0.6, (count, 2))
        inputs = []
        for index, frame in enumerate(frames):
            corners = initial_positions + velocities * index + rng.normal(0, 1, (count, 2))
            inputs.append((frame, np.hstack([corners, np.tile((24, 60), (count, 1))]), np.full(count, 0.9)))
        rows.append(
            (f"{count} detections", min(measure_ms_per_frame(MultiTracker(), inputs, 30) for _ in range(3)))
        )
    print(describe_machine())
    print_table(("1080p", "ms a frame"), rows, digits=2)


def measure_peak_mb(*arguments: object) -> float:
    command = [sys.executable, "-m", "edgekit", "mot", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_maxrss * 1024 / 1e6


@app.command("memory")
def measure_memory(bundle: Path, detector: Path, clip: Path) -> None:
    """Measure the peak RSS of `edgekit mot` by source count, and with --json by frame count (ten objects a frame)."""
    models = "--model", bundle, "--detector", detector, "--frames", 60
    rows = [(f"{count} sources", measure_peak_mb(*[clip] * count, *models)) for count in (1, 4)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        video, detections = Path(temporary_directory, "long.mp4"), Path(temporary_directory, "det.txt")
        with closing(VideoWriter(video, 30)) as writer, detections.open("w") as file:
            for frame_number in range(1, 50_001):
                writer.write(np.zeros((32, 160, 3), np.uint8))
                file.writelines(f"{frame_number},-1,{1 + 16 * index},2,10,25,0.9\n" for index in range(10))
        for frames in (1000, 50_000):
            rows.append(
                (
                    f"{frames} frames",
                    measure_peak_mb(video, "--detections", detections, "--json", "--frames", frames),
                )
            )
    print_table(("mot", "Peak MB"), rows, digits=0)


if __name__ == "__main__":
    app()
