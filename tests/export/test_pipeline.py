import onnx
import pytest

import edgekit
from edgekit import EdgekitError
from edgekit.bundle.store import open_bundle
from tests.support import run_cli_expecting_error

torch = pytest.importorskip("torch")

from edgekit.export import pipeline  # noqa: E402
from edgekit.export.networks import load_network  # noqa: E402


def test_graphs_are_opset_17_with_the_rewrites_applied(siamfc_fp16_bundle):
    for path in siamfc_fp16_bundle.glob("*.onnx"):
        model = onnx.load(path)
        assert [entry.version for entry in model.opset_import] == [17]
        assert not {"BatchNormalization", "Shape"} & {node.op_type for node in model.graph.node}
        assert not any(any(a.ints) for node in model.graph.node for a in node.attribute if a.name == "pads")
    errors = {
        variant.precision: variant.error
        for variant in open_bundle(siamfc_fp16_bundle).manifest.graphs["step"].variants
    }
    assert errors["fp32"] < 1e-4 < errors["fp16"]


def test_the_users_pixel_conventions_are_folded_in(export, tmp_path, clip, siamfc_fp32_bundle):
    """The starter network, converted to take normalised RGB, must give the same score as it does on raw BGR."""
    tensors = load_network("siamfc_res22").network.state_dict()
    mean, std = (
        torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1),
        torch.tensor([0.2, 0.3, 0.4]).view(1, 3, 1, 1),
    )
    rgb = tensors["features.features.conv1.weight"].flip(1) * 255
    tensors["features.features.conv1.weight"] = rgb * std
    tensors["features.features.bn1.running_mean"] -= (rgb * mean).sum((1, 2, 3))
    torch.save(tensors, tmp_path / "rgb.pth")
    settings = tmp_path / "rgb.toml"
    settings.write_text(
        '[pixels]\norder = "rgb"\nwhite = 1\nmean = [0.485, 0.456, 0.406]\nstd = [0.2, 0.3, 0.4]'
    )
    messages = []
    export(
        "siamfc_res22",
        tmp_path / "rgb",
        weights=tmp_path / "rgb.pth",
        preset="tuned",
        settings=settings,
        log=messages.append,
    )
    assert 'order = "rgb"' in "".join(messages)
    scores = []
    for bundle in (siamfc_fp32_bundle, tmp_path / "rgb"):
        with edgekit.load(bundle, "onnxruntime") as tracker:
            tracker.init(clip[0][0], clip[1][0])
            scores.append(tracker.update(clip[0][3]).score)
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.slow
def test_weights_that_overflow_fp16_fail_the_export(export, tmp_path):
    tensors = load_network("siamfc_res22").network.state_dict()
    for key in ("weight", "bias"):
        tensors[f"features.features.layer1.1.bn1.{key}"] *= 2e6
    tensors["features.features.layer1.1.conv2.weight"] /= 2e6
    torch.save(tensors, tmp_path / "overflow.pth")
    with pytest.raises(EdgekitError, match="--precision fp32"):
        export("siamfc_res22", tmp_path / "bundle", weights=tmp_path / "overflow.pth", precision="fp16")
    assert not (tmp_path / "bundle").exists()


def test_a_wrong_rewrite_fails_the_export(export, tmp_path, monkeypatch):
    monkeypatch.setattr("edgekit.export.models.cir.MID_GREY", 120.0)
    with pytest.raises(EdgekitError, match="does not match the original"):
        pipeline.export_model("siamfc_res22", tmp_path / "bundle")


def test_random_weights_are_marked_and_rejected(export, tmp_path, video):
    bundle = export("siamfc_res22", tmp_path / "random", weights="random")
    assert bundle.manifest.weights.random
    assert "random weights" in run_cli_expecting_error(
        "track", video, "--model", bundle.path, "--box", "1,1,50,50"
    )
    with pytest.warns(UserWarning, match="random weights"):
        edgekit.load(bundle.path).close()
