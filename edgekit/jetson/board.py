"""Jetson identification. Functions take the file system's `root`, so that tests can pass a copy of a board's."""

import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")
# The first L4T release of each JetPack.
_JETPACK_BY_L4T = {
    (35, 1, 0): "5.0.2",
    (35, 2, 1): "5.1",
    (35, 3, 1): "5.1.1",
    (35, 4, 1): "5.1.2",
    (35, 5, 0): "5.1.3",
    (35, 6, 0): "5.1.4",
    (35, 6, 1): "5.1.5",
    (35, 6, 4): "5.1.6",
    (35, 6, 5): "5.1.7",
    (35, 7, 0): "5.1.8",
    (36, 2, 0): "6.0 DP",
    (36, 3, 0): "6.0",
    (36, 4, 0): "6.1",
    (36, 4, 3): "6.2",
    (36, 4, 4): "6.2.1",
    (36, 5, 0): "6.2.2",
    (36, 5, 2): "6.2.3",
    (38, 2, 0): "7.0",
    (38, 4, 0): "7.1",
    (39, 2, 0): "7.2",
    (39, 2, 1): "7.2.1",
    (39, 2, 2): "7.2.2",
}
_NVIDIA_GSTREAMER_ELEMENTS = ("nvvidconv", "nvv4l2decoder", "nvarguscamerasrc")


@dataclass(frozen=True)
class Board:
    """The device tree's `model` and the `l4t` release. Either may be None inside a container."""

    model: str | None
    l4t: tuple[int, ...] | None

    @property
    def jetpack(self) -> str | None:
        l4t = self.l4t or ()
        earlier_releases = [
            release for release in _JETPACK_BY_L4T if release[:2] == l4t[:2] and release <= l4t
        ]
        return _JETPACK_BY_L4T[max(earlier_releases)] if earlier_releases else None


def find_board(root: Path = ROOT) -> Board | None:
    """Return the board that `root` describes, or None if it is not a Jetson."""
    release = re.search(
        r"R(\d+) .*REVISION: (\d+)\.(\d+)", read_system_file(root / "etc/nv_tegra_release") or ""
    )
    tree = root / "sys/firmware/devicetree/base"
    if not (
        release
        or "tegra" in (read_system_file(tree / "compatible") or "")
        or (root == ROOT and "tegra" in platform.release())
    ):
        return None
    return Board(read_system_file(tree / "model"), tuple(map(int, release.groups())) if release else None)


def get_power_mode() -> str | None:
    """Return the name of the current nvpmodel mode, or None if it is unknown."""
    mode = re.search(r"NV Power Mode: *(\S+)", get_command_output("nvpmodel", "-q") or "")
    return mode[1] if mode else None


def find_fastest_power_mode(root: Path = ROOT) -> tuple[str, int] | None:
    """Return the name and ID of the MAXN mode. It is matched by name, since mode 0 is not always the fastest."""
    modes = re.findall(
        r"(?m)^\s*< POWER_MODEL ID=(\d+) NAME=(\S+) >", read_system_file(root / "etc/nvpmodel.conf") or ""
    )
    return max(((name, int(mode_id)) for mode_id, name in modes if "MAXN" in name), default=None)


def get_all_cores_command(root: Path = ROOT) -> str:
    """Return the shell command that brings every CPU core online."""
    fastest = find_fastest_power_mode(root)
    return (
        f"sudo nvpmodel -m {fastest[1]}"
        if fastest
        else "sudo chcpu --enable $(cat /sys/devices/system/cpu/offline)"
    )


def find_missing_gstreamer_elements() -> list[str]:
    """Return the NVIDIA GStreamer elements that are not installed, or [] if gst-inspect-1.0 is not available."""
    if not shutil.which("gst-inspect-1.0"):
        return []
    return [
        name
        for name in _NVIDIA_GSTREAMER_ELEMENTS
        if get_command_output("gst-inspect-1.0", "--exists", name) is None
    ]


def read_system_file(path: Path) -> str | None:
    """Return the stripped text of `path`, or None if it is missing or unreadable, like a powered-down sensor."""
    try:
        return path.read_bytes().decode(errors="replace").strip("\0 \n")
    except (OSError, AttributeError):  # A sysfs read that would block gives None.
        return None


def get_command_output(*command: str) -> str | None:
    """Run `command`, and return its standard output, or None if it fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
