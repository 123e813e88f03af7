"""The demo's deformable layer, on the fake driver and builder."""

import onnx
import pytest

from edgekit.demo import deformable, isolation


@pytest.fixture
def builder(fake_builder, engine_latencies, monkeypatch):
    monkeypatch.setattr(deformable, "load_builder_for_gpu", lambda gpu: fake_builder)
    monkeypatch.setattr(isolation, "run_in_subprocess", lambda function, *arguments: function(*arguments))
    return fake_builder


def test_the_lowering_passes_and_a_plugin_that_cannot_load_is_skipped(builder):
    results = list(deformable.check_deformable_layer())
    assert [(result.route, result.precision, result.fault, bool(result.skipped)) for result in results] == [
        ("lowering", "fp32", None, False),
        ("lowering", "fp16", None, False),
        ("plugin", "fp32", None, True),
        ("plugin", "fp16", None, True),
    ]
    assert results[0].probe_error < 1e-5


@pytest.mark.parametrize("gain", [1.0, 1.1])
def test_a_plugin_engine_passes_only_with_correct_outputs(builder, monkeypatch, gain):
    lowered = deformable.create_layer_bundle("lowering", "fp32").read("main.onnx")
    build = builder.build
    sampled_types = []

    def build_plugin_as_lowering(graph, dims, timings, available_bytes):
        model = onnx.load_from_string(graph)
        has_plugin = any(node.op_type == "EdgekitDeformColumns" for node in model.graph.node)
        sampled_types.extend(value.type.tensor_type.elem_type for value in model.graph.value_info)
        builder.distort_output = lambda name, array: array * (gain if has_plugin else 1)
        return build(lowered, dims, timings)

    builder.build = build_plugin_as_lowering
    builder.register_plugins = lambda: None
    monkeypatch.setattr(deformable, "can_build_plugins", lambda builder: True)
    failed = [result.route for result in deformable.check_deformable_layer() if result.fault]
    assert failed == ([] if gain == 1 else ["plugin", "plugin"])
    assert sampled_types == [onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16]
