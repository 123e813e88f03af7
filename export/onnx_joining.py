"""Merging a tracker's ONNX files into one network, and splitting that into `init` and `step` graphs."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx import compose
from onnx_ir.passes import common as passes

from edgekit.errors import EdgekitError
from edgekit.graphs.editing import find_reachable_nodes, parse_model, serialise_model
from edgekit.graphs.opset import lower_opset, raise_opset, require_float32
from edgekit.records import Record


class GraphNames(Record, frozen=True):
    """The names of the head's inputs and outputs. The head is the file with both a template and a search input."""

    template: str
    search: str
    score: str
    box: str
    offset: str | None = None

    @property
    def outputs(self) -> dict[str, str]:
        names = {"score": self.score, "box": self.box, "offset": self.offset}
        return {role: name for role, name in names.items() if name}


def join_graphs(files: Sequence[onnx.ModelProto], names: GraphNames, sizes: tuple[int, int]) -> ir.Model:
    """Merge `files` into one opset-17 graph from the template and search images to the maps in `names.outputs`.

    `sizes` is the side length of the template and of the search image, in pixels. If the head takes features,
    the first backbone in `files` encodes the template, and the last encodes the search image.
    """
    heads = [model for model in files if len(model.graph.input) == 2]
    encoders = [model for model in files if len(model.graph.input) == 1]
    if len(heads) != 1 or len(encoders) != len(files) - 1 or len(encoders) > 2:
        counts = ", ".join(str(len(model.graph.input)) for model in files)
        raise EdgekitError(
            f"A tracker is one file with two inputs and up to two backbones with one input each, "
            f"but the input counts of these files are {counts}.",
            "Give each of the tracker's ONNX files with its own --weights.",
        )
    _require_names(heads[0], names)
    joined = compose.add_prefix(_convert_to_opset_17(heads[0]), "head/")
    image_input_names = []
    for role, name, size in zip(("template", "search"), (names.template, names.search), sizes, strict=True):
        graph_input = _find_value(joined.graph.input, f"head/{name}")
        if not _is_image(graph_input):
            if not encoders:
                raise EdgekitError(
                    f"The input `{name}` takes features, not an image, and no file computes them.",
                    "Give the backbone's ONNX file with another --weights.",
                )
            encoder = compose.add_prefix(
                _convert_to_opset_17(encoders[0 if role == "template" else -1]), f"{role}/"
            )
            graph_input = encoder.graph.input[0]
            _set_input_size(encoder, graph_input, size, must_match=False)
            _require_same_shape(encoder, _find_value(joined.graph.input, f"head/{name}"), role, size)
            joined = compose.merge_models(encoder, joined, [(encoder.graph.output[0].name, f"head/{name}")])
        else:
            _set_input_size(joined, graph_input, size, must_match=True)
        image_input_names.append(graph_input.name)
    model = ir.from_proto(onnx.shape_inference.infer_shapes(joined, data_prop=True))
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.inputs[:] = [values[name] for name in image_input_names]
    model.graph.outputs[:] = [values[f"head/{name}"] for name in names.outputs.values()]
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    return model


def split_graph(content: bytes) -> dict[str, bytes]:
    """Split the serialised model `content` into serialised `init` and `step` graphs.

    `init` has the nodes that depend only on `exemplar`, so that `step` does not recompute them in every
    frame.
    """
    init, step = parse_model(content), parse_model(content)
    state = _find_template_tensors(init.graph)
    for index, value in enumerate(state):
        value.name = f"template_{index}"
    init.graph.inputs[:] = init.graph.inputs[:1]
    init.graph.outputs[:] = state
    state_inputs = []
    for index, value in enumerate(_find_template_tensors(step.graph)):
        state_inputs.append(ir.Value(name=f"template_{index}", type=value.type, shape=value.shape))
        value.replace_all_uses_with(state_inputs[-1])
    step.graph.inputs[:] = [*step.graph.inputs[1:], *state_inputs]
    return {"init": serialise_model(init), "step": serialise_model(step)}


