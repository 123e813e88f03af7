"""Conversion of the backbone to FP16 in the graph itself, since a strongly typed TensorRT build has no FP16 flag."""

import numpy as np
import onnx
import onnx_ir as ir

from edgekit.graphs.editing import Use, parse_model, redirect_uses, replace_graph_output, serialise_model
from edgekit.graphs.marks import is_marked
from edgekit.plugins.builder import add_constant, add_node

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
# The first opset whose Q/DQ takes FP16.
_HALF_QDQ_OPSET = 19


def with_half_backbone(content: bytes) -> bytes:
    """Return the serialised model `content` with its marked nodes in FP16. Input and output dtypes are unchanged."""
    model = parse_model(content)
    graph = model.graph
    marked_nodes = [node for node in graph if is_marked(node)]
    for value, uses in _find_boundary_inputs(marked_nodes).items():
        if value.const_value is not None:
            fp16_value = add_constant(graph, f"{value.name}_half", _to_half(value))
        else:
            fp16_value = _add_cast(graph, value, _HALF)
        redirect_uses(uses, fp16_value)
    for value in _get_float_outputs(marked_nodes):
        value.dtype = _HALF
        external_uses = [use for use in value.uses() if not is_marked(use.node)]
        if external_uses or value.is_graph_output():
            fp32_value = _add_cast(graph, value, _FLOAT)
            redirect_uses(external_uses, fp32_value)
            replace_graph_output(graph, value, fp32_value)
    return serialise_model(model)


def with_half_scales(quantised: bytes) -> bytes:
    """Return the serialised Q/DQ model `quantised` with FP16 scales, and FP16 for the non-INT8 part of its
    backbone.

    The stored model's opset allows only FP32 scales, so the opset is raised.
    """
    proto = onnx.version_converter.convert_version(onnx.load_from_string(quantised), _HALF_QDQ_OPSET)
    proto.ir_version = max(proto.ir_version, 9)
    return with_half_backbone(proto.SerializeToString())


def with_half_rounding(content: bytes) -> bytes:
    """Return the FP32 model `content` with rounding on every tensor that `with_half_backbone` would make FP16.

    ONNX Runtime runs an FP16 graph in FP32 on the CPU, which hides overflow. This graph reproduces it.
    """
    model = parse_model(content)
    graph = model.graph
    marked_nodes = [node for node in graph if is_marked(node)]
    uses_by_value = _find_boundary_inputs(marked_nodes)
    uses_by_value.update({value: list(value.uses()) for value in _get_float_outputs(marked_nodes)})
    for value, uses in uses_by_value.items():
        if value.const_value is not None:
            rounded = add_constant(graph, f"{value.name}_rounded", _to_half(value).astype(np.float32))
        else:
            rounded = _add_cast(graph, _add_cast(graph, value, _HALF), _FLOAT)
        redirect_uses(uses, rounded)
        replace_graph_output(graph, value, rounded)
    return serialise_model(model)


def _find_boundary_inputs(marked_nodes: list[ir.Node]) -> dict[ir.Value, list[Use]]:
    """Return the FP32 tensors that `marked_nodes` read but do not produce, each with its uses by those nodes."""
    members = set(marked_nodes)
    boundary_inputs: dict[ir.Value, list[Use]] = {}
    for node in marked_nodes:
        # Resize takes its scales in FP32 only.
        inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs
        for index, value in enumerate(inputs):
            if value is not None and value.dtype == _FLOAT and value.producer() not in members:
                boundary_inputs.setdefault(value, []).append((node, index))
    return boundary_inputs


def _get_float_outputs(nodes: list[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in node.outputs if value.dtype == _FLOAT]


def _to_half(constant: ir.Value) -> np.ndarray:
    assert constant.const_value is not None
    with np.errstate(over="ignore"):  # Validation on the probes reports any overflow.
        return constant.const_value.numpy().astype(np.float16)


def _add_cast(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    return add_node(graph, "Cast", f"to_{dtype.name.lower()}:{value.name}", [value], {"to": int(dtype)})
