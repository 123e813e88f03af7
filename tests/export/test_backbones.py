import onnx
import pytest

from edgekit.export.registry import MODELS
from edgekit.graphs.analysis import compute_backbone_geometry, count_multiply_adds, infer_graph_shapes
from tests.support import run_cli, run_cli_json

torch = pytest.importorskip("torch")

from edgekit.export.family import GraphSpec  # noqa: E402
from edgekit.export.networks import load_network  # noqa: E402
from edgekit.export.tracing import to_onnx  # noqa: E402


def create_padded_resnet():
    """Return CIResNet-22 with the cropping removed from its residual units."""
    backbone = load_network("siamfc_res22", "random").network.backbone
    for unit in backbone.modules():
        if hasattr(unit, "conv3"):
            unit.forward = lambda x, u=unit: (
                u.conv3(u.conv2(u.conv1(x).relu()).relu()) + u.downsample(x)
            ).relu()
    return backbone


@torch.no_grad()
def measure_shift_error(backbone):
    image = torch.randn(1, 3, 127, 127 + 2 * backbone.stride, generator=torch.manual_seed(0))
    first, shifted = backbone(image[..., : -backbone.stride]), backbone(image[..., backbone.stride :])
    return (first[..., 1:] - shifted[..., :-1]).abs().max() / first.abs().max()


def convert_to_onnx(backbone):
    return onnx.load_from_string(
        to_onnx(GraphSpec(backbone, ("x",), ("y",)), {"x": torch.zeros(1, 3, 127, 127).numpy()}, {})
    )


@pytest.mark.parametrize("model", [name for name in MODELS if name.startswith("siamfc")])
def test_input_shift_of_one_stride_shifts_features_by_one_cell(model):
    backbone = load_network(model, "random").network.backbone
    geometry = compute_backbone_geometry(
        infer_graph_shapes(convert_to_onnx(backbone), {"x": (1, 3, 127, 127)})
    )
    assert (geometry.stride, geometry.padded_cells) == ((backbone.stride,) * 2, 0)
    if model in ("siamfc_incep22", "siamfc_next22"):
        assert geometry.output_size == (5, 5)
    assert measure_shift_error(backbone) < 1e-5


def test_padded_resnet_is_not_shift_equivariant_and_inspect_reports_the_padded_cells(tmp_path):
    backbone = create_padded_resnet()
    assert measure_shift_error(backbone) > 1e-2
    onnx.save(convert_to_onnx(backbone), tmp_path / "resnet.onnx")
    geometry = run_cli_json("inspect", tmp_path / "resnet.onnx")["graphs"]["resnet.onnx"]["backbone"]
    assert geometry["padding_map"][7] == "#####.....#####"


def test_receptive_field_matches_gradients_and_multiply_adds_match_the_published_count():
    backbone = load_network("siamfc_res22", "random").network.backbone
    graph = infer_graph_shapes(convert_to_onnx(backbone), {"x": (1, 3, 255, 255)})
    image = torch.randn(8, 3, 127, 127, requires_grad=True)
    backbone(image)[:, :, 2, 2].sum().backward()
    assert (
        compute_backbone_geometry(graph).receptive_field[0] == image.grad.abs().sum((0, 1, 3)).count_nonzero()
    )
    assert round(count_multiply_adds(graph) / 1e9, 3) == 2.629


def test_inspect_reports_a_bundles_geometry_and_parameter_count(siamfc_int8_bundle):
    report = run_cli_json("inspect", siamfc_int8_bundle)
    assert report["graphs"]["init"]["backbone"]["output_size"] == [5, 5]
    assert 1.43e6 < report["graphs"]["init"]["parameters"] < 1.45e6
    assert "receptive field 93x93" in run_cli("inspect", siamfc_int8_bundle).stdout
