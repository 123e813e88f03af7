"""Measure the speed and accuracy of GPU cropping, and compare each figure with its target.

    python -m benchmarks.gpu_targets trackers MODEL ...
    python -m benchmarks.gpu_targets embed OSNET_WEIGHTS
    python -m benchmarks.gpu_targets accuracy BUNDLE DATASET [--fake-driver]

`--backend onnxruntime` is only a smoke test of the script. `--fake-driver` runs the crop kernel's PTX on the CPU.
"""

import itertools
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import typer

from benchmarks import plain_engines
from benchmarks.bundles import create_bundles
from benchmarks.families import create_baseline_network
from benchmarks.host_time import PERSON_BOXES, generate_scene, open_with_fake_driver
from benchmarks.timing import describe_machine, measure_steps
from edgekit.arrays import BgrImage, Box
from edgekit.backends.batcher import stack_rows
from edgekit.bundle.store import Bundle, open_bundle
from edgekit.cli.console import print_table
from edgekit.crops import CropBatch
from edgekit.evaluation.scoring import score_model
from edgekit.export.pipeline import export_model
from edgekit.export.registry import MODELS
from edgekit.loading import load_model
from edgekit.media.generated import generate_clip
from edgekit.sot.families import create_target

app = typer.Typer()

_TARGET_SIDE = 96
# With random weights a box drifts and grows, so tracks restart after this many frames. The median hides that call.
_TRACK_LENGTH = 8
# Outputs of this size or more are state, which the baseline leaves on the device.
_MAX_OUTPUT_ELEMENTS = 10_000


def format_against_target(value: float, minimum: float = -np.inf, maximum: float = np.inf) -> str:
    return f"{value:.3g} {'met' if minimum <= value <= maximum else 'MISSED'}"


def create_baseline_update(
    bundle: Bundle, backend: str, frames: list[BgrImage], box: Sequence[float]
) -> Callable[[], object]:
    """Return a baseline update: crop with OpenCV, run the plain export and copy its outputs to the host.

    It does not decode the outputs, which biases the comparison in its favour.
    """
    module, example_inputs = create_baseline_network(bundle)
    takes_pixels = example_inputs[0].dtype == torch.uint8
    device = "cuda" if backend == "tensorrt" else "cpu"
    state = [tensor.to(device) for tensor in example_inputs[1:]]
    network = plain_engines.get_baseline_factories(backend)["plain export"](
        module, (example_inputs[0], *state)
    )
    settings: Any = bundle.manifest.settings
    target = create_target(settings, frames[0], Box(*box))
    frame_cycle = itertools.cycle(frames)

    def update() -> object:
        crops = stack_rows([target.get_step_inputs(next(frame_cycle), True)], 1)["search"]
        assert isinstance(crops, CropBatch)
        search = torch.from_numpy(crops.extract())
        if not takes_pixels:
            search = search.to(device).flatten(0, -4).permute(0, 3, 1, 2).float().contiguous()
            if device == "cuda":
                torch.cuda.synchronize()  # The engine runs on a separate stream.
        return [output.cpu() for output in network(search, *state) if output.numel() < _MAX_OUTPUT_ELEMENTS]

    return update


def create_tracker_update(
    tracker: Any, frames: list[BgrImage], boxes: Sequence[Any], graph_ms: list[float]
) -> Callable[[], None]:
    """Return a function that updates `tracker` with the next frame and appends its network time to `graph_ms`."""
    tracker.lost_below = -1
    counter = itertools.count()

    def update() -> None:
        call_index = next(counter)
        if call_index % _TRACK_LENGTH == 0:
            tracker.init(frames[0], boxes[0])
            for box in boxes[1:]:
                tracker.add(frames[0], box)
        tracker.update_all(frames[call_index % len(frames)])
        graph_ms.append(1e3 * tracker.stage_seconds["network"])

    return update


