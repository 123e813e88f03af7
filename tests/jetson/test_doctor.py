import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest

from edgekit import EdgekitError
from edgekit.backends.trt import builder as tensorrt_builder
from edgekit.graphs.editing import get_input_specs
from edgekit.jetson import board
from edgekit.jetson.doctor import check_installation
from tests.support import run_cli, run_cli_json, write_tree

ORIN = {
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.7, GCID: 1, BOARD: generic, EABI: aarch64\n# KERNEL",
    "sys/firmware/devicetree/base/model": "NVIDIA Jetson Orin Nano Engineering Reference Developer Kit Super\0",
    "etc/nvpmodel.conf": "# < POWER_MODEL ID=id_num NAME=mode_name >\n"
    "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=2 NAME=MAXN_SUPER >",
    "venv/pyvenv.cfg": "home = /usr/bin\ninclude-system-site-packages = false\n",
    "usr/lib/python{}.{}/dist-packages/tensorrt/__init__.py".format(*sys.version_info): "",
}


def run_checks(root, **results):
    def run(script):
        return next(
            (result for keyword, result in results.items() if keyword in script),
            (True, "1.0\nGStreamer: YES"),
        )

    return {finding.check: finding for finding in check_installation(root, run, root / "venv")}


def test_a_healthy_board_in_a_slow_mode(tmp_path, monkeypatch):
    monkeypatch.setattr(board, "get_command_output", lambda *command: "NV Power Mode: 15W\n0\n")
    findings = run_checks(write_tree(tmp_path, ORIN))
    assert (
        findings["board"].detail.endswith("Kit Super") and findings["jetpack"].detail == "6.2.1 (L4T 36.4.7)"
    )
    assert findings["power mode"].fix == "sudo nvpmodel -m 2"
    assert all(finding.status != "problem" for finding in findings.values())


@pytest.mark.parametrize(
    ("result", "fix"),
    [
        ((False, "AttributeError: _ARRAY_API not found"), 'install "numpy<2"'),
        ((False, "ImportError: libGL.so.1: cannot open shared object file"), "apt install libgl1"),
        ((True, "4.10.0\n GStreamer:  NO"), "uninstall -y opencv-python"),
    ],
)
def test_opencv_problems(tmp_path, result, fix):
    finding = run_checks(write_tree(tmp_path, ORIN), cv2=result)["opencv"]
    assert finding.status == "problem" and fix in finding.fix


def test_the_command_for_a_venv_that_hides_tensorrt_fixes_it(tmp_path):
    finding = run_checks(
        write_tree(tmp_path, ORIN), load_builder=(False, "EdgekitError: TensorRT is not installed.")
    )["tensorrt"]
    assert "hides" in finding.detail
    subprocess.run(finding.fix, shell=True, check=True)
    assert "include-system-site-packages = true" in (tmp_path / "venv" / "pyvenv.cfg").read_text()


def test_jetpack_5_is_advised_to_use_trtexec(tmp_path):
    write_tree(tmp_path, {"etc/nv_tegra_release": "# R35 (release), REVISION: 4.1, GCID: 1"})
    finding = run_checks(tmp_path)["jetpack"]
    assert finding.detail.startswith("5.1.2") and "trtexec" in finding.fix


def test_doctor_runs_when_opencv_is_broken(tmp_path):
    assert run_cli_json("doctor")["ready"]
    write_tree(tmp_path, {"cv2.py": "raise ImportError('libGL.so.1: cannot open shared object file')"})
    broken = {**os.environ, "PYTHONPATH": str(tmp_path)}
    result = run_cli("doctor", "--json", env=broken)
    assert result.returncode == 1
    assert [
        check["check"] for check in json.loads(result.stdout)["checks"] if check["status"] == "problem"
    ] == ["opencv"]
    assert "edgekit doctor" in run_cli("eval", "a", "b", env=broken).stderr


def test_a_missing_dla_library_gets_its_package(tmp_path):
    error = "EdgekitError: tensorrt is installed but does not load: libnvdla_compiler.so: cannot open"
    finding = run_checks(write_tree(tmp_path, ORIN), load_builder=(False, error))["tensorrt"]
    assert finding.status == "problem" and "nvidia-l4t-dla-compiler" in finding.fix


def test_ubuntu_opencv_is_a_note(tmp_path):
    finding = run_checks(write_tree(tmp_path, ORIN), cv2=(True, "4.5.4\n GStreamer: YES"))["opencv"]
    assert finding.status == "note" and "nvidia-opencv" in finding.fix


@pytest.mark.parametrize(
    ("l4t", "jetpack"),
    [((35, 6, 5), "5.1.7"), ((35, 7, 0), "5.1.8"), ((36, 5, 2), "6.2.3"), ((39, 2, 2), "7.2.2")],
)
def test_l4t_releases_map_to_jetpack_versions(l4t, jetpack):
    assert board.Board(None, l4t).jetpack == jetpack


def test_missing_gstreamer_elements_are_a_problem(tmp_path, monkeypatch):
    write_tree(tmp_path, {**ORIN, "bin/gst-inspect-1.0": '#!/bin/sh\n[ "$2" = nvvidconv ]'})
    (tmp_path / "bin/gst-inspect-1.0").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    finding = run_checks(tmp_path)["gstreamer"]
    assert finding.detail.startswith("no nvv4l2decoder, nvarguscamerasrc:")
    assert (finding.status, finding.fix) == ("problem", "sudo apt install nvidia-l4t-gstreamer")


@pytest.mark.parametrize(("release", "is_capped"), [(36, True), (39, False)])
def test_cuda_bindings_are_capped_only_on_jetpack_6(tmp_path, release, is_capped):
    write_tree(tmp_path, {"etc/nv_tegra_release": f"# R{release} (release), REVISION: 4.0"})
    finding = run_checks(tmp_path, cuDriverGetVersion=(False, "cuda-bindings is not installed"))["cuda"]
    assert ("<13" in finding.fix) == is_capped


def test_a_tensorrt_that_imports_but_cannot_build_is_a_problem(tmp_path, monkeypatch):
    builder = Mock(build=Mock(side_effect=EdgekitError("It could not build an engine.", "")))
    monkeypatch.setattr(tensorrt_builder, "Gpu", Mock())
    monkeypatch.setattr(tensorrt_builder, "load_builder_for_gpu", lambda gpu: builder)

    def run_in_process(script):
        try:
            if "load_builder_for_gpu" in script:
                exec(script, {})
        except EdgekitError as error:
            return False, f"EdgekitError: {error}"
        return True, "4.8.0"

    *_, finding = check_installation(write_tree(tmp_path, ORIN), run_in_process)
    assert (finding.status, finding.detail) == ("problem", "It could not build an engine.")
    assert list(get_input_specs(builder.build.call_args.args[0])) == ["x"]
