"""Loading, saving and editing helpers for graph passes."""

from collections.abc import Callable, Iterable
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgekit.bundle.settings import TensorSpec
from edgekit.errors import EdgekitError
from edgekit.graphs.marks import migrate_marks

# The newest opset that every JetPack's TensorRT parses.
OPSET = 17

# A consumer node and the index of its input.
Use = tuple[ir.Node, int]


def parse_model(content: bytes) -> ir.Model:
    """Parse the serialised model `content`, and infer the type of every tensor."""
    model = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load_from_string(content)))
    migrate_marks(model.graph)
    return model


def serialise_model(model: ir.Model) -> bytes:
    """Remove the unused nodes of `model`, sort it, validate it with the full checker, and return its bytes."""
    passes.RemoveUnusedNodesPass()(model)
    passes.TopologicalSortPass()(model)
    passes.NameFixPass()(model)
    proto = ir.to_proto(model)
    # Store only the types of custom nodes' outputs, such as plugins'. Shape inference recovers all the others.
    custom_outputs = {name for node in proto.graph.node if node.domain for name in node.output}
    custom_value_info = [value for value in proto.graph.value_info if value.name in custom_outputs]
    del proto.graph.value_info[:]
    proto.graph.value_info.extend(custom_value_info)
    onnx.checker.check_model(proto, full_check=True)
    return proto.SerializeToString()


def find_reachable_nodes(
    starts: Iterable[ir.Node], neighbours: Callable[[ir.Node], Iterable[ir.Node]]
) -> set[ir.Node]:
    """Return `starts` and every node reachable from them by repeatedly applying `neighbours`."""
    visited: set[ir.Node] = set()
    pending = list(starts)
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending.extend(neighbours(node))
    return visited


def redirect_uses(uses: Iterable[Use], value: ir.Value) -> None:
    """Make each of `uses` read `value`."""
    for node, index in uses:
        node.replace_input_with(index, value)


def replace_graph_output(graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
    """If `old` is an output of `graph`, replace it by `new`, under the same name."""
    for index, output in enumerate(graph.outputs):
        if output is old:
            new.type = ir.TensorType(ir.DataType.FLOAT)
            new.shape = old.shape
            name = old.name
            old.name = f"{name}_inner"
            new.name = name
            graph.outputs[index] = new


def read_model(path: Path) -> onnx.ModelProto:
    """Load the ONNX file at `path`, with any external weights. Raise EdgekitError if it is missing or invalid."""
    if not path.is_file():
        raise EdgekitError(f"There is no ONNX file at {path}.", "Check the path.")
    remedy = "Export or copy it again, with its weights file if it has one."
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # protobuf, the checker and the file system raise different types.
        raise EdgekitError(f"{path} is damaged or is not an ONNX file: {error}", remedy) from error
    if not model.graph.node:
        raise EdgekitError(f"{path} holds no graph.", remedy)
    # Old exporters list the weights among the inputs.
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in initializer_names]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_value <= 0 and not dim.dim_param:
                dim.dim_param = f"{value.name}_{axis}"
    return model


def get_input_specs(content: bytes) -> dict[str, TensorSpec]:
    """Return the dtype and shape of each input of the serialised model `content`, by name."""
    types = {value.name: value.type.tensor_type for value in onnx.load_from_string(content).graph.input}
    return {
        name: TensorSpec(
            onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type).name,
            tuple(dim.dim_param or dim.dim_value for dim in tensor_type.shape.dim),
        )
        for name, tensor_type in types.items()
    }