def _find_template_tensors(graph: ir.Graph) -> list[ir.Value]:
    """Return the last float tensors that have a batch axis and depend only on the first input of `graph`."""
    exemplar, *other_inputs = graph.inputs
    per_frame_nodes = find_reachable_nodes(
        (node for value in other_inputs for node in value.consumers()), ir.Node.successors
    )
    init_nodes = find_reachable_nodes(exemplar.consumers(), ir.Node.successors) - per_frame_nodes
    while True:
        boundary_values = [
            value
            for node in graph
            if node in init_nodes
            for value in node.outputs
            if any(consumer not in init_nodes for consumer in value.consumers())
        ]
        unsupported_nodes = {value.producer() for value in boundary_values if not _can_be_state(value)}
        if not unsupported_nodes:
            return boundary_values
        init_nodes -= find_reachable_nodes(filter(None, unsupported_nodes), ir.Node.successors)


def _can_be_state(value: ir.Value) -> bool:
    shape = value.shape
    return value.dtype == ir.DataType.FLOAT and shape is not None and shape.is_static() and shape[:1] == (1,)


def _convert_to_opset_17(proto: onnx.ModelProto) -> onnx.ModelProto:
    model = ir.from_proto(onnx.load_from_string(proto.SerializeToString()))
    passes.InlinePass()(model)
    model = raise_opset(model)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    lower_opset(model)
    require_float32(model.graph)
    passes.NameFixPass()(model)
    passes.TopologicalSortPass()(model)
    converted = ir.to_proto(model)
    del converted.metadata_props[:]
    for value in converted.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = 1
    return converted


def _require_names(head: onnx.ModelProto, names: GraphNames) -> None:
    inputs = [value.name for value in head.graph.input]
    outputs = [value.name for value in head.graph.output]
    if {names.template, names.search} != set(inputs) or not set(names.outputs.values()) <= set(outputs):
        raise EdgekitError(
            f"The head takes {', '.join(inputs)} and gives {', '.join(outputs)}, but the expected names are "
            f"{names.template}, {names.search} and {', '.join(names.outputs.values())}.",
            "Check that these files are this model's, or state their names under [graph] in --settings.",
        )


def _set_input_size(model: onnx.ModelProto, image: onnx.ValueInfoProto, size: int, must_match: bool) -> None:
    """Set the height and width of the input `image` to `size`. If `must_match`, a declared size has to equal it.

    A backbone that declares the search size may also be used for the template, so its size need not match.
    """
    declared = _get_shape(image)
    if not _is_image(image) or (must_match and any(side not in (0, size) for side in declared[2:])):
        raise EdgekitError(
            f"The input `{image.name.partition('/')[2]}` has shape {declared}, not [1, 3, {size}, {size}].",
            "Check `template_size` and `search_size` under [tracker], and the names under [graph].",
        )
    for dim in image.type.tensor_type.shape.dim[2:]:
        dim.dim_value = size
    del model.graph.value_info[:]
    for output in model.graph.output:
        for dim in output.type.tensor_type.shape.dim:
            dim.Clear()


def _require_same_shape(
    encoder: onnx.ModelProto, graph_input: onnx.ValueInfoProto, role: str, size: int
) -> None:
    actual = _get_shape(onnx.shape_inference.infer_shapes(encoder, data_prop=True).graph.output[0])
    expected = _get_shape(graph_input)
    if len(actual) != len(expected) or any(a and b and a != b for a, b in zip(actual, expected, strict=True)):
        raise EdgekitError(
            f"For a {role} of {size} pixels the backbone gives {actual}, but the head takes {expected}.",
            "Check that the files belong together, and the sizes under [tracker].",
        )


def _find_value(values: Sequence[onnx.ValueInfoProto], name: str) -> onnx.ValueInfoProto:
    return next(value for value in values if value.name == name)


def _is_image(value: onnx.ValueInfoProto) -> bool:
    shape = _get_shape(value)
    return len(shape) == 4 and shape[1] == 3


def _get_shape(value: onnx.ValueInfoProto) -> list[int]:
    """Return the shape of `value`, with 0 for an unknown dimension."""
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim]