@app.command("trackers")
def measure_trackers(models: list[str], backend: str = "tensorrt", keep: Path | None = None) -> None:
    """Time `update` end to end at 1080p. Bundles are cached in the directory `keep`, if it is given."""
    frames, boxes = generate_scene(_TARGET_SIDE)
    clip, ground_truth = generate_clip(27)
    calibration = {"data": [(list(clip), ground_truth)], "method": "minmax", "metric": lambda loaded: 1.0}
    rows = []
    for model in models:
        with tempfile.TemporaryDirectory() as temporary_directory:
            weights = None if MODELS[model].starter else "random"
            stem = (keep or Path(temporary_directory)) / f"targets-{model}"
            paths = list(
                create_bundles(model, stem, backend, calibration, weights=weights, preset="default").values()
            )
            bundle = open_bundle(paths[-1])
            graph_ms: list[float] = []
            with load_model(bundle, backend) as single_tracker, load_model(bundle, backend) as batch_tracker:
                calls = {
                    "plain": create_baseline_update(open_bundle(paths[0]), backend, frames, boxes[0]),
                    "single": create_tracker_update(single_tracker, frames, boxes[:1], graph_ms),
                    "batch": create_tracker_update(batch_tracker, frames, boxes, []),
                }
                ms = measure_steps(calls)
                name = f"{model} {single_tracker.backend.variants['step'].precision}"
        rows.append(
            (
                name,
                ms["plain"],
                ms["single"],
                format_against_target(ms["plain"] / ms["single"], minimum=2),
                format_against_target(ms["single"] / median(graph_ms), maximum=1.25),
                format_against_target(ms["batch"] / ms["single"], maximum=2 if model == "edgetrack" else 3),
            )
        )
    print(f"{describe_machine()}; {backend}")
    print_table(("Model", "By hand ms", "update ms", "x by hand", "update / graph", "8 targets / 1"), rows)


@app.command("embed")
def measure_embedding(weights: str, backend: str = "tensorrt") -> None:
    """Time `embed` for 16 people at 1080p, and compare it with the network time."""
    frames = itertools.cycle(generate_scene(_TARGET_SIDE)[0])
    network_ms = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        bundle = export_model(
            "osnet_x0_25", Path(temporary_directory, "osnet"), weights=weights, precision="fp16"
        )
        with load_model(bundle, backend) as reid:

            def embed_frame() -> None:
                reid.embed(next(frames), PERSON_BOXES)
                network_ms.append(1e3 * reid.stage_seconds["network"])

            (ms,) = measure_steps({"embed": embed_frame}).values()
    print(f"{describe_machine()}; {backend}")
    row = ms, median(network_ms), format_against_target(ms / median(network_ms), maximum=1.25)
    print_table(("embed ms", "Network ms", "embed / network"), [row])


@app.command("accuracy")
def measure_accuracy(bundle: str, dataset: Path, fake_driver: bool = False) -> None:
    """Compare success AUC or mAP between the kernel's crops and OpenCV's, on the same engines."""
    with ExitStack() as stack:
        opened_bundle = open_bundle(bundle)
        model = (
            stack.enter_context(open_with_fake_driver(opened_bundle))[0]
            if fake_driver
            else load_model(opened_bundle, "tensorrt")
        )
        stack.enter_context(model)
        if model.backend.cropper is None:
            raise SystemExit("The crop kernel is not in use; the warning above gives the reason.")
        routes = model.backend.cropper.routes
        scores = []
        for route in ("copied", "host"):
            routes.update(dict.fromkeys(routes, route))
            scores.append(score_model(model, dataset))
    metric = "success_auc" if "success_auc" in scores[0] else "map"
    rows = [("All", *(score[metric] for score in scores))]
    for kernel, host in zip(*(score.get("sequences", ()) for score in scores), strict=True):
        rows.append((kernel["name"], kernel[metric], host[metric]))
    print(model.backend.description)
    print_table(
        (metric, "Kernel", "OpenCV", "Gap"),
        [(*row, format_against_target(abs(row[1] - row[2]), maximum=0.005)) for row in rows],
    )


if __name__ == "__main__":
    app()
