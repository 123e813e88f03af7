import numpy as np
import onnx
import pytest

import edgekit
from edgekit.backends.onnxrt import load_graph
from edgekit.backends.trt.builder import find_tensorrt_module
from edgekit.bundle.store import open_bundle
from edgekit.evaluation.one_pass import track_target
from edgekit.geometry import compute_iou
from edgekit.validation.outputs import ProbeSet, validate_outputs
from tests.bundle.released import FORMAT_1
from tests.sot.synthetic_scene import GREEN, RED, SIZE, is_tracked_at, render_scene
from tests.support import assert_close, run_cli_json

torch = pytest.importorskip("torch")

from safetensors.torch import save_file  # noqa: E402

from edgekit.export.models.edgetrack_head import create_cell_positions, pool_view  # noqa: E402
from edgekit.export.models.edgetrack_memory import VIEW_SIZE, Slots  # noqa: E402
from edgekit.export.networks import load_network  # noqa: E402

RELEASED = FORMAT_1 / "edgetrack.safetensors"


def test_the_included_bundle_answers_as_a_fresh_export_does(export, tmp_path):
    """If this fails, pack it again: see docs/development.md."""
    fresh, shipped = export("edgetrack", tmp_path / "fresh"), open_bundle("edgetrack")
    for name, graph in fresh.manifest.graphs.items():
        (variant,) = graph.variants
        assert (
            validate_outputs(
                load_graph(shipped.read(variant.file)), ProbeSet.from_bundle(fresh, name), variant
            ).failure
            is None
        )


def test_released_weights_export_with_their_own_backbone_and_verifier(export, tmp_path):
    bundle = export("edgetrack", tmp_path / "b", weights=RELEASED)
    assert bundle.manifest.settings.search_size == 211
    with edgekit.load(bundle.path, "onnxruntime") as tracker:
        tracker.init(render_scene((200, 90, RED)), (200, 90, *SIZE))
        assert is_tracked_at(tracker.update(render_scene((210, 90, RED))), 210, 90)
        assert tracker.update(render_scene((210, 90, GREEN))).lost


def test_a_template_is_what_grid_sampling_gives():
    keys = torch.randn(2, 2, 225, 32, generator=torch.manual_seed(0))
    centre, size = torch.tensor([[0.3, -1.2], [6.0, 2.5]]), torch.tensor([[6.0, 7.0], [9.0, 3.0]])
    grid = (centre[:, None, None] + size[:, None, None] * create_cell_positions(9) * 1.8 / 8) / 7
    maps = keys.transpose(2, 3).reshape(2, 64, 15, 15)
    expected = torch.nn.functional.grid_sample(maps, grid, align_corners=True)
    assert_close(
        pool_view(keys, centre, size, 15).numpy(), expected.reshape(2, 2, 32, 81).transpose(2, 3).numpy()
    )


def test_no_padding_reaches_the_resnet_backbones_cells():
    backbone = load_network("edgetrack", str(RELEASED)).network.backbone
    image = torch.rand(1, 3, 227, 227, generator=torch.manual_seed(0)) * 255
    with torch.no_grad():
        assert_close(backbone(image[..., 16:, 8:-8]).numpy(), backbone(image)[..., 2:, 1:-1].numpy())


@pytest.mark.slow
@pytest.mark.parametrize(
    "option", ["memory_slots = 0\nverifier = false", "memory_slots = 4\nsearch_size = 243", "deformable"]
)
def test_each_option_exports_tracks_and_builds(export, option, clip, tmp_path):
    network = load_network("edgetrack").network
    if option == "deformable":
        network.head.tower.make_deformable()
        torch.nn.init.normal_(
            network.head.tower.blocks[-1][0].conv_offset.weight, 0, 0.005, torch.manual_seed(0)
        )
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    (tmp_path / "s.toml").write_text("" if option == "deformable" else f"[tracker]\n{option}")
    bundle = export(
        "edgetrack",
        tmp_path / "b",
        weights=tmp_path / "w.safetensors",
        settings=tmp_path / "s.toml",
        precision="fp16",
    )
    step = bundle.read("step.fp32.onnx")
    assert (b"conv_offset" in step) == (option == "deformable")
    assert not any("DeformConv" in node.op_type for node in onnx.load_from_string(step).graph.node)
    assert (b"embedding" in step) == ("verifier" not in option)
    with edgekit.load(bundle.path, "onnxruntime") as tracker:
        track = np.array([result.box for result in track_target(tracker, clip[0], clip[1][0])])
    assert compute_iou(track, clip[1]).min() > 0.7
    if find_tensorrt_module():
        assert len(run_cli_json("build", bundle.path, "--dry-run")["engines"]) == 2


def test_the_memory_skips_blends_or_allocates():
    first, other = torch.randn(2, 1, 1, VIEW_SIZE, generator=torch.manual_seed(0))
    slots, trusted = Slots.from_view(first, 3), torch.ones(1, 1)
    assert all(map(torch.equal, slots.write_view(other, 0 * trusted, 0.3, 3), slots))
    slots = slots.write_view(other, trusted, 0.3, 3)
    assert torch.allclose(slots.memory, torch.cat([first, other, first], 1), atol=1e-5)
    slots = slots.write_view(2 * other, trusted, 0.3, 3)
    assert torch.allclose(slots.memory, torch.cat([first, 1.3 * other, first], 1), atol=1e-4)
    assert torch.allclose(slots.read_memory(), 1.3 * other, atol=1e-4)
