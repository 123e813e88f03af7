import io
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest

pytest.importorskip("torch")

import torch
from torch import nn

from edgekit.export import deformable
from edgekit.export.deformable_ops import apply_operator
from edgekit.plugins import route_to_plugins
from edgekit.plugins.operators import DeformConv, create_authors_pool, create_mmcv_pool
from tests.plugins import cases
from tests.plugins.cases import assert_close, lower_and_check, run_model

ROIS = torch.tensor([[0, 1.3, 2.1, 14.2, 11.6], [1, -3.2, 4.4, 9.1, 25.3], [1, 5.2, 0.7, 17.9, 8.8]])


@pytest.fixture(params=cases.list_case_names(seeds=12))
def case(request):
    return cases.load_case(request)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def compute_in_torch(case):
    return apply_operator(
        case.op, *(array if array is None else torch.from_numpy(array) for array in case.inputs.values())
    )


def test_matches_the_reference(case):
    assert_close(compute_in_torch(case).numpy(), case.expected)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "change", [cases.remove_rois, cases.insert_degenerate_rois, cases.insert_invalid_image_indices]
)
def test_pooling_with_empty_or_degenerate_rois(change, seed):
    case = change(cases.create_random_pool(seed))
    assert_close(compute_in_torch(case).numpy(), case.expected)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (DeformConv((2, 2), group=2), [(1, 2, 3, 4), (2, 1, 2, 2), (1, 8, 2, 3), (2,), (1, 4, 2, 3)]),
        (DeformConv((1, 2), legacy_border=True), [(1, 1, 3, 4), (2, 1, 1, 2), (1, 4, 3, 3)]),
        (create_mmcv_pool(2, 0.25, 0, 0.1), [(2, 2, 4, 5), None, (3, 2, 2, 2)]),
        (create_authors_pool(2, 0.25, 2, 2, 0.1), [(2, 4, 4, 5), None, (3, 2, 2, 2)]),
    ],
)
def test_gradients_match_finite_differences(op, shapes):
    inputs = [torch.randn(shape).double().requires_grad_() if shape else ROIS.double() for shape in shapes]
    assert torch.autograd.gradcheck(lambda *tensors: apply_operator(op, *tensors), inputs)


def test_a_new_layer_is_the_ordinary_convolution():
    ordinary = nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2)
    layer = deformable.DeformConv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2, offset_groups=4, mask_gain=2)
    assert layer.load_state_dict(ordinary.state_dict(), strict=False).unexpected_keys == []
    input = torch.randn(2, 4, 7, 9)
    torch.testing.assert_close(layer(input), ordinary(input))


def test_training_learns_a_subpixel_offset():
    columns = torch.arange(16.0) + 20 * torch.rand(8, 1, 4, 1)
    input, target = torch.sin(columns / 2), torch.sin((columns + 1.5) / 2)
    layer = deformable.DeformConv2d(1, 1, 1, bias=False, modulated=False)
    nn.init.ones_(layer.weight)
    optimiser = torch.optim.Adam(layer.conv_offset.parameters(), 0.05)
    for _ in range(120):
        optimiser.zero_grad()
        nn.functional.mse_loss(layer(input)[..., :-2], target[..., :-2]).backward()
        optimiser.step()
    assert layer.conv_offset.bias[1].item() == pytest.approx(1.5, abs=0.05)


def test_mixed_precision():
    layer, input = (
        randomise_parameters(deformable.DeformConv2d(4, 6, 3, padding=1)),
        torch.randn(1, 4, 5, 600),
    )
    nn.init.zeros_(layer.conv_offset.weight)
    with torch.autocast("cpu", torch.bfloat16):
        actual = layer(input)
    assert_close(actual.detach().float().numpy(), layer(input).detach().numpy(), tolerance=2e-2)


def randomise_parameters(module):
    """Randomise the parameters of `module`, so that its offsets are not zero."""
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)
    return module.eval()


