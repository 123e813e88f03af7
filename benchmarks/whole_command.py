"""The whole `edgekit track` command against a plain cv2.TrackerNano script, on a 1080p H.264 file.

The time includes start-up, decoding and CSV output. The file is a labelled sequence, upscaled and looped forwards
and backwards.

python -m benchmarks.whole_command DATA/sot/David DATA/peers [--frames 300 --frames 1800]
"""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import av
import cv2
import numpy as np
import typer

from benchmarks.timing import describe_machine
from edgekit.arrays import Array
from edgekit.datasets.dataset import LabelledSequence
from edgekit.evaluation.boxes import compute_one_pass_scores
from edgekit.evaluation.one_pass import require_sequences

WIDTH, HEIGHT = 1920, 1080


def write_clip(path: Path, sequence: LabelledSequence, frame_count: int) -> Array:
    """Encode `frame_count` frames of `sequence` at `path`, unless it exists, and return the ground-truth boxes.

    Like a camera's stream, the file has B-frames and a key frame every two seconds.
    """
    frames = list(sequence.frames)
    forward_and_reverse = [*range(len(frames)), *range(len(frames) - 2, 0, -1)]
    frame_indices = list(itertools.islice(itertools.cycle(forward_and_reverse), frame_count))
    if not path.exists():
        with av.open(str(path), "w") as container:
            stream = container.add_stream("libx264", 30, {"preset": "veryfast", "g": "60"})
            stream.codec_context.width, stream.codec_context.height = WIDTH, HEIGHT
            for index in frame_indices:
                frame = cv2.resize(frames[index], (WIDTH, HEIGHT))
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="bgr24")))
            container.mux(stream.encode())
    height, width = frames[0].shape[:2]
    return sequence.boxes[frame_indices] * np.tile([WIDTH / width, HEIGHT / height], 2)


def compare_commands(clip: Path, ground_truth: Array, peers: Path, repeats: int) -> None:
    box = ",".join(f"{value:.0f}" for value in ground_truth[0])
    edgekit_csv, opencv_csv = clip.with_name("edgekit.csv"), clip.with_name("nano.csv")
    commands = {
        "edgekit track": ["-m", "edgekit", "track", clip, "--box", box, "--out", edgekit_csv],
        "cv2.TrackerNano": [Path(__file__).with_name("plain_nanotrack.py"), clip, box, peers, opencv_csv],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            start_time = perf_counter()
            subprocess.run([sys.executable, *map(str, command)], capture_output=True, check=True)
            seconds[name].append(perf_counter() - start_time)
    tracks = (
        np.loadtxt(edgekit_csv, delimiter=",", skiprows=1, usecols=range(2, 6)),
        np.loadtxt(opencv_csv, delimiter=","),
    )
    for name, track in zip(commands, tracks, strict=True):
        auc = compute_one_pass_scores(track, ground_truth)["success_auc"]
        print(f"{len(ground_truth)} frames, {name}: {median(seconds[name]):.2f} s, success AUC {auc:.3f}")


def main(
    sequence: Path, peers: Path, frames: list[int] | None = None, repeats: int = 5, keep: Path | None = None
) -> None:
    """Clips are cached in the directory `keep`, if it is given."""
    print(describe_machine())
    labelled_sequence = require_sequences(sequence)[0]
    with tempfile.TemporaryDirectory() as temporary_directory:
        for frame_count in frames or (300, 1800):
            clip = Path(keep or temporary_directory, f"{labelled_sequence.name}-{frame_count}.mp4")
            compare_commands(clip, write_clip(clip, labelled_sequence, frame_count), peers, repeats)


if __name__ == "__main__":
    typer.run(main)
