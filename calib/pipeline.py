"""`edgekit quantize`: record calls, set ranges, write and validate Q/DQ graphs, and write the bundle."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from edgekit.arrays import Array
from edgekit.backends.functions import FunctionBackend, GraphFunction
from edgekit.backends.onnxrt import load_graph
from edgekit.backends.recording import create_recording_backend
from edgekit.backends.specs import BACKENDS, ONNX_RUNTIME
from edgekit.bundle.manifest import PLUGIN_FORM, Calibration, Graph, Manifest, Measurement, Variant
from edgekit.bundle.probes import Probe
from edgekit.bundle.store import Bundle, check_destination, open_bundle, write_bundle
from edgekit.calib import assembly, probe_selection, search
from edgekit.calib.calibration_set import CalibrationSet
from edgekit.calib.clips import find_clips
from edgekit.calib.equalise import equalise_channels
from edgekit.calib.feeds import FeedsSet
from edgekit.calib.gate import AccuracyGate, CpuResult, QuantizationResult
from edgekit.calib.implicit import compute_tensor_scales, format_calibration_cache, simulate_cache
from edgekit.calib.qdq import Quantiser
from edgekit.calib.ranges import METHODS
from edgekit.calib.reid import ReidSet
from edgekit.calib.statistics import gather_statistics
from edgekit.calib.tracking import TrackingSet
from edgekit.detection.layout_inference import read_layout_hints
from edgekit.errors import EdgekitError
from edgekit.loading import create_model
from edgekit.progress import Progress, ignore_progress, iterate_with_progress
from edgekit.validation.outputs import ProbeSet

# If the float model scores less than this, any INT8 graph would pass the gate.
_MIN_FLOAT_SCORE = 0.1


@dataclass(frozen=True)
class Quantized:
    """The written `bundle`, and in `results` the result for each backend and form of its quantised `graph`.

    `data` describes the validation data. Latencies are the CPU's, on the first of the calibration `calls`.
    """

    bundle: Bundle
    graph: str
    metric: str
    data: str
    float_score: float
    float_milliseconds: float
    results: list[QuantizationResult]
    calls: list[Probe]
    # The simulated score with the calibration cache, in which no layer returns to float.
    cache_score: float


@dataclass(frozen=True)
class _FloatModel:
    """The FP32 bundle, its files without any FP16 or INT8 graph, and a function that runs each of its graphs."""

    bundle: Bundle
    files: Mapping[str, bytes]
    functions: Mapping[str, GraphFunction]

    @property
    def manifest(self) -> Manifest:
        return self.bundle.manifest

    def get_source_variants(self, graph_name: str) -> list[Variant]:
        """Return the variants that can be quantised: FP32, in every form that needs no plugin."""
        variants = self.manifest.graphs[graph_name].variants
        return [
            variant for variant in variants if variant.precision == "fp32" and variant.form != PLUGIN_FORM
        ]


def quantize(
    bundle: str | os.PathLike[str],
    data: Any,
    output: str | os.PathLike[str],
    *,
    box: Sequence[float] | None = None,
    guess_boxes: bool = False,
    detector_format: str | None = None,
    max_drop: float = 0.01,
    method: str = "auto",
    seed: int = 0,
    metric: Callable[[Any], float] | None = None,
    replay: str | os.PathLike[str] | None = None,
    rank_layers: bool = False,
    store_samples: bool = False,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> Quantized:
    """Write an INT8 version of `bundle` to `output`, or raise if its metric drops too far. See docs/quantize.md.

    Args:
        bundle: The path of the source bundle, or "edgetrack".
        data: A path, a list of paths, or an iterable of samples.
        output: The path of the new bundle. An existing one is replaced only with `force`.
        box: A tracker's target in a single unlabelled clip, as x, y, w, h in pixels.
        guess_boxes: Whether to track the most detailed patch of each unlabelled clip.
        detector_format: A detector's output layout, as in `load_detector`.
        max_drop: The largest accepted decrease of the metric.
        method: The range method: "auto", "mse", "minmax", "percentile" or "entropy".
        seed: The seed for sampling the data.
        metric: A function that scores a loaded model, higher being better, in place of the task's metric.
        replay: An earlier result, whose `seed`, `method`, `max_drop` and timed layer selection are reused.
        rank_layers: Whether to compute each layer's sensitivity even if the gate does not need it.
        store_samples: Whether to store a few inputs from `data` in the bundle as probes.
        progress: Called with a stage's name, its completed count and its total count.
    """
    source = open_bundle(bundle).with_precision("fp32")
    options = _read_calibration(replay) if replay is not None else Calibration(seed, method, max_drop, {})
    _require_range_method(options.method)
    check_destination(Path(output), force)
    model = _load_float_model(source)

    dataset = _create_calibration_set(model, data, box, guess_boxes, detector_format, options.seed, progress)
    metric_name, data_summary = ("custom", "your metric") if metric else (dataset.metric, dataset.summary)
    gate = _create_gate(model, dataset, metric, options.max_drop, progress)
    quantisers, method = _create_quantisers(model, dataset, options, progress)
    options = replace(options, method=method)
    results, cpu = _quantize_for_backends(model, dataset, gate, quantisers, options, metric_name)
    if rank_layers:
        _add_sensitivity(results, gate)

    files = dict(model.files)
    probes = _select_probes(model, dataset, results, store_samples)
    graphs = _assemble_graphs(model, dataset.graph, probes, results, files)
    files[f"{dataset.graph}.calibration.cache"], cache_score = _create_cache(model, dataset, gate, options)
    measurements = assembly.create_measurements(
        metric_name, data_summary, gate.float_score, cache_score, results
    )
    calibration = replace(options, cpu_layers={dataset.graph: cpu.selection})
    manifest = _create_manifest(model.manifest, graphs, measurements, calibration)
    return Quantized(
        bundle=write_bundle(Path(output), manifest, files, force),
        graph=dataset.graph,
        metric=metric_name,
        data=data_summary,
        float_score=gate.float_score,
        float_milliseconds=cpu.float_milliseconds,
        results=results,
        calls=dataset.calls,
        cache_score=cache_score,
    )


def _read_calibration(path: str | os.PathLike[str]) -> Calibration:
    if calibration := open_bundle(path).manifest.calibration:
        return calibration
    raise EdgekitError(
        f"{path} was not quantised, so there is nothing to replay.", "Name a result of quantize."
    )


def _require_range_method(method: str) -> None:
    if method not in ("auto", *METHODS):
        raise EdgekitError(
            f"There is no range method {method!r}.", f"Choose one of: auto, {', '.join(METHODS)}."
        )


def _load_float_model(bundle: Bundle) -> _FloatModel:
    graphs = bundle.manifest.graphs
    variants = (variant for graph in graphs.values() for variant in graph.variants)
    derived_files = {variant.file for variant in variants if variant.precision != "fp32"}
    files = {name: bundle.read(name) for name in bundle.manifest.files if name not in derived_files}
    functions = {
        name: load_graph(files[ONNX_RUNTIME.get_candidates(bundle, name)[0].file]) for name in graphs
    }
    return _FloatModel(bundle, files, functions)


def _create_calibration_set(
    model: _FloatModel,
    data: Any,
    box: Sequence[float] | None,
    guess_boxes: bool,
    detector_format: str | None,
    seed: int,
    progress: Progress,
) -> CalibrationSet:
    manifest = model.manifest
    if box is not None and manifest.task != "tracking":
        raise EdgekitError(
            f"--box names a tracker's target, and {manifest.model} is not a tracker.", "Omit it."
        )
    if detector_format is not None and manifest.task != "graph":
        raise EdgekitError(f"--detector-format is given, and {manifest.model} is not a detector.", "Omit it.")
    random = np.random.default_rng(seed)
    latest_calls: dict[str, Probe] = {}
    batch_size = min(graph.cpu_batch for graph in manifest.graphs.values())
    recorded_model = create_model(
        create_recording_backend(model.functions, latest_calls.__setitem__, batch_size), manifest.settings
    )
    if manifest.task == "tracking":
        return TrackingSet(find_clips(data, box, guess_boxes), recorded_model, latest_calls, progress)
    if manifest.task == "reid":
        return ReidSet(data, recorded_model, latest_calls, random, progress)
    hints = read_layout_hints(model.bundle, detector_format)
    return FeedsSet(data, recorded_model, hints.metadata, random, progress, hints.detector_format)


def _create_gate(
    model: _FloatModel,
    dataset: CalibrationSet,
    metric: Callable[[Any], float] | None,
    max_drop: float,
    progress: Progress,
) -> AccuracyGate:
    """Score the float model, and return the gate that compares INT8 graphs with it."""
    manifest = model.manifest
    graph = manifest.graphs[dataset.graph]

    def score_trials(run: GraphFunction, stage: str) -> Array:
        backend = FunctionBackend({**model.functions, dataset.graph: run}, graph.cpu_batch)
        loaded = create_model(backend, manifest.settings)
        return np.array([float(metric(loaded))]) if metric else dataset.score_trials(loaded, stage)

    has_known_scale = not (metric or manifest.weights.random)
    if has_known_scale:
        dataset.require_enough_trials(max_drop)
    float_scores = score_trials(model.functions[dataset.graph], "Scoring FP32")
    float_score = float(float_scores.mean())
    if not np.isfinite(float_score) or (has_known_scale and float_score < _MIN_FLOAT_SCORE):
        raise EdgekitError(
            f"The float model itself scores only {float_score:.3f} on this data, so INT8 cannot be validated on it.",
            "Check the labels, and the pixel conventions that the bundle was exported with.",
        )
    calls = dataset.calls[:: len(dataset.calls) // 3 + 1]
    measure_noise = partial(search.measure_output_noise, calls=calls, decisions=graph.decisions)
    limit = np.inf if manifest.weights.random else max_drop
    return AccuracyGate(score_trials, measure_noise, float_scores, limit, progress)


def _create_quantisers(
    model: _FloatModel, dataset: CalibrationSet, options: Calibration, progress: Progress
) -> tuple[dict[str, Quantiser], str]:
    """Return a quantiser with its ranges set for each source variant's file, and the range method that set them."""
    all_feeds = [call.inputs for call in dataset.calls]
    quantisers = {}
    for variant in model.get_source_variants(dataset.graph):
        content = equalise_channels(model.files[variant.file], all_feeds[::2])
        samples = iterate_with_progress(all_feeds, "Measuring ranges", len(all_feeds), progress)
        quantisers[variant.file] = Quantiser(content, gather_statistics(content, samples, options.seed))
    method = options.method
    if method == "auto":
        calls = dataset.calls[1 :: len(dataset.calls) // 8 + 1]
        decisions = model.manifest.graphs[dataset.graph].decisions
        measure_noise = partial(search.measure_output_noise, calls=calls, decisions=decisions)
        method = search.select_range_method(next(iter(quantisers.values())), measure_noise, progress)
    for quantiser in quantisers.values():
        quantiser.set_range_method(method)
    return quantisers, method


def _quantize_for_backends(
    model: _FloatModel,
    dataset: CalibrationSet,
    gate: AccuracyGate,
    quantisers: Mapping[str, Quantiser],
    options: Calibration,
    metric_name: str,
) -> tuple[list[QuantizationResult], CpuResult]:
    """Return the result for each backend and form, and the CPU's timing. Raise if a backend rejects all its forms."""
    name = dataset.graph
    source_variants = model.get_source_variants(name)
    all_results = []
    for backend in BACKENDS.values():
        variants = [
            variant
            for variant in backend.get_supported_variants(model.manifest.graphs[name])
            if variant in source_variants
        ]
        if backend.tunes_on_device:
            results = [
                gate.quantize_within_tolerance(backend, variant, quantisers[variant.file])
                for variant in variants
            ]
        else:
            (variant,) = variants
            replayed_selection = options.cpu_layers.get(name)
            cpu = gate.quantize_if_faster(
                backend,
                variant,
                quantisers[variant.file],
                model.functions[name],
                dataset.calls[0],
                replayed_selection,
            )
            results = [cpu.result]
        if all(result.is_rejected for result in results):
            raise EdgekitError(
                f"For {backend.name}, {metric_name} is {gate.float_score:.3f} in float and may fall by "
                f"{options.max_drop}, but {results[0].note}. Nothing was written.",
                "Calibrate on more varied data, allow more with --max-drop, or deploy FP16.",
            )
        all_results += results
    return all_results, cpu


def _add_sensitivity(results: Sequence[QuantizationResult], gate: AccuracyGate) -> None:
    """Rank the layers of the first GPU result, unless the gate has already ranked those of any result."""
    if not any(result.sensitivity for result in results):
        result = next(result for result in results if result.backend.on_gpu)
        layers = list(result.quantiser.layers)
        result.sensitivity = search.rank_layers(
            result.quantiser, result.backend, layers, gate.measure_noise, gate.progress
        )


def _select_probes(
    model: _FloatModel, dataset: CalibrationSet, results: Sequence[QuantizationResult], store_samples: bool
) -> list[Probe]:
    task = model.manifest.task
    samples = probe_selection.select_samples(dataset.calls, task) if store_samples else []
    if task == "tracking":
        # Generated scenes have the motion and the changes of scale that the user's clips may lack.
        return [*probe_selection.get_tracker_probes(model.bundle, model.functions), *samples]
    if samples:
        return samples
    run_int8 = next(
        (
            search.load_int8(result.content, result.backend.qdq)
            for result in results
            if result.content and result.backend.on_gpu
        ),
        None,
    )
    return probe_selection.synthesize_probes(dataset.calls, task, model.functions[dataset.graph], run_int8)


def _assemble_graphs(
    model: _FloatModel,
    quantised_name: str,
    probes: Sequence[Probe],
    results: Sequence[QuantizationResult],
    files: dict[str, bytes],
) -> dict[str, Graph]:
    """Return the manifest's graphs, and update `files`. The graph `quantised_name` gets `probes` and `results`."""
    graphs = {}
    for name, graph in model.manifest.graphs.items():
        if name == quantised_name:
            reference = ProbeSet.from_probes(probes, graph, model.manifest.task)
            graph = assembly.add_float_variants(name, graph, reference, files)
            graphs[name] = assembly.add_int8_variants(graph, results, reference, files)
        else:
            graphs[name] = assembly.add_float_variants(
                name, graph, ProbeSet.from_bundle(model.bundle, name), files
            )
    return graphs


def _create_cache(
    model: _FloatModel, dataset: CalibrationSet, gate: AccuracyGate, options: Calibration
) -> tuple[bytes, float]:
    """Return the TensorRT calibration cache, and its simulated score."""
    content = model.files[model.get_source_variants(dataset.graph)[0].file]
    samples = (call.inputs for call in dataset.calls[::4])
    scales = compute_tensor_scales(content, samples, options.method, options.seed)
    run = search.load_int8(simulate_cache(content, scales), "symmetric")
    score = gate.score_trials(run, "Scoring the calibration cache").mean()
    return format_calibration_cache(scales), float(np.nan_to_num(score))


def _create_manifest(
    source: Manifest, graphs: dict[str, Graph], measurements: Sequence[Measurement], calibration: Calibration
) -> Manifest:
    export_measurements = [
        entry for entry in source.measurements if not entry.name.startswith(("fp32_", "int8_"))
    ]
    return replace(
        source,
        precision="int8",
        graphs=graphs,
        measurements=(*export_measurements, *measurements),
        calibration=calibration,
    )
