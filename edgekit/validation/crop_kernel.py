"""Validation of the crop kernel against OpenCV, and timing of each route on this machine. The report is cached."""

import hashlib
import logging
from contextlib import suppress
from functools import partial

import cv2
import msgspec
import numpy as np

from edgekit import cache
from edgekit.arrays import Array
from edgekit.backends.trt.cropper import KERNEL_NAME, Cropper, Route, get_request_kind
from edgekit.backends.trt.gpu import Gpu
from edgekit.crops import (
    Crop,
    CropBatch,
    Padded,
    Planar,
    Resize,
    Warp,
    create_letterbox_crop,
    create_square_crop,
    create_stretched_crop,
)
from edgekit.errors import EdgekitError
from edgekit.plugins.ptx import read_ptx
from edgekit.records import Record
from edgekit.timing import measure_latencies

log = logging.getLogger("edgekit")

# Increment this to invalidate cached reports after a change to the validation or to the kernel's host code.
_CACHE_VERSION = 2
# In grey levels. OpenCV rounds after each stage, and before version 5 its warps round positions to 1/32 pixel.
_MAX_MEAN_ERROR = 1.0
_MAX_PIXEL_ERROR = 12.0
_TIMING_SECONDS = 0.15
_FILL = 40, 110, 200


class CropRouteResult(Record, frozen=True):
    """The result for the request kind `kind`.

    `error` is the largest mean error of any crop, in grey levels. `milliseconds` is the median latency by route, and
    `route` is the fastest.
    """

    kind: str
    error: float
    milliseconds: dict[Route, float]
    route: Route


class CropReport(Record, frozen=True):
    """One result in `trials` for each request kind. If `fault` holds an error message, the kernel is disabled."""

    trials: tuple[CropRouteResult, ...] = ()
    fault: str | None = None


def open_cropper(gpu: Gpu, recheck: bool = False) -> tuple[Cropper | None, CropReport]:
    """Load the crop kernel on `gpu`, validate it and select its routes. `recheck` ignores the cached report.

    Return the cropper and the report. The cropper is None if the kernel fails to load or fails validation.
    """
    try:
        cropper = Cropper(gpu)
    except EdgekitError as error:
        log.warning("Crops are extracted on the CPU, because the crop kernel failed to load. %s", error.cause)
        return None, CropReport(fault=error.cause)
    digest = hashlib.sha256(read_ptx(KERNEL_NAME)).hexdigest()
    machine = gpu.description, gpu.call("cuDriverGetVersion"), cv2.__version__
    path = cache.get_entry_path(".crops", _CACHE_VERSION, digest, machine)
    if not recheck and (stored := cache.load_entry(path)):
        report = msgspec.json.decode(stored, type=CropReport)
    else:
        try:
            report = _validate_and_time_routes(cropper, gpu.is_integrated)
        except EdgekitError as error:
            # A kernel fault invalidates this process's CUDA context. Caching the failure protects later processes.
            report = CropReport(fault=error.cause)
        with suppress(EdgekitError):  # With a read-only cache, every process validates again.
            cache.save_entry(path, msgspec.json.encode(report))
    if report.fault:
        log.warning(
            "Crops are extracted on the CPU, because the crop kernel failed validation. %s "
            "`edgekit build BUNDLE --force` repeats the validation.",
            report.fault,
        )
        with suppress(EdgekitError):
            cropper.close()
        return None, report
    cropper.routes = {trial.kind: trial.route for trial in report.trials}
    return cropper, report


def _validate_and_time_routes(cropper: Cropper, is_integrated: bool) -> CropReport:
    routes: list[Route] = ["copied", "mapped"] if is_integrated else ["copied"]
    trials = []
    for typical, *edge_cases in _create_test_batches(_create_test_frame()):
        kind = get_request_kind(typical.requests[0])
        max_mean_error = 0.0
        for crops in (typical, *edge_cases):
            first_request = crops.requests[0]
            grey_level = first_request.scale if isinstance(first_request, Planar) else 1.0
            expected = crops.extract().astype(np.float32)
            for route in routes:
                pixel_errors = np.abs(cropper.extract(crops, route) - expected) / grey_level
                mean_error = float(pixel_errors.reshape(-1, *first_request.shape).mean((1, 2, 3)).max())
                if not (mean_error <= _MAX_MEAN_ERROR and pixel_errors.max() <= _MAX_PIXEL_ERROR):
                    error_summary = (
                        f"{mean_error:.2g} grey levels on average, and by up to {pixel_errors.max():.3g}"
                    )
                    return CropReport(fault=f"Its {kind} crops differ from OpenCV's by {error_summary}.")
                max_mean_error = max(max_mean_error, mean_error)
        timed_routes: list[Route] = ["host", *routes]
        calls = {route: partial(cropper.extract_on_device, typical, route) for route in timed_routes}
        milliseconds = measure_latencies(calls, _TIMING_SECONDS)
        trials.append(
            CropRouteResult(
                kind, max_mean_error, milliseconds, min(milliseconds, key=milliseconds.__getitem__)
            )
        )
    return CropReport(tuple(trials))


def _create_test_frame() -> Array:
    """Return a 1080p noise image, in which a shift of 0.1 pixel causes an error of over one grey level."""
    noise = np.random.default_rng(0).integers(0, 256, (270, 480, 3), np.uint8)
    return cv2.resize(noise, (1920, 1080))


def _create_test_batches(frame: Array) -> list[list[CropBatch]]:
    """For each request kind, return a typical batch, which is timed, then batches that cover every kernel branch."""
    off_frame = create_stretched_crop(frame, (1900.6, 12.2), (0.7, 1.3), 64, _FILL)
    sparse = create_stretched_crop(frame, (700.0, 900.0), (9.5, 11.0), 64, _FILL)
    windowed = Warp(frame, (-20.5, 1040.25), (1.1, 0.9), (64, 64), _FILL, window=(3, 5, 50, 40))
    region = create_square_crop(frame, (30, 500), 150, 70, _FILL)
    pyramid = [create_square_crop(region, (35.5, 35.5), side, 64, _FILL) for side in (64, 67, 70)]
    canvas = Padded(create_square_crop(frame, (900, 1070), 90, 48, _FILL), (8, 8), (64, 64))
    person_crops = [
        Resize(frame, (400 * n, 100 * n, 90, 240), (128, 256), filter="halving") for n in range(4)
    ]
    halved = [Resize(frame, (5, 9, w, h), (32, 64), filter="halving") for w, h in ((71, 100), (140, 288))]
    inputs: list[list[list[Crop]]] = [
        [
            [create_stretched_crop(frame, (950.3, 520.7), (1.9, 2.1), 211, _FILL)],
            [off_frame, sparse, windowed],
        ],
        [[create_square_crop(frame, (950, 520), 400, 255, _FILL)], [*pyramid, canvas]],
        [[*person_crops], [*halved]],
        [[create_letterbox_crop(frame, (416, 416))], [create_letterbox_crop(frame, (96, 96))]],
        [
            [Planar(create_letterbox_crop(frame, (416, 416)))],
            [Planar(create_letterbox_crop(frame, (96, 96)), "float16", 1 / 255, True)],
        ],
    ]
    return [[CropBatch(batch, (len(batch), *batch[0].shape)) for batch in batches] for batches in inputs]
