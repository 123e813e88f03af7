"""ONNX Runtime on Arm aborts the whole process when CPU cores are offline, as they are in some power modes."""

import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

from edgekit.errors import EdgekitError
from edgekit.jetson import board

# The aarch64 wheels of these releases fail a bounds check as they are imported.
_FIRST_BROKEN, _FIRST_FIXED = (1, 21), (1, 27)
_TEST_SCRIPT = """
import onnxruntime
from onnxruntime.datasets import get_example
onnxruntime.InferenceSession(get_example("sigmoid.onnx"), providers=["CPUExecutionProvider"])
"""


def count_offline_cores(root: Path) -> int:
    """Return the number of CPU cores that are present but offline, from the sysfs under `root`."""
    present, online = (_count_cpus(root / "sys/devices/system/cpu" / name) for name in ("present", "online"))
    return present - online if present and online else 0


def _count_cpus(path: Path) -> int:
    """Return the length of the kernel CPU list at `path`, such as 0-3,8."""
    spans = [span.split("-") for span in (board.read_system_file(path) or "").split(",") if span]
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)


@functools.cache
def find_onnxruntime_error(root: Path) -> EdgekitError | None:
    """Return the error to raise instead of importing ONNX Runtime, or None if the import is safe."""
    offline_count = count_offline_cores(root)
    if not offline_count or not _is_import_fatal():
        return None
    mode = board.get_power_mode()
    mode_description = f"The {mode} power mode" if mode else "This machine's power mode"
    return EdgekitError(
        f"{mode_description} keeps {offline_count} CPU cores offline, "
        "and this ONNX Runtime aborts when any core is offline.",
        f"Run on the GPU (--backend tensorrt), or bring every core online: {board.get_all_cores_command(root)}",
    )


def _is_import_fatal() -> bool:
    from importlib.metadata import distributions

    releases = [
        tuple(map(int, package.version.split(".")[:2])) for package in distributions(name="onnxruntime")
    ]
    if platform.machine() == "aarch64" and releases and _FIRST_BROKEN <= releases[0] < _FIRST_FIXED:
        return True
    # Any other build is tested in a child process.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", _TEST_SCRIPT], env=environment, capture_output=True, check=False
    )
    return result.returncode < 0
