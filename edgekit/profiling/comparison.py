"""`edgekit profile`: latency, layers, memory and power of several bundles, measured alternately."""

import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

from edgekit.backends.model import Model
from edgekit.bundle import probes
from edgekit.bundle.store import Bundle
from edgekit.detection.detector import Detector
from edgekit.evaluation.scoring import score_model
from edgekit.jetson import board
from edgekit.jetson.monitor import SensorLog, monitor_sensors
from edgekit.loading import load_model
from edgekit.media.frames import Source
from edgekit.pipeline.multi_object import MultiObjectProcessor
from edgekit.pipeline.sources import IterableStream
from edgekit.profiling.latency import (
    WARM_UP_CALL_COUNT,
    Timing,
    measure_median_ms,
    summarize_timings,
    time_model_calls,
    time_processor,
)
from edgekit.progress import Progress, ignore_progress

# Each bundle runs this long before the next: enough for a power sensor to settle, and short enough that
# temperature and load affect all bundles equally.
_TIME_SLICE_SECONDS = 1.5
_SETTLING_SECONDS = 0.2
# Power is averaged over at least this long, even if `runs` calls take less.
_MIN_POWER_SECONDS = 2.0
_TARGET_COUNTS = {"tracking": (1, 2, 4, 8), "reid": (1, 4, 16, 64), "graph": ()}


@dataclass
class _ProfiledModel:
    """A model being profiled. `bundle` is None for a detector without OSNet. `loop` yields its timings."""

    bundle: Bundle | None
    model: Model
    loop: Iterator[Timing]
    report: dict[str, Any]
    timings: list[Timing] = field(default_factory=list)
    time_ranges: list[tuple[float, float]] = field(default_factory=list)


def profile_bundles(
    bundles: Sequence[Bundle],
    *,
    backend: str = "auto",
    threads: int | None = None,
    runs: int = 200,
    source: Source | None = None,
    boxes: Sequence[Sequence[float]] = (),
    detector: Detector | None = None,
    detect_every: int = 1,
    data: Path | None = None,
    budget_ms: float | None = None,
    progress: Progress = ignore_progress,
) -> dict[str, Any]:
    """Return the report that `profile --json` prints. A value that could not be measured is None.

    Each of `bundles` is timed for `runs` calls on `source` with `boxes` (x, y, w, h in pixels), or on a generated
    clip. With a `detector`, a call is one frame of `mot` with `detect_every`, and each bundle is its OSNet.
    `data` is a labelled dataset that adds accuracy. `budget_ms` is the limit for the 95th percentile.
    """
    with ExitStack() as stack:
        subjects = []
        optional_bundles: Sequence[Bundle | None] = [*bundles] or [None]
        for bundle in optional_bundles:
            memory_before = _read_memory_mb("VmRSS")
            model: Any = stack.enter_context(load_model(bundle, backend, threads)) if bundle else detector
            if detector and source:
                processor = MultiObjectProcessor(
                    detector, model if bundle else None, detect_every=detect_every
                )
                loop = time_processor(processor, IterableStream(source, source.fps, "the source"))
            else:
                loop = time_model_calls(model, source, boxes)
            list(islice(loop, WARM_UP_CALL_COUNT))
            memory_after = _read_memory_mb("VmRSS")
            report = {
                "bundle": str(bundle.path) if bundle else "mot without OSNet",
                "model": bundle.manifest.model if bundle else model.layout,
                "backend": model.backend.description,
                "added_memory_mb": memory_after - memory_before if memory_after and memory_before else None,
            }
            subjects.append(_ProfiledModel(bundle, model, loop, report))
        with monitor_sensors(on_gpu=subjects[0].model.backend.on_gpu) as log:
            _time_alternately(subjects, runs, bool(log.source), progress)
        peak_memory_mb = _read_memory_mb("VmHWM")
        for completed, subject in enumerate(subjects, 1):
            subject.report |= _collect_measurements(subject, log, runs, budget_ms)
            progress("Layers and throughput", completed, len(subjects))
            if data is not None and subject.bundle:
                subject.bundle.require_trained()
                scores = score_model(subject.model, data, detector, progress)
                subject.report["accuracy"] = {
                    name: value for name, value in scores.items() if isinstance(value, float)
                }
    reports = [subject.report for subject in subjects]
    jetson = board.find_board()
    machine = {
        "name": (jetson and jetson.model) or f"{platform.system()} {platform.machine()}",
        "jetpack": jetson and jetson.jetpack,
        "power_mode": jetson and board.get_power_mode(),
        "sensors": log.source,
    }
    return {
        **(reports[0] if len(reports) == 1 else {}),
        "machine": machine,
        "peak_memory_mb": peak_memory_mb,
        "budget_ms": budget_ms,
        "budget_met": None if budget_ms is None else all(report["budget_met"] for report in reports),
        "bundles": reports,
    }


def _time_alternately(
    subjects: list[_ProfiledModel], runs: int, with_power: bool, progress: Progress
) -> None:
    def needs_more_runs(subject: _ProfiledModel) -> bool:
        seconds = sum(timing["total"] for timing in subject.timings)
        return len(subject.timings) < runs or (with_power and seconds < _MIN_POWER_SECONDS)

    while pending := list(filter(needs_more_runs, subjects)):
        for subject in pending:
            start_time = perf_counter()
            while perf_counter() - start_time < _TIME_SLICE_SECONDS and (
                with_power or len(subject.timings) < runs
            ):
                subject.timings.append(next(subject.loop))
            subject.time_ranges.append((start_time + _SETTLING_SECONDS, perf_counter()))
            progress("Timing", sum(min(len(entry.timings), runs) for entry in subjects), runs * len(subjects))


def _collect_measurements(
    subject: _ProfiledModel, log: SensorLog, runs: int, budget_ms: float | None
) -> dict[str, Any]:
    stages = summarize_timings(subject.timings)
    total = stages["total"]
    sensors = log.aggregate_readings(subject.time_ranges)
    bundle = subject.bundle
    return {
        "runs": len(subject.timings),
        **total,
        "fps": 1e3 / total["mean_ms"],
        "budget_met": None if budget_ms is None else total["p95_ms"] <= budget_ms,
        **asdict(sensors),
        "energy_mj": None if sensors.power_w is None else sensors.power_w * total["mean_ms"],
        "stages": stages,
        "layers": _profile_layers(bundle, subject.model) if bundle else {},
        "throughput": _measure_throughput(bundle, subject.model, runs) if bundle else [],
    }


def _profile_layers(bundle: Bundle, model: Model) -> dict[str, float]:
    """Return the milliseconds of each layer of the per-frame graph on a probe, slowest first."""
    name, graph = list(bundle.manifest.graphs.items())[-1]
    times = model.backend.profile_layers(name, probes.unpack_probes(bundle.read(graph.probes))[0].inputs)
    return dict(sorted(times.items(), key=lambda entry: -entry[1]))


def _measure_throughput(bundle: Bundle, model: Model, runs: int) -> list[dict[str, float]]:
    rows = []
    for count in _TARGET_COUNTS[bundle.manifest.task]:
        latency_ms = measure_median_ms(
            time_model_calls(model, target_count=count), max(runs // 10 // count, 3), warm_up_count=1
        )
        rows.append({"targets": count, "p50_ms": latency_ms, "targets_per_second": 1e3 * count / latency_ms})
    return rows


def _read_memory_mb(name: str) -> float | None:
    match = re.search(rf"{name}:\s*(\d+) kB", board.read_system_file(Path("/proc/self/status")) or "")
    return int(match[1]) * 1024 / 1e6 if match else None
