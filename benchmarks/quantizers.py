"""`edgekit quantize` against ONNX Runtime's `quantize_static` with its defaults, on real weights.

Both start from the same FP32 graph and calibrate on the same data. Scores are on held-out data.

python -m benchmarks.quantizers DATA [CASE ...]
"""

import logging
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from onnxruntime.quantization import CalibrationDataReader, quantize_static

from benchmarks.timing import describe_machine, measure_steps
from edgekit.arrays import Feeds
from edgekit.backends.functions import FunctionBackend
from edgekit.backends.onnxrt import load_graph
from edgekit.backends.specs import ONNX_RUNTIME
from edgekit.backends.trt.builder import load_builder
from edgekit.bundle.store import Bundle
from edgekit.calib.feeds import FeedsSet
from edgekit.calib.pipeline import quantize
from edgekit.cli.console import print_table
from edgekit.evaluation.scoring import score_model
from edgekit.export.onnx_import import export_onnx
from edgekit.export.pipeline import export_model
from edgekit.loading import create_model
from edgekit.media.frames import read_image, require_images
from edgekit.progress import ignore_progress
from edgekit.validation.candidates import get_buildable_tiers, read_engine_source


class FeedsReader(CalibrationDataReader):
    def __init__(self, feeds: Iterable[Feeds]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Feeds | None:
        return next(self.feeds, None)


def create_cases(data: Path, directory: Path) -> dict[str, tuple[Callable[[Path], Bundle], Any, Any]]:
    """Return each case's export function, calibration data and test data, by name."""
    (settings := directory / "bgr.toml").write_text('[pixels]\norder = "bgr"\nwhite = 255')
    image_paths = require_images(data / "stills")
    calibration_data, test_data = ([read_image(path) for path in image_paths[start::20]] for start in (0, 10))
    osnet = {
        f"osnet_{name}": (
            partial(export_model, "osnet_x0_25", weights=data / "weights" / f"osnet_x0_25_{name}.pth"),
            data / "mot",
            data / "reid",
        )
        for name in ("market1501", "msmt17")
    }
    files = {
        "yolox_nano": data / "weights" / "yolox_nano.onnx",
        "nanotrack_backbone": next(data.glob("peers/nanotrack*backbone*")),
    }
    return {
        "siamfc_res22": (partial(export_model, "siamfc_res22"), data / "train_clips", data / "sot"),
        **osnet,
        **{
            name: (partial(export_onnx, file, settings=settings), calibration_data, test_data)
            for name, file in files.items()
        },
    }


def compare_quantizers(
    name: str, source: Bundle, calibration_data: Any, test_data: Any, directory: Path
) -> list[tuple[Any, ...]]:
    result = quantize(source.path, calibration_data, directory / f"{name}.int8")
    graph, manifest = result.graph, source.manifest
    fp32_path = source.path / ONNX_RUNTIME.get_candidates(source, graph)[0].file
    quantize_static(fp32_path, directory / "static.onnx", FeedsReader(call.inputs for call in result.calls))
    float_graphs = {
        key: load_graph(source.read(ONNX_RUNTIME.get_candidates(source, key)[0].file))
        for key in manifest.graphs
    }
    edgekit_variant = ONNX_RUNTIME.get_candidates(result.bundle, graph)[0]
    runs = {
        "FP32": float_graphs[graph],
        "quantize_static": load_graph((directory / "static.onnx").read_bytes()),
        f"edgekit ({edgekit_variant.precision})": load_graph(result.bundle.read(edgekit_variant.file)),
    }
    models = {
        key: create_model(FunctionBackend({**float_graphs, graph: run}, 4), manifest.settings)
        for key, run in runs.items()
    }
    if manifest.task == "graph":
        calibration_set = FeedsSet(test_data, models["FP32"], {}, np.random.default_rng(0), ignore_progress)
        scores = [float(calibration_set.score_trials(model, "")[0]) for model in models.values()]
    else:
        scores = [
            score_model(model, test_data)["map" if manifest.task == "reid" else "success_auc"]
            for model in models.values()
        ]
    times = measure_steps({key: partial(run, result.calls[0].inputs) for key, run in runs.items()})
    # Check that TensorRT can also build the quantized graph.
    builder = load_builder()
    for variant in get_buildable_tiers(result.bundle, graph, builder)[0]:
        builder.build(
            read_engine_source(result.bundle, graph, variant),
            manifest.graphs[graph].dims,
            for_this_gpu=False,
        )
    return [(name, key, score, ms) for (key, ms), score in zip(times.items(), scores, strict=True)]


def main(data: Path, names: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    logging.disable(logging.WARNING)
    print(describe_machine())
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, (export, calibration_data, test_data) in create_cases(
            data, Path(temporary_directory)
        ).items():
            if not names or name in names:
                print_table(
                    ("Model", "Graph", "Score", "ms"),
                    compare_quantizers(
                        name,
                        export(Path(temporary_directory, name)),
                        calibration_data,
                        test_data,
                        Path(temporary_directory),
                    ),
                )


if __name__ == "__main__":
    typer.run(main)
