"""Selecting the tensors that get a Q/DQ pair, so that each backend fuses them into integer kernels."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from edgekit.bundle.manifest import QdqScheme
from edgekit.calib.weights import has_plain_weights
from edgekit.graphs.backbone import find_sampling_position_nodes, is_linear
from edgekit.graphs.marks import is_marked

# These move values without changing them, so their output takes their input's scale.
_SCALE_PRESERVING_OPS = frozenset({"MaxPool", "Slice"})


@dataclass(frozen=True)
class Placement:
    """`tensors` maps each quantised tensor to the one whose range it takes."""

    layers: list[ir.Node]
    tensors: dict[ir.Value, ir.Value]


def find_quantisable_layers(graph: ir.Graph) -> list[ir.Node]:
    """Return the backbone's layers, except channel gates and sampling-offset layers, whose errors propagate widely."""
    # Layers before an arg-max compute scores, not offsets.
    offsets = find_sampling_position_nodes(graph, "ArgMax")
    return [
        node
        for node in graph
        if (node.op_type == "Conv" or is_linear(node))
        and is_marked(node)
        and has_plain_weights(node)
        and not _is_channel_gate(node)
        and node not in offsets
    ]


def _is_channel_gate(node: ir.Node) -> bool:
    """Return whether `node` reads one pooled value for each channel, which a linear layer takes flattened."""
    value = _get_input(node)
    if node.op_type != "Conv":
        while (
            value.shape is not None
            and len(value.shape) == 2
            and (source := value.producer())
            and source.inputs
        ):
            value = _get_input(source)
        if value.shape is None or len(value.shape) < 4:
            return False
    return value.shape is not None and all(size == 1 for size in value.shape[2:])


def place_qdq_pairs(graph: ir.Graph, scheme: QdqScheme, float_layers: Collection[str] = ()) -> Placement:
    """Return the placement without `float_layers`: on layer inputs, and in the asymmetric scheme also on outputs."""
    layers = [node for node in find_quantisable_layers(graph) if node.name not in float_layers]
    quantised = [_get_input(node) for node in layers]
    # The integer kernels of linear layers give floats, so only their inputs get a pair.
    for node in (layer for layer in layers if layer.op_type == "Conv"):
        result = _skip_relu(node.outputs[0])
        add_node = _get_sole_consumer(result, "Add")
        if add_node is not None and not _is_residual(add_node):
            add_node = None
        if scheme == "asymmetric":
            quantised.append(result)
            if add_node is not None:
                quantised += [
                    _get_input(add_node, 0),
                    _get_input(add_node, 1),
                    _skip_relu(add_node.outputs[0]),
                ]
        elif add_node is not None:
            # A sum fuses into one convolution, whose own result stays float; the side path is INT8.
            operands = [_get_input(add_node, 0), _get_input(add_node, 1)]
            if result.producer() is node and next(v for v in operands if v.producer() in layers) is result:
                quantised += [value for value in operands if value is not result]
    tensors: dict[ir.Value, ir.Value] = {}
    concat_inputs: dict[ir.Value, ir.Value] = {}
    for value in quantised:
        chain = [value]
        while (
            (source := chain[-1].producer()) and source.op_type in _SCALE_PRESERVING_OPS and is_marked(source)
        ):
            chain.append(_get_input(source))
        tensors.update(dict.fromkeys(chain, chain[-1]))
        if source is not None and source.op_type == "Concat" and is_marked(source):
            # With one scale for all its parts, a concatenation only moves bytes.
            parts = [_get_input(source, index) for index in range(len(source.inputs))]
            if all(_get_sole_consumer(part, "Concat") and part.producer() for part in parts):
                concat_inputs.update(dict.fromkeys(parts, chain[-1]))
    return Placement(layers, tensors | concat_inputs)


def find_unfusable_layers(graph: ir.Graph, float_layers: Collection[str]) -> list[str]:
    """Return the grouped layers outside `float_layers` whose result gets no Q/DQ pair in the symmetric scheme.

    TensorRT has reported "Could not find any implementation" for an INT8 depthwise convolution with a float
    result, as before a Swish or a channel gate, and one such layer fails the whole engine.
    """
    unfusable: list[str] = []
    # A layer that returns to float loses the pair on its input, which may be another grouped layer's result.
    while True:
        placement = place_qdq_pairs(graph, "symmetric", {*float_layers, *unfusable})
        names = [
            str(layer.name)
            for layer in placement.layers
            if layer.attributes.get_int("group", 1) > 1
            and _skip_clamp(layer.outputs[0]) not in placement.tensors
        ]
        if not names:
            return unfusable
        unfusable += names


def _skip_clamp(value: ir.Value) -> ir.Value:
    """Return the result of the ReLU or ReLU6 that follows `value`, or else `value`."""
    clip = _get_sole_consumer(value, "Clip")
    return _skip_relu(value) if clip is None else clip.outputs[0]


def _is_residual(add_node: ir.Node) -> bool:
    return all(_get_input(add_node, index).producer() is not None for index in (0, 1))


def _get_input(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def _get_sole_consumer(value: ir.Value, op_type: str) -> ir.Node | None:
    consumers = value.consumers()
    is_exclusive = len(consumers) == 1 and not value.is_graph_output()
    return (
        consumers[0] if is_exclusive and consumers[0].op_type == op_type and is_marked(consumers[0]) else None
    )


def _skip_relu(value: ir.Value) -> ir.Value:
    relu = _get_sole_consumer(value, "Relu")
    return value if relu is None else relu.outputs[0]
