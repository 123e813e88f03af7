"""Adding the quantisation results to a bundle's graphs, files and measurements."""

import math
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from edgekit.bundle import probes
from edgekit.bundle.manifest import Graph, Measurement, Variant
from edgekit.calib.gate import QuantizationResult
from edgekit.errors import EdgekitError
from edgekit.validation.float_variants import create_float_variants
from edgekit.validation.outputs import ProbeSet
from edgekit.validation.tolerances import measure_tolerances


def add_float_variants(name: str, graph: Graph, reference: ProbeSet, files: dict[str, bytes]) -> Graph:
    """Return `graph` with FP32 and, unless it overflows, FP16 variants measured on `reference`. Update `files`."""
    forms = {
        variant.form: files.pop(variant.file) for variant in graph.variants if variant.precision == "fp32"
    }
    variants, contents = create_float_variants(name, forms, "fp32", reference)
    files |= contents
    with suppress(EdgekitError):
        fp16_variants, contents = create_float_variants(name, forms, "fp16", reference)
        variants += fp16_variants
        files |= contents
    files[graph.probes] = probes.pack_probes(reference.probes)
    return replace(graph, variants=tuple(variants))


def add_int8_variants(
    graph: Graph, results: Sequence[QuantizationResult], reference: ProbeSet, files: dict[str, bytes]
) -> Graph:
    """Return `graph` with the INT8 variants of `results`, measured on `reference`. Update `files`."""
    variants = list(graph.variants)
    for result in results:
        if result.content:
            source = result.source
            file = source.file.replace(".fp32.", f".int8.{result.backend.name}.")
            files[file] = result.content
            variant = Variant(file, "int8", source.form, result.backend.qdq, result.float_layers)
            variant = measure_tolerances(variant, files[source.file], reference, result.content)
            if math.isinf(variant.error):
                raise EdgekitError(
                    "In INT8, an output is not finite or has the wrong shape. Nothing was written.",
                    "Deploy FP16 or FP32.",
                )
            variants.append(variant)
    return replace(graph, variants=tuple(variants))


def create_measurements(
    metric: str,
    data_summary: str,
    float_score: float,
    cache_score: float,
    results: Sequence[QuantizationResult],
) -> list[Measurement]:
    measurements = [Measurement(f"fp32_{metric}", float_score, "onnxruntime", data_summary)]
    for result in results:
        if result.content:
            runtime = "onnxruntime"
            if result.backend.on_gpu:
                runtime += f", simulating {result.backend.name}'s {result.source.form} graph"
            measurements.append(
                Measurement(f"int8_{metric}", result.score, runtime, data_summary, result.uncertainty)
            )
    runtime = "onnxruntime, simulating the calibration cache"
    return [*measurements, Measurement(f"int8_cache_{metric}", cache_score, runtime, data_summary)]
