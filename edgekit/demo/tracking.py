"""The included tracker on one clip, at each precision of each backend, compared with the CPU in FP32."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgekit.arrays import Array
from edgekit.backends.specs import BackendSpec
from edgekit.bundle.manifest import Precision
from edgekit.bundle.store import open_included_bundle
from edgekit.demo import isolation
from edgekit.errors import EdgekitError
from edgekit.evaluation.boxes import compute_one_pass_scores
from edgekit.evaluation.one_pass import track_target
from edgekit.geometry import compute_iou
from edgekit.loading import load_model
from edgekit.media.frames import open_source
from edgekit.profiling.latency import measure_median_ms, time_model_calls

_TIMED_FRAMES = 200
# Rounding alone does not take the mean IoU with the CPU's FP32 boxes under this.
_MIN_IOU = 0.9


@dataclass(frozen=True)
class _TrackingRun:
    ran: Precision
    boxes: Array
    p50_ms: float


@dataclass(frozen=True)
class PrecisionResult:
    """`ran` is the precision of the per-frame graph that was actually used. `precision` is OTB's, at 20 pixels."""

    backend: str
    requested: Precision
    ran: Precision | None = None
    success_auc: float | None = None
    precision: float | None = None
    iou_with_cpu: float | None = None
    p50_ms: float | None = None
    fault: str | None = None


def compare_precisions(backends: list[BackendSpec], clip: Path, truth: Array) -> Iterator[PrecisionResult]:
    """Yield a result for each precision, even one that fails. If `backends` includes the CPU, it has to be first."""
    reference = None
    for spec in backends:
        for requested in reversed(spec.precisions):
            logging.getLogger("edgekit").info("Running %s in %s.", spec.name, requested)
            arguments = spec.name, requested, clip, truth[0]
            try:
                run = (
                    isolation.run_in_subprocess(_track_clip, *arguments)
                    if spec.on_gpu
                    else _track_clip(*arguments)
                )
            except EdgekitError as error:
                yield PrecisionResult(spec.name, requested, fault=error.cause)
                continue
            if not spec.on_gpu and run.ran == "fp32":
                reference = run.boxes
            agreement = None if reference is None else float(compute_iou(run.boxes, reference).mean())
            differs = agreement is not None and agreement < _MIN_IOU
            scores = compute_one_pass_scores(run.boxes, truth)
            yield PrecisionResult(
                spec.name,
                requested,
                run.ran,
                scores["success_auc"],
                scores["precision"],
                agreement,
                run.p50_ms,
                "Its boxes differ from the CPU's." if differs else None,
            )


def _track_clip(backend: str, precision: Precision, clip: Path, box: Array) -> _TrackingRun:
    with load_model(open_included_bundle().with_precision(precision), backend) as tracker:
        boxes = np.array([result.box for result in track_target(tracker, open_source(clip), box)])
        milliseconds = measure_median_ms(time_model_calls(tracker), _TIMED_FRAMES)
        return _TrackingRun(tracker.backend.variants["step"].precision, boxes, milliseconds)
