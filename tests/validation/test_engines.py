"""Building, selecting and caching engines, on the fake driver and builder."""

import os
import signal
import threading

import onnx
import pytest

import edgekit
from edgekit import EdgekitError, cache
from edgekit.backends.trt.gpu import Gpu
from edgekit.bundle.store import open_bundle
from edgekit.validation import crash_guard, engine_factory
from edgekit.validation.engines import lock_builds
from edgekit.validation.tensorrt import select_engines
from tests.bundle.released import FORMAT_1

pytestmark = pytest.mark.usefixtures("engine_latencies")

TINY_BUNDLE = FORMAT_1 / "tiny.int8"


def select_engine(builder, force=False):
    return select_engines(open_bundle(TINY_BUNDLE), builder, Gpu(), force)["main"]


def record_builds(builder, on_build=lambda kind: None):
    """Return a list that receives the kind of each graph that `builder` is given. `on_build` gets it too."""
    build = builder.build
    kinds = []

    def build_and_record(graph, dims, timings, available_bytes):
        initializers = onnx.load_from_string(graph).graph.initializer
        has_half = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in initializers)
        names = ("int8", "int8 with fp16 scales") if b"QuantizeLinear" in graph else ("fp32", "fp16")
        kinds.append(names[has_half])
        on_build(kinds[-1])
        return build(graph, dims, timings)

    builder.build = build_and_record
    return kinds


def test_fp16_is_selected_where_int8_is_slower(fake_builder, engine_latencies):
    engine_latencies[:2] = [3.0, 2.0]
    selected = select_engine(fake_builder)
    latencies = [(result.variant.precision, result.milliseconds) for result in selected.results]
    assert latencies == [("int8", 3), ("fp16", 2)]
    assert selected.variant.precision == "fp16"
    assert select_engine(fake_builder).variant.precision == "fp16"
    assert fake_builder.build_count == 2


def test_engines_are_rebuilt_only_when_stale_or_corrupt(fake_driver, fake_builder):
    def is_rebuilt():
        return bool(select_engine(fake_builder).results)

    entry = select_engine(fake_builder).cache_path
    assert not is_rebuilt()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert is_rebuilt()
    fake_builder.description = "fake 2"
    assert is_rebuilt()
    fake_driver.name = b"Another GPU"
    assert is_rebuilt()


@pytest.mark.parametrize("output", ["response", "shift", "score", "next_memory"])
def test_a_wrong_engine_is_rejected_and_not_cached(fake_builder, output):
    fake_builder.distort_output = lambda name, array: array * 1.03 if name == output else array
    with pytest.raises(EdgekitError, match=f"wrong results: `{output}`"):
        select_engines(open_bundle("edgetrack").with_precision("fp32"), fake_builder, Gpu())
    assert len(list(cache.get_cache_directory().glob("*.engine"))) == 1


@pytest.mark.parametrize("failure", ["build", "probes"])
@pytest.mark.parametrize(
    ("broken", "expected"),
    [
        ({"int8 with fp16 scales"}, "int8"),
        ({"int8 with fp16 scales", "int8"}, "fp16"),
        ({"int8 with fp16 scales", "int8", "fp16"}, "fp32"),
    ],
)
def test_a_failed_candidate_falls_back_to_the_next(fake_builder, broken, expected, failure, caplog):
    def break_engine(kind):
        if kind in broken and failure == "build":
            raise EdgekitError("No tactic was found.", "")
        fake_builder.distort_output = lambda name, array: array * (kind not in broken)

    kinds = record_builds(fake_builder, break_engine)
    assert select_engine(fake_builder).variant.precision == expected
    assert kinds[:3] == ["int8 with fp16 scales", "int8", "fp16"]
    assert caplog.text.count("is dropped") == len(broken)
    kinds.clear()
    assert select_engine(fake_builder).variant.precision == expected
    assert not kinds


def test_a_failed_conversion_to_fp16_scales_falls_back_to_fp32_scales(fake_builder, monkeypatch):
    def fail_conversion(content):
        raise RuntimeError("no adapter")

    monkeypatch.setattr("edgekit.graphs.half.with_half_scales", fail_conversion)
    kinds = record_builds(fake_builder)
    assert select_engine(fake_builder).variant.precision == "int8"
    assert kinds == ["int8", "fp16"]


