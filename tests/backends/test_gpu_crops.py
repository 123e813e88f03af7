"""Models that use the crop kernel, on the fake driver: routes, transfer sizes, device frames, and the CPU fallback."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

import edgekit
from edgekit import EdgekitError
from edgekit.backends.batcher import Batcher
from edgekit.backends.functions import FunctionBackend
from edgekit.backends.input_checks import as_frame
from edgekit.backends.trt.crop_jobs import create_crop_jobs
from edgekit.backends.trt.cropper import Cropper
from edgekit.backends.trt.frames import CudaImage
from edgekit.backends.trt.gpu import CudaStream, Gpu
from edgekit.backends.trt.staging import StagingBuffer
from edgekit.bundle.store import open_bundle
from edgekit.cli import app
from edgekit.crops import (
    Resize,
    compute_mean_colour,
    create_letterbox_crop,
    create_stretched_crop,
    create_whole_frame_crop,
    unchanged,
)
from edgekit.evaluation.one_pass import track_target
from edgekit.frame import Frame
from edgekit.geometry import compute_iou
from edgekit.loading import create_model, load_model
from edgekit.validation.crop_kernel import open_cropper
from edgekit.validation.tensorrt import open_tensorrt_backend
from tests.backends.crop_cases import FILL, assert_matches_opencv, create_batch, create_requests
from tests.bundle.released import FORMAT_1

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to run PTX with")

FRAME = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)


@pytest.fixture
def route_latencies(fake_driver, monkeypatch):
    """Scripted milliseconds by route. Also makes the fake driver an integrated GPU that runs PTX."""
    fake_driver.runs_ptx = fake_driver.is_integrated = True
    latencies = {"host": 3.0, "copied": 1.0, "mapped": 2.0}
    monkeypatch.setattr(
        "edgekit.validation.crop_kernel.measure_latencies", lambda calls, _: {r: latencies[r] for r in calls}
    )
    monkeypatch.setattr(
        "edgekit.validation.engine_factory.measure_latencies", lambda calls, seconds: {"engine": 1.0}
    )
    return latencies


@pytest.fixture
def cropper(route_latencies):
    return Cropper(Gpu())


def load_on_gpu(bundle, builder):
    return create_model(open_tensorrt_backend(bundle, builder, Gpu()), bundle.manifest.settings)


def load_tiny_model(builder):
    return load_on_gpu(open_bundle(FORMAT_1 / "tiny.int8").with_precision("fp32"), builder)


def track_boxes(tracker, frames, box):
    return [result.box for result in track_target(tracker, frames, box)]


def test_every_route_gives_the_same_track(route_latencies, clip, fake_driver, fake_builder, monkeypatch):
    monkeypatch.setattr(CudaImage, "download", lambda frame: pytest.fail("a whole frame was downloaded"))
    bundle = open_bundle("edgetrack").with_precision("fp32")
    frames, box = clip[0][:4], clip[1][0]
    with load_model(bundle, "onnxruntime", 1) as cpu, load_on_gpu(bundle, fake_builder) as gpu:
        expected = track_boxes(cpu, frames, box)
        for route, copies in (("copied", ["cuMemcpyHtoDAsync"]), ("mapped", [])):
            routes = gpu.backend.cropper.routes
            routes.update(dict.fromkeys(routes, route))
            np.testing.assert_allclose(track_boxes(gpu, frames, box), expected, atol=0.5)
            fake_driver.calls.clear()
            fake_driver.uploaded_bytes = 0
            gpu.update(frames[-1])
            assert fake_driver.calls == ["cuCtxSetCurrent", *copies, "cuGraphLaunch", "cuStreamSynchronize"]
        assert fake_driver.uploaded_bytes <= 1024

        fake_driver.uploaded_bytes = fake_driver.downloaded_bytes = 0
        arrays = [fake_driver.to_device(frame) for frame in (*frames, np.full_like(frames[0], 110))]
        np.testing.assert_allclose(track_boxes(gpu, arrays[:-1], box), expected, atol=0.5)
        assert fake_driver.uploaded_bytes + fake_driver.downloaded_bytes < frames[0].nbytes
        assert gpu.update(arrays[-1]).lost and gpu.update(arrays[-1]).lost
        for array in arrays:
            fake_driver.cuMemFree(array.host.ctypes.data)
    assert not fake_driver.memory


@pytest.mark.slow
def test_an_embedder_reads_frames_that_are_on_the_gpu(
    route_latencies, untrained_osnet, clip, fake_driver, fake_builder
):
    frame, boxes = clip[0][0], [(10, 20, 90, 200), (300, -40, 280, 600), (600, 400, 90, 200)]
    bundle = open_bundle(untrained_osnet)
    with load_model(bundle, "onnxruntime", 1) as cpu, load_on_gpu(bundle, fake_builder) as gpu:
        from_host = gpu.embed(frame, boxes)
        fake_driver.uploaded_bytes = fake_driver.downloaded_bytes = 0
        np.testing.assert_array_equal(gpu.embed(fake_driver.to_device(frame), boxes), from_host)
        assert fake_driver.uploaded_bytes + fake_driver.downloaded_bytes < 10_000
        assert (from_host * cpu.embed(frame, boxes)).sum(1).min() > 0.995
        with pytest.raises(EdgekitError, match="runs on the CPU"):
            cpu.embed(fake_driver.to_device(frame), boxes)


@pytest.mark.parametrize("has_kernel", [True, False])
def test_frames_on_the_gpu_may_have_any_strides(route_latencies, clip, fake_driver, fake_builder, has_kernel):
    fake_driver.runs_ptx = has_kernel
    frame = clip[0][0]
    bgrx = fake_driver.to_device(np.dstack([frame, frame[..., :1]]))
    bgrx.host = bgrx.host[..., :3]
    rgb_planes = fake_driver.to_device(frame[..., ::-1].transpose(2, 0, 1))
    rgb_planes.host = rgb_planes.host.transpose(1, 2, 0)[..., ::-1]
    with load_tiny_model(fake_builder) as model:
        for array in (fake_driver.to_device(frame), bgrx, rgb_planes):
            device_frame = as_frame(array, model.backend)
            assert compute_mean_colour(device_frame) == pytest.approx(compute_mean_colour(frame), abs=1)
            for (name, requests), on_host in zip(
                create_requests(device_frame, 24).items() if has_kernel else (),
                create_requests(frame, 24).values(),
                strict=False,
            ):
                assert_matches_opencv([request.extract() for request in requests[:2]], on_host[:2], name)
            np.testing.assert_array_equal(
                create_whole_frame_crop(device_frame, (640, 480), "pillow").extract(), frame
            )


@pytest.mark.parametrize("producer", ["unstated", "default", "own stream"])
def test_wrapping_a_device_array_synchronises_its_stream(
    route_latencies, fake_driver, fake_builder, producer
):
    fake_driver.runs_ptx = False
    array = fake_driver.to_device(FRAME[:9, :9])
    stream = CudaStream(Gpu()).handle if producer == "own stream" else None
    interface = array.__cuda_array_interface__ | ({} if producer == "unstated" else {"stream": stream})
    with load_tiny_model(fake_builder) as model:
        fake_driver.enqueue(lambda: array.host.fill(7), stream or 0)
        model.backend.wrap_device_array(SimpleNamespace(__cuda_array_interface__=interface))
    assert (array.host == 7).all()


def test_an_upload_on_another_stream_gives_wrong_crops(cropper, monkeypatch):
    """The fake driver has to expose a cross-stream race, or no other test could."""
    requests = [Resize(FRAME, (50, 50, 100, 100), (64, 64))]
    other_stream = CudaStream(Gpu())
    stage = StagingBuffer.stage
    monkeypatch.setattr(
        StagingBuffer, "stage", lambda self, jobs, _, *rest: stage(self, jobs, other_stream, *rest)
    )
    with pytest.raises(AssertionError, match="race"):
        assert_matches_opencv(cropper.extract(create_batch(requests), "copied"), requests, "race")


def test_a_call_does_not_reuse_an_upload_that_is_pending_on_another_stream(cropper, fake_driver):
    requests = [Resize(FRAME, (50, 50, 100, 100), (64, 64))]
    with unchanged(FRAME):
        cropper.stage(create_crop_jobs(create_batch(requests)), CudaStream(Gpu()), "copied")
        assert count_uploaded_bytes(requests, cropper, fake_driver) >= 3 * 100 * 100


def test_a_failed_call_discards_its_upload(cropper, fake_driver, monkeypatch):
    requests = [Resize(FRAME, (50, 50, 100, 100), (64, 64))]
    with unchanged(FRAME):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(CudaStream, "synchronise", lambda stream: 1 / 0)
            cropper.extract(create_batch(requests), "copied")
        assert count_uploaded_bytes(requests, Cropper(Gpu()), fake_driver) >= 3 * 100 * 100


@pytest.mark.parametrize("wrap", [Frame, np.asarray])
def test_threads_share_the_upload_of_an_unchanged_frame(cropper, fake_driver, wrap):
    frame = wrap(FRAME)
    requests = [Resize(frame, (50, 50, 100, 100), (64, 64))]
    with unchanged(frame), ThreadPoolExecutor(1) as pool:
        with unchanged(frame):
            assert count_uploaded_bytes(requests, cropper, fake_driver) > 256
        assert pool.submit(count_uploaded_bytes, requests, cropper, fake_driver).result() <= 256
    assert count_uploaded_bytes(requests, cropper, fake_driver) > 256


def test_the_mapped_route_allocates_no_device_copy_of_the_pixels(cropper, fake_driver):
    requests = [create_whole_frame_crop(FRAME, (480, 540))]
    allocated = []
    for route in ("mapped", "copied"):
        assert_matches_opencv(cropper.extract(create_batch(requests), route), requests, route)
        allocated.append(sum(len(block) >= FRAME.nbytes for block in fake_driver.memory.values()))
    assert allocated == [1, 2]


@pytest.mark.parametrize("route", ["host", "copied"])
def test_every_route_is_timed_with_one_kernel_launch(cropper, fake_driver, route):
    cropper.extract_on_device(create_batch([create_whole_frame_crop(FRAME, (16, 16))]), route)
    assert fake_driver.calls.count("cuLaunchKernel") == 1


@pytest.mark.parametrize(("failure_count", "is_captured"), [(1, True), (2, False)])
def test_a_failed_capture_is_retried_once(
    route_latencies, fake_driver, fake_builder, failure_count, is_captured
):
    fake_driver.runs_ptx = False
    with load_tiny_model(fake_builder) as model:
        (graph,) = model.backend.variants
        runner = model.backend.create_runner(graph)
        specs = model.settings.inputs
        inputs = {name: np.ones((1, *spec.shape[1:]), spec.dtype) for name, spec in specs.items()}
        outputs = []
        for index in range(3):
            fake_driver.can_capture = index >= failure_count
            outputs.append(runner.run(inputs))
        assert runner.is_captured == is_captured
        np.testing.assert_equal(outputs[0], outputs[2])


def test_invalid_device_frames_are_rejected(route_latencies, fake_driver, fake_builder):
    fake_driver.runs_ptx = False
    host_memory_array = fake_driver.to_device(FRAME[:9, :9])
    host_memory_array.host = FRAME
    with load_tiny_model(fake_builder) as model:
        for invalid_array, message in [
            (fake_driver.to_device(FRAME[:9, :9] / 255), "float64"),
            (fake_driver.to_device(FRAME[:9, :9].transpose(2, 0, 1)), r"\(3, 9, 9\)"),
            (host_memory_array, "not on the GPU"),
        ]:
            with pytest.raises(EdgekitError, match=message):
                model.backend.wrap_device_array(invalid_array)


def count_uploaded_bytes(requests, cropper, driver):
    driver.uploaded_bytes = 0
    assert_matches_opencv(cropper.extract(create_batch(requests), "copied"), requests, "")
    return driver.uploaded_bytes


def test_only_the_pixels_that_crops_read_are_uploaded(cropper, fake_driver):
    def create_squares(*corners):
        return [Resize(FRAME, (x, y, 100, 100), (64, 64)) for x, y in corners]

    square_bytes = 3 * 100 * 100
    assert (
        square_bytes
        <= count_uploaded_bytes(create_squares((50, 50)), cropper, fake_driver)
        < 1.1 * square_bytes
    )
    assert count_uploaded_bytes(create_squares(*[(50, 50)] * 8), cropper, fake_driver) < 1.1 * square_bytes
    assert (
        count_uploaded_bytes(create_squares((0, 0), (1800, 900), (900, 0)), cropper, fake_driver)
        < 3.3 * square_bytes
    )
    assert count_uploaded_bytes(create_squares((-200, 0)), cropper, fake_driver) <= 256
    # Each of the letterbox's 90 rows reads two frame rows.
    assert (
        count_uploaded_bytes([create_letterbox_crop(FRAME, (160, 160))], cropper, fake_driver)
        < 1.02 * FRAME[:180].nbytes
    )


def test_an_unchanged_frame_is_uploaded_once_for_all_models(cropper, fake_driver):
    other_model = Cropper(Gpu())
    frame = FRAME[:480, :640].copy()
    detector_input = [create_letterbox_crop(frame, (320, 320))]
    search = [create_stretched_crop(frame, (300, 200), (1.5, 1.5), 64, FILL)]
    with unchanged(frame):
        assert count_uploaded_bytes(detector_input, cropper, fake_driver) >= frame.nbytes
        assert count_uploaded_bytes(search, other_model, fake_driver) <= 256
        cropper.close()
        assert count_uploaded_bytes(search, other_model, fake_driver) <= 256
        # A different frame must not hit the cached upload, and may evict it.
        assert (
            count_uploaded_bytes([create_whole_frame_crop(FRAME, (960, 540))], other_model, fake_driver)
            >= FRAME.nbytes
        )
        count_uploaded_bytes(search, other_model, fake_driver)
    frame[...] = 255 - frame
    assert count_uploaded_bytes(search, other_model, fake_driver) > 256
    other_model.close()
    assert not fake_driver.memory


@pytest.mark.parametrize("fastest", ["host", "mapped"])
def test_the_fastest_route_is_selected_and_cached(route_latencies, fake_driver, fastest):
    route_latencies[fastest] = 0.5
    cropper, report = open_cropper(Gpu())
    assert cropper.routes == dict.fromkeys(["warp", "square", "person", "letterbox", "planar"], fastest)
    assert 0 < max(trial.error for trial in report.trials) < 0.5
    fake_driver.calls.clear()
    assert open_cropper(Gpu())[1] == report
    assert "cuLaunchKernel" not in fake_driver.calls


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (".version 8.2", ".version 9.0", "UNSUPPORTED_PTX_VERSION"),
        ("0f3F000000", "0f40000000", "differ from OpenCV's"),
        ("ld.global.u8", "ld.global.u64", "ILLEGAL_ADDRESS"),
    ],
    ids=["too new", "too bright", "faulting"],
)
def test_a_faulty_kernel_falls_back_to_opencv(route_latencies, fake_driver, caplog, old, new, message):
    fake_driver.alter_ptx = lambda ptx: ptx.replace(old, new)
    for _ in range(2):
        cropper, report = open_cropper(Gpu())
        assert cropper is None and message in report.fault
    assert caplog.text.count("Crops are extracted on the CPU") == 2
    assert not fake_driver.memory


def test_build_reports_the_crop_routes(route_latencies, fake_builder, monkeypatch):
    monkeypatch.setattr("edgekit.backends.trt.builder.load_builder_for_gpu", lambda gpu: fake_builder)
    stdout = CliRunner().invoke(app, ["build", str(FORMAT_1 / "tiny.int8")], catch_exceptions=False).stdout
    assert all(word in stdout for word in ("letterbox", "Host ms", "Mapped ms", "copied"))


def test_requests_queued_for_a_busy_gpu_are_batched_into_one_call():
    entered, resume, batch_sizes = threading.Event(), threading.Event(), []

    def run_graph(feeds):
        batch_sizes.append(len(feeds["x"]))
        entered.set()
        resume.wait()
        if (feeds["x"] < 0).any():
            raise EdgekitError("A negative row.", "")
        return {"y": 2 * feeds["x"]}

    backend = FunctionBackend({"main": run_graph}, batch=8)
    backend.on_gpu = True
    batcher = Batcher(backend)

    def run_concurrently(values):
        entered.clear()
        resume.clear()
        with ThreadPoolExecutor(len(values)) as pool:
            futures = [pool.submit(batcher.run_rows, "main", [{"x": values[0]}])]
            entered.wait()
            futures += [pool.submit(batcher.run_rows, "main", [{"x": x}, {"x": x}]) for x in values[1:]]
            while len(batcher._request_queues["main"]) < len(values) - 1:
                time.sleep(0.001)
            resume.set()
        return [call.exception() or call.result()["y"].tolist() for call in futures]

    assert run_concurrently([1, 2, 3, 4]) == [[2], [4, 4], [6, 6], [8, 8]]
    assert batch_sizes == [1, 6]
    for values in ([1, -2, 3], [1, 3, -2]):
        results = dict(zip(values, run_concurrently(values), strict=True))
        assert isinstance(results.pop(-2), EdgekitError) and results == {1: [2], 3: [6, 6]}


@pytest.mark.slow
def test_a_detector_finds_the_same_people_with_the_kernel(
    route_latencies, data, fake_driver, fake_builder, monkeypatch
):
    frame = cv2.resize(cv2.imread(str(min((data / "mot/TUD-Campus/img1").iterdir()))), (2560, 1920))
    monkeypatch.setattr("edgekit.backends.trt.builder.load_builder_for_gpu", lambda gpu: fake_builder)
    path = data / "weights/yolox_nano.onnx"
    with edgekit.load_detector(path, "onnxruntime") as cpu, edgekit.load_detector(path, "tensorrt") as gpu:
        expected = cpu.detect(frame)[0]
        for input_frame in (frame, fake_driver.to_device(frame)):
            fake_driver.uploaded_bytes = 0
            actual = gpu.detect(input_frame)[0]
            assert len(actual) == len(expected) >= 3
            assert all(compute_iou(actual, box).max() > 0.95 for box in expected)
        # For a device frame, only the job descriptor is uploaded.
        assert fake_driver.uploaded_bytes <= 512
