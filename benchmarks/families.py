"""Each tracker's end-to-end `update` against a baseline that runs only its network, with random weights.

The baselines neither crop nor decode the outputs, so the ratios are biased in their favour.
The "Its graph" column is the copy and network stages of `update`, which is the work that the baselines do.

python -m benchmarks.families [MODEL ...] [--backend tensorrt]
"""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn

from benchmarks import plain_engines
from benchmarks.bundles import create_bundles
from benchmarks.plain_siamfc import SiamFCCorrelation
from benchmarks.timing import cycle_frames, describe_machine, measure_steps
from edgekit.arrays import BgrImage
from edgekit.bundle import probes
from edgekit.bundle.store import Bundle, open_bundle
from edgekit.cli.console import print_table
from edgekit.export.family import REFERENCE
from edgekit.export.networks import load_network
from edgekit.export.registry import MODELS
from edgekit.loading import load_model
from edgekit.media.generated import generate_clip
from edgekit.sot.families.target import NEVER_LOST


class PlainRPN(nn.Module):
    """SiamRPN's search branch. The template's kernels are inputs, so they are computed only for the first frame."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        head = network.connect_model
        self.backbone = network.backbone
        self.cls, self.reg = head.search_cls, head.search_reg
        self.adjust = head.adjust

    def forward(self, search: Tensor, cls_kernels: Tensor, reg_kernels: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone(search)
        conv2d = nn.functional.conv2d
        return conv2d(self.cls(features), cls_kernels), self.adjust(conv2d(self.reg(features), reg_kernels))


class InputDeviceStep(nn.Module):
    """Runs `step` with its input's device as the default, because `step` creates constant tensors in `forward`."""

    def __init__(self, step: nn.Module) -> None:
        super().__init__()
        self.step = step

    def forward(self, search: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        with search.device if search.is_cuda else nullcontext():
            return self.step(search, *state)


@torch.no_grad()
def create_baseline_network(bundle: Bundle) -> tuple[nn.Module, tuple[Tensor, ...]]:
    manifest = bundle.manifest
    network = load_network(manifest.model, "random").network
    if manifest.model in ("memtrack", "edgetrack"):
        step = network.create_graphs(manifest.settings, manifest.pixels, REFERENCE)["step"]
        return InputDeviceStep(step.module), step.get_arguments(
            probes.unpack_probes(bundle.read("step.probes.npz"))[0].inputs
        )
    if manifest.model.startswith("siamrpn"):
        return PlainRPN(network), (
            torch.rand(1, 3, 255, 255),
            torch.rand(5, 256, 3, 3),
            torch.rand(20, 256, 3, 3),
        )
    return SiamFCCorrelation(network.backbone), (
        torch.rand(3, 3, 255, 255),
        network.backbone(torch.rand(1, 3, 127, 127)),
    )


def measure_model(model: str, backend: str, directory: Path) -> tuple[Any, ...]:
    clip, boxes = generate_clip(27)
    frames = list(clip)
    calibration = {"data": [(frames, boxes)], "method": "minmax", "metric": lambda loaded: 1.0}
    bundles = create_bundles(
        model, directory / model, backend, calibration, weights="random", preset="default"
    )
    float_bundle, bundle = (open_bundle(list(bundles.values())[index]) for index in (0, -1))
    module, (search, *state) = create_baseline_network(float_bundle)
    example_inputs = search, *(tensor.to("cuda" if backend == "tensorrt" else "cpu") for tensor in state)
    eager, plain = (
        create_runner(module, example_inputs)
        for create_runner in plain_engines.get_baseline_factories(backend).values()
    )
    with load_model(bundle, backend) as single_tracker, load_model(bundle, backend) as batch_tracker:
        # Random weights would lose the target, and then search twice in each frame.
        single_tracker.lost_below = batch_tracker.lost_below = NEVER_LOST
        for tracker in (single_tracker, *[batch_tracker] * 8):
            tracker.add(frames[0], boxes[0])
        graph_seconds = []

        def update(frame: BgrImage) -> None:
            single_tracker.update(frame)
            graph_seconds.append(
                single_tracker.stage_seconds["copy"] + single_tracker.stage_seconds["network"]
            )

        steps = {
            "single": cycle_frames(update, frames),
            "batch": cycle_frames(batch_tracker.update_all, frames),
        }
        ms = measure_steps(
            {"eager": lambda: eager(*example_inputs), "plain": lambda: plain(*example_inputs), **steps},
            seconds=1,
        )
    return (
        f"{model} {bundle.manifest.precision}",
        ms["eager"],
        ms["plain"],
        ms["single"],
        median(graph_seconds) * 1e3,
        ms["plain"] / ms["single"],
        ms["eager"] / ms["single"],
        ms["batch"] / ms["single"],
    )


def main(
    models: Annotated[list[str] | None, typer.Argument()] = None,
    backend: str = "onnxruntime",
    keep: Path | None = None,
) -> None:
    """Bundles are cached in the directory `keep`, if it is given."""
    rows = []
    for model in models or [name for name, spec in MODELS.items() if spec.task == "tracking"]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            rows.append(measure_model(model, backend, keep or Path(temporary_directory)))
    print(f"{describe_machine()}; {backend}")
    print_table(
        ("Model", "Eager ms", "Plain ms", "edgekit ms", "Its graph", "x plain", "x eager", "8 targets / 1"),
        rows,
        digits=2,
    )


if __name__ == "__main__":
    typer.run(main)
