"""`edgekit.build`: build and validate a bundle for this machine, and report on each variant."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from edgekit.backends.specs import BACKENDS, TENSORRT, describe_variants
from edgekit.bundle.manifest import Precision
from edgekit.bundle.store import Bundle, open_bundle
from edgekit.errors import EdgekitError
from edgekit.validation.outputs import VariantResult
from edgekit.validation.selection import check_backend_name

if TYPE_CHECKING:
    from edgekit.validation.crop_kernel import CropRouteResult

VariantStatus = Literal["built", "cached", "slower", "dropped", "passed", "unchecked"]


@dataclass(frozen=True)
class VariantReport:
    """One variant of one graph.

    Attributes:
        graph: The graph's name, such as "step".
        precision: "fp32", "fp16" or "int8".
        form: Which of the graph's equivalent forms this is.
        status: "built" or "cached" for the engine in use, "passed" for the CPU graph in use, "slower" for a valid
            engine that is not used, "dropped" for one that failed, and "unchecked" in a dry run.
        probe_error: The maximum relative error on the probes, if the variant passed.
        milliseconds: The median latency of one call, if the variant passed.
        failure: Why the variant was dropped.
        engine_bytes: The engine's size, in a dry run.
    """

    graph: str
    precision: Precision
    form: str
    status: VariantStatus
    probe_error: float | None = None
    milliseconds: float | None = None
    failure: str | None = None
    engine_bytes: int | None = None


@dataclass(frozen=True)
class BuildReport:
    """The result of `build`.

    Attributes:
        backend: The library, the device and each graph's precision, as text.
        engines: One entry for each variant that was tried.
        crops: The crop kernel's error and timings for each kind of request.
        crop_fault: Why the crop kernel is not used, or None if it passed or there is no GPU.
    """

    backend: str
    engines: Sequence[VariantReport]
    crops: Sequence["CropRouteResult"] = ()
    crop_fault: str | None = None


def build(
    path: str | os.PathLike[str], backend: str = "auto", *, force: bool = False, dry_run: bool = False
) -> BuildReport:
    """Build a bundle's TensorRT engines for this machine, validate them, and cache the fastest for each graph.

    Args:
        path: A bundle's directory, or "edgetrack" for the included tracker.
        backend: "auto" and "tensorrt" build engines. "onnxruntime" validates the CPU's graphs instead.
        force: Ignore cached engines, and retry candidates that were dropped.
        dry_run: Only build the engines, without running or caching them. TensorRT for RTX needs no GPU for this.

    Raises:
        EdgekitError: There is no usable GPU, or no variant of some graph passes its probes.
    """
    check_backend_name(backend)
    on_gpu = BACKENDS.get(backend, TENSORRT).on_gpu
    if dry_run and not on_gpu:
        raise EdgekitError("--dry-run is for TensorRT's builder.", "Leave out --dry-run or --backend.")
    bundle = open_bundle(path)
    if dry_run:
        return _build_without_running(bundle)
    return _build_engines(bundle, force) if on_gpu else _validate_on_cpu(bundle)


def _build_without_running(bundle: Bundle) -> BuildReport:
    from edgekit.backends.trt.builder import load_builder
    from edgekit.validation.candidates import get_buildable_tiers, read_engine_source

    builder = load_builder()
    reports = []
    for name, graph in bundle.manifest.graphs.items():
        for variant in get_buildable_tiers(bundle, name, builder)[0]:
            source = read_engine_source(bundle, name, variant)
            engine, _ = builder.build(source, graph.dims, for_this_gpu=False)
            reports.append(
                VariantReport(name, variant.precision, variant.form, "unchecked", engine_bytes=len(engine))
            )
    return BuildReport(f"{builder.description}; the engines were neither run, checked nor kept", reports)


def _build_engines(bundle: Bundle, force: bool) -> BuildReport:
    from edgekit.backends.trt.builder import load_builder_for_gpu
    from edgekit.backends.trt.gpu import Gpu
    from edgekit.validation.crop_kernel import open_cropper
    from edgekit.validation.engine_factory import EngineFactory
    from edgekit.validation.tensorrt import select_engines

    try:
        gpu = Gpu()
    except EdgekitError as error:
        raise EdgekitError(
            f"{error.cause} Engines are built and checked on the GPU that will run them.",
            "Run this on the device. Here, --backend onnxruntime checks the CPU's graphs, and --dry-run shows "
            "whether the engines build.",
        ) from error
    builder = load_builder_for_gpu(gpu)
    selected = select_engines(bundle, builder, gpu, force)
    reports = []
    for name, selection in selected.items():
        for result in selection.results:
            status: VariantStatus = "built" if result.variant == selection.variant else "slower"
            reports.append(_create_report(name, result, status))
        if not selection.results:
            factory = EngineFactory(bundle, name, builder, gpu)
            result = factory.validate_engine(selection.engine, selection.variant)
            if result.failure:
                return _build_engines(bundle, force=True)
            reports.append(_create_report(name, result, "cached"))
    cropper, crop_report = open_cropper(gpu, force)
    if cropper is not None:
        cropper.close()
    precisions = describe_variants({name: selection.variant for name, selection in selected.items()})
    description = f"{builder.description} on {gpu.description} ({precisions})"
    return BuildReport(description, reports, crop_report.trials, crop_report.fault)


def _validate_on_cpu(bundle: Bundle) -> BuildReport:
    from edgekit.backends.onnxrt import OnnxRuntimeBackend
    from edgekit.validation.cpu import validate_cpu_variants

    reports = [
        _create_report(name, result, "passed")
        for name in bundle.manifest.graphs
        for result in validate_cpu_variants(bundle, name)
    ]
    return BuildReport(OnnxRuntimeBackend(bundle).description, reports)


def _create_report(graph_name: str, result: VariantResult, status_if_valid: VariantStatus) -> VariantReport:
    return VariantReport(
        graph_name,
        result.variant.precision,
        result.variant.form,
        "dropped" if result.failure else status_if_valid,
        result.probe_error,
        result.milliseconds,
        result.failure,
    )
