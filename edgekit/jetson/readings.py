"""Samples of power, clocks and temperature, from tegrastats, sysfs or NVML."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from edgekit.jetson.board import ROOT, read_system_file

# The rails that sum to each module's total power. Its other rails are included in these.
_TOTAL_POWER_RAILS = (
    ("VIN",),
    ("VDD_IN",),
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"),
)
_MIN_VALID_TEMPERATURE_C = -100
# NVML throttle reasons: power cap, hardware slowdown, software thermal, hardware thermal and power brake.
_NVML_THROTTLE_MASK = 0x4 | 0x8 | 0x20 | 0x40 | 0x80


@dataclass(frozen=True)
class Reading:
    """One sample of the sensors. `gpu_load` is from 0 to 1. An unavailable value is None."""

    power_w: float | None = None
    temperature_c: float | None = None
    gpu_mhz: float | None = None
    gpu_load: float | None = None
    cpu_mhz: float | None = None
    memory_used_mb: float | None = None
    throttled: bool | None = None


def parse_tegrastats_line(line: str) -> Reading:
    """Return the values in one `line` of tegrastats output."""
    rails = re.findall(r"(?<!\S)(?!RAM|SWAP|IRAM)([A-Z]\w*) (\d+)(?:mW)?/\d+(?:mW\S*)?(?!\S)", line)
    zones = re.findall(r"(\w+)@(-?[\d.]+)C", line)
    gpu = re.search(r"GR3D_FREQ (?:(\d+)%)?(?:@\[?([\d,]+))?", line)
    load, clocks = gpu.groups() if gpu else (None, None)
    cores = re.search(r"CPU \[(.*?)\]", line)
    memory = re.search(r"\bRAM (\d+)/", line)
    return Reading(
        power_w=_compute_total_watts({name: int(milliwatts) for name, milliwatts in rails}),
        temperature_c=_get_max_temperature((name, float(value)) for name, value in zones),
        gpu_mhz=max(map(float, clocks.split(","))) if clocks else None,
        gpu_load=int(load) / 100 if load else None,
        cpu_mhz=max(map(float, re.findall(r"@(\d+)", cores[1])), default=None) if cores else None,
        memory_used_mb=float(memory[1]) if memory else None,
    )


def read_sysfs(root: Path = ROOT) -> Reading:
    """Return the current sensor values from the sysfs under `root`."""
    rails = {}
    for label in root.glob("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[123]_label"):
        channel = label.name[2]
        millivolts, milliamps = (
            _read_integer(label.with_name(f"{kind}{channel}_input")) for kind in ("in", "curr")
        )
        if millivolts is not None and milliamps is not None:
            rails[read_system_file(label) or ""] = millivolts * milliamps / 1000
    for meter in root.glob("sys/bus/i2c/drivers/ina238/*/hwmon/hwmon*/power1_input"):
        if (microwatts := _read_integer(meter)) is not None:
            rails["VIN"] = microwatts / 1000
    zones = [
        (read_system_file(zone / "type") or "", _read_integer(zone / "temp"))
        for zone in root.glob("sys/class/thermal/thermal_zone*")
    ]
    gpus = ("17000000.gpu", "17000000.ga10b", "gpu-gpc-0")
    return Reading(
        power_w=_compute_total_watts(rails),
        temperature_c=_get_max_temperature(
            (name, value / 1000) for name, value in zones if value is not None
        ),
        gpu_mhz=_read_max_value((root / "sys/class/devfreq" / name / "cur_freq" for name in gpus), 1e6),
        gpu_load=_read_max_value(
            (root / "sys/devices/platform/gpu.0/load", root / "sys/devices/gpu.0/load"), 1000
        ),
        cpu_mhz=_read_max_value(root.glob("sys/devices/system/cpu/cpu*/cpufreq/scaling_cur_freq"), 1000),
        throttled=is_thermally_throttled(root),
    )


def is_thermally_throttled(root: Path = ROOT) -> bool | None:
    """Return whether a thermal cooling device is limiting a clock, or None if there is none. Fans do not count."""
    devices = root.glob("sys/class/thermal/cooling_device*")
    states = (
        device / "cur_state"
        for device in devices
        if re.search("cpufreq|devfreq|throttle", read_system_file(device / "type") or "")
    )
    state = _read_max_value(states, 1)
    return None if state is None else state > 0


def count_over_current_events(root: Path = ROOT) -> int:
    """Return the number of over-current throttle events since boot. No cooling device shows these."""
    devices = (
        path
        for path in root.glob("sys/class/hwmon/hwmon*")
        if read_system_file(path / "name") == "soctherm_oc"
    )
    return sum(_read_integer(path) or 0 for device in devices for path in device.glob("oc*_event_cnt"))


def read_nvml(nvml: ModuleType, device: object) -> Reading:
    """Return the current sensor values of the GPU handle `device`, through the module `nvml`."""
    queries = {
        "power_w": lambda: nvml.nvmlDeviceGetPowerUsage(device) / 1000,
        "temperature_c": lambda: float(nvml.nvmlDeviceGetTemperature(device, nvml.NVML_TEMPERATURE_GPU)),
        "gpu_mhz": lambda: float(nvml.nvmlDeviceGetClockInfo(device, nvml.NVML_CLOCK_SM)),
        "gpu_load": lambda: nvml.nvmlDeviceGetUtilizationRates(device).gpu / 100,
        "memory_used_mb": lambda: nvml.nvmlDeviceGetMemoryInfo(device).used / 2**20,
        "throttled": lambda: bool(
            nvml.nvmlDeviceGetCurrentClocksThrottleReasons(device) & _NVML_THROTTLE_MASK
        ),
    }
    values = {}
    for name, query in queries.items():
        with suppress(nvml.NVMLError):
            values[name] = query()
    return Reading(**values)


def _compute_total_watts(milliwatts: Mapping[str, float]) -> float | None:
    rail_names = next(
        (names for names in _TOTAL_POWER_RAILS if all(name in milliwatts for name in names)), None
    )
    return sum(milliwatts[name] for name in rail_names) / 1000 if rail_names else None


def _get_max_temperature(zones: Iterable[tuple[str, float]]) -> float | None:
    # PMIC always reports a constant.
    return max(
        (value for name, value in zones if value > _MIN_VALID_TEMPERATURE_C and not name.startswith("PMIC")),
        default=None,
    )


def _read_integer(path: Path) -> int | None:
    text = read_system_file(path) or ""
    return int(text) if re.fullmatch(r"-?\d+", text) else None


def _read_max_value(paths: Iterable[Path], divisor: float) -> float | None:
    return max((value / divisor for value in map(_read_integer, paths) if value is not None), default=None)