def export_module(module, inputs):
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=torch.jit.TracerWarning, module="edgekit")
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            buffer,
            dynamo=False,
            opset_version=17,
            input_names=list(inputs),
            dynamic_axes={name: {0: f"{name}_count"} for name in inputs},
        )
    return ir.from_proto(onnx.load_from_string(buffer.getvalue()))


def assert_exports(module, inputs, nodes):
    """It exports to `nodes` deformable nodes, and their lowering agrees at another batch size."""
    model = export_module(module, {name: tensor[:1] for name, tensor in inputs.items()})
    assert sum(node.domain == "edgekit" for node in model.graph) == nodes
    assert route_to_plugins(model.clone()) == nodes
    actual = run_model(lower_and_check(model), {name: tensor.numpy() for name, tensor in inputs.items()})
    assert model.opset_imports[""] == 17
    assert_close(actual, module(*inputs.values()).detach().numpy())


def test_convolutions_export():
    network = nn.Sequential(
        deformable.DeformConv2d(4, 8, (3, 2), (2, 1), (1, 2), (1, 2), 2, bias=False, offset_groups=4),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        deformable.DeformConv2d(8, 4, 3, padding=2, dilation=2, modulated=False, border="legacy"),
        deformable.DeformConv2d(4, 4, 1, mask_gain=2),
        nn.AdaptiveAvgPool2d((1, 13)),
    )
    assert_exports(randomise_parameters(network), {"input": torch.randn(3, 4, 9, 11)}, nodes=3)


@pytest.mark.parametrize(
    "factory",
    [
        lambda: deformable.DeformRoIPool(4, (2, 3), 0.5, hidden=8),
        lambda: deformable.DeformRoIPool(4, 3, 0.5, 2, hidden=8, modulated=True, form="authors"),
        lambda: deformable.DeformPSRoIPool(4, 6, 3, 0.5, classes=2),
    ],
    ids=["mmcv", "authors", "position-sensitive"],
)
def test_pooling_exports_and_trains(factory):
    module, input = randomise_parameters(factory()), torch.randn(2, 4, 9, 11)
    assert_exports(module, {"input": input, "rois": ROIS}, nodes=2)
    module(input, ROIS).square().sum().backward()
    assert all(parameter.grad.abs().max() > 0 for parameter in module.parameters())


def test_parameters_have_mmcvs_names():
    convolution = deformable.DeformConv2d(4, 6, 3, offset_groups=2).state_dict()
    assert list(convolution) == ["weight", "bias", "conv_offset.weight", "conv_offset.bias"]
    assert convolution["conv_offset.weight"].shape == (54, 4, 3, 3)
    layers = {key.rpartition(".")[0] for key in deformable.DeformRoIPool(1, 1, modulated=True).state_dict()}
    assert layers == {"offset_fc.0", "offset_fc.2", "offset_fc.4", "mask_fc.0", "mask_fc.2"}


@pytest.fixture
def torchvision():
    return pytest.importorskip("torchvision", reason="needs torchvision, which edgekit does not depend on")


@pytest.mark.parametrize("masked", [False, True])
def test_torchvisions_layer_exports_as_the_same_node(torchvision, masked):
    deformable.register_torchvision_symbolic()
    layer = torchvision.ops.DeformConv2d(8, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2, bias=masked)
    inputs = {"input": torch.randn(2, 8, 9, 11), "offset": torch.randn(2, 48, 5, 13)}
    assert_exports(layer, inputs | ({"mask": torch.rand(2, 24, 5, 13)} if masked else {}), nodes=1)


def test_gradients_at_zero_offset_are_torchvisions(torchvision):
    input, weight, offset = torch.randn(1, 2, 5, 6), torch.randn(3, 2, 3, 3), torch.zeros(1, 18, 3, 4)
    tensors = [tensor.requires_grad_() for tensor in (input, weight, offset)]
    actual_gradients = torch.autograd.grad(
        apply_operator(DeformConv((3, 3)), *tensors).square().sum(), tensors
    )
    expected_gradients = torch.autograd.grad(
        torchvision.ops.deform_conv2d(input, offset, weight).square().sum(), tensors
    )
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert_close(np.asarray(actual), np.asarray(expected))
