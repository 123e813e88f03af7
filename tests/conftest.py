import os
import runpy
import types
from pathlib import Path
from unittest import mock

import hypothesis
import pytest
from filelock import FileLock

from edgekit import EdgekitError
from edgekit.backends.onnxrt import get_default_thread_count
from edgekit.backends.trt.gpu import Gpu
from edgekit.export.registry import MODELS
from edgekit.media.generated import generate_clip
from tests.support import write_sequence, write_video

# One for each architecture. A test whose `model` parameter is any other registry model is slow.
QUICK_MODELS = {"edgetrack", "siamfc_res22", "siamrpn_res22", "memtrack", "osnet_x0_25", "osnet_ain_x0_25"}

# The same examples in every run, and no deadlines, which would fail on a loaded machine.
hypothesis.settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile(
    "thorough", hypothesis.settings.get_profile("quick"), max_examples=5000, derandomize=False
)
hypothesis.settings.load_profile("quick")


def pytest_xdist_auto_num_workers():
    """One worker for each core that `taskset` allows. With one core, the tests run in this process."""
    cores = get_default_thread_count()
    return cores if cores > 1 else 0


def pytest_xdist_setupnodes():
    # Workers load NumPy before they are pinned, so its thread pool is limited here.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Two threads, so that the tests still exercise the partitioning in the parallel kernels.
    os.environ.setdefault("NUMBA_NUM_THREADS", "2")


def pytest_configure(config):
    """Pin each worker to separate cores, so that its thread pools and timings do not affect the other workers."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        group_count = min(config.workerinput["workercount"], len(cores))
        worker_index = int(config.workerinput["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[worker_index % group_count :: group_count])


def pytest_itemcollected(item):
    model = item.callspec.params.get("model") if hasattr(item, "callspec") else None
    if isinstance(model, str) and model in MODELS.keys() - QUICK_MODELS:
        item.add_marker("slow")


@pytest.fixture(scope="session")
def assets():
    """The directory that contains data/ and reference/golden/. If EDGEKIT_ASSETS is set, both must exist."""
    if not os.environ.get("EDGEKIT_ASSETS"):
        pytest.skip("set EDGEKIT_ASSETS to the directory that contains data/ and reference/golden/")
    directory = Path(os.environ["EDGEKIT_ASSETS"]).resolve()
    for part in ("data", "reference/golden"):
        assert (directory / part).is_dir(), f"EDGEKIT_ASSETS has no {part}/"
    return directory


@pytest.fixture(scope="session")
def golden(assets):
    return assets / "reference" / "golden"


@pytest.fixture(scope="session")
def data(assets):
    return assets / "data"


@pytest.fixture(scope="session")
def synthetic(golden):
    """The module that generates the golden vectors' weights and inputs."""
    return types.SimpleNamespace(**runpy.run_path(str(golden / "synthetic.py")))


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("EDGEKIT_DETECTOR_URL", "file:///tests-never-download/yolox_nano.onnx")


@pytest.fixture(scope="session")
def export():
    pytest.importorskip("torch")
    from edgekit.export.pipeline import export_model

    return export_model


@pytest.fixture(scope="session")
def work_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="session")
def get_shared_bundle(tmp_path_factory, worker_id):
    """`get_shared_bundle(name, write)` returns a bundle's path. The first caller creates it with `write(path)`.

    Bundles in EDGEKIT_TEST_BUNDLES persist between runs, which lets the tests run without torch.
    """
    base_directory = tmp_path_factory.getbasetemp()
    if worker_id != "master":
        base_directory = base_directory.parent
    directory = Path(os.environ.get("EDGEKIT_TEST_BUNDLES", base_directory / "bundles"))

    def get_bundle(name, write):
        with FileLock(directory / f"{name}.lock"):
            if not (directory / name).exists():
                write(directory / name)
        return directory / name

    return get_bundle


@pytest.fixture(scope="session")
def get_exported_bundle(get_shared_bundle, request):
    """Returns a shared bundle of a registry model. `weights` is called only if the bundle has to be exported."""

    def get_bundle(name, model, weights=lambda: None, **options):
        def write(path):
            request.getfixturevalue("export")(model, path, weights=weights(), **options)

        return get_shared_bundle(name, write)

    return get_bundle


@pytest.fixture(scope="session")
def clip():
    """Synthetic frames and their ground-truth boxes."""
    source, boxes = generate_clip(36, seed=7)
    return list(source), boxes


@pytest.fixture(scope="session")
def video(work_directory, clip):
    return write_video(work_directory / "clip.mp4", clip[0])


@pytest.fixture(scope="session")
def siamfc_fp32_bundle(get_exported_bundle):
    return get_exported_bundle("fp32", "siamfc_res22")


