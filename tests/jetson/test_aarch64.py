"""Compares an emulated AGX Orin, without a GPU, with this machine. .ci/aarch64 installs it and runs these tests."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edgekit
from edgekit.geometry import compute_iou
from tests.jetson.test_offline_cores import NETWORK
from tests.support import write_tree

AARCH64_DIRECTORY = Path(os.environ.get("EDGEKIT_AARCH64", ""))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("EDGEKIT_AARCH64" not in os.environ, reason=".ci/aarch64 runs these"),
]

CORTEX_A78AE = """processor\t: {}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd42
CPU revision\t: 1

"""
EMBED = """
import json, sys, cv2, edgekit
with edgekit.load(sys.argv[1], "onnxruntime", threads=1) as model:
    print(json.dumps(model.embed(cv2.imread(sys.argv[2]), [(305, 4, 95, 65), (100, 100, 80, 200)]).tolist()))
"""


@pytest.fixture
def run_on_orin(tmp_path):
    """Runs Python under QEMU, which resolves absolute paths under its root first. That is how /sys is replaced."""
    for name in ("lib", "lib64"):
        (tmp_path / name).symlink_to(AARCH64_DIRECTORY / "python/aarch64-conda-linux-gnu/sysroot/lib64")

    def run_python(*arguments, online=12):
        cpu = "sys/devices/system/cpu"
        files = {
            f"{cpu}/kernel_max": "255\n",
            f"{cpu}/possible": "0-11\n",
            f"{cpu}/present": "0-11\n",
            f"{cpu}/online": f"0-{online - 1}\n",
            "proc/cpuinfo": "".join(CORTEX_A78AE.format(core) for core in range(online)),
            "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=MAXN >",
        }
        qemu = ["qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", write_tree(tmp_path, files)]
        qemu += ["-E", f"LD_LIBRARY_PATH={AARCH64_DIRECTORY}/python/lib"]
        qemu += ["-E", f"PYTHONPATH={AARCH64_DIRECTORY}/packages:{Path(edgekit.__file__).parents[1]}"]
        command = [*qemu, AARCH64_DIRECTORY / "python/bin/python3.10", *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    return run_python


def run_on_both_architectures(run_on_orin, *arguments):
    results = (
        run_on_orin(*arguments),
        subprocess.run([sys.executable, *arguments], capture_output=True, text=True),
    )
    for result in results:
        assert result.returncode == 0, result.stderr
    return results


def test_emulated_environment_has_jetpack_6_versions(run_on_orin):
    script = (
        "import platform, numpy, cv2; print(platform.machine(), numpy.__version__[:2], cv2.__version__[:4])"
    )
    assert run_on_orin("-c", script).stdout.split() == ["aarch64", "1.", "4.8."]


@pytest.mark.parametrize(("precision", "min_iou"), [("fp32", 0.99), ("int8", 0.97)])
def test_track_matches_x86(run_on_orin, data, get_exported_bundle, precision, min_iou):
    model = ["--model", get_exported_bundle("edgetrack_fp32", "edgetrack")] if precision == "fp32" else []
    track = ["-m", "edgekit", "track", data / "sot/Deer", "--box", "305,4,95,65", "--frames", "6", *model]
    results = run_on_both_architectures(
        run_on_orin, *track, "--jsonl", "--backend", "onnxruntime", "--threads", "1"
    )
    assert all(f"step {precision}" in result.stderr for result in results)
    rows = [[json.loads(line)["tracks"][0] for line in result.stdout.splitlines()] for result in results]
    columns = ("x", "y", "w", "h", "score")
    arm, x86 = (np.array([[row[name] for name in columns] for row in run_rows]) for run_rows in rows)
    assert compute_iou(arm[:, :4], x86[:, :4]).min() > min_iou
    np.testing.assert_allclose(arm[:, 4], x86[:, 4], atol=1 - min_iou)
    assert compute_iou(x86[0, :4], x86[-1, :4]) < 0.5, "the target must move, or a constant box would pass"


def test_the_included_tracker_passes_its_probes(run_on_orin):
    result = run_on_orin("-m", "edgekit", "build", "edgetrack", "--backend", "onnxruntime")
    assert result.returncode == 0, result.stderr


def test_embeddings_match_x86(run_on_orin, data, osnet):
    results = run_on_both_architectures(
        run_on_orin, "-c", EMBED, osnet, min((data / "sot/Deer/img").iterdir())
    )
    arm, x86 = (np.array(json.loads(result.stdout)) for result in results)
    similarity = arm @ x86.T
    assert similarity.diagonal().min() > 0.999 > similarity[0, 1]


def test_with_cores_offline_a_cpu_run_is_an_error_where_onnx_runtime_aborts(run_on_orin, video):
    assert run_on_orin("-c", "import onnxruntime", online=8).returncode == -signal.SIGABRT
    result = run_on_orin("-m", "edgekit", "track", video, "--box", "1,1,50,50", online=8)
    assert result.returncode == 1
    assert "power mode keeps 4 CPU cores offline" in result.stderr and "nvpmodel -m 0" in result.stderr


def test_with_cores_offline_an_onnx_file_is_converted_to_a_bundle(run_on_orin):
    script = f"""
import onnx, pathlib
import edgekit.backends.trt.backend
from edgekit.detection.onnx_file import create_bundle_from_onnx
onnx.save(onnx.parser.parse_model({NETWORK!r}), "network.onnx")
create_bundle_from_onnx(pathlib.Path("network.onnx"))
"""
    result = run_on_orin("-c", script, online=8)
    assert result.returncode == 0, result.stderr
