"""Deriving a variant's tolerances and margins from the error that a simulation of its precision shows."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from edgekit.arrays import Array, Feeds
from edgekit.bundle.manifest import PLUGIN_FORM, Variant
from edgekit.bundle.store import Bundle
from edgekit.graphs.decisions import expose_decisions
from edgekit.graphs.half import with_half_rounding
from edgekit.validation.comparison import OutputComparator
from edgekit.validation.margins import compute_margins
from edgekit.validation.outputs import ProbeSet
from edgekit.validation.reference import load_reference

_MIN_TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "int8": 5e-2}
# An engine rounds at other points than the simulation does, so its error may be this multiple of the simulated one.
_NOISE_FACTORS = {"fp32": 0, "fp16": 3, "int8": 2}
# The error of an output with fewer elements than this varies more between roundings, so it gets a further factor.
_SMALL_OUTPUT_SIZE = 64
_SMALL_OUTPUT_FACTOR = 1.5


def measure_tolerances(
    variant: Variant, fp32: bytes, probe_set: ProbeSet, quantised: bytes | None = None
) -> Variant:
    """Return `variant` with its error, tolerances and margins.

    Args:
        variant: Its precision selects the simulation.
        fp32: The serialised FP32 graph that the variant was made from.
        probe_set: The probes to simulate on.
        quantised: The serialised Q/DQ graph of an INT8 variant.
    """
    simulated = with_half_rounding(fp32) if variant.precision == "fp16" else quantised or fp32
    probe_outputs, margins = _simulate_precision(fp32, simulated, probe_set)
    comparator = OutputComparator(probe_set.probes, variant.precision, probe_set.may_detect)
    rows = [comparator.compute_errors(index, outputs) for index, outputs in enumerate(probe_outputs)]
    variant = replace(variant, margins=tuple(map(_round_to_three_digits, margins)))
    if any(math.isinf(error) for row in rows for error in row.values()):
        return replace(variant, error=math.inf, tolerances=dict.fromkeys(rows[0], 0.0))
    tolerances = {}
    max_error = 0.0
    for name in rows[0]:
        errors = np.array([row[name] for row in rows])
        noise = float(errors.max())
        output = probe_set.probes[0].outputs.get(name)
        if probe_set.is_decision(name):
            # The error of a flipped arg-max is not rounding noise, unless over a quarter of the probes flip.
            noise = max(errors[margins > 0].max(initial=0), np.quantile(errors, 0.75, method="lower"))
        elif output is not None:
            max_error = max(max_error, noise)
        factor: float = _NOISE_FACTORS[variant.precision]
        if output is None or output.size < _SMALL_OUTPUT_SIZE:
            factor *= _SMALL_OUTPUT_FACTOR
        tolerances[name] = _round_to_three_digits(max(_MIN_TOLERANCES[variant.precision], factor * noise))
    return replace(variant, error=max_error, tolerances=tolerances)


def ensure_tolerances(bundle: Bundle, graph_name: str, variant: Variant, probe_set: ProbeSet) -> Variant:
    """Return `variant`, after measuring its tolerances if it has none, as in a format 1 bundle."""
    if variant.tolerances:
        return variant
    sources = [
        source
        for source in bundle.manifest.graphs[graph_name].variants
        if source.precision == "fp32" and source.form != PLUGIN_FORM
    ]
    source = next((source for source in sources if source.form == variant.form), sources[0])
    quantised = bundle.read(variant.file) if variant.qdq else None
    return measure_tolerances(variant, bundle.read(source.file), probe_set, quantised)


def _simulate_precision(fp32: bytes, simulated: bytes, probe_set: ProbeSet) -> tuple[Sequence[Feeds], Array]:
    """Return the outputs of `simulated` for each probe, and the minimum margin of its decisions on each."""
    if not probe_set.decisions:
        return _run_reference(simulated, probe_set), np.zeros(0)
    exposed, decisions = expose_decisions(fp32)
    exact = _run_reference(exposed, probe_set)
    outputs = exact if simulated is fp32 else _run_reference(expose_decisions(simulated)[0], probe_set)
    margins = [
        compute_margins(decision.get_scores(exact), decision.get_scores(outputs)) for decision in decisions
    ]
    return outputs, np.min(margins, axis=0)


def _run_reference(content: bytes, probe_set: ProbeSet) -> Sequence[Feeds]:
    run = load_reference(content)
    return [run(probe.inputs) for probe in probe_set.probes]


def _round_to_three_digits(value: float) -> float:
    return float(f"{value:.3g}")
