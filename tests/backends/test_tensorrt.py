"""Tests on the real TensorRT. TensorRT for RTX builds without a GPU, but running an engine requires one."""

import numpy as np
import pytest

import edgekit
from edgekit.backends.specs import TENSORRT
from edgekit.backends.trt.builder import find_tensorrt_module, load_builder
from edgekit.calib.pipeline import quantize
from edgekit.evaluation.one_pass import evaluate_tracker, require_sequences, track_target
from edgekit.export.registry import MODELS
from edgekit.loading import load_model
from edgekit.validation.candidates import read_engine_source
from tests.support import mark_exhaustive, run_cli_expecting_error, run_cli_json, write_sequence

pytestmark = pytest.mark.skipif(find_tensorrt_module() is None, reason="needs TensorRT or TensorRT for RTX")

CI_MODELS = {"edgetrack", "siamfc_res22", "siamrpn_res22", "memtrack", "osnet_ain_x0_25"}


@pytest.mark.slow
@pytest.mark.parametrize("model", mark_exhaustive(MODELS, except_for=CI_MODELS))
def test_every_graph_of_every_model_builds_at_every_precision(model, export, clip, tmp_path, has_gpu):
    frames, boxes = clip
    source = export(model, tmp_path / "fp32", weights="random", preset="default")
    data = [frame[:256, :128] for frame in frames] if MODELS[model].task == "reid" else [(frames[:27], boxes)]
    bundle = quantize(source.path, data, tmp_path / "int8", method="minmax", metric=lambda loaded: 1.0).bundle
    builder, built = load_builder(), set()
    precisions = {"fp32", "fp16", "int8"} if builder.supports_int8 else {"fp32", "fp16"}
    for name, graph in bundle.manifest.graphs.items():
        for variant in (v for v in TENSORRT.get_supported_variants(graph) if v.precision in precisions):
            engine_source = read_engine_source(bundle, name, variant)
            assert builder.build(engine_source, graph.dims, for_this_gpu=has_gpu)[0]
            built.add((name == "init", variant.precision))
    assert {(False, precision) for precision in precisions} <= built
    # Loading validates each engine against its probes.
    for bundle_to_load in (source, bundle) if has_gpu else ():
        load_model(bundle_to_load, "tensorrt").close()


@pytest.fixture(params=["fp32", "fp16", "int8"])
def precision(request):
    if request.param == "int8" and not load_builder().supports_int8:
        pytest.skip("this TensorRT has no INT8")
    return request.param


@pytest.mark.parametrize("precision", ["fp32", "int8"], indirect=True)
@pytest.mark.slow
def test_the_starter_tracker_builds_from_the_command_line(precision, request):
    engines = run_cli_json("build", request.getfixturevalue(f"siamfc_{precision}_bundle"), "--dry-run")[
        "engines"
    ]
    expected = [("step", "fp32")] if precision == "fp32" else [("step", "int8"), ("step", "fp16")]
    assert [(engine["graph"], engine["precision"]) for engine in engines[1:]] == expected
    assert all(engine["bytes"] > 10**6 for engine in engines)


def test_requesting_tensorrt_without_a_gpu_is_an_error(has_gpu, siamfc_fp32_bundle, video):
    if has_gpu:
        pytest.skip("this machine has a GPU")
    assert "No NVIDIA GPU" in run_cli_expecting_error("build", siamfc_fp32_bundle)
    assert "No NVIDIA GPU" in run_cli_expecting_error(
        "track", video, "--model", siamfc_fp32_bundle, "--box", "9,9,50,50", "--backend", "tensorrt"
    )


def test_the_gpu_is_as_accurate_as_the_cpu(has_gpu, precision, request, clip, tmp_path):
    if not has_gpu:
        pytest.skip("needs an NVIDIA GPU")
    sequences = require_sequences(write_sequence(tmp_path / "disc", *clip))
    scores = []
    for backend in ("onnxruntime", "tensorrt"):
        with edgekit.load(request.getfixturevalue(f"siamfc_{precision}_bundle"), backend) as tracker:
            scores.append(evaluate_tracker(tracker, sequences)["success_auc"])
    assert scores[1] == pytest.approx(scores[0], abs=0.01)


def test_the_crop_kernel_passes_validation_and_reads_device_frames(has_gpu, clip):
    if not has_gpu:
        pytest.skip("needs an NVIDIA GPU")
    cuda = pytest.importorskip("numba.cuda")
    frames, ground_truth = clip
    with edgekit.load("edgetrack", "tensorrt") as tracker:
        assert tracker.backend.cropper is not None
        routes = tracker.backend.cropper.routes
        tracks = []
        for route, input_frames in (
            ("host", frames),
            ("copied", frames),
            ("mapped", frames),
            ("host", map(cuda.to_device, frames)),
        ):
            routes.update(dict.fromkeys(routes, route))
            tracks.append([result.box for result in track_target(tracker, input_frames, ground_truth[0])])
    for track in tracks[1:]:
        np.testing.assert_allclose(track, tracks[0], atol=2)
