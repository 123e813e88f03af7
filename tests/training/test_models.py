"""What is trained is what is exported."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from edgekit import EdgekitError
from edgekit.backends.functions import FunctionBackend
from edgekit.export.models.osnet import NORMS
from edgekit.export.models.siamrpn import RPNHead
from edgekit.export.models.siamrpn_factors import expand_head_factors
from edgekit.export.networks import load_network
from edgekit.export.registry import MODELS
from edgekit.export.training import edgetrack
from edgekit.export.training.edgetrack import EdgeTrackRecipe
from edgekit.export.training.factored_head import FactoredHead
from edgekit.export.training.norm_search import Candidates
from edgekit.export.training.recipe import Job
from edgekit.export.training.starts import StartOptions
from edgekit.geometry import compute_iou
from edgekit.sot.tracker import Tracker
from tests.support import assert_close


@torch.no_grad()
def test_the_authors_head_computes_what_the_factored_one_does():
    torch.manual_seed(0)
    factored, head = FactoredHead(8, 256).eval(), RPNHead(8, thicker=False)
    for tensor in (factored.mix, factored.bias, factored.search[1].running_mean, factored.template[1].bias):
        tensor.normal_()
    torch.nn.ModuleDict({"connect_model": head}).load_state_dict(expand_head_factors(factored.get_factors()))
    features = torch.randn(2, 8, 5, 5), torch.randn(2, 8, 9, 9)
    for actual, expected in zip(head(*features), factored(*features), strict=True):
        assert_close(actual.numpy(), expected.numpy())


@pytest.mark.parametrize("model", ["osnet_x0_25", "osnet_ain_x0_25"])
@torch.no_grad()
def test_each_placement_is_the_block_that_the_search_sampled(model):
    x = torch.randn(2, 16, 8, 4, generator=torch.manual_seed(0))
    outputs = []
    for choice in torch.eye(len(NORMS)):
        candidates = Candidates(load_network(model, "random").network.layers[2]).eval()
        candidates.noise = 1e4 * choice
        outputs.append(candidates(x))
        candidates.logits.copy_(choice)
        assert_close(candidates.get_chosen_block()(x).numpy(), outputs[-1].numpy())
    assert torch.pdist(torch.stack(outputs).flatten(1)).min() > 0.1


@torch.no_grad()
def test_fine_tuning_edgetrack_penalises_departing_from_the_starting_head(clips, monkeypatch):
    monkeypatch.setattr(edgetrack, "_PROCEDURAL_IMAGE_COUNT", 2)
    monkeypatch.setattr(edgetrack, "compute_edgetrack_loss", lambda *arguments: 0)
    start = EdgeTrackRecipe.start(StartOptions("edgetrack"))
    job = Job(start.network, None, start.settings, start.pixels, (clips,), (), 2, 0, 0, torch.device("cpu"))
    recipe = EdgeTrackRecipe(job)
    recipe.trained.train()
    assert recipe.compute_loss(0, 0) == pytest.approx(0, abs=1e-5)
    # Outputs 3 and 4 are twice the logarithms of the box's growth, so this inflates every box by 10%.
    start.network.head.output.bias[3:5] += 0.2
    assert recipe.compute_loss(0, 0) == pytest.approx(edgetrack._REPLAY_WEIGHT * 3 * 0.2, rel=1e-3)


@pytest.mark.slow
def test_a_searched_osnet_exports_with_its_placements_and_settings(
    train, export, people, small_crops, tmp_path
):
    weights = tmp_path / "w.safetensors"
    options = {"weights": "random", "settings": small_crops, "steps": 60, "batch": 16, "search_norm": True}
    trained = train("osnet_x0_25", people, weights, **options)
    start, kept = trained.checks[0], trained.kept
    assert kept.loss < start.loss and kept.score > start.score
    assert load_network("osnet_x0_25", str(weights)).network.norms == trained.norms != ["none"] * 6

    bundle = export("osnet_x0_25", tmp_path / "b", weights=weights)
    assert (bundle.manifest.preset, bundle.manifest.settings.height) == ("trained", 64)
    tensors = load_file(weights)
    del tensors["searched"]
    save_file(tensors, tmp_path / "unmarked.safetensors")
    with pytest.raises(EdgekitError, match="another model"):
        load_network("osnet_x0_25", str(tmp_path / "unmarked.safetensors"))


@pytest.mark.parametrize("model", ["siamfc_res22", "siamrpn_res22", "memtrack"])
def test_included_weights_track_and_report_a_lost_target(model, clip):
    spec = MODELS[model]
    settings = spec.presets[spec.starter.preset]
    network = load_network(model).network
    graphs = network.create_graphs(settings, spec.pixels, network.FORMS[0])
    frames, boxes = clip
    with Tracker(FunctionBackend({name: graph.run for name, graph in graphs.items()}), settings) as tracker:
        tracker.init(frames[0], boxes[0])
        result = tracker.update(frames[2])
        assert not result.lost and compute_iou(np.array(result.box), boxes[2]) > 0.7
        assert tracker.update(np.full_like(frames[0], 10)).lost