def kill_during_first_build(builder):
    """Select an engine in a child process that gets SIGKILL in its first build, as when memory runs out."""
    pid = os.fork()
    if pid == 0:
        try:
            record_builds(builder, lambda kind: os.kill(os.getpid(), signal.SIGKILL))
            select_engine(builder)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_build_that_killed_its_process_is_skipped_until_forced(fake_builder, caplog):
    kill_during_first_build(fake_builder)
    kinds = record_builds(fake_builder)
    select_engine(fake_builder)
    assert kinds == ["int8", "fp16"]
    assert "crashed or was killed" in caplog.text
    kinds.clear()
    select_engine(fake_builder, force=True)
    assert kinds == ["int8 with fp16 scales", "fp16"]
    assert not list(cache.get_cache_directory().glob("*.unfinished"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("reboot_count", "expected"), [(1, "int8 with fp16 scales"), (2, "int8")])
def test_a_power_cut_is_retried_once(fake_builder, monkeypatch, tmp_path, reboot_count, expected):
    boot_id = tmp_path / "boot_id"
    monkeypatch.setattr(crash_guard, "_BOOT_ID_PATH", boot_id)
    for boot in range(reboot_count):
        boot_id.write_text(f"boot-{boot}")
        kill_during_first_build(fake_builder)
    boot_id.write_text("last-boot")
    kinds = record_builds(fake_builder)
    select_engine(fake_builder)
    assert kinds[0] == expected


def test_an_interrupted_build_is_not_a_crash(fake_builder):
    def interrupt_first_build(kind):
        if len(kinds) == 1:
            raise KeyboardInterrupt

    kinds = record_builds(fake_builder, interrupt_first_build)
    with pytest.raises(KeyboardInterrupt):
        select_engine(fake_builder)
    select_engine(fake_builder)
    assert kinds == ["int8 with fp16 scales", "int8 with fp16 scales", "fp16"]


def test_a_second_builder_waits_and_takes_the_first_ones_engine(fake_builder, monkeypatch):
    entry = select_engine(fake_builder).cache_path
    content = entry.read_bytes()
    entry.unlink()
    is_waiting = threading.Event()
    monkeypatch.setattr("edgekit.validation.engines.log.info", lambda *message: is_waiting.set())
    kinds = record_builds(fake_builder)
    selections = []
    second = threading.Thread(target=lambda: selections.append(select_engine(fake_builder)))
    with lock_builds():
        second.start()
        assert is_waiting.wait(30)
        entry.write_bytes(content)
    second.join()
    assert selections[0].cache_path == entry
    assert not kinds


@pytest.mark.parametrize(("integrated", "expected"), [(True, 1_500_000 * 1024), (False, None)])
def test_only_a_gpu_with_shared_memory_limits_the_builder(
    fake_driver, fake_builder, monkeypatch, tmp_path, integrated, expected
):
    meminfo = tmp_path / "meminfo"
    meminfo.write_text("MemTotal: 3700000 kB\nMemFree: 90000 kB\nMemAvailable:    1500000 kB\n")
    monkeypatch.setattr(engine_factory, "_MEMINFO_PATH", meminfo)
    fake_driver.is_integrated = integrated
    build = fake_builder.build
    limits = set()

    def build_and_record(graph, dims, timings, available_bytes):
        limits.add(available_bytes)
        return build(graph, dims, timings)

    fake_builder.build = build_and_record
    select_engine(fake_builder)
    assert limits == {expected}


def test_the_build_function_reports_each_variant(fake_builder, monkeypatch):
    def get_statuses(**options):
        return [(engine.precision, engine.status) for engine in edgekit.build(TINY_BUNDLE, **options).engines]

    monkeypatch.setattr("edgekit.backends.trt.builder.load_builder_for_gpu", lambda gpu: fake_builder)
    assert get_statuses() == [("int8", "built"), ("fp16", "slower")]
    assert get_statuses() == [("int8", "cached")]
    assert get_statuses(force=True) == [("int8", "built"), ("fp16", "slower")]
    assert get_statuses(backend="onnxruntime") == [("fp32", "passed")]
    with pytest.raises(EdgekitError, match="no backend named 'cuda'"):
        edgekit.build(TINY_BUNDLE, "cuda")
