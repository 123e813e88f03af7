"""Cross-layer equalisation: scale down the outlier channels that would otherwise set a whole tensor's INT8 scale."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgekit.arrays import Array, Feeds
from edgekit.calib.activations import create_activation_reader
from edgekit.calib.placement import find_quantisable_layers
from edgekit.graphs.editing import parse_model, serialise_model
from edgekit.plugins.builder import add_constant

# f(x / s) = f(x) / s for a positive s on each channel.
_HOMOGENEOUS_OPS = frozenset({"Add", "AveragePool", "MaxPool", "Relu", "Slice"})


@dataclass(frozen=True)
class _ScaleGroup:
    """Tensors that must share their channel gains, and the layers that produce and consume them."""

    tensors: set[ir.Value]
    producers: list[ir.Node]
    consumers: list[ir.Node]

    @property
    def consumed_tensors(self) -> list[ir.Value]:
        return [value for node in self.consumers if (value := node.inputs[0]) is not None]


def equalise_channels(content: bytes, samples: Iterable[Feeds]) -> bytes:
    """Return an equivalent graph with the outlier channels on `samples` scaled down, and their consumers scaled up."""
    model = parse_model(content)
    groups = _find_groups(model.graph)
    if not groups:
        return content
    run = create_activation_reader(
        content, [str(value.name) for group in groups for value in group.consumed_tensors]
    )
    peaks: dict[str, Array] = {}
    for feeds in samples:
        for name, values in run(feeds).items():
            axes = (0, *range(2, values.ndim))
            peaks[name] = np.maximum(peaks.get(name, 0), np.maximum(values.max(axes), -values.min(axes)))
    for group in groups:
        peak = np.max([peaks[str(value.name)] for value in group.consumed_tensors], axis=0)
        if not peak.any():
            continue
        # Small channels are not scaled, as they may be large on other data. The square root divides the
        # range imbalance between the activations and their consumers' weights.
        gains = np.maximum(peak / np.median(peak[peak > 0]), 1) ** 0.5
        for node in group.producers:
            for index in range(1, len(node.inputs)):
                _scale_parameter(model.graph, node, index, 1 / gains[:, None])
        for node in group.consumers:
            gains_by_group = gains.reshape(node.attributes.get_int("group", 1), -1)
            _scale_parameter(model.graph, node, 1, gains_by_group)
    return serialise_model(model)


def _scale_parameter(graph: ir.Graph, node: ir.Node, index: int, gains: Array) -> None:
    """Multiply a weight or bias by `gains`: a row for each block of outputs, a column for each input."""
    value = node.inputs[index]
    if value is not None and value.const_value is not None:
        array = value.const_value.numpy()
        blocks = array.reshape(len(gains), len(array) // len(gains), gains.shape[1], -1)
        scaled = (blocks * gains[:, None, :, None]).reshape(array.shape).astype(array.dtype)
        node.replace_input_with(index, add_constant(graph, f"{node.name}/equalised_{index}", scaled))


def _find_groups(graph: ir.Graph) -> list[_ScaleGroup]:
    layers = [layer for layer in find_quantisable_layers(graph) if layer.op_type == "Conv"]
    visited: set[ir.Value] = set()
    groups = []
    for start in (node.outputs[0] for node in layers):
        if start not in visited and (group := _expand_group(start, layers)):
            visited |= group.tensors
            groups.append(group)
    return groups


def _expand_group(start: ir.Value, layers: list[ir.Node]) -> _ScaleGroup | None:
    """Return the group that contains `start`, or None if any of its tensors touches a non-homogeneous operator."""
    group = _ScaleGroup(set(), [], [])
    pending = [start]
    while pending:
        value = pending.pop()
        if value in group.tensors:
            continue
        group.tensors.add(value)
        if (
            value.is_graph_output()
            or not value.shape
            or not start.shape
            or value.shape[1:2] != start.shape[1:2]
        ):
            return None
        neighbours = [
            (value.producer(), group.producers),
            *((node, group.consumers) for node in value.consumers()),
        ]
        for node, layer_list in neighbours:
            if node in layers:
                layer_list.append(node)
            elif node is not None and node.op_type in _HOMOGENEOUS_OPS:
                operands = node.inputs if node.op_type == "Add" else node.inputs[:1]
                pending += [tensor for tensor in (*operands, node.outputs[0]) if tensor is not None]
            else:
                return None
    return group if group.consumers else None
