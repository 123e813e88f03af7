"""Installation checks. Each library is imported in a child process, so a broken one cannot stop the others."""

import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from edgekit.jetson import board as system_info
from edgekit.jetson.board import ROOT, Board
from edgekit.jetson.offline_cores import find_onnxruntime_error

# Runs a Python script, and returns (succeeded, standard output or standard error).
ScriptRunner = Callable[[str], tuple[bool, str]]

_PIP = f"{shlex.quote(sys.executable)} -m pip"
_INSTALL_NUMPY_1 = f'{_PIP} install "numpy<2"'
_CUDA_SCRIPT = """
from edgekit.backends.trt.gpu import Gpu
gpu = Gpu()
version = gpu.call("cuDriverGetVersion")
print(f"{gpu.description}; driver for CUDA {version // 1000}.{version % 1000 // 10}")
"""
_OPENCV_SCRIPT = "import cv2; print(cv2.__version__); print(cv2.getBuildInformation())"
_ONE_LAYER_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
check (float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }
"""
_TENSORRT_SCRIPT = """
from edgekit.backends.trt.builder import Gpu, load_builder_for_gpu, load_builder
builder = load_builder_for_gpu(Gpu()) if {has_gpu} else load_builder()
if {has_gpu}:
    # A release with no kernels for this GPU imports without an error, and then fails every build.
    import onnx.parser
    builder.build(onnx.parser.parse_model({graph!r}).SerializeToString(), dict())
