"""The canonical graph form of the deformable operators, which all passes share.

`edgekit::DeformConv` and `edgekit::DeformPool` have the inputs of the classes of those names, and their fields as
attributes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from edgekit.plugins.operators import DeformConv, DeformPool, Operator, Shape, from_attributes, to_attributes

DOMAIN = "edgekit"

FP32_SCOPE = "/deform_fp32/"
"""A node with this in its name handles coordinates: its float inputs and outputs must stay FP32."""

FP32_MARK = "edgekit:fp32"
"""The doc string of such a node. ONNX's version converter would drop metadata."""

OPERATORS: dict[str, Any] = {
    operator_class.__name__: operator_class for operator_class in (DeformConv, DeformPool)
}


def make_node(op: Operator, inputs: Sequence[ir.Value | None], name: str | None) -> ir.Node:
    """Return the canonical node for `op`, called `name`. `inputs` has None for an omitted input."""
    while inputs[-1] is None:
        inputs = inputs[:-1]
    return ir.node(type(op).__name__, inputs, to_attributes(op), domain=DOMAIN, name=name)


def is_deformable(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in OPERATORS


def requires_fp32(node: ir.Node) -> bool:
    """Return True if `node` must stay FP32. Its name is also checked, since some tools strip doc strings."""
    return node.doc_string == FP32_MARK or FP32_SCOPE in (node.name or "")


def get_attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def get_inputs(node: ir.Node, count: int) -> list[Any]:
    """Return the inputs of `node`, padded to `count`, with None for each omitted one."""
    present = [value if value is not None and value.name != "" else None for value in node.inputs]
    return present + [None] * (count - len(present))


def get_shape(value: ir.Value, rank: int = 4) -> Shape:
    """Return the shape of `value`, with None for dynamic sizes. An unknown shape gives `rank` Nones."""
    if value.shape is None:
        return (None,) * rank
    return tuple(size if isinstance(size, int) else None for size in value.shape)


def iterate_checked_nodes(model: ir.Model) -> Iterator[tuple[ir.Node, Operator]]:
    """Yield each deformable node of `model` and its operator, after validating its inputs and typing its output."""
    for node in [node for node in model.graph.all_nodes() if is_deformable(node)]:
        if any(value and (value.shape is None or value.type is None) for value in node.inputs):
            ShapeInferencePass(check_type=False, strict_mode=False)(model)
        with annotate_node_errors(node):
            op = from_attributes(OPERATORS[node.op_type], get_attributes(node))
            _infer_output_type(node, op)
        yield node, op


@contextmanager
def annotate_node_errors(node: ir.Node) -> Iterator[None]:
    """Prefix the message of any ValueError raised in this context with the type and name of `node`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{node.op_type} node {node.name or node.outputs[0].name!r}: {error}") from error


def replace_node(node: ir.Node, nodes: Sequence[ir.Node], output: ir.Value) -> None:
    """Replace `node` by `nodes`. `output` takes the name, type and uses of its output."""
    assert node.graph is not None
    initializers = {value for value in node.inputs if value and value.is_initializer()}
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], nodes, node.outputs, [output])
    for value in initializers:
        if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
            assert isinstance(value.graph, ir.Graph) and value.name
            del value.graph.initializers[value.name]


def remove_unused_domains(model: ir.Model, domains: set[str]) -> None:
    """Remove the opset imports of `model` for those of `domains` that no node uses."""
    graphs: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    used = {node.domain for graph in graphs for node in graph.all_nodes()}
    for domain in domains - used - {""}:
        model.opset_imports.pop(domain, None)


def _infer_output_type(node: ir.Node, op: Operator) -> None:
    ranks, required = op.RANKS, op.REQUIRED_INPUTS
    inputs = get_inputs(node, len(ranks))
    if len(inputs) > len(ranks) or None in inputs[:required]:
        input_count = sum(value is not None for value in inputs)
        raise ValueError(f"expected {required} to {len(ranks)} inputs, got {input_count}")
    shapes: list[Any] = [value and get_shape(value, rank) for value, rank in zip(inputs, ranks, strict=True)]
    sizes = list(op.get_output_shape(*shapes))
    batch_source = inputs[0 if isinstance(op, DeformConv) else 1]
    if sizes[0] is None and batch_source.shape is not None:
        sizes[0] = batch_source.shape[0]
    node.outputs[0].shape = ir.Shape(sizes)
    node.outputs[0].type = inputs[0].type or node.outputs[0].type
