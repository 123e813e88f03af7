import numpy as np
import onnx
import onnx_ir as ir
import pytest

from edgekit.plugins import normalize_deformable
from edgekit.plugins.operators import create_mmcv_pool
from tests.plugins import cases
from tests.plugins.cases import assert_close, create_single_node_model, lower_and_check, run_model

GEOMETRY = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
MMCV = GEOMETRY | {"groups": 2, "deform_groups": 4}
ONNX = {"strides": (2, 1), "pads": (1, 2, 1, 2), "dilations": (1, 2), "group": 2, "offset_group": 4}
OPENVINO = {"strides": (2, 1), "pads": (1, 1, 2, 2), "dilations": (1, 2), "groups": 2, "deformable_groups": 4}
V1, V2 = "input offset weight", "input offset mask weight bias"


@pytest.fixture(scope="module")
def arrays():
    rng = np.random.default_rng(0)
    shapes = {
        "input": (2, 8, 9, 11),
        "weight": (6, 4, 3, 2),
        "offset": (2, 48, 5, 13),
        "bias": (6,),
        "mask": (2, 24, 5, 13),
    }
    return {name: cases.sample_normal(rng, *shape) for name, shape in shapes.items()}


def compute_reference(arrays, input_names):
    inputs = {name: array if name in input_names else None for name, array in arrays.items()}
    return run_model(create_single_node_model("", "DeformConv", inputs, ONNX, opset=19), inputs)


@pytest.mark.parametrize(
    ("domain", "op_type", "order", "attributes"),
    [
        ("", "DeformConv", "input weight offset bias mask", ONNX),
        ("", "DeformConv", "input weight offset absent mask", ONNX | {"kernel_shape": (3, 2)}),
        ("mmcv", "MMCVDeformConv2d", V1, MMCV | {"bias": 0, "im2col_step": 32}),
        ("mmdeploy", "MMCVDeformConv2d", V1, MMCV | {"padding": (1, 1, 2, 2)}),
        ("mmcv", "MMCVModulatedDeformConv2d", V2, MMCV),
        ("mmdeploy", "MMCVModulatedDeformConv2d", "input offset mask weight", MMCV),
        ("org.openvinotoolkit", "DeformableConv2D", V1, OPENVINO),
        ("trt", "ModulatedDeformConv2d", V2, GEOMETRY | {"group": 2, "deformable_group": 4}),
    ],
)
def test_third_party_convolution_nodes(arrays, domain, op_type, order, attributes):
    inputs = {name: arrays.get(name) for name in order.split()}
    model = create_single_node_model(domain, op_type, inputs, attributes, opset=19)
    assert normalize_deformable(model) == 1
    assert normalize_deformable(model) == 0
    assert set(model.opset_imports) == {"", "edgekit"}
    assert_close(run_model(lower_and_check(model), arrays), compute_reference(arrays, inputs))


@pytest.mark.parametrize("masked", [0, 1])
def test_torchvision_node(arrays, masked):
    order = ["input", "weight", "offset", "mask", "bias"]
    model = create_single_node_model(
        "torchvision", "deform_conv2d", {name: arrays[name] for name in order}, {}
    )
    old = model.graph[0]
    numbers = [ir.node("Constant", [], {"value_int": value}) for value in (2, 1, 1, 2, 1, 2, 2, 4, masked)]
    new = ir.node(old.op_type, [*old.inputs, *(node.outputs[0] for node in numbers)], domain=old.domain)
    ir.convenience.replace_nodes_and_values(
        model.graph, old, [old], [*numbers, new], old.outputs, new.outputs
    )
    input_names = order if masked else set(order) - {"mask"}
    assert_close(run_model(lower_and_check(model), arrays), compute_reference(arrays, input_names))


@pytest.mark.parametrize("shifted", [False, True])
def test_mmcv_pooling(arrays, shifted):
    inputs = {
        "input": arrays["input"],
        "rois": np.float32([[1, 2, 3, 15, 12]]),
        "offset": cases.sample_normal(np.random.default_rng(0), 1, 2, 2, 3) if shifted else None,
    }
    attributes = {
        "pooled_height": 2,
        "pooled_width": 3,
        "spatial_scale": 0.5,
        "gamma": 0.2,
        "sampling_ratio": 2.0,
    }
    model = create_single_node_model("mmcv", "MMCVDeformRoIPool", inputs, attributes)
    assert_close(
        run_model(lower_and_check(model), inputs),
        cases.compute_reference_pool(create_mmcv_pool((2, 3), 0.5, 2, 0.2), **inputs),
    )


def test_nodes_in_a_chain_a_function_and_a_branch():
    text = """
        <ir_version: 9, opset_import: ["": 19, "local": 1]>
        chain (float[N, 2, 4, 5] x, float[2, 2, 1, 1] w, bool c) => (float[N, 2, 4, 5] y) {
            a = DeformConv(x, w, x)
            b = local.Layer(a, w)
            y = If(c) <
                then_branch = deform () => (float[N, 2, 4, 5] t) { t = DeformConv(b, w, a) },
                else_branch = keep () => (float[N, 2, 4, 5] e) { e = Identity(b) }
            >
        }
        <domain: "local", opset_import: ["": 19]>
        Layer (x, w) => (y) { r = Relu(x) y = DeformConv(r, w, x) }
    """
    rng = np.random.default_rng(0)
    inputs = {
        "x": cases.sample_normal(rng, 3, 2, 4, 5),
        "w": cases.sample_normal(rng, 2, 2, 1, 1),
        "c": np.array(True),
    }
    original, model = (ir.from_proto(onnx.parser.parse_model(text)) for _ in range(2))
    assert normalize_deformable(model) == 3
    assert_close(run_model(lower_and_check(model), inputs), run_model(original, inputs))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        (GEOMETRY, "MMCVDeformConv2d node '/layer': expected attribute 'groups', got"),
        (MMCV | {"deform_groups": 2}, r"node '/layer': offset: .* = \[2, 24, 5, 13\], got \[2, 48, 5, 13\]"),
        (MMCV | {"stride": (1, 1, 1)}, r"node '/layer': stride: expected 2 integers"),
    ],
)
def test_errors_name_the_invalid_node(arrays, attributes, message):
    model = create_single_node_model(
        "mmcv", "MMCVDeformConv2d", {name: arrays[name] for name in V1.split()}, attributes
    )
    with pytest.raises(ValueError, match=message):
        normalize_deformable(model)
