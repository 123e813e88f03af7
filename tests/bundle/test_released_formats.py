"""Bundles and weights from earlier releases still open, and give the same outputs."""

import json

import numpy as np
import pytest

import edgekit
from edgekit.backends.specs import ONNX_RUNTIME, TENSORRT
from edgekit.backends.trt.gpu import Gpu
from edgekit.bundle import manifest, probes
from edgekit.bundle.store import open_bundle
from edgekit.calib.pipeline import quantize
from edgekit.evaluation.one_pass import track_target
from edgekit.geometry import compute_iou
from edgekit.validation.cpu import validate_cpu_variants
from edgekit.validation.tensorrt import select_engines
from tests.bundle.released import (
    FORMAT_1,
    FORMAT_2,
    extract_edgetrack,
    extract_format_1_edgetrack,
    track_reference_clip,
)
from tests.support import assert_close


def test_format_1_bundle_opens_and_reproduces_its_probes():
    bundle = open_bundle(FORMAT_1 / "tiny.int8")
    with edgekit.load(bundle.path, "onnxruntime") as model:
        for probe in probes.unpack_probes(bundle.read("main.probes.npz")):
            (name,) = probe.outputs
            assert_close(model.run(probe.inputs)[name], probe.outputs[name])
    assert [variant.file for variant in ONNX_RUNTIME.get_candidates(bundle, "main")] == ["main.fp32.onnx"]
    assert [variant.precision for variant in TENSORRT.get_candidates(bundle, "main")] == ["int8", "fp16"]


def test_format_1_engines_are_built_and_validated(fake_builder):
    bundle = open_bundle(FORMAT_1 / "tiny.int8")
    fake_builder.distort_output = lambda name, array: array * 1.03
    (report,) = select_engines(bundle, fake_builder, Gpu()).values()
    assert [
        (variant_result.variant.precision, bool(variant_result.failure)) for variant_result in report.results
    ] == [
        ("int8", False),
        ("fp16", True),
    ]


@pytest.mark.slow
def test_format_1_edgetrack_tracks_passes_its_probes_and_quantises(clip, tmp_path):
    bundle = open_bundle(extract_format_1_edgetrack(tmp_path))
    assert not any(
        variant_result.failure
        for graph in ("init", "step")
        for variant_result in validate_cpu_variants(bundle, graph)
    )
    result = quantize(bundle.path, [clip], tmp_path / "int8", method="mse", max_drop=0.05)
    assert result.results[1].int8_layer_count == 20
    for path in (bundle.path, result.bundle.path):
        with edgekit.load(path, "onnxruntime") as tracker:
            track = np.array([result.box for result in track_target(tracker, clip[0], clip[1][0])])
        assert compute_iou(track, clip[1]).min() > 0.75


@pytest.mark.parametrize(
    ("name", "task"),
    [("siamfc", "tracking"), ("siamrpn", "tracking"), ("memtrack", "tracking"), ("osnet", "reid")],
)
def test_format_1_manifest_is_read_without_loss(name, task):
    fields = json.loads((FORMAT_1 / f"{name}.json").read_text())
    decoded = manifest.decode_manifest(fields)
    assert decoded.task == task
    assert fields["settings"].items() <= json.loads(manifest.encode_manifest(decoded))["settings"].items()
    for graph, stored in fields["graphs"].items():
        for spec in (ONNX_RUNTIME, TENSORRT):
            files = [variant["file"] for variant in stored["variants"] if variant["backend"] == spec.name]
            assert [variant.file for variant in spec.get_supported_variants(decoded.graphs[graph])] == files


def assert_format_2_track(bundle_path):
    """Compare with the track that 0.1.0 computed.

    OpenCV 4.8 moves the boxes by 0.03 pixels. Two more training steps move them by about 1 pixel.
    """
    expected = np.loadtxt(FORMAT_2 / "edgetrack_track.csv", delimiter=",", skiprows=1)
    actual = track_reference_clip(bundle_path)
    np.testing.assert_allclose(actual[:, :4], expected[:, :4], rtol=0, atol=0.1)
    np.testing.assert_allclose(actual[:, 4], expected[:, 4], rtol=0, atol=0.003)


def test_format_2_edgetrack_passes_its_probes_and_gives_the_same_track(tmp_path):
    bundle = open_bundle(extract_edgetrack(FORMAT_2, tmp_path))
    assert not any(
        variant_result.failure
        for graph in ("init", "step")
        for variant_result in validate_cpu_variants(bundle, graph)
    )
    assert_format_2_track(bundle.path)


def test_format_2_weights_export_whole_and_give_the_same_track(export, tmp_path):
    from edgekit.export.networks import load_network

    weights_path = FORMAT_2 / "edgetrack.safetensors"
    assert load_network("edgetrack", str(weights_path)).unused_keys == []
    assert_format_2_track(export("edgetrack", tmp_path / "bundle", weights=weights_path).path)


def test_format_2_int8_bundle_passes_its_probes_on_the_cpu():
    (variant_result,) = validate_cpu_variants(open_bundle(FORMAT_2 / "tiny.int8"), "main")
    assert (variant_result.variant.precision, variant_result.failure) == ("int8", None)


def test_format_2_int8_bundle_builds_an_engine_for_each_variant(fake_builder):
    (report,) = select_engines(open_bundle(FORMAT_2 / "tiny.int8"), fake_builder, Gpu()).values()
    assert [
        (variant_result.variant.precision, variant_result.failure) for variant_result in report.results
    ] == [
        ("int8", None),
        ("fp16", None),
    ]


def assert_contains_fields(actual, expected):
    """Assert that `actual` has every JSON value of `expected`, at any depth. It may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains_fields(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains_fields(actual_item, expected_item)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", ["edgetrack", "memtrack", "nanotrack", "osnet", "siamfc", "siamrpn"])
def test_format_2_manifest_is_read_without_loss(name):
    text = (FORMAT_2 / f"{name}.json").read_text()
    encoded = manifest.encode_manifest(manifest.decode_manifest(json.loads(text)))
    expected = {
        key: value for key, value in json.loads(text).items() if key not in ("checksum", "format_version")
    }
    assert_contains_fields(json.loads(encoded), expected)
