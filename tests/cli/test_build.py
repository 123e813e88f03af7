"""`build --backend onnxruntime`. The TensorRT tests are in tests/backends."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import edgekit
from edgekit import EdgekitError
from edgekit.bundle.store import open_bundle, write_bundle
from tests.support import run_cli_expecting_error, run_cli_json


def write_bundle_with_wrong_growth(path, *faulty_files):
    """Copy the included bundle to `path`, with `growth` forced to 1 in `faulty_files` to simulate a runtime bug."""
    bundle = open_bundle("edgetrack")
    files = {name: bundle.read(name) for name in bundle.manifest.files}
    for name in faulty_files:
        model = onnx.load_from_string(files[name])
        for node in model.graph.node:
            for names in (node.input, node.output):
                names[:] = ["correct_growth" if value == "growth" else value for value in names]
        model.graph.initializer.append(numpy_helper.from_array(np.float32(0), "zero"))
        model.graph.node.append(helper.make_node("Pow", ["correct_growth", "zero"], ["growth"]))
        files[name] = model.SerializeToString()
    return write_bundle(path, bundle.manifest, files).path


def get_step_statuses(bundle):
    engines = run_cli_json("build", bundle, "--backend", "onnxruntime")["engines"]
    return [(engine["precision"], engine["status"]) for engine in engines if engine["graph"] == "step"]


def test_included_bundle_passes_validation():
    assert get_step_statuses("edgetrack") == [("int8", "passed")]


@pytest.mark.slow
def test_invalid_variant_is_also_excluded_from_later_loads(tmp_path):
    bundle = write_bundle_with_wrong_growth(tmp_path / "bundle", "step.int8.onnxruntime.onnx")
    assert get_step_statuses(bundle) == [("int8", "dropped"), ("fp32", "passed")]
    with edgekit.load(bundle, "onnxruntime") as tracker:
        assert "step fp32" in tracker.backend.description


@pytest.mark.slow
def test_no_valid_variant_is_an_error(tmp_path):
    bundle = write_bundle_with_wrong_growth(
        tmp_path / "bundle", "step.int8.onnxruntime.onnx", "step.fp32.onnx"
    )
    assert "wrong results: `growth`" in run_cli_expecting_error("build", bundle, "--backend", "onnxruntime")
    with pytest.raises(EdgekitError, match="No variant of the `step` graph"):
        edgekit.load(bundle, "onnxruntime")
