"""The authors' own outputs and tracks, reproduced through exported bundles."""

import numpy as np
import pytest

from edgekit.arrays import Box
from edgekit.backends.onnxrt import load_graph
from edgekit.backends.recording import create_recording_backend
from edgekit.evaluation.one_pass import track_target
from edgekit.sot.families.siamfc import SiamFCSettings, SiamFCTarget
from edgekit.sot.tracker import Tracker
from tests.support import assert_close


def load_graphs(bundle):
    return {name: load_graph(bundle.read(f"{name}.fp32.onnx")) for name in ("init", "step")}


def track_clip(bundle, graphs, synthetic):
    """Return the boxes, the scores, and the outputs of every step on the synthetic clip."""
    frames, truth = synthetic.clip()
    calls = []
    tracker = Tracker(
        create_recording_backend(graphs, lambda graph, call: calls.append(call)), bundle.manifest.settings
    )
    results = list(track_target(tracker, frames, truth[0]))
    assert not any(result.lost for result in results)
    steps = {name: np.concatenate([call.outputs[name] for call in calls[1:]]) for name in calls[1].outputs}
    return np.array([result.box for result in results]), [result.score for result in results[1:]], steps


def assert_same_track(boxes, expected_centre_boxes):
    np.testing.assert_allclose(
        np.hstack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]]), expected_centre_boxes, rtol=0, atol=0.01
    )


@pytest.mark.parametrize(
    ("model", "preset"),
    [
        ("siamfc_res22", "otb2013"),
        pytest.param("siamfc_res22", "vot2017", marks=pytest.mark.slow),
        ("siamfc_res22w", "default"),
        ("siamfc_incep22", "otb2015"),
        ("siamfc_incep22", "default"),
        ("siamfc_next22", "vot2017"),
    ],
)
def test_siamfc(model, preset, export, golden, golden_checkpoint, synthetic, tmp_path):
    expected = np.load(golden / f"{model}.npz")
    bundle = export(model, tmp_path / "bundle", weights=golden_checkpoint(model), preset=preset)
    graphs = load_graphs(bundle)
    if bundle.manifest.settings.search_size == 255:
        template = graphs["init"]({"exemplar": synthetic.image("template", 127, 127)[None]})["template"]
        assert_close(template.transpose(0, 2, 1).reshape(expected["z_feat"].shape), expected["z_feat"])
        search = np.stack([synthetic.image("search", 255, 255)] * 3)[None]
        assert_close(
            graphs["step"]({"search": search, "template": template})["response"][:, :1], expected["response"]
        )
    if (model, preset) != ("siamfc_incep22", "default"):  # The authors' track for it is at the larger size.
        boxes, _, steps = track_clip(bundle, graphs, synthetic)
        assert_same_track(boxes, expected[f"{preset}_boxes"])
        assert_close(steps["response"], expected[f"{preset}_responses"])


def test_crops_are_byte_identical_to_the_authors(golden, synthetic):
    expected = np.load(golden / "siamdw_crops.npz")
    frames, truth = synthetic.clip()
    target = SiamFCTarget(SiamFCSettings(scale_step=1.1466), frames[0], Box(*truth[0]))
    np.testing.assert_array_equal(
        target.get_init_inputs(frames[0])["exemplar"].extract(), expected["template"]
    )
    np.testing.assert_array_equal(
        [crop.extract() for crop in target.get_step_inputs(frames[1], True)["search"]], expected["pyramid"]
    )


@pytest.mark.parametrize(
    ("head", "preset"),
    [
        ("thinner", "otb2015"),
        pytest.param("thinner", "vot2017", marks=pytest.mark.slow),
        pytest.param("thicker", "vot2016", marks=pytest.mark.slow),
    ],
)
def test_siamrpn(head, preset, export, golden, golden_checkpoint, synthetic, tmp_path):
    expected = np.load(golden / f"siamrpn_res22_{head}.npz")
    bundle = export(
        "siamrpn_res22",
        tmp_path / "bundle",
        weights=golden_checkpoint(f"siamrpn_res22_{head}"),
        preset=preset,
    )
    assert len(bundle.read("step.fp32.onnx")) < 6.5e6  # The backbone alone.
    graphs = load_graphs(bundle)
    boxes, scores, steps = track_clip(bundle, graphs, synthetic)
    assert_same_track(boxes, expected[f"{preset}_boxes"])
    assert_close(np.array(scores), expected[f"{preset}_scores"])
    inner = slice(1, -1) if preset == "vot2017" else slice(None)
    for name in ("cls", "reg"):
        assert_close(steps[name][:1, :, inner, inner], expected[f"{preset}_first_{name}"])
    if preset != "vot2017":
        state = graphs["init"](
            {"exemplar": synthetic.image("template", 127, 127)[None], "small": np.zeros(1, "f4")}
        )
        maps = graphs["step"](
            {"search": synthetic.image("search", 255, 255)[None], "aspect": np.ones(1, "f4"), **state}
        )
        assert_close(maps["cls"], expected["cls"])
        assert_close(maps["reg"], expected["reg"])


@pytest.mark.parametrize("preset", ["default", pytest.param("exact", marks=pytest.mark.slow)])
def test_memtrack(preset, export, golden, golden_checkpoint, synthetic, tmp_path):
    expected = np.load(golden / "memtrack.npz")
    bundle = export("memtrack", tmp_path / "bundle", weights=golden_checkpoint("memtrack"), preset=preset)
    graphs = load_graphs(bundle)
    frames, truth = synthetic.clip()
    as_bgr = type(synthetic)(clip=lambda: (np.ascontiguousarray(frames[..., ::-1]), truth))
    boxes, _, steps = track_clip(bundle, graphs, as_bgr)
    np.testing.assert_allclose(boxes, expected["clip_boxes"], rtol=0, atol=0.01)
    np.testing.assert_array_equal(steps["scale"], expected["clip_scale"])
    if preset == "exact":
        assert_close(steps["response"], expected["clip_responses"])
        assert_close(steps["next_write_weight"], expected["clip_write_weight"])
        return

    def create_bgr_batch(name, size):
        return np.ascontiguousarray(synthetic.image(name, size, size)[None, ..., ::-1])

    state = graphs["init"]({"exemplar": create_bgr_batch("template/0", 127)})
    history = []
    assert_close(state["template"].reshape(6, 6, 256), expected["init_template"])
    for index in range(12):
        feeds = {
            "search": np.stack([create_bgr_batch(f"search/{index}", 255)] * 3, 1),
            "view": create_bgr_batch(f"template/{index}", 127),
        }
        history.append(graphs["step"]({**feeds, "learn": np.ones(1, "f4"), **state}))
        state |= {
            name.removeprefix("next_"): array
            for name, array in history[-1].items()
            if name.startswith("next_")
        }
    actual = {
        name.removeprefix("next_"): np.concatenate([step[name] for step in history]) for name in history[0]
    }
    actual |= {"response": actual["response"][:, 1], "c": actual["cell"], "h": actual["hidden"]}
    actual["memory_keys"] = actual["memory"].reshape(12, 8, 36, 256).mean(2)[..., ::8]
    for name in ("response", "c", "h", "write_weight", "gates", "decay", "usage", "memory_keys"):
        assert_close(actual[name], expected[name])
