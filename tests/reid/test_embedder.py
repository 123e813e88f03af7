from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edgekit
from edgekit import EdgekitError
from edgekit.backends.trt.gpu import Gpu
from edgekit.bundle.store import open_bundle
from edgekit.loading import create_model
from edgekit.validation.tensorrt import open_tensorrt_backend, select_engines
from tests.support import assert_close


@pytest.fixture(scope="module")
def reid(untrained_osnet):
    with edgekit.load(untrained_osnet, "onnxruntime") as model:
        yield model


def create_boxes(count):
    return np.random.default_rng(0).uniform((0, 0, 20, 40), (600, 400, 300, 600), (count, 4))


@pytest.mark.parametrize("count", [0, 1, 5, 500])
def test_embed_accepts_any_number_of_boxes(reid, clip, count):
    embeddings = reid.embed(clip[0][0], create_boxes(count))
    assert (embeddings.shape, embeddings.dtype) == ((count, 512), np.float32)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(embeddings[-1:], reid.embed(clip[0][0], create_boxes(count)[-1:]), atol=1e-5)


def test_boxes_are_clipped_to_the_frame_and_invalid_ones_are_named(reid, clip):
    frame = clip[0][0]
    np.testing.assert_array_equal(
        reid.embed(frame, [(-20, 400, 70, 200)]), reid.embed_crops([frame[400:, :50]])
    )
    for invalid_boxes, message in [
        ([(1, 1, 9, 9), (700, 1, 9, 9)], "Box 1"),
        ([(1, np.nan, 9, 9)], "not finite"),
        ((1, 1, 9, 9), r"\[N, 4\]"),
    ]:
        with pytest.raises(EdgekitError, match=message):
            reid.embed(frame, invalid_boxes)


def test_threads_share_one_model(reid, clip):
    frames = clip[0][:8]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda frame: reid.embed(frame, create_boxes(3)), frames))
    np.testing.assert_array_equal(actual, [reid.embed(frame, create_boxes(3)) for frame in frames])


def test_embed_frames_matches_embed(reid, clip):
    scenes = [(clip[0][0], create_boxes(3)), (clip[0][9], []), (clip[0][20][:450], create_boxes(2))]
    for actual, scene in zip(reid.embed_frames(scenes), scenes, strict=True):
        np.testing.assert_allclose(actual, reid.embed(*scene), atol=1e-5)


def test_stage_seconds_is_thread_local(reid, clip):
    reid.embed(clip[0][0], create_boxes(1))
    own_stages = dict(reid.stage_seconds)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: reid.stage_seconds).result() == {}
        pool.submit(reid.embed, clip[0][0], create_boxes(2)).result()
    assert reid.stage_seconds == own_stages and own_stages.keys() == {"crop", "copy", "network"}


@pytest.mark.slow
def test_tensorrt_builds_both_forms_and_pads_batches(untrained_osnet, reid, clip, fake_builder):
    bundle = open_bundle(untrained_osnet)
    results = select_engines(bundle, fake_builder, Gpu())["embed"].results
    assert [result.variant.form for result in results] == ["streams", "merged"]
    with create_model(
        open_tensorrt_backend(bundle, fake_builder, Gpu()), bundle.manifest.settings
    ) as gpu_model:
        assert_close(gpu_model.embed(clip[0][0], create_boxes(35)), reid.embed(clip[0][0], create_boxes(35)))
