"""Pre-training: the rendered labels, the CUDA graph's constraints, the checkpoints, and resuming."""

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from edgekit.export.models.cir import CIRNet, Design
from edgekit.export.networks import load_network
from edgekit.export.training import snapshots
from edgekit.export.training.pretraining import __main__ as command
from edgekit.export.training.pretraining import rendering, scenes
from edgekit.export.training.pretraining.pool import ImagePool
from edgekit.export.training.pretraining.records import YoloImages, stream_batches
from edgekit.export.training.pretraining.resnet import ResNet18Encoder
from edgekit.export.training.pretraining.segmenter import MASK_SIZE, BoxSegmenter
from edgekit.export.training.pretraining.trainer import PretrainingStep

IMAGE_COUNT = 8
# Operators that read a value on the host, or that copy a constant from it.
HOST_OPERATORS = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "is_nonzero")


class BoxFillingSegmenter:
    def predict_masks(self, images, boxes):
        return torch.ones(len(images), MASK_SIZE, MASK_SIZE)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def yolo_directory(tmp_path_factory):
    """Black images, each with one white rectangle."""
    root = tmp_path_factory.mktemp("yolo")
    for name in ("images", "labels"):
        (root / name).mkdir()
    for index in range(IMAGE_COUNT):
        x, y, w, h = 60 + 8 * index, 70, 48 + 4 * index, 80
        image = np.zeros((256, 256, 3), np.uint8)
        image[y : y + h, x : x + w] = 255
        cv2.imwrite(str(root / "images" / f"{index}.jpg"), image)
        box = np.array([x + w / 2, y + h / 2, w, h]) / 256
        (root / "labels" / f"{index}.txt").write_text(f"0 {' '.join(map(str, box))}\n")
    return root


@pytest.fixture(scope="module")
def pool(yolo_directory):
    pool = ImagePool(IMAGE_COUNT, [], BoxFillingSegmenter(), torch.device("cpu"))
    pool.write_batch(0, next(stream_batches(YoloImages(yolo_directory, None), IMAGE_COUNT, 0, 0, 0)))
    pool.update_index()
    return pool


@pytest.fixture(scope="module")
def imagenet_weights(tmp_path_factory):
    """Paths of random weights in place of each model's download."""
    root = tmp_path_factory.mktemp("imagenet")
    save_file(ResNet18Encoder().state_dict(), root / "resnet18.safetensors")
    save_file({"conv1.weight": CIRNet(Design()).conv1.weight.detach()}, root / "resnet50.safetensors")
    resnet18, resnet50 = str(root / "resnet18.safetensors"), str(root / "resnet50.safetensors")
    return {"edgetrack": resnet18, "siamfc_res22": resnet50, "siamrpn_res22": resnet50, "memtrack": ""}


def test_rendered_boxes_enclose_the_rendered_targets(pool, monkeypatch):
    monkeypatch.setattr(scenes, "_PART_PROBABILITY", 0)
    monkeypatch.setattr(scenes, "_PASTED_PROBABILITY", 1)
    torch.manual_seed(0)
    scene = scenes.sample_scene(pool, 12, 3)
    alphas = []

    def composite_target_alpha(pool, scene, points):
        alphas.append(rendering._sample_layer(pool, scene.target, points)[1])
        return alphas[0].expand(-1, 3, -1, -1)

    monkeypatch.setattr(rendering, "_compose_layers", composite_target_alpha)
    clips = rendering.render_scene(pool, scene, rendering.CropGeometry(160, 100, True, 25, 0.1))
    centre_errors, size_errors = [], []
    labels = (tensor.flatten(0, 1).numpy() for tensor in (clips.centre, clips.size, clips.present))
    for alpha, centre, size, present in zip(alphas[0][:, 0], *labels, strict=True):
        x, y, w, h = cv2.boundingRect((alpha > 0.5).byte().numpy())
        assert (w > 0) == present
        if present:
            centre_errors.append(np.abs((x + w / 2 - 80, y + h / 2 - 80) - centre).max())
            size_errors.append(np.abs((w, h) - size).max())
    assert np.median(centre_errors) < 0.7 and max(centre_errors) < 3
    # A quarter of the boxes are deliberately loose or tight.
    assert np.median(size_errors) < 1.5


def test_a_resumed_stream_continues_the_same_order(yolo_directory):
    images = YoloImages(yolo_directory, None)
    stream = stream_batches(images, 3, 0, seed=1, worker_count=0)
    batches = [next(stream).boxes for _ in range(4)]
    assert next(stream_batches(images, 3, 3, seed=1, worker_count=0)).boxes.equal(batches[3])
    assert len(torch.cat(batches)[:IMAGE_COUNT].unique(dim=0)) == IMAGE_COUNT


@pytest.mark.slow
@pytest.mark.parametrize("model", command.OBJECTIVES)
def test_a_step_never_involves_the_host_and_its_checkpoint_loads(model, pool, imagenet_weights, tmp_path):
    torch.manual_seed(0)
    objective = command.OBJECTIVES[model](imagenet_weights[model])
    step = PretrainingStep(objective, pool, 2, use_cuda_graph=False)
    step.run(0.1)
    # On a CPU, Adam reads its step count on the host. On a GPU it is capturable.
    step.optimisers = [
        optimiser for optimiser in step.optimisers if not isinstance(optimiser, torch.optim.AdamW)
    ]
    with OperatorRecorder() as recorder:
        step.run(0.1)
    assert not recorder.names.intersection(HOST_OPERATORS)
    assert all(loss.isfinite() for loss in step.losses.values())

    command._write_weights(tmp_path / "w.safetensors", objective, 2)
    loaded = load_network(model, str(tmp_path / "w.safetensors"))
    assert not loaded.unused_keys
    pixels = 255 * torch.rand(1, 3, 127, 127)
    with torch.no_grad():
        if model == "edgetrack":
            expected, actual = objective.eval().backbone(pixels), loaded.network.backbone(pixels)
        elif model == "memtrack":
            expected = objective.eval()._extract_features(pixels)
            actual = loaded.network.feature_extraction.create_layers(folded=False)(pixels.flip(1) / 255)
        else:
            expected, actual = objective.eval().extract_features(pixels), loaded.network.backbone(pixels)
    assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.slow
def test_an_interrupted_run_resumes_from_its_snapshot(
    yolo_directory, imagenet_weights, tmp_path, monkeypatch, capsys
):
    save_file(BoxSegmenter().state_dict(), tmp_path / "segmenter.safetensors")
    output = tmp_path / "w.safetensors"
    arguments = "edgetrack", yolo_directory, tmp_path / "segmenter.safetensors", output
    options = {
        "steps": 3,
        "batch_size": 2,
        "pool_size": 32,
        "workers": 0,
        "imagenet_weights": imagenet_weights["edgetrack"],
    }
    store = snapshots.save_snapshot

    def store_and_interrupt(*arguments):
        store(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(command, "_SNAPSHOT_SECONDS", 0)
        patch.setattr(snapshots, "save_snapshot", store_and_interrupt)
        command.pretrain_model(*arguments, **options)
    command.pretrain_model(*arguments, **options)
    log = capsys.readouterr().out
    assert "Resuming at step 1." in log and "Step 3:" in log
    assert "verifier.regions" in load_file(output)
    assert not (tmp_path / "w.safetensors.resume").exists()