print(builder.description)
"""


@dataclass(frozen=True)
class Finding:
    """The result of one check. A `problem` disables part of edgekit; a `note` does not. `fix` is a shell command."""

    check: str
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str | None = None


def run_script(script: str) -> tuple[bool, str]:
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    return (True, result.stdout.strip()) if result.returncode == 0 else (False, result.stderr.strip())


def check_installation(
    root: Path = ROOT, run: ScriptRunner = run_script, prefix: Path = Path(sys.prefix)
) -> Iterator[Finding]:
    """Yield the result of each check, for the file system at `root` and the Python environment at `prefix`."""
    board = system_info.find_board(root)
    if board:
        yield Finding("board", "ok", board.model or "a Jetson of unknown model")
        yield _check_jetpack(board)
        yield _check_power_mode(root)
    else:
        yield Finding("board", "note", "not a Jetson")
    yield Finding("python", "ok", f"{sys.version.split()[0]} at {sys.executable}")
    site_packages_fix = _get_site_packages_fix(prefix)
    cuda = _check_cuda(run, board)
    tensorrt = _check_tensorrt(run, root, board, cuda.status == "ok", site_packages_fix)
    yield _check_package(run, "numpy")
    yield _check_onnxruntime(run, root, is_required=cuda.status != "ok" or tensorrt.status != "ok")
    yield _check_package(run, "av")
    yield _check_opencv(run, board, site_packages_fix)
    if board and (elements := system_info.find_missing_gstreamer_elements()):
        detail = f"no {', '.join(elements)}: no CSI, no hardware decoding"
        yield Finding("gstreamer", "problem", detail, "sudo apt install nvidia-l4t-gstreamer")
    yield cuda
    yield tensorrt


def _check_package(run: ScriptRunner, package: str) -> Finding:
    succeeded, output = run(f"import {package}; print({package}.__version__)")
    if succeeded:
        return Finding(package, "ok", output)
    fix = (
        _INSTALL_NUMPY_1
        if _is_numpy_abi_error(output)
        else f"{_PIP} install --force-reinstall --no-deps {package}"
    )
    return Finding(package, "problem", _get_last_error(output), fix)


def _check_onnxruntime(run: ScriptRunner, root: Path, is_required: bool) -> Finding:
    error = find_onnxruntime_error(root)
    if error is None:
        return _check_package(run, "onnxruntime")
    detail = f"{error.cause} Models run only on the GPU."
    return Finding(
        "onnxruntime", "problem" if is_required else "note", detail, system_info.get_all_cores_command(root)
    )


def _check_jetpack(board: Board) -> Finding:
    if board.l4t is None:
        return Finding("jetpack", "note", "unknown, as /etc/nv_tegra_release is not visible")
    detail = f"{board.jetpack or 'unknown'} (L4T {'.'.join(map(str, board.l4t))})"
    if board.l4t < (36, 4):
        return Finding(
            "jetpack",
            "problem",
            f"{detail}; the TensorRT backend needs 6.1 or later",
            "/usr/src/tensorrt/bin/trtexec --onnx=BUNDLE/GRAPH.onnx --fp16  # or upgrade JetPack",
        )
    return Finding("jetpack", "ok", detail)


def _check_power_mode(root: Path) -> Finding:
    mode = system_info.get_power_mode()
    fastest = system_info.find_fastest_power_mode(root)
    if mode and fastest and mode != fastest[0]:
        return Finding(
            "power mode", "note", f"{mode}; {fastest[0]} is faster", f"sudo nvpmodel -m {fastest[1]}"
        )
    return Finding("power mode", "ok" if mode else "note", mode or "unknown, as nvpmodel failed")


def _check_opencv(run: ScriptRunner, board: Board | None, site_packages_fix: str | None) -> Finding:
    succeeded, output = run(_OPENCV_SCRIPT)
    install_system_opencv = " && ".join(filter(None, ("sudo apt install nvidia-opencv", site_packages_fix)))
    if not succeeded:
        if _is_numpy_abi_error(output):
            return Finding(
                "opencv", "problem", "it was built for NumPy 1, and NumPy 2 is installed", _INSTALL_NUMPY_1
            )
        if re.search("libGL|libglib|libgthread", output):
            return Finding(
                "opencv", "problem", _get_last_error(output), "sudo apt install libgl1 libglib2.0-0"
            )
        return Finding(
            "opencv",
            "problem",
            _get_last_error(output),
            install_system_opencv if board else f"{_PIP} install opencv-python",
        )
    version = output.split()[0]
    if re.search(r"GStreamer:\s*YES", output):
        if tuple(map(int, version.split(".")[:2])) < (4, 7):
            detail = f"{version}, with GStreamer but no timeouts: a camera that hangs is not reconnected"
            return Finding("opencv", "note", detail, install_system_opencv if board else None)
        return Finding("opencv", "ok", f"{version}, with GStreamer")
    if not board:
        return Finding(
            "opencv", "ok", f"{version}, without GStreamer: files, USB and RTSP work, gst:// does not"
        )
    uninstall_wheels = f"{_PIP} uninstall -y opencv-python opencv-python-headless opencv-contrib-python"
    return Finding(
        "opencv",
        "problem",
        f"{version}, without GStreamer: no CSI, no hardware decoding",
        f"{uninstall_wheels} && {install_system_opencv}",
    )


def _check_cuda(run: ScriptRunner, board: Board | None) -> Finding:
    succeeded, output = run(_CUDA_SCRIPT)
    if succeeded:
        return Finding("cuda", "ok", output)
    if "cuda-bindings is not installed" in output and (
        board or system_info.get_command_output("nvidia-smi", "-L")
    ):
        # JetPack 6 (L4T 36, Python 3.10) has a CUDA 12 driver, which the CUDA 13 bindings do not support.
        has_cuda_12 = board is not None and (board.l4t < (38,) if board.l4t else sys.version_info < (3, 11))
        requirement = "cuda-bindings>=12.8,<13" if has_cuda_12 else "cuda-bindings>=12.8"
        return Finding("cuda", "problem", "cuda-bindings is not installed", f'{_PIP} install "{requirement}"')
    if board:
        return Finding(
            "cuda",
            "problem",
            "the GPU is not accessible",
            'sudo usermod -aG video,render "$USER"  # then log in again',
        )
    return Finding("cuda", "note", "no NVIDIA GPU, so models run on the CPU")


def _check_tensorrt(
    run: ScriptRunner, root: Path, board: Board | None, has_gpu: bool, site_packages_fix: str | None
) -> Finding:
    succeeded, output = run(_TENSORRT_SCRIPT.format(has_gpu=has_gpu, graph=_ONE_LAYER_GRAPH))
    if succeeded:
        return Finding("tensorrt", "ok", output)
    if not (board or has_gpu):
        return Finding("tensorrt", "note", "not usable here, and not needed without a GPU")
    if "is not installed" not in output:
        return Finding("tensorrt", "problem", _get_last_error(output), _get_tensorrt_fix(output, board))
    if system_package := next(root.glob("usr/lib/python3*/dist-packages/tensorrt"), None):
        python = system_package.parents[1].name
        create_venv = (
            f"/usr/bin/{python} -m venv --system-site-packages ~/edgekit-venv  # then install edgekit there"
        )
        is_same_python = python in ("python3", "python{}.{}".format(*sys.version_info))
        return Finding(
            "tensorrt",
            "problem",
            f"it is in {system_package.parent}, which this environment hides",
            (is_same_python and site_packages_fix) or create_venv,
        )
    return Finding(
        "tensorrt",
        "problem",
        "not installed",
        "sudo apt install python3-libnvinfer" if board else f"{_PIP} install tensorrt",
    )


def _get_tensorrt_fix(error: str, board: Board | None) -> str:
    if _is_numpy_abi_error(error):
        return _INSTALL_NUMPY_1
    if "libnvdla" in error and board and board.l4t and board.l4t >= (39, 2):
        return "sudo apt install libnvinfer-dla-compiler11 && sudo ldconfig"
    if "libnvdla" in error:
        return "sudo apt install nvidia-l4t-dla-compiler && sudo ldconfig"
    return "sudo apt install nvidia-jetpack" if board else f"{_PIP} install -U tensorrt"


def _get_site_packages_fix(prefix: Path) -> str | None:
    """Return the command that enables system site packages in the venv at `prefix`, or None if none is needed."""
    config = prefix / "pyvenv.cfg"
    if not re.search(r"include-system-site-packages\s*=\s*false", system_info.read_system_file(config) or ""):
        return None
    return f"sed -i '/^include-system-site-packages/s/false/true/' {shlex.quote(str(config))}"


def _is_numpy_abi_error(output: str) -> bool:
    return bool(re.search(r"_ARRAY_API not found|compiled using NumPy 1|multiarray failed to import", output))


def _get_last_error(output: str) -> str:
    errors = re.findall(r"(?m)^[\w.]*Error: (.*)", output)
    return errors[-1] if errors else "it crashes the process"
