"""Selection of the nodes of an imported graph that may run in FP16 or INT8."""

import onnx_ir as ir

from edgekit.graphs.editing import find_reachable_nodes
from edgekit.graphs.marks import mark_node
from edgekit.plugins.nodes import requires_fp32

# Operators that support FP16, and do not overflow it by squaring or exponentiation.
_LOW_PRECISION_OPS = frozenset(
    "Add AveragePool BatchNormalization Clip Concat Conv ConvTranspose DepthToSpace EdgekitDeformColumns Erf "  # noqa: SIM905
    "Flatten GlobalAveragePool HardSigmoid HardSwish Identity InstanceNormalization LeakyRelu MaxPool Mul Pad PRelu "
    "Relu Reshape Resize Sigmoid Slice SpaceToDepth Split Squeeze Tanh Transpose Unsqueeze".split()
)
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_PRODUCTS = ("MatMul", "Gemm")
# A matrix with a smaller side is a fixed transform, such as one of boxes, and too small to gain from low
# precision.
_MIN_LINEAR_WIDTH = 8
# Operators allowed between attention's two matrix products and its softmax: scaling, masking and reshaping.
_SOFTMAX_ADJACENT_OPS = ("Add", "Div", "Identity", "Mul", "Reshape", "Softmax", "Transpose", "Where")


def mark_backbone(graph: ir.Graph) -> None:
    """Mark the convolutions and linear layers of `graph`, and the nodes between them, for low precision.

    These stay FP32: decoding after the last layers, correlation, softmax and its mask, the statistics of a
    normalisation, and the arithmetic of sampling positions.
    """
    layers = {node for node in graph if node.op_type in _CONVOLUTIONS or is_linear(node)}
    between = find_reachable_nodes(layers, ir.Node.predecessors) & find_reachable_nodes(
        layers, ir.Node.successors
    )
    attention, logits = _find_attention_nodes(graph)
    fp32_nodes = (find_sampling_position_nodes(graph) - layers) | _find_variance_nodes(graph) | logits
    for node in graph:
        eligible = (
            node.op_type in _LOW_PRECISION_OPS
            or node in layers
            or node in attention
            or _is_constant_division(node)
        )
        typed = all(output.dtype is not None for output in node.outputs)
        mark_node(
            node,
            eligible and typed and node in between and node not in fp32_nodes and not requires_fp32(node),
        )


def is_linear(node: ir.Node) -> bool:
    """Return True if `node` is a fully connected layer: a product with a constant matrix."""
    weight = node.inputs[1] if node.op_type in _PRODUCTS else None
    if weight is None or weight.const_value is None or weight.dtype != ir.DataType.FLOAT:
        return False
    shape = weight.const_value.shape.numpy()
    return len(shape) == 2 and min(shape) >= _MIN_LINEAR_WIDTH


def find_sampling_position_nodes(graph: ir.Graph, *stop_op_types: str) -> set[ir.Node]:
    """Return the nodes of `graph` that compute sampling positions, for GridSample or deformable pooling.

    The search runs backwards, up to and including the nearest layers and nodes with a type in `stop_op_types`.
    """
    grids = [grid.producer() for node in graph if node.op_type == "GridSample" and (grid := node.inputs[1])]
    # Deformable pooling takes its positions as rows of (image, x1, y1, x2, y2).
    pooled = (value for node in graph if requires_fp32(node) for value in node.inputs if value)
    grids += [value.producer() for value in pooled if value.shape is not None and value.shape[1:] == (5,)]
    # Stop at Shape: positions that use only a tensor's size do not depend on its values.
    boundary_types = (*_CONVOLUTIONS, "Shape", *stop_op_types)
    return find_reachable_nodes(
        filter(None, grids),
        lambda node: () if node.op_type in boundary_types or is_linear(node) else node.predecessors(),
    )


def _is_constant_division(node: ir.Node) -> bool:
    return node.op_type == "Div" and node.inputs[1] is not None and node.inputs[1].const_value is not None


def _find_attention_nodes(graph: ir.Graph) -> tuple[set[ir.Node], set[ir.Node]]:
    """Return the matrix products on both sides of each softmax, and the nodes that compute its masked logits."""
    softmaxes = [node for node in graph if node.op_type == "Softmax"]
    before = find_reachable_nodes(
        softmaxes, lambda node: node.predecessors() if node.op_type in _SOFTMAX_ADJACENT_OPS else ()
    )
    after = find_reachable_nodes(
        softmaxes, lambda node: node.successors() if node.op_type in _SOFTMAX_ADJACENT_OPS else ()
    )
    products = {
        node
        for node in before | after
        if node.op_type == "MatMul" and all(value and value.const_value is None for value in node.inputs)
    }
    return products, {node for node in before if node.op_type in _SOFTMAX_ADJACENT_OPS}


def _find_variance_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes from each square to the root of its mean. In FP16, squares overflow and epsilon
    underflows.
    """

    def get_predecessors(node: ir.Node) -> list[ir.Node]:
        is_square = node.op_type == "Pow" or (node.op_type == "Mul" and node.inputs[0] is node.inputs[1])
        if is_square or node.op_type in (*_CONVOLUTIONS, *_PRODUCTS, "Shape"):
            return []
        return [
            source for source in node.predecessors() if source.op_type not in (*_CONVOLUTIONS, *_PRODUCTS)
        ]

    return find_reachable_nodes((node for node in graph if node.op_type == "Sqrt"), get_predecessors)
