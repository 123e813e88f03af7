"""The TensorRT backend on the fake driver: buffers, state and graph replay."""

import numpy as np
import pytest

from edgekit import EdgekitError
from edgekit.backends.trt.gpu import Gpu
from edgekit.bundle.store import open_bundle
from edgekit.evaluation.one_pass import track_target
from edgekit.geometry import compute_iou
from edgekit.loading import load_model
from edgekit.media.generated import generate_feeds
from edgekit.sot.tracker import Tracker
from edgekit.validation.tensorrt import open_tensorrt_backend
from tests.bundle.released import FORMAT_1

pytestmark = pytest.mark.usefixtures("engine_latencies")


@pytest.fixture(scope="module")
def edgetrack_bundle():
    return open_bundle("edgetrack").with_precision("fp32")


@pytest.fixture(scope="module")
def tiny_bundle():
    return open_bundle(FORMAT_1 / "tiny.int8")


def open_backend(bundle, builder):
    return open_tensorrt_backend(bundle, builder, Gpu())


def open_tracker(bundle, builder):
    return Tracker(open_backend(bundle, builder), bundle.manifest.settings)


def test_an_update_is_one_graph_launch_with_the_template_on_the_device(
    edgetrack_bundle, clip, fake_driver, fake_builder
):
    frames, ground_truth = clip
    with (
        load_model(edgetrack_bundle, "onnxruntime", 1) as cpu_tracker,
        open_tracker(edgetrack_bundle, fake_builder) as gpu_tracker,
    ):
        for box in (ground_truth[0], (100, 100, 60, 90)):
            assert list(track_target(gpu_tracker, frames[:3], box)) == list(
                track_target(cpu_tracker, frames[:3], box)
            )
        fake_driver.calls.clear()
        gpu_tracker.update(frames[3])
        assert fake_driver.calls == ["cuCtxSetCurrent", "cuGraphLaunch", "cuStreamSynchronize"]
        # Four operations: upload the inputs, run the engine, download the outputs, and copy the state.
        assert len(fake_driver.graphs[-1]) == 4
    assert not fake_driver.memory


def test_batched_targets_keep_their_state_when_others_are_added_or_removed(
    edgetrack_bundle, clip, fake_builder
):
    frames = clip[0]
    boxes = [(40 + 50 * n, 100, 60, 60) for n in range(10)]

    def track_targets(tracker):
        for box in boxes[:2]:
            tracker.add(frames[0], box)
        tracker.update_all(frames[1])
        for box in boxes[2:]:
            tracker.add(frames[1], box)
        tracker.remove(0)
        return {n: (*result.box, result.score) for n, result in tracker.update_all(frames[2]).items()}

    with (
        load_model(edgetrack_bundle, "onnxruntime", 1) as cpu_tracker,
        open_tracker(edgetrack_bundle, fake_builder) as gpu_tracker,
    ):
        actual, expected = track_targets(gpu_tracker), track_targets(cpu_tracker)
    assert list(actual) == list(range(1, 10))
    np.testing.assert_allclose(list(actual.values()), list(expected.values()), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_low_precision_graphs_pass_their_probes_and_track(precision, edgetrack_bundle, clip, fake_builder):
    frames, ground_truth = clip
    with open_tracker(edgetrack_bundle.with_precision(precision), fake_builder) as gpu_tracker:
        assert f"step {precision}" in gpu_tracker.backend.description
        assert (
            compute_iou(
                np.array(list(track_target(gpu_tracker, frames[:5], ground_truth[0]))[-1].box),
                ground_truth[4],
            )
            > 0.8
        )


def test_inference_falls_back_to_direct_enqueue_when_capture_fails(
    edgetrack_bundle, clip, fake_driver, fake_builder, caplog
):
    fake_driver.can_capture = False
    with (
        load_model(edgetrack_bundle, "onnxruntime", 1) as cpu_tracker,
        open_tracker(edgetrack_bundle, fake_builder) as gpu_tracker,
    ):
        assert list(track_target(gpu_tracker, clip[0][:4], clip[1][0])) == list(
            track_target(cpu_tracker, clip[0][:4], clip[1][0])
        )
    assert "cannot be captured" in caplog.text


def test_layer_times_come_from_tensorrts_profiler(tiny_bundle, fake_builder):
    feeds = generate_feeds(tiny_bundle.manifest.settings, 0)
    assert open_backend(tiny_bundle, fake_builder).profile_layers("main", feeds) == {"whole graph": 1.5}


def test_invalid_inputs_are_rejected(tiny_bundle, fake_builder):
    runner = open_backend(tiny_bundle, fake_builder).create_runner("main")
    ((name, valid_input),) = generate_feeds(tiny_bundle.manifest.settings, 0).items()
    runner.run({name: valid_input})
    for invalid_feeds in (
        {name: valid_input.astype(float)},
        {name: valid_input.repeat(99, 0)},
        {name: valid_input[:, 1:]},
        {"other": valid_input},
    ):
        with pytest.raises(EdgekitError, match=f"{valid_input.dtype} up to"):
            runner.run(invalid_feeds)