@pytest.fixture(scope="session")
def siamfc_fp16_bundle(get_exported_bundle):
    return get_exported_bundle("fp16", "siamfc_res22", precision="fp16")


@pytest.fixture(scope="session")
def int8_is_faster():
    """A context in which `quantize` measures fake latencies, so it selects INT8 for the CPU on any machine."""

    def measure_fake_latencies(candidates, seconds):
        return {name: 1.0 if index else 2.0 for index, name in enumerate(candidates)}

    return mock.patch("edgekit.calib.search.measure_latencies", measure_fake_latencies)


@pytest.fixture(scope="session")
def siamfc_int8_bundle(get_shared_bundle, int8_is_faster, siamfc_fp32_bundle, work_directory, clip):
    from edgekit.calib.pipeline import quantize

    def write(path):
        labelled = write_sequence(work_directory / "labelled" / "disc", *clip)
        with int8_is_faster:
            # Three short trials are too few to distinguish a drop of 0.01 from noise.
            quantize(siamfc_fp32_bundle, labelled, path, method="mse", max_drop=0.05)

    return get_shared_bundle("int8", write)


@pytest.fixture(scope="session")
def has_gpu():
    try:
        Gpu()
    except EdgekitError:
        return False
    return True


@pytest.fixture
def fake_driver(monkeypatch, has_gpu):
    """A CUDA driver that runs on the CPU."""
    bindings = pytest.importorskip("cuda.bindings")
    if has_gpu:
        pytest.skip("the fake driver would pass invalid pointers to this machine's real CUDA driver")
    from tests.fakes.cuda import FakeDriver

    monkeypatch.setattr(bindings, "driver", driver := FakeDriver())
    return driver


@pytest.fixture
def fake_builder(fake_driver):
    """A fake TensorRT builder that runs on `fake_driver`."""
    from tests.fakes.tensorrt import FakeBuilder

    return FakeBuilder(fake_driver)


@pytest.fixture(scope="session")
def osnet(get_exported_bundle, data):
    """Trained on Market-1501."""
    return get_exported_bundle(
        "osnet", "osnet_x0_25", lambda: data / "weights" / "osnet_x0_25_market1501.pth"
    )


@pytest.fixture(scope="session")
def osnet_msmt(get_exported_bundle, data):
    """Trained on MSMT17, which generalises better to other cameras."""
    return get_exported_bundle(
        "osnet_msmt", "osnet_x0_25", lambda: data / "weights" / "osnet_x0_25_msmt17.pth"
    )


@pytest.fixture(scope="session")
def untrained_osnet(get_exported_bundle, work_directory):
    """Seeded weights from a file, for tests that need a working model but no accuracy."""

    def save_weights():
        torch = pytest.importorskip("torch")
        from edgekit.export.networks import load_network

        network = load_network("osnet_x0_25", "random").network
        with torch.no_grad():
            torch.optim.swa_utils.update_bn(
                [torch.randn(8, 3, 64, 32, generator=torch.manual_seed(0))], network
            )
        torch.save(network.state_dict(), work_directory / "untrained.pth")
        return work_directory / "untrained.pth"

    return get_exported_bundle("untrained_osnet", "osnet_x0_25", save_weights, deepstream=True)


@pytest.fixture(scope="session")
def golden_checkpoint(golden, synthetic, work_directory):
    """Saves the golden vectors' weights as a PyTorch checkpoint."""
    torch = pytest.importorskip("torch")

    def save(name):
        weights = synthetic.state_dict(golden / f"{name}.keys.json")
        torch.save(
            {key: torch.from_numpy(value) for key, value in weights.items()}, work_directory / f"{name}.pth"
        )
        return work_directory / f"{name}.pth"

    return save


@pytest.fixture(scope="session")
def yolox_int8(get_shared_bundle, data, work_directory):
    from edgekit.calib.pipeline import quantize
    from edgekit.export.onnx_import import export_onnx

    def write(path):
        (work_directory / "yolox.toml").write_text('[pixels]\norder = "bgr"\nwhite = 255\nletterbox = true')
        fp32 = export_onnx(
            data / "weights/yolox_nano.onnx",
            work_directory / "yolox.fp32",
            settings=work_directory / "yolox.toml",
        )
        quantize(fp32.path, data / "mot/PETS09-S2L1/img1", path)

    return get_shared_bundle("yolox_int8", write)


@pytest.fixture
def engine_latencies(monkeypatch):
    """Latencies in milliseconds, consumed in order as engines are timed. By default, the first engine is fastest."""
    latencies = [float(index) for index in range(99)]
    monkeypatch.setattr(
        "edgekit.validation.engine_factory.measure_latencies",
        lambda calls, seconds: {"engine": latencies.pop(0)},
    )
    return latencies
