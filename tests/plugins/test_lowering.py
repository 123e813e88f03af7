import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from edgekit.plugins import FP32_SCOPE, lower_deformable
from edgekit.plugins.nodes import FP32_MARK
from edgekit.plugins.operators import DeformConv
from tests.plugins import cases
from tests.plugins.cases import assert_close, create_case_model, lower_and_check, run_model


@pytest.fixture(params=cases.list_case_names(seeds=16))
def case(request):
    return cases.load_case(request)


@pytest.mark.parametrize("dynamic_axes", [(), (0, 2, 3)], ids=["fixed", "dynamic"])
def test_matches_the_reference(case, dynamic_axes):
    assert_close(
        run_model(lower_and_check(create_case_model(case, dynamic_axes=dynamic_axes)), case.inputs),
        case.expected,
    )


@pytest.mark.parametrize("opset", [16, 19, 22])
@pytest.mark.parametrize("factory", [cases.create_random_conv, cases.create_random_pool])
def test_matches_the_reference_at_other_opsets(factory, opset):
    case = factory(3 if factory is cases.create_random_conv else 0)
    assert_close(run_model(lower_and_check(create_case_model(case, opset=opset)), case.inputs), case.expected)


def test_an_opset_without_grid_sample_is_rejected():
    with pytest.raises(ValueError, match="expected opset 16 or later, got 11"):
        lower_deformable(create_case_model(cases.create_random_conv(0), opset=11))


def test_asymmetric_pads():
    op = DeformConv((3, 2), strides=(1, 2), pads=(0, 2, 1, 0))
    case = cases.create_conv_case(np.random.default_rng(0), op, (2, 3, 6, 7), 4)
    assert_close(run_model(lower_and_check(create_case_model(case)), case.inputs), case.expected)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "change", [cases.remove_rois, cases.insert_degenerate_rois, cases.insert_invalid_image_indices]
)
def test_pooling_with_empty_or_degenerate_rois(change, seed):
    case = cases.create_random_pool(seed)
    model = lower_and_check(create_case_model(case, dynamic_axes=(0,)))
    changed = change(case)
    assert_close(run_model(model, changed.inputs), changed.expected)


def test_a_half_graph_keeps_its_coordinates_in_fp32():
    """At column 1500, float16 cannot hold a fraction of a pixel."""
    shape = (1, 1, 1, 1600)
    inputs = {
        "input": (np.arange(1600) % 2).astype(np.float16).reshape(shape),
        "weight": np.ones((1, 1, 1, 1), np.float16),
        "offset": np.stack([np.zeros(shape[1:]), np.full(shape[1:], 0.25)], axis=1).astype(np.float16),
    }
    actual = run_model(
        lower_and_check(cases.create_single_node_model("", "DeformConv", inputs, {}, opset=19)), inputs
    )
    assert actual.dtype == np.float16
    np.testing.assert_allclose(actual[0, 0, 0, 1500:1502], [0.25, 0.75], atol=1e-3)


def test_only_the_mask_and_the_product_are_outside_the_fp32_scope():
    case = next(case for case in map(cases.create_random_conv, range(9)) if "mask" in case.feeds)
    graph = lower_and_check(create_case_model(case)).graph
    assert all(node.name.startswith("/layer/") for node in graph)
    outside = [node for node in graph if FP32_SCOPE not in node.name and node.op_type != "Constant"]
    assert all((node.doc_string == FP32_MARK) == (FP32_SCOPE in node.name) for node in graph)
    assert [node.op_type for node in outside] == ["Reshape", "Mul", "Reshape", "Conv"]
    assert list(graph.initializers.values()).count(outside[-1].inputs[1]) == 1
    assert "weight" not in graph.initializers


def test_nodes_that_share_a_name_and_a_weight():
    text = """
        <ir_version: 9, opset_import: ["": 19]>
        twice (float[1, 2, 4, 5] x) => (float[1, 2, 4, 5] y) <float[2, 2, 1, 1] w = {1, 2, 3, 4}> {
            a = DeformConv(x, w, x)
            y = DeformConv(a, w, x)
        }
    """
    original, model = (ir.from_proto(onnx.parser.parse_model(text)) for _ in range(2))
    for node in model.graph:
        node.name = "same"
    inputs = {"x": cases.sample_normal(np.random.default_rng(0), 1, 2, 4, 5)}
    assert_close(run_model(lower_and_check(model), inputs), run_model(original, inputs))
    assert len(model.graph.initializers) == 1


def test_the_graph_passes_need_no_numba():
    script = (
        "import sys; sys.modules['numba'] = None\n"
        "from edgekit.plugins import lower_deformable, normalize_deformable, route_to_plugins, uses_plugins"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.fixture(scope="module")
def rtx():
    trt = pytest.importorskip("tensorrt_rtx")
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    return trt, logger, trt.Builder(logger)


@pytest.mark.parametrize("case", cases.list_case_names(seeds=0), indirect=True)
def test_tensorrt_builds_a_dynamic_batch(rtx, case):
    assert build_engine(rtx, case, dynamic_axes=(0,)) == (-1, *case.expected.shape[1:])


@pytest.mark.parametrize("case", ["conv:0", "pool:0", "pool:2"], indirect=True)
def test_tensorrt_builds_a_dynamic_image_size(rtx, case):
    assert build_engine(rtx, case, dynamic_axes=(0, 2, 3))[1] == case.expected.shape[1]


def build_engine(rtx, case, dynamic_axes):
    """Build an engine and return its output's shape."""
    trt, logger, builder = rtx
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    model = lower_and_check(create_case_model(case, dynamic_axes=dynamic_axes))
    assert parser.parse(ir.to_proto(model).SerializeToString()), parser.get_error(0)
    profile = builder.create_optimization_profile()
    for value in model.graph.inputs:
        count, *rest = case.inputs[value.name].shape
        profile.set_shape(value.name, (1, *rest), (count, *rest), (2 * count, *rest))
    config.add_optimization_profile(profile)
    # Build for one architecture instead of all, to reduce the test's duration.
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM86, 0)
    assert builder.build_serialized_network(network, config) is not None
    return tuple(network.get_output(0).shape)
