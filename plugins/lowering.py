"""Rewrite the deformable nodes with standard operators, so that no plugin is needed."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from edgekit.plugins.builder import GraphTensor, NodeBuilder
from edgekit.plugins.lower_conv import convolve_columns, sample_columns
from edgekit.plugins.lower_pool import lower_pooling
from edgekit.plugins.nodes import (
    DOMAIN,
    annotate_node_errors,
    get_inputs,
    iterate_checked_nodes,
    remove_unused_domains,
    replace_node,
)
from edgekit.plugins.normalize import normalize_deformable
from edgekit.plugins.operators import DeformConv, Operator

# The first opset that has GridSample.
MIN_OPSET = 16


def lower_deformable(model: ir.Model) -> int:
    """Replace every supported deformable node of `model` by standard nodes, in place, and return their count.

    The new nodes are valid at opset 16 and above, and the model's opset is unchanged. Their names start with the
    replaced node's name, and contain `FP32_SCOPE` if they must stay FP32.
    """
    opset = model.opset_imports.get("", 0)

    def lower_node(builder: NodeBuilder, op: Operator, inputs: list[Any]) -> GraphTensor:
        if opset < MIN_OPSET:
            raise ValueError(f"expected opset {MIN_OPSET} or later, got {opset}: convert the model first")
        if isinstance(op, DeformConv):
            input, weight, offset, bias, mask = inputs
            return convolve_columns(
                op, sample_columns(builder, op, input, weight, offset, mask), weight, bias
            )
        with builder.keep_fp32():
            return lower_pooling(builder, op, *inputs)

    return expand_nodes(model, lower_node)


def expand_nodes(model: ir.Model, expand: Callable[[NodeBuilder, Operator, list[Any]], GraphTensor]) -> int:
    """Replace each deformable node of `model` by `expand(builder, operator, inputs)`, and return their count."""
    normalize_deformable(model)
    nodes = list(iterate_checked_nodes(model))
    for node, op in nodes:
        builder = NodeBuilder.from_node(node)
        with annotate_node_errors(node):
            result = expand(builder, op, get_inputs(node, len(op.RANKS)))
        replace_node(node, builder.nodes, result.value)
    if nodes:
        # New names derive from the nodes' own, which ONNX does not require to be unique.
        NameFixPass()(model)
        remove_unused_domains(model, {DOMAIN})
    return len(nodes)
