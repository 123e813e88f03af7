import os
import time
from dataclasses import astuple

import pytest

from edgekit.jetson import monitor
from edgekit.jetson.board import Board
from edgekit.jetson.readings import Reading, parse_tegrastats_line, read_nvml, read_sysfs
from tests.support import write_tree

# Watts, hottest zone, GPU clock, GPU load, fastest core, memory.
EXPECTED_READINGS = [
    (0.463 + 0.618 + 2.936 + 0 + 0.309 + 3.306, 32, None, 0, 1190, 14700),
    (2.763, 46.5, 114, 0, 1397, 3168),
    (2.399 + 0.4 + 4.032, 42.593, 0, 0, 729, 1282),
    (12.479, 53.968, 621, 0.63, 729, 6185),
    (4.046, 45.968, None, 0, 1728, 2250),
    (3.462, 46.562, 305, 0, 729, 2845),
    (5.139 + 3.268 + 5.5, 52.968, 1300, 0.12, 2201, 20642),
    (19.78, 38.875, 314, None, 972, 105265),
    (16.67, 31.656, None, None, 972, 2888),
    (87.426, 63.281, None, None, 972, 36529),
]


def test_every_real_tegrastats_line(assets):
    lines = (assets / "reference" / "tegrastats_samples.txt").read_text().splitlines()
    readings = [parse_tegrastats_line(line) for line in lines if line.strip() and not line.startswith("#")]
    assert [astuple(reading)[:6] for reading in readings] == [
        pytest.approx(sample) for sample in EXPECTED_READINGS
    ]


def test_fields_missing_from_a_line_are_none():
    assert parse_tegrastats_line("") == Reading()
    assert parse_tegrastats_line("CPU [off,3%@729] VDD_GPU_SOC 5mW/5mW") == Reading(cpu_mhz=729)


def test_sysfs_sensors_are_read(tmp_path):
    assert read_sysfs(tmp_path) == Reading()
    meter = "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon3"
    files = {
        **{f"{meter}/in{n}_label": name for n, name in ((1, "VDD_IN"), (2, "VDD_SOC"), (7, "sum"))},
        **{
            f"{meter}/{kind}{n}_input": value
            for n in (1, 2, 7)
            for kind, value in (("in", "5000"), ("curr", "1200"))
        },
        "sys/class/thermal/thermal_zone0/temp": "51500",
        "sys/class/thermal/thermal_zone1/temp": "-256000",
        "sys/class/thermal/cooling_device0/type": "pwm-fan",
        "sys/class/thermal/cooling_device0/cur_state": "2",
        "sys/class/thermal/cooling_device1/type": "cpufreq-cpu0",
        "sys/class/thermal/cooling_device1/cur_state": "0",
        "sys/class/devfreq/17000000.gpu/cur_freq": "918000000",
        "sys/devices/platform/gpu.0/load": "635",
    }
    assert read_sysfs(write_tree(tmp_path, files)) == Reading(6.0, 51.5, 918, 0.635, None, None, False)


def test_nvml_queries_that_are_not_supported_stay_unknown(monkeypatch):
    nvml = pytest.importorskip("pynvml")

    def raise_not_supported(*arguments):
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)

    for name in ("Temperature", "ClockInfo", "UtilizationRates", "MemoryInfo"):
        monkeypatch.setattr(nvml, f"nvmlDeviceGet{name}", raise_not_supported)
    monkeypatch.setattr(nvml, "nvmlDeviceGetPowerUsage", lambda device: 71500)
    monkeypatch.setattr(
        nvml,
        "nvmlDeviceGetCurrentClocksThrottleReasons",
        lambda device: nvml.nvmlClocksThrottleReasonSwThermalSlowdown,
    )
    assert read_nvml(nvml, None) == Reading(power_w=71.5, throttled=True)


def test_tegrastats_is_started_read_and_stopped(tmp_path, monkeypatch):
    script = f"#!/bin/sh\necho $$ > {tmp_path}/pid\necho 'VDD_IN 4000mW/1mW'\n"
    script += "echo 'tj@50C VDD_IN 6000mW/1mW'\nexec sleep 60"
    (write_tree(tmp_path, {"tegrastats": script}) / "tegrastats").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(monitor, "find_board", lambda: Board("Orin", None))
    with monitor.monitor_sensors(on_gpu=False) as log:
        while len(log.entries) < 2:
            time.sleep(0.01)
    assert (
        log.aggregate_readings([(0, float("inf"))]).power_w,
        log.aggregate_readings([(0, float("inf"))]).temperature_c,
    ) == (5, 50)
    assert log.aggregate_readings([(0, 0)]) == Reading()
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_an_over_current_event_marks_the_next_sample_as_throttled(tmp_path):
    device = "sys/class/hwmon/hwmon4"
    write_tree(tmp_path, {f"{device}/name": "soctherm_oc", f"{device}/oc1_event_cnt": "7"})
    samples = monitor.add_over_current_throttling(iter([Reading(throttled=False)] * 3), tmp_path)
    assert not next(samples).throttled
    write_tree(tmp_path, {f"{device}/oc3_event_cnt": "1"})
    assert [reading.throttled for reading in samples] == [True, False]
