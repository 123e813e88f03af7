"""A board whose ONNX Runtime aborts. .ci/aarch64 does the same with the real wheel, under emulation."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import edgekit
from edgekit import EdgekitError
from edgekit.backends import onnxrt
from edgekit.backends.trt.gpu import Gpu
from edgekit.detection.onnx_file import create_bundle_from_onnx
from edgekit.jetson import board, offline_cores
from edgekit.jetson.doctor import check_installation
from edgekit.validation import reference
from edgekit.validation.tensorrt import open_tensorrt_backend, select_engines
from tests.support import write_tree

AGX_ORIN_AT_30W = {
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.7",
    "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=MAXN >\n< POWER_MODEL ID=2 NAME=MODE_30W >",
    "sys/devices/system/cpu/present": "0-11\n",
    "sys/devices/system/cpu/online": "0-7\n",
    "site/onnxruntime/__init__.py": "import os; os.kill(os.getpid(), 9)",
    "site/onnxruntime-1.23.2.dist-info/METADATA": "Name: onnxruntime\nVersion: 1.23.2\n",
}
NETWORK = """
<ir_version: 8, opset_import: ["" : 17]>
network (float[batch, 3, 32, 32] images) => (float[batch, 3, 256] output) {
    shape = Constant<value_ints = [-1, 3, 256]>()
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(images)
    squashed = Sigmoid(pooled)
    output = Reshape(squashed, shape)
}
"""


@pytest.fixture
def orin(tmp_path, monkeypatch):
    write_tree(tmp_path, AGX_ORIN_AT_30W)
    monkeypatch.setattr(board, "ROOT", tmp_path)
    monkeypatch.setattr(board, "get_command_output", lambda *command: "NV Power Mode: MODE_30W\n2\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    return tmp_path


@pytest.fixture
def network(tmp_path):
    onnx.save(onnx.parser.parse_model(NETWORK), tmp_path / "network.onnx")
    return tmp_path / "network.onnx"


@pytest.mark.parametrize(("online", "offline"), [("0-11", 0), ("0-7", 4), ("0,2-3,8", 8), ("", 0)])
def test_kernel_cpu_lists_are_counted(orin, online, offline):
    (orin / "sys/devices/system/cpu/online").write_text(online)
    assert offline_cores.count_offline_cores(orin) == offline


def test_a_cpu_run_names_the_power_mode(orin):
    with pytest.raises(
        EdgekitError, match=r"(?s)MODE_30W power mode keeps 4 CPU cores offline.*nvpmodel -m 0"
    ):
        edgekit.load("edgetrack", "onnxruntime")


def test_a_release_known_to_abort_is_not_imported(orin, monkeypatch):
    monkeypatch.setattr(offline_cores.platform, "machine", lambda: "aarch64")
    monkeypatch.delattr(subprocess, "run")
    assert offline_cores.find_onnxruntime_error(orin)


def test_a_build_that_supports_offline_cores_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(offline_cores.platform, "machine", lambda: "x86_64")
    assert offline_cores.find_onnxruntime_error(write_tree(tmp_path, AGX_ORIN_AT_30W)) is None


def test_no_command_imports_it_before_it_is_needed():
    modules = "edgekit.cli, edgekit.loading, edgekit.detection.onnx_file, edgekit.backends.trt.backend"
    check = f"import sys, {modules}; assert 'onnxruntime' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_numpy_reference_agrees_and_is_computed_once(network, request, monkeypatch):
    feeds = {"images": np.random.default_rng(0).normal(size=(1, 3, 32, 32)).astype(np.float32)}
    expected = onnxrt.load_graph(network.read_bytes())(feeds)["output"]
    request.getfixturevalue("orin")
    run = reference.load_reference(network.read_bytes())
    assert not np.allclose(run({"images": -feeds["images"]})["output"], expected)
    np.testing.assert_allclose(run(feeds)["output"], expected, atol=1e-6)
    monkeypatch.delattr(reference, "_evaluate_with_numpy")
    np.testing.assert_allclose(run(feeds)["output"], expected, atol=1e-6)


def test_an_onnx_files_engine_is_built_and_still_checked(network, fake_builder, orin):
    open_tensorrt_backend(create_bundle_from_onnx(network), fake_builder, Gpu()).close()
    fake_builder.distort_output = lambda name, array: array * 0
    with pytest.raises(EdgekitError, match="wrong results"):
        select_engines(create_bundle_from_onnx(network), fake_builder, Gpu(), force=True)


@pytest.mark.parametrize(("gpu_works", "status"), [(True, "note"), (False, "problem")])
def test_doctor_reports_a_problem_only_without_a_gpu(orin, gpu_works, status):
    findings = check_installation(orin, lambda script: (gpu_works or "Gpu" not in script, "4.8.0"), orin)
    finding = next(finding for finding in findings if finding.check == "onnxruntime")
    assert (finding.status, finding.fix) == (status, "sudo nvpmodel -m 0")
    assert "MODE_30W" in finding.detail
