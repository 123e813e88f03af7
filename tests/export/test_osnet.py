import configparser

import cv2
import numpy as np
import pytest

import edgekit
from edgekit import EdgekitError
from edgekit.backends.onnxrt import load_graph
from edgekit.bundle.store import open_bundle
from edgekit.export.registry import MODELS
from tests.support import assert_close

torch = pytest.importorskip("torch")

from edgekit.export.networks import load_network  # noqa: E402


def normalise_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("model", [name for name, spec in MODELS.items() if spec.task == "reid"])
def test_golden_embeddings_in_every_form(model, export, golden, golden_checkpoint, synthetic, tmp_path):
    expected = np.load(golden / f"{model}.npz")
    (tmp_path / "exact.toml").write_text('[crops]\nresize = "pillow"')
    bundle = export(
        model, tmp_path / "bundle", weights=golden_checkpoint(model), settings=tmp_path / "exact.toml"
    )
    crops = np.stack([synthetic.image(f"person/{n}", 256, 128)[..., ::-1] for n in (0, 1)])
    for variant in bundle.manifest.graphs["embed"].variants:
        assert_close(
            load_graph(bundle.read(variant.file))({"crops": crops})["embeddings"],
            normalise_rows(expected["embedding"]),
        )
    pytest.importorskip(
        "PIL", "13", "the golden crops were resized by Pillow 13, and older versions round differently"
    )
    resized_images = [synthetic.image("person/small", 128, 64), synthetic.image("person/large", 301, 147)]
    with edgekit.load(bundle.path, "onnxruntime") as reid:
        assert_close(
            reid.embed_crops([image[..., ::-1] for image in resized_images]),
            normalise_rows(expected["embedding_resized"]),
        )


@pytest.mark.parametrize(
    ("saved_model", "requested_model"),
    [
        ("osnet_x0_25", "osnet_x1_0"),
        ("osnet_ibn_x1_0", "osnet_x1_0"),
        ("osnet_ain_x0_5", "osnet_x0_5"),
        ("osnet_x0_5", "siamfc_res22"),
    ],
)
def test_a_mismatch_names_the_files_variant(saved_model, requested_model, tmp_path):
    torch.save(load_network(saved_model, "random").network.state_dict(), tmp_path / "weights.pth")
    with pytest.raises(EdgekitError, match=f"another model: {saved_model}, not {requested_model}"):
        load_network(requested_model, str(tmp_path / "weights.pth"))


def test_default_weights_come_from_the_authors_repository(tmp_path, monkeypatch):
    requests = []
    torch.save(load_network("osnet_x0_25", "random").network.state_dict(), tmp_path / "weights.pth")

    def download_fake_file(repository, file):
        requests.append((repository, file))
        return tmp_path / "weights.pth"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_fake_file)
    assert load_network("osnet_x0_25").weights.origin.startswith("hf://kaiyangzhou/osnet/osnet_x0_25_msmt17")
    assert requests[0][0] == "kaiyangzhou/osnet"
    with pytest.raises(EdgekitError, match="MODEL_ZOO"):
        load_network("osnet_ain_x0_5")


def test_offline_error_explains_how_to_pass_a_file(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(EdgekitError, match="--weights FILE"):
        load_network("osnet_x0_25", "hf://kaiyangzhou/osnet/absent.pth")


def test_a_real_download_is_read(assets):
    """Requires the `assets` fixture so that it is skipped by default, because it needs the network."""
    with pytest.raises(EdgekitError, match="image classifier"):
        load_network("osnet_x0_25", "hf://timm/resnet18.a1_in1k/model.safetensors")


def test_deepstreams_own_preprocessing_gives_edgekits_embeddings(untrained_osnet, clip):
    bundle, crop = open_bundle(untrained_osnet), clip[0][0][:256, :128]
    nvinfer = configparser.ConfigParser()
    nvinfer.read_string(bundle.read("deepstream_nvinfer.txt").decode())
    config = nvinfer["property"]
    tracker = cv2.FileStorage(str(untrained_osnet / "deepstream_tracker.yml"), cv2.FILE_STORAGE_READ)
    reid = tracker.getNode("ReID")
    assert (reid.getNode("onnxFile").string(), reid.getNode("keepAspc").real()) == (config["onnx-file"], 0)
    assert (config["model-color-format"], reid.getNode("colorFormat").real()) == ("0", 0)
    offsets = np.array(config["offsets"].split(";"), np.float32)
    nchw = (config.getfloat("net-scale-factor") * (crop[..., ::-1] - offsets)).transpose(2, 0, 1)[None]
    actual = load_graph(bundle.read(config["onnx-file"]))({"input": nchw})["embeddings"]
    with edgekit.load(untrained_osnet, "onnxruntime") as model:
        assert_close(actual, model.embed_crops([crop]))
