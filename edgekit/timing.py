"""Interleaved latency measurement, for comparing alternatives under the same load."""

from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter, sleep
from typing import TypeVar

_ROUND_COUNT = 3
Name = TypeVar("Name", bound=str)


def measure_latencies(
    calls: Mapping[Name, Callable[[], object]], seconds: float, pause: float = 0.0
) -> dict[Name, float]:
    """Return the median latency of each of `calls`, in milliseconds.

    The calls are timed in interleaved rounds, so that a change in system load affects them all.

    Args:
        calls: The functions to time, by name.
        seconds: The approximate total time to spend on each function.
        pause: Seconds to sleep before each function's round, so that the previous one's threads stop spin-waiting.
    """
    durations: dict[Name, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUND_COUNT):
        for name, call in calls.items():
            sleep(pause)
            call()
            deadline = perf_counter() + seconds / _ROUND_COUNT
            now = 0.0
            while now < deadline:
                start_time = perf_counter()
                call()
                now = perf_counter()
                durations[name].append(now - start_time)
    return {name: median(values) * 1e3 for name, values in durations.items()}
