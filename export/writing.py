"""The last step of every export: check the graphs, then write the bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from edgekit.bundle import probes
from edgekit.bundle.manifest import Graph, Manifest, Measurement
from edgekit.bundle.probes import Probe
from edgekit.bundle.store import Bundle, write_bundle
from edgekit.errors import EdgekitError
from edgekit.graphs.analysis import compute_low_precision_fraction
from edgekit.graphs.decisions import find_decision_outputs
from edgekit.validation.float_variants import FloatPrecision, create_float_variants
from edgekit.validation.outputs import ProbeSet


@dataclass(frozen=True)
class ExportedGraph:
    """One graph in FP32, in each of its forms, with the original model's outputs for a few inputs."""

    forms: Mapping[str, bytes]
    probes: Sequence[Probe]
    dims: dict[str, tuple[int, int, int]]
    batch_dim: str | None
    cpu_batch: int = 1


def require_float_precision(precision: str) -> None:
    if precision not in ("fp32", "fp16"):
        raise EdgekitError(
            f"Export writes fp32 or fp16, not {precision!r}.", "For INT8, run `edgekit quantize` next."
        )


def write_export(
    output: Path,
    manifest: Manifest,
    exported: Mapping[str, ExportedGraph],
    original: str,
    extras: Mapping[str, bytes],
    force: bool,
) -> Bundle:
    """Write the bundle. `manifest` has no graphs or measurements yet; `original` names the reference model."""
    files = dict(extras)
    graphs = {}
    precisions: list[FloatPrecision] = ["fp32", "fp16"] if manifest.precision == "fp16" else ["fp32"]
    for name, source in exported.items():
        decisions = (
            find_decision_outputs(next(iter(source.forms.values()))) if manifest.task == "tracking" else ()
        )
        graph = Graph((), f"{name}.probes.npz", source.dims, source.cpu_batch, source.batch_dim, decisions)
        reference = ProbeSet.from_probes(source.probes, graph, manifest.task)
        files[graph.probes] = probes.pack_probes(reference.probes)
        variants = []
        for precision in precisions:
            new_variants, contents = create_float_variants(name, source.forms, precision, reference)
            variants += new_variants
            files |= contents
        graphs[name] = replace(graph, variants=tuple(variants))
    error = max(variant.error for graph in graphs.values() for variant in graph.variants)
    measurements = [Measurement("export_error", error, "onnxruntime", f"probes, against {original}")]
    for name, graph in graphs.items():
        if fp16_variant := next((variant for variant in graph.variants if variant.precision == "fp16"), None):
            fp16_fraction = compute_low_precision_fraction(files[fp16_variant.file], graph.dims, "fp16")
            measurements.append(
                Measurement("fp16_share", fp16_fraction, "tensorrt", f"the multiply-adds of `{name}`")
            )
    return write_bundle(
        output, replace(manifest, graphs=graphs, measurements=tuple(measurements)), files, force
    )
