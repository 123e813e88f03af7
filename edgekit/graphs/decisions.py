"""The decisions in a graph: arg-max and comparison nodes, where a rounding error can change an output discretely."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgekit.arrays import Array, Feeds
from edgekit.graphs.editing import find_reachable_nodes, parse_model, serialise_model
from edgekit.plugins.builder import add_node

_COMPARISON_OPS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


@dataclass(frozen=True)
class Decision:
    """An arg-max over one tensor along `axis`, or a comparison of two tensors."""

    tensors: tuple[str, ...]
    axis: int

    def get_scores(self, call_outputs: Sequence[Feeds]) -> Array:
        """Return the scores as [call, decision, option], from `call_outputs` of a graph from `expose_decisions`."""
        arrays = [
            np.stack([outputs[name] for outputs in call_outputs]).astype(np.float64) for name in self.tensors
        ]
        if len(arrays) == 1:
            options = np.moveaxis(arrays[0], self.axis + 1 if self.axis >= 0 else self.axis, -1)
        else:
            options = np.stack(
                [np.stack(np.broadcast_arrays(*pair), -1) for pair in zip(*arrays, strict=True)]
            )
        return options.reshape(len(call_outputs), -1, options.shape[-1])


def find_decision_outputs(content: bytes) -> tuple[str, ...]:
    """Return the names of the outputs of the serialised model `content` that depend on a decision."""
    graph = parse_model(content).graph
    downstream = find_reachable_nodes(_find_decision_nodes(graph), ir.Node.successors)
    return tuple(str(value.name) for value in graph.outputs if value.producer() in downstream)


def expose_decisions(content: bytes) -> tuple[bytes, list[Decision]]:
    """Return the serialised model `content` with its decisions' inputs as extra outputs, and the decisions."""
    model = parse_model(content)
    decisions = []
    for node in _find_decision_nodes(model.graph):
        names = []
        for index, value in enumerate(filter(None, node.inputs)):
            copy = add_node(model.graph, "Identity", f"{node.name}/scores_{index}", [value])
            copy.type = value.type
            # The checker requires a shape on every output, but accepts an empty one.
            copy.shape = value.shape or ir.Shape([])
            model.graph.outputs.append(copy)
            names.append(str(copy.name))
        decisions.append(Decision(tuple(names), node.attributes.get_int("axis", 0)))
    return serialise_model(model), decisions


def _find_decision_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return the decisions downstream of a Conv. One that reads only graph inputs has no rounding error."""
    feature_nodes = find_reachable_nodes(
        (node for node in graph if node.op_type == "Conv"), ir.Node.successors
    )
    return [node for node in graph if node in feature_nodes and node.op_type in ("ArgMax", *_COMPARISON_OPS)]
