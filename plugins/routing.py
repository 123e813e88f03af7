"""Replace the deformable nodes by edgekit's TensorRT plugin nodes."""

from typing import Any

import onnx_ir as ir

from edgekit.plugins.builder import GraphTensor, NodeBuilder
from edgekit.plugins.lower_conv import COLUMNS_LABEL, convolve_columns
from edgekit.plugins.lowering import expand_nodes
from edgekit.plugins.nodes import get_shape
from edgekit.plugins.operators import DeformConv, DeformPool, Operator, to_attributes

PLUGIN_DOMAIN = "edgekit.plugins"
PLUGIN_VERSION = "1"
PLUGIN_NAMES = {DeformConv: "EdgekitDeformColumns", DeformPool: "EdgekitDeformPool"}


def route_to_plugins(model: ir.Model) -> int:
    """Replace every supported deformable node of `model` by a plugin node, in place, and return their count.

    A convolution's plugin only samples. The product is the same 1x1 Conv as in the lowered graph, so TensorRT
    still fuses and quantises it. A pooling node is in `FP32_SCOPE`, because its RoIs must stay FP32.
    """
    count = expand_nodes(model, _add_plugin_nodes)
    if count:
        model.opset_imports[PLUGIN_DOMAIN] = 1
    return count


def uses_plugins(model: ir.Model) -> bool:
    """Return True if `register_plugins` must be called before parsing `model` or loading its engine."""
    return any(node.domain == PLUGIN_DOMAIN for node in model.graph.all_nodes())


def _add_plugin_nodes(builder: NodeBuilder, op: Operator, inputs: list[Any]) -> GraphTensor:
    name = PLUGIN_NAMES[type(op)]
    # Newer parsers fall back on the node's domain when it names no namespace.
    fields = {**to_attributes(op), "plugin_version": PLUGIN_VERSION, "plugin_namespace": ""}
    if isinstance(op, DeformPool):
        with builder.keep_fp32():
            return builder.add_op(name, *filter(None, inputs), domain=PLUGIN_DOMAIN, **fields)
    input, weight, offset, bias, mask = inputs
    sampled = [value for value in (input, offset, mask) if value]
    columns = builder.add_op(name, *sampled, domain=PLUGIN_DOMAIN, label=COLUMNS_LABEL, **fields)
    columns.value.type = input.type
    columns.value.shape = ir.Shape(op.get_columns_shape(*map(get_shape, sampled)))
    return convolve_columns(op, columns, weight, bias)
