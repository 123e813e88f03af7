import operator
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from edgekit.plugins import FP32_SCOPE, register_plugins, route_to_plugins, uses_plugins
from edgekit.plugins.operators import to_attributes
from tests.plugins import cases
from tests.plugins.tensorrt_driver import (
    create_plugin,
    create_routed_node,
    describe_tensor,
    import_tensorrt,
    reload_plugin,
)


@pytest.fixture(scope="module")
def trt():
    return import_tensorrt()


@pytest.fixture(params=cases.list_case_names(seeds=2))
def case(request):
    return cases.load_case(request)


def test_settings_round_trip_through_serialisation(trt, case):
    plugin = reload_plugin(trt, create_plugin(trt, create_routed_node(case)))
    for base in (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
        assert isinstance(plugin, base)
    assert plugin.num_outputs == 1
    for name, value in to_attributes(case.op).items():
        np.testing.assert_array_equal(np.float32(getattr(plugin.op, name)), np.float32(value))


def test_registration_is_idempotent(trt):
    assert register_plugins(trt) is register_plugins(trt)


def test_output_shape_follows_the_inputs(trt, case, monkeypatch):
    # Only a running builder can make dimension expressions, so the test uses integers.
    arithmetic = {
        trt.DimensionOperation.PROD: operator.mul,
        trt.DimensionOperation.FLOOR_DIV: operator.floordiv,
    }
    builder = SimpleNamespace(constant=int, operation=lambda kind, left, right: arithmetic[kind](left, right))
    monkeypatch.setattr(trt, "DimsExprs", list)
    node = create_routed_node(case)
    shapes = [list(value.shape) for value in node.inputs]
    assert create_plugin(trt, node).get_output_shapes(shapes, [], builder) == [list(node.outputs[0].shape)]


def create_dynamic_descriptions(trt, *descriptions):
    tensors = [trt.DynamicPluginTensorDesc() for _ in descriptions]
    for tensor, description in zip(tensors, descriptions, strict=True):
        tensor.desc = description
    return tensors


@pytest.mark.parametrize(
    ("factory", "types", "supported"),
    [
        (cases.create_random_conv, "f4 f4 f4 f4", True),
        (cases.create_random_conv, "f2 f2 f2 f2", True),
        (cases.create_random_conv, "f2 f4 f2", True),
        (cases.create_random_conv, "f2 f2 f4", False),
        (cases.create_random_conv, "i1 i1 i1", False),
        (cases.create_random_pool, "f2 f4 f2 f2", True),
        (cases.create_random_pool, "f2 f2 f2", False),
    ],
)
def test_supported_dtype_combinations(trt, factory, types, supported):
    plugin = create_plugin(trt, create_routed_node(factory(0)))
    tensors = create_dynamic_descriptions(trt, *(describe_tensor(trt, (1,), kind) for kind in types.split()))
    results = [
        plugin.supports_format_combination(position, tensors, len(tensors) - 1)
        for position in range(len(tensors))
    ]
    assert all(results) == supported
    assert plugin.get_output_data_types([tensor.desc.type for tensor in tensors[:-1]]) == [
        tensors[0].desc.type
    ]
    tensors[0].desc.format = trt.TensorFormat.HWC8
    assert not plugin.supports_format_combination(0, tensors, len(tensors) - 1)


def test_static_dimensions_are_validated(trt):
    node = create_routed_node(cases.create_random_conv(0))
    plugin = create_plugin(trt, node)
    inputs = [describe_tensor(trt, (-1, *value.shape[1:])) for value in node.inputs]
    plugin.configure_plugin(create_dynamic_descriptions(trt, *inputs), [])
    inputs[1] = describe_tensor(trt, (-1, 5, -1, -1))
    with pytest.raises(ValueError, match=r"offset: expected shape .* got \[any, 5, any, any\]"):
        plugin.configure_plugin(create_dynamic_descriptions(trt, *inputs), [])
    with pytest.raises(ValueError, match="offset: expected shape"):
        plugin.on_shape_change(inputs, [])


def test_both_routes_end_in_the_same_convolution():
    case = cases.create_random_conv(0)
    routed, lowered_model = (
        cases.create_case_model(case),
        cases.lower_and_check(cases.create_case_model(case)),
    )
    assert not uses_plugins(routed)
    route_to_plugins(routed)
    assert uses_plugins(routed)
    onnx.checker.check_model(ir.to_proto(routed), full_check=True)
    routed_conv, lowered_conv = routed.graph[-1], lowered_model.graph[-1]
    assert (routed_conv.op_type, routed_conv.name) == ("Conv", lowered_conv.name)
    assert [value.name for value in routed_conv.inputs] == [value.name for value in lowered_conv.inputs]


def test_a_pooling_plugin_stays_fp32_for_its_rois():
    assert FP32_SCOPE in create_routed_node(cases.create_random_pool(0)).name
    assert FP32_SCOPE not in create_routed_node(cases.create_random_conv(0)).name


def test_plugins_prepare_launches_without_numba(trt):
    cases.create_random_conv(0)  # Skips the test if ONNX Runtime has no DeformConv.
    script = """
import sys

sys.modules["numba"] = None

from edgekit.plugins.ptx import read_ptx
from tests.plugins import cases, tensorrt_driver as driver

trt = driver.import_tensorrt()
for case in (cases.create_random_conv(0), cases.create_random_pool(0)):
    node = driver.create_routed_node(case)
    descriptions = [driver.describe_tensor(trt, value.shape) for value in (*node.outputs, *node.inputs)]
    launch = driver.create_plugin(trt, node).get_launch(descriptions)
    assert read_ptx(launch.file)
    print(launch.kernel)
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.stdout.split() == ["sample_columns", "pool_bins"], result.stderr
