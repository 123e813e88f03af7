"""Selecting the range method, and the layers that stay in float for speed or for accuracy."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np

from edgekit.backends.functions import GraphFunction
from edgekit.backends.onnxrt import load_graph
from edgekit.backends.specs import BACKENDS, BackendSpec
from edgekit.bundle.manifest import QdqScheme
from edgekit.bundle.probes import Probe
from edgekit.calib.calibration_set import log
from edgekit.calib.qdq import Quantiser
from edgekit.calib.ranges import METHODS
from edgekit.progress import Progress, iterate_with_progress
from edgekit.timing import measure_latencies

# INT8 is used only if it is faster than float by this factor.
_MIN_SPEEDUP = 1.03
# A method replaces `mse` only if its noise is lower by this factor. A few samples cannot rank similar methods,
# nor show the cost of tighter clipping on other data.
_MIN_NOISE_RATIO = 1.25
_TIMING_SECONDS = 0.6
# A graph with a larger fraction of its layers in float is rejected.
_MAX_FLOAT_FRACTION = 0.75


def load_int8(content: bytes, scheme: QdqScheme) -> GraphFunction:
    """Load a Q/DQ graph. The symmetric scheme is simulated in float, since the CPU's integer kernels saturate on it."""
    return load_graph(content, simulate_int8=scheme == "symmetric")


def measure_output_noise(run: GraphFunction, calls: Sequence[Probe], decisions: Collection[str]) -> float:
    """Return the mean over `calls` and outputs of MSE / variance. Outputs named in `decisions` are excluded."""
    ratios = []
    for call in calls:
        for name, actual in run(call.inputs).items():
            expected = call.outputs[name].astype(np.float64)
            if name not in decisions and expected.size:
                error = ((actual - expected) ** 2).mean() if actual.shape == expected.shape else np.inf
                ratios.append(
                    error / max(expected.var() if expected.size > 1 else expected.item() ** 2, 1e-30)
                )
    return float(np.nan_to_num(np.mean(ratios), nan=1e9, posinf=1e9))


def select_range_method(
    quantiser: Quantiser, measure_noise: Callable[[GraphFunction], float], progress: Progress
) -> str:
    noise_by_method = {}
    for method in iterate_with_progress(METHODS, "Comparing range methods", len(METHODS), progress):
        quantiser.set_range_method(method)
        functions = (load_int8(quantiser.write_graph(spec.qdq), spec.qdq) for spec in BACKENDS.values())
        noise_by_method[method] = sum(map(measure_noise, functions))
    log.debug("Output noise by range method: %s", noise_by_method)
    return min(
        METHODS, key=lambda method: noise_by_method[method] * (1 if method == "mse" else _MIN_NOISE_RATIO)
    )


def get_float_layers(selection: str, quantiser: Quantiser) -> list[str]:
    """Return the layers outside `selection`, which names the CPU's INT8 layers: all, dense (ungrouped) or none."""
    return [
        name
        for name, is_grouped in quantiser.layers.items()
        if selection == "none" or (is_grouped and selection == "dense")
    ]


def find_fastest_selection(
    quantiser: Quantiser, scheme: QdqScheme, run_float: GraphFunction, call: Probe
) -> tuple[str, dict[str, float]]:
    """Return the fastest selection of INT8 layers on `call`, and each selection's latency in milliseconds."""
    functions = {"none": run_float, "all": load_graph(quantiser.write_graph(scheme))}
    grouped_layers = get_float_layers("dense", quantiser)
    if 0 < len(grouped_layers) < len(quantiser.layers):
        functions["dense"] = load_graph(quantiser.write_graph(scheme, grouped_layers))
    latencies = measure_graph_latencies(functions, call)
    return min(
        latencies, key=lambda name: latencies[name] * (1 if name == "none" else _MIN_SPEEDUP)
    ), latencies


def measure_graph_latencies(functions: dict[str, GraphFunction], call: Probe) -> dict[str, float]:
    return measure_latencies(
        {name: partial(run, call.inputs) for name, run in functions.items()}, _TIMING_SECONDS
    )


def is_int8_faster(float_ms: float, int8_ms: float) -> bool:
    return int8_ms * _MIN_SPEEDUP < float_ms


def rank_layers(
    quantiser: Quantiser,
    backend: BackendSpec,
    layers: Sequence[str],
    measure_noise: Callable[[GraphFunction], float],
    progress: Progress,
) -> dict[str, float]:
    """Return the output noise with each of `layers` alone in INT8, in descending order."""
    noise_by_layer = {}
    for layer in iterate_with_progress(layers, f"Ranking layers for {backend.name}", len(layers), progress):
        content = quantiser.write_graph(backend.qdq, quantiser.layers.keys() - {layer})
        noise_by_layer[layer] = measure_noise(load_int8(content, backend.qdq))
    return dict(sorted(noise_by_layer.items(), key=lambda entry: -entry[1]))


def find_min_float_layers(
    ranked_layers: Sequence[str], is_accurate_with: Callable[[Sequence[str]], bool]
) -> Sequence[str] | None:
    """Return the shortest prefix of `ranked_layers` that `is_accurate_with` accepts, by exponential search, or None."""
    max_count = int(len(ranked_layers) * _MAX_FLOAT_FRACTION)
    failing_count = 0
    passing_count = 1
    while True:
        passing_count = min(passing_count, max_count)
        if passing_count <= failing_count:
            return None
        if is_accurate_with(ranked_layers[:passing_count]):
            break
        failing_count = passing_count
        passing_count *= 2
    while passing_count - failing_count > 1:
        middle = (failing_count + passing_count) // 2
        if is_accurate_with(ranked_layers[:middle]):
            passing_count = middle
        else:
            failing_count = middle
    return ranked_layers[:passing_count]
