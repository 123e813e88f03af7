"""Validating the graphs that ONNX Runtime runs, by the same rule as engines."""

import logging
from functools import partial

from edgekit import cache
from edgekit.backends.onnxrt import get_rejection_path, import_onnxruntime, load_graph
from edgekit.backends.specs import ONNX_RUNTIME
from edgekit.bundle.manifest import Variant
from edgekit.bundle.store import Bundle
from edgekit.timing import measure_latencies
from edgekit.validation.outputs import (
    ProbeSet,
    VariantResult,
    create_no_valid_variant_error,
    validate_outputs,
)
from edgekit.validation.tolerances import ensure_tolerances

log = logging.getLogger("edgekit")

_TIMING_SECONDS = 0.3


def validate_cpu_variants(bundle: Bundle, graph_name: str) -> list[VariantResult]:
    """Validate variants in fallback order until one passes. Failures are cached, so later loads skip them."""
    machine = f"onnxruntime {import_onnxruntime().__version__}"
    probe_set = ProbeSet.from_bundle(bundle, graph_name)
    results = []
    for (variant,) in ONNX_RUNTIME.get_fallback_order(bundle, graph_name):
        result = _validate_variant(bundle, graph_name, variant, probe_set)
        results.append(result)
        rejection_path = get_rejection_path(bundle, graph_name, variant)
        if not result.failure:
            rejection_path.unlink(missing_ok=True)
            return results
        log.warning("The %s `%s` graph is dropped. %s", variant.precision, graph_name, result.failure)
        cache.save_entry(rejection_path, result.failure.encode())
    raise create_no_valid_variant_error(
        graph_name, machine, results, "Try another ONNX Runtime release, or export the bundle again."
    )


def _validate_variant(
    bundle: Bundle, graph_name: str, variant: Variant, probe_set: ProbeSet
) -> VariantResult:
    content = bundle.read(variant.file)
    with_tolerances = ensure_tolerances(bundle, graph_name, variant, probe_set)
    try:
        run = load_graph(content)
        validation = validate_outputs(run, probe_set, with_tolerances)
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        return VariantResult(variant, failure=f"It does not run: {error}")
    if validation.failure:
        return VariantResult(variant, failure=f"It gives wrong results: {validation.failure}.")
    latencies = measure_latencies({graph_name: partial(run, probe_set.probes[0].inputs)}, _TIMING_SECONDS)
    return VariantResult(variant, validation.error, latencies[graph_name])
