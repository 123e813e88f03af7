"""Background sampling of the sensors during a benchmark."""

import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from time import perf_counter

from edgekit.jetson import readings
from edgekit.jetson.board import ROOT, find_board
from edgekit.jetson.readings import Reading

_INTERVAL_MS = 100
_PEAK_FIELDS = ("temperature_c", "memory_used_mb", "throttled")


@dataclass
class SensorLog:
    """Sensor `entries` as (perf_counter time, reading), and the name of their `source`."""

    source: str | None = None
    entries: list[tuple[float, Reading]] = field(default_factory=list)

    def aggregate_readings(self, spans: Sequence[tuple[float, float]]) -> Reading:
        """Aggregate over the (start, end) times in `spans`: the maximum of `_PEAK_FIELDS`, the mean of the rest."""
        selected = [
            reading for time, reading in self.entries if any(start <= time <= end for start, end in spans)
        ]
        summary = {}
        for name in (entry.name for entry in fields(Reading)):
            if values := [value for reading in selected if (value := getattr(reading, name)) is not None]:
                summary[name] = max(values) if name in _PEAK_FIELDS else fmean(values)
        return Reading(**summary)  # type: ignore[arg-type]


@contextmanager
def monitor_sensors(on_gpu: bool) -> Iterator[SensorLog]:
    """Log the sensors while the context is open: tegrastats or sysfs on a Jetson, or else NVML if `on_gpu`."""
    log = SensorLog()
    stop_event = threading.Event()
    with ExitStack() as stack:
        samples: Iterator[Reading] = iter(())
        if find_board() and shutil.which("tegrastats"):
            command = ["tegrastats", "--interval", str(_INTERVAL_MS)]
            child = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            lines = child.stdout or ()
            log.source = "tegrastats"
            samples = add_over_current_throttling(
                replace(readings.parse_tegrastats_line(line), throttled=readings.is_thermally_throttled())
                for line in lines
            )
        elif find_board():
            log.source = "sysfs"
            samples = add_over_current_throttling(_poll_readings(readings.read_sysfs, stop_event))
        elif on_gpu and (read_sensors := _open_nvml_reader(stack)):
            log.source = "NVML (the GPU alone)"
            samples = _poll_readings(read_sensors, stop_event)

        def record_samples() -> None:
            for reading in samples:
                log.entries.append((perf_counter(), reading))

        thread = threading.Thread(target=record_samples, daemon=True)
        thread.start()
        try:
            yield log
        finally:
            stop_event.set()
            if log.source == "tegrastats":
                child.terminate()  # `tegrastats --stop` would also stop other instances.
            thread.join(timeout=5)


def add_over_current_throttling(samples: Iterator[Reading], root: Path = ROOT) -> Iterator[Reading]:
    """Yield `samples`, with `throttled` set on each one that follows an over-current event."""
    previous_count = readings.count_over_current_events(root)
    for reading in samples:
        event_count = readings.count_over_current_events(root)
        yield replace(reading, throttled=True) if event_count > previous_count else reading
        previous_count = event_count


def _poll_readings(read_sensors: Callable[[], Reading], stop_event: threading.Event) -> Iterator[Reading]:
    while not stop_event.wait(_INTERVAL_MS / 1000):
        yield read_sensors()


def _open_nvml_reader(stack: ExitStack) -> Callable[[], Reading] | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        # NVML and CUDA may number GPUs differently, so with several the wrong one could be sampled.
        if pynvml.nvmlDeviceGetCount() != 1:
            return None
        return partial(readings.read_nvml, pynvml, pynvml.nvmlDeviceGetHandleByIndex(0))
    except pynvml.NVMLError:
        return None
