"""End-to-end `update` against plain SiamFC baselines, on the CPU or on any CUDA machine, Jetson included.

python -m benchmarks.tracking CALIBRATION_CLIPS SEQUENCES [--backend tensorrt] [--accuracy]
"""

import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import typer

import edgekit
from benchmarks import plain_engines
from benchmarks.bundles import create_bundles
from benchmarks.plain_siamfc import PlainSiamFC
from benchmarks.timing import cycle_frames, describe_machine, measure_steps
from edgekit.arrays import Box
from edgekit.cli.console import print_table
from edgekit.evaluation.one_pass import evaluate_tracker, require_sequences
from edgekit.export.networks import load_network
from edgekit.export.registry import MODELS
from edgekit.media.frames import Source
from edgekit.profiling.latency import measure_median_ms, time_model_calls

MODEL = "siamfc_res22"


def main(
    clips: Path,
    sequences: Path,
    backend: str = "onnxruntime",
    accuracy: bool = False,
    keep: Path | None = None,
) -> None:
    """Bundles are cached in the directory `keep`, if it is given."""
    on_gpu = backend == "tensorrt"
    device = "cuda" if on_gpu else "cpu"
    labelled_sequences = require_sequences(sequences)
    frames = list(itertools.islice(labelled_sequences[0].frames, 40))
    box = Box(*labelled_sequences[0].boxes[0])
    with tempfile.TemporaryDirectory() as temporary_directory:
        bundles = {
            f"edgekit {precision}, preset {preset}": path
            for preset in ("default", "tuned")
            for precision, path in create_bundles(
                MODEL, (keep or Path(temporary_directory)) / preset, backend, {"data": clips}, preset=preset
            ).items()
        }
        trackers = {name: edgekit.load(path, backend) for name, path in bundles.items()}
        cpu_trackers = {
            name: edgekit.load(path, "onnxruntime") for name, path in bundles.items() if on_gpu and accuracy
        }

    create_baseline = partial(PlainSiamFC, load_network(MODEL).network.backbone)
    updates = {
        name: create_baseline(create_runner, MODELS[MODEL].presets["default"], frames[0], box, device).update
        for name, create_runner in plain_engines.get_baseline_factories(backend).items()
    }
    for name, tracker in trackers.items():
        tracker.init(frames[0], box)
        updates[name] = tracker.update
    times = measure_steps({name: cycle_frames(update, frames) for name, update in updates.items()})
    print(f"{describe_machine()}; {tracker.backend.description}; sequence {labelled_sequences[0].name}")
    print_table(
        ("Tracker", "ms", "x plain export", "x eager"),
        ((name, ms, times["plain export"] / ms, times["eager PyTorch"] / ms) for name, ms in times.items()),
        digits=2,
    )

    profiled_ms = measure_median_ms(
        time_model_calls(tracker, Source(lambda: iter(frames), len(frames)), [box]), 60
    )
    tracker.init(frames[0], box)
    (external_ms,) = measure_steps({"update": cycle_frames(tracker.update, frames)}).values()
    print(f"profile's median: {profiled_ms:.2f} ms; the same loop timed externally: {external_ms:.2f} ms")

    frames_by_size = {}
    for width, height in ((854, 480), (3840, 2160)):
        pad = partial(cv2.copyMakeBorder, top=0, left=0, borderType=cv2.BORDER_REFLECT)
        padded = [
            pad(f, bottom=max(height - len(f), 0), right=max(width - f.shape[1], 0)) for f in frames[:10]
        ]
        frames_by_size[f"{height}p"] = padded

    def create_update(size: str) -> Callable[[], object]:
        new_tracker = type(tracker)(tracker.backend, tracker.settings)
        new_tracker.init(frames_by_size[size][0], box)
        return cycle_frames(new_tracker.update, frames_by_size[size])

    print_table(
        ("Frame", "ms"),
        measure_steps({size: create_update(size) for size in frames_by_size}).items(),
        digits=2,
    )

    if accuracy:
        all_trackers = [*trackers.items(), *cpu_trackers.items()]
        rows = (
            (name, t.backend.name, evaluate_tracker(t, labelled_sequences)["success_auc"])
            for name, t in all_trackers
        )
        print_table(("Tracker", "Backend", "Success AUC"), rows)


if __name__ == "__main__":
    typer.run(main)
