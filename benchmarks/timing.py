"""Timing and machine description, shared by the benchmarks."""

import itertools
import platform
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from edgekit import timing
from edgekit.arrays import BgrImage
from edgekit.backends.onnxrt import get_default_thread_count
from edgekit.jetson.board import find_board, get_power_mode, read_system_file


def measure_steps(steps: Mapping[str, Callable[[], object]], seconds: float = 1.5) -> dict[str, float]:
    """Return the median latency of each of `steps`, in milliseconds.

    A pause separates the steps, because torch's and ONNX Runtime's threads keep spinning after a call.
    """
    return timing.measure_latencies(steps, seconds, pause=0.05)


def cycle_frames(update: Callable[[BgrImage], object], frames: list[BgrImage]) -> Callable[[], object]:
    """Return a function that calls `update` on the next frame, looping forwards and backwards over `frames`."""
    frame_cycle = itertools.cycle([*frames[1:], *frames[-2::-1]])
    return lambda: update(next(frame_cycle))


def describe_machine() -> str:
    if board := find_board():
        return f"{board.model}, JetPack {board.jetpack}, power mode {get_power_mode()}"
    cpu_info = read_system_file(Path("/proc/cpuinfo")) or ""
    name = re.search(r"model name\s*: (.*)", cpu_info)
    features = [flag for flag in ("avx2", "avx512_vnni", "avx_vnni", "asimddp") if f" {flag}" in cpu_info]
    return f"{name[1] if name else platform.machine()} ({', '.join(features)}), {get_default_thread_count()} threads"
