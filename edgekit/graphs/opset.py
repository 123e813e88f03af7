"""Conversion of an imported graph to opset 17, using only operators that TensorRT 8.5 supports."""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from edgekit.errors import EdgekitError
from edgekit.graphs.editing import OPSET
from edgekit.plugins.builder import GraphTensor, NodeBuilder, add_constant
from edgekit.plugins.nodes import replace_node

_REMEDY = f"Export the model at opset {OPSET}, or replace that layer with standard ones."


def raise_opset(model: ir.Model) -> ir.Model:
    """Return `model` converted to `OPSET`, or `model` itself if its opset is not older."""
    if model.opset_imports.get("", OPSET) >= OPSET:
        return model
    try:
        return ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), OPSET))
    except Exception as error:  # The converter raises several unrelated types.
        raise EdgekitError(f"The graph cannot be converted to opset {OPSET}: {error}", _REMEDY) from error


def lower_opset(model: ir.Model, allowed_domains: tuple[str, ...] = ()) -> None:
    """Convert `model` down to `OPSET` in place. Nodes in `allowed_domains` are left unchanged.

    ONNX's converter lacks most downgrade adapters, although most newer versions only add types or options.
    """
    version = model.opset_imports.get("", OPSET)
    for node in list(model.graph.all_nodes()):
        if node.domain in allowed_domains:
            continue
        if node.domain:
            raise _create_opset_error(
                node, f"it belongs to the domain {node.domain}, which edgekit does not know"
            )
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            _rewrite_reduce(node)
        elif rewrite_node := _REWRITES.get(node.op_type):
            rewrite_node(node)
        if node.graph is not None:
            _require_old_schema(node, version)
    model.opset_imports[""] = OPSET
    for domain in set(model.opset_imports) - {node.domain for node in model.graph.all_nodes()} - {""}:
        del model.opset_imports[domain]
    for node in model.graph.all_nodes():
        node.version = None
    model.ir_version = 8


def _require_old_schema(node: ir.Node, version: int) -> None:
    if not onnx.defs.has(node.op_type, OPSET):
        raise _create_opset_error(node, f"opset {OPSET} has no such operator")
    old, new = (onnx.defs.get_schema(node.op_type, number) for number in (OPSET, version))
    for name, attribute in list(node.attributes.items()):
        if name not in old.attributes:
            default = new.attributes[name].default_value if name in new.attributes else None
            if (
                default is None
                or not default.type
                or ir.serde.deserialize_attribute(default).value != attribute.value
            ):
                raise _create_opset_error(
                    node, f"its attribute {name} = {attribute.value} is newer than opset {OPSET}"
                )
            del node.attributes[name]
        elif attribute.type == ir.AttributeType.STRING and attribute.value in (
            "wrap",
            "half_pixel_symmetric",
        ):
            raise _create_opset_error(node, f"its {name} = {attribute.value} is newer than opset {OPSET}")
    if any(value is not None for value in node.inputs[old.max_input :]):
        raise _create_opset_error(node, f"it has more inputs than opset {OPSET} allows")
    node.resize_inputs(min(len(node.inputs), old.max_input))


def _create_opset_error(node: ir.Node, reason: str) -> EdgekitError:
    name = node.name or node.outputs[0].name
    return EdgekitError(
        f"The {node.op_type} node {name!r} cannot be written in opset {OPSET}: {reason}.", _REMEDY
    )


def _rewrite_reduce(node: ir.Node) -> None:
    if len(node.inputs) > 1 and node.inputs[1] is not None:
        axes = ir.convenience.get_const_tensor(node.inputs[1])
        if axes is None:
            raise _create_opset_error(node, "its axes are computed")
        if axes.size:
            node.attributes["axes"] = ir.AttrInt64s("axes", axes.numpy().reshape(-1).tolist())
            node.attributes.pop("noop_with_empty_axes", None)
    node.resize_inputs(1)


def _rewrite_split(node: ir.Node) -> None:
    if node.attributes.pop("num_outputs", None) is None:
        return
    source = node.inputs[0]
    parts = len(node.outputs)
    size = source.shape[node.attributes.get_int("axis", 0)] if source and source.shape else None
    if not isinstance(size, int):
        raise _create_opset_error(node, "the length that it splits is not fixed")
    assert node.graph is not None
    lengths = np.diff(np.minimum(np.arange(parts + 1) * -(-size // parts), size))
    node.resize_inputs(2)
    node.replace_input_with(
        1, add_constant(node.graph, f"{node.outputs[0].name}/lengths", lengths.astype(np.int64))
    )


def _rewrite_grid_sample(node: ir.Node) -> None:
    if (mode := node.attributes.get_string("mode")) in ("linear", "cubic"):
        node.attributes["mode"] = ir.AttrString("mode", f"bi{mode}")


def _create_expansion(formula: Callable[..., GraphTensor]) -> Callable[[ir.Node], None]:
    """Return a rewrite function that replaces a node by `formula(node, *inputs)`."""

    def rewrite_node(node: ir.Node) -> None:
        if any(output.uses() or output.is_graph_output() for output in node.outputs[1:]):
            raise _create_opset_error(node, "its statistics are used as outputs")
        node.resize_outputs(1)
        builder = NodeBuilder.from_node(node)
        result = formula(node, *(builder.as_tensor(value) for value in node.inputs if value))
        replace_node(node, builder.nodes, result.value)

    return rewrite_node


def _expand_layer_norm(
    node: ir.Node, x: GraphTensor, scale: GraphTensor, bias: GraphTensor | None = None
) -> GraphTensor:
    axis = node.attributes.get_int("axis", -1)
    if axis >= 0:
        if x.value.shape is None:
            raise _create_opset_error(node, "the rank of its input is unknown")
        axis -= len(x.value.shape)
    axes = list(range(axis, 0))
    centred = x - x.apply("ReduceMean", axes=axes)
    variance = (centred * centred).apply("ReduceMean", axes=axes)
    scaled = centred / (variance + node.attributes.get_float("epsilon", 1e-5)).apply("Sqrt") * scale
    return scaled if bias is None else scaled + bias


def _expand_gelu(node: ir.Node, x: GraphTensor) -> GraphTensor:
    if node.attributes.get_string("approximate") == "tanh":
        step = ((x + x * x * x * 0.044715) * (2 / np.pi) ** 0.5).apply("Tanh")
    else:
        step = (x * 0.5**0.5).apply("Erf")
    return x * 0.5 * (step + 1.0)


_REWRITES: dict[str, Callable[[ir.Node], None]] = {
    "Gelu": _create_expansion(_expand_gelu),
    "GridSample": _rewrite_grid_sample,
    "LayerNormalization": _create_expansion(_expand_layer_norm),
    "Mish": _create_expansion(lambda node, x: x * x.apply("Softplus").apply("Tanh")),
    "Split": _rewrite_split,
}


def require_float32(graph: ir.Graph) -> None:
    """Raise EdgekitError if `graph` has FP16 or BF16 weights, or quantisation nodes."""
    has_half = any(
        value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) for value in graph.initializers.values()
    )
    if has_half or any("Quantize" in node.op_type or "QLinear" in node.op_type for node in graph):
        raise EdgekitError(
            "The graph is already in FP16 or INT8, so there is no FP32 reference to validate it against.",
            "Export it in FP32; --precision fp16 and `edgekit quantize` then lower its precision.",
        )
