"""Reading a graph's intermediate tensors."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from edgekit.arrays import Array, Feeds
from edgekit.backends.functions import GraphFunction
from edgekit.backends.onnxrt import load_graph
from edgekit.errors import EdgekitError
from edgekit.graphs.editing import parse_model, serialise_model


def create_activation_reader(content: bytes, names: Iterable[str]) -> GraphFunction:
    """Return a function from feeds to the tensors `names` of the graph `content`. It raises on NaN or infinity."""
    model = parse_model(content)
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in dict.fromkeys(names))
    run = load_graph(serialise_model(model))

    def read_activations(feeds: Feeds) -> dict[str, Array]:
        tensors = run(feeds)
        for name, array in tensors.items():
            if not np.isfinite(array).all():
                raise EdgekitError(
                    f"The tensor {name} contains NaN or infinity on this data, so it has no range.",
                    "Check the data, the weights, and the pixel conventions that the bundle was exported with.",
                )
        return tensors

    return read_activations
