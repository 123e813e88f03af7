"""The accuracy gate: quantise a variant within `max_drop`, keeping layers in float if necessary, or reject it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from edgekit.arrays import Array
from edgekit.backends.functions import GraphFunction
from edgekit.backends.onnxrt import load_graph
from edgekit.backends.specs import BackendSpec
from edgekit.bundle.manifest import Variant
from edgekit.bundle.probes import Probe
from edgekit.calib import search
from edgekit.calib.qdq import Quantiser
from edgekit.progress import Progress


@dataclass
class QuantizationResult:
    """The result for one backend and form. If `content` is None there is no INT8 graph, and `note` gives the reason."""

    backend: BackendSpec
    source: Variant
    quantiser: Quantiser
    score: float
    content: bytes | None = None
    float_layers: tuple[str, ...] = ()
    note: str = ""
    is_rejected: bool = False
    milliseconds: float | None = None
    # The standard error of the difference from the float score, if there are several trials.
    uncertainty: float | None = None
    sensitivity: dict[str, float] = field(default_factory=dict)

    @property
    def int8_layer_count(self) -> int:
        return len(self.quantiser.layers) - len(self.float_layers) if self.content else 0


@dataclass(frozen=True)
class CpuResult:
    """The CPU's result, the layer selection that timing chose, and the float graph's latency."""

    result: QuantizationResult
    selection: str
    float_milliseconds: float


@dataclass(frozen=True)
class AccuracyGate:
    """`score_trials` returns a graph's score on each trial. `measure_noise` is a fast proxy, for ranking layers."""

    score_trials: Callable[[GraphFunction, str], Array]
    measure_noise: Callable[[GraphFunction], float]
    float_scores: Array
    max_drop: float
    progress: Progress

    @property
    def float_score(self) -> float:
        return float(self.float_scores.mean())

    def quantize_within_tolerance(
        self, backend: BackendSpec, source: Variant, quantiser: Quantiser, slow_layers: Sequence[str] = ()
    ) -> QuantizationResult:
        """Quantise all layers but `slow_layers`. Past `max_drop`, keep the most sensitive layers in float too."""
        initial_layers = quantiser.extend_float_layers(backend.qdq, slow_layers)
        candidates = [layer for layer in quantiser.layers if layer not in initial_layers]
        if not candidates:
            note = "every layer is a grouped convolution with a float result, which TensorRT may not build in INT8"
            return QuantizationResult(backend, source, quantiser, self.float_score, note=note)
        results_by_count = {}

        def is_accurate_with(sensitive_layers: Sequence[str]) -> bool:
            result = self._evaluate_variant(backend, source, quantiser, (*initial_layers, *sensitive_layers))
            results_by_count[len(sensitive_layers)] = result
            # A mean whose standard error exceeds the limit can pass by chance.
            return max(self.float_score - result.score, result.uncertainty or 0) <= self.max_drop

        if is_accurate_with(()):
            return results_by_count[0]
        ranking = search.rank_layers(quantiser, backend, candidates, self.measure_noise, self.progress)
        sensitive_layers = search.find_min_float_layers(list(ranking), is_accurate_with)
        if sensitive_layers is None:
            best = max(results_by_count.values(), key=lambda result: result.score)
            uncertainty = f" ± {best.uncertainty:.3f}" if best.uncertainty else ""
            note = (
                f"INT8 reaches at best {best.score:.3f}{uncertainty}, "
                f"even with {max(results_by_count)} of {len(candidates)} layers in float"
            )
            return QuantizationResult(
                backend, source, quantiser, best.score, note=note, is_rejected=True, sensitivity=ranking
            )
        result = results_by_count[len(sensitive_layers)]
        result.sensitivity = ranking
        initial_score = results_by_count[0].score
        result.note = f"{len(sensitive_layers)} returned to float for accuracy ({initial_score:.3f} without)"
        return result

    def quantize_if_faster(
        self,
        backend: BackendSpec,
        source: Variant,
        quantiser: Quantiser,
        run_float: GraphFunction,
        call: Probe,
        replayed_selection: str | None,
    ) -> CpuResult:
        """Quantise the layer selection that is fastest on `call`, or `replayed_selection` if it is given."""
        fastest, latencies = search.find_fastest_selection(quantiser, backend.qdq, run_float, call)
        selection = replayed_selection or fastest
        float_ms = latencies.pop("none")
        int8_ms = latencies.get(selection, min(latencies.values()))
        if selection != "none":
            slow_layers = search.get_float_layers(selection, quantiser)
            result = self.quantize_within_tolerance(backend, source, quantiser, slow_layers)
            if result.content is None:
                return CpuResult(result, selection, float_ms)
            if len(result.float_layers) > len(slow_layers):
                functions = {"float": run_float, "int8": load_graph(result.content)}
                float_ms, int8_ms = search.measure_graph_latencies(functions, call).values()
            result.milliseconds = int8_ms
            if selection == "dense":
                result.note = "; ".join(filter(None, ("grouped layers are faster in float", result.note)))
            if replayed_selection or search.is_int8_faster(float_ms, int8_ms):
                return CpuResult(result, selection, float_ms)
        note = f"INT8 is not faster on this CPU ({int8_ms:.1f} ms), so the CPU runs FP32"
        result = QuantizationResult(
            backend, source, quantiser, self.float_score, note=note, milliseconds=float_ms
        )
        return CpuResult(result, "none", float_ms)

    def _evaluate_variant(
        self, backend: BackendSpec, source: Variant, quantiser: Quantiser, float_layers: Sequence[str]
    ) -> QuantizationResult:
        float_layers = quantiser.extend_float_layers(backend.qdq, float_layers)
        content = quantiser.write_graph(backend.qdq, float_layers)
        stage = f"Scoring INT8 for {backend.name} ({source.form})"
        scores = self.score_trials(search.load_int8(content, backend.qdq), stage)
        result = QuantizationResult(backend, source, quantiser, float(scores.mean()), content, float_layers)
        if len(scores) > 1:
            result.uncertainty = float((scores - self.float_scores).std(ddof=1) / len(scores) ** 0.5)
        return result
