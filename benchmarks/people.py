"""Latency of `embed` against plain OSNet baselines.

python -m benchmarks.people OSNET_X0_25.pth MOT_SEQUENCES [--backend tensorrt]
"""

import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from PIL import Image

from benchmarks import plain_engines
from benchmarks.timing import describe_machine, measure_steps
from edgekit.arrays import Array, BgrImage
from edgekit.cli.console import print_table
from edgekit.datasets.annotations import read_detections
from edgekit.evaluation import mot
from edgekit.export.networks import load_network
from edgekit.export.pipeline import export_model
from edgekit.loading import load_model
from edgekit.reid.embedder import extract_crops

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


class PlainEmbedder:
    """Applies Torchreid's pre-processing, and runs all of a frame's crops in one batch."""

    def __init__(self, create_runner: Any, network: torch.nn.Module) -> None:
        self.create_runner = create_runner
        self.module = network
        self.runners: dict[int, plain_engines.TorchRunner] = {}

    def embed(self, frame: BgrImage, boxes: Any) -> Array:
        crops = [
            Image.fromarray(crop[..., ::-1]).resize((128, 256), Image.Resampling.BILINEAR)
            for crop in extract_crops(frame, boxes)
        ]
        batch = (np.stack(crops).astype(np.float32) / 255 - MEAN) / STD
        nchw = torch.from_numpy(np.ascontiguousarray(batch.transpose(0, 3, 1, 2)))
        if len(nchw) not in self.runners:
            self.runners[len(nchw)] = self.create_runner(self.module, (nchw,))
        return torch.nn.functional.normalize(self.runners[len(nchw)](nchw)[0]).cpu().numpy()


def create_embedders(model: str, weights: str, backend: str, directory: Path) -> dict[str, Any]:
    network = load_network(model, weights).network
    bundle = export_model(
        model, directory / model, weights=weights, precision="fp16" if backend == "tensorrt" else "fp32"
    )
    plain = {
        name: PlainEmbedder(create_runner, network)
        for name, create_runner in plain_engines.get_baseline_factories(backend).items()
    }
    return {**plain, "edgekit": load_model(bundle, backend)}


def measure_network_ms(plain: PlainEmbedder, edgekit_embedder: Any, count: int) -> list[float]:
    """Return each network's milliseconds for `count` crops that are already on the host, in its input format."""
    nchw = torch.rand(count, 3, 256, 128)
    crops = np.random.randint(0, 256, (count, 256, 128, 3), np.uint8)
    with closing(edgekit_embedder.backend.create_runner("embed")) as runner:
        calls = {"plain": lambda: plain.runners[count](nchw), "edgekit": lambda: runner.run({"crops": crops})}
        return list(measure_steps(calls, 0.6).values())


def main(weights: Path, sequences: Path, backend: str = "onnxruntime") -> None:
    mot_sequences = mot.find_mot_sequences(sequences)
    with tempfile.TemporaryDirectory() as temporary_directory:
        small_models = create_embedders("osnet_x0_25", str(weights), backend, Path(temporary_directory))
        large_models = create_embedders("osnet_x1_0", "random", backend, Path(temporary_directory))
    print(f"{describe_machine()}; {small_models['edgekit'].backend.description}")
    frame = next(iter(mot_sequences[0].frames))
    boxes = read_detections(mot_sequences[0].detections_path).rows[:128, 2:6]
    rows = []
    for name, models in (("x0_25", small_models), ("x1_0", large_models)):
        for count in (1, 16, 128):
            eager_ms, plain_ms, edgekit_ms = measure_steps(
                {key: partial(embedder.embed, frame, boxes[:count]) for key, embedder in models.items()}, 0.6
            ).values()
            rows.append(
                (name, count, eager_ms, plain_ms, edgekit_ms, plain_ms / edgekit_ms, eager_ms / edgekit_ms)
            )
    print_table(
        ("embed", "Crops", "Eager ms", "Plain ms", "edgekit ms", "x plain", "x eager"), rows, digits=2
    )

    rows = []
    for name, models in (("x0_25", small_models), ("x1_0", large_models)):
        for count in (1, 16):
            times = measure_network_ms(models["plain export"], models["edgekit"], count)
            rows.append((name, count, *times, times[0] / times[1]))
    print_table(("Network alone", "Crops", "Plain ms", "edgekit ms", "x plain"), rows, digits=2)


if __name__ == "__main__":
    typer.run(main)
