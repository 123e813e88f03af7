"""Construction of ONNX nodes: individually with `add_node`, or from arithmetic expressions with a `NodeBuilder`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from edgekit.plugins.nodes import FP32_MARK, FP32_SCOPE, get_shape

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def add_node(
    graph: ir.Graph | list[ir.Node],
    op_type: str,
    name: str,
    inputs: Sequence[ir.Value | None],
    attributes: Mapping[str, Any] | None = None,
    domain: str = "",
) -> ir.Value:
    """Append an `op_type` node called `name` to `graph`, and return its only output.

    `inputs` has None for an omitted input. An empty `domain` is ONNX's. The caller must sort the graph
    afterwards.
    """
    node = ir.node(op_type, inputs, attributes, domain=domain, name=name)
    node.outputs[0].name = f"{name}_output"
    graph.append(node)
    return node.outputs[0]


def add_constant(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    """Add `array` to `graph` as an initializer, and return it. `name` gets underscores appended until it is
    unique.
    """
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(array, name=name)
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


@dataclass
class NodeBuilder:
    """Collects the `nodes` that replace one node. Their names start with `name`."""

    name: str
    nodes: list[ir.Node] = field(default_factory=list)
    scope: str = "/"
    node_counter: Iterator[int] = field(default_factory=count)

    @classmethod
    def from_node(cls, node: ir.Node) -> "NodeBuilder":
        return cls(node.name or node.outputs[0].name or node.op_type)

    @contextmanager
    def keep_fp32(self) -> Iterator[None]:
        """Mark the nodes added inside this context as FP32 only."""
        self.scope = FP32_SCOPE
        yield
        self.scope = "/"

    def add_op(
        self, op_type: str, *inputs: Any, domain: str = "", label: str = "", **attributes: Any
    ) -> "GraphTensor":
        """Add an `op_type` node of `domain` with `attributes`, and return its output.

        Any of `inputs` that is neither a tensor nor None becomes a constant. Nodes are numbered sequentially,
        unless `label` gives a stable name that other passes can rely on.
        """
        values = [None if operand is None else self.as_tensor(operand).value for operand in inputs]
        name = f"{self.name}{self.scope}{label or f'{op_type}_{next(self.node_counter)}'}"
        output = add_node(self.nodes, op_type, name, values, attributes, domain)
        if self.scope == FP32_SCOPE:
            self.nodes[-1].doc_string = FP32_MARK
        return GraphTensor(self, output)

    def as_tensor(self, operand: Any) -> "GraphTensor":
        """Return `operand` as a tensor. Python floats become float32 constants, and integers int64."""
        if isinstance(operand, GraphTensor):
            return operand
        if isinstance(operand, ir.Value):
            return GraphTensor(self, operand)
        array = np.asarray(operand)
        return self.add_op(
            "Constant", value=ir.tensor(array.astype(np.float32) if array.dtype == float else array)
        )

    def get_sizes(self, value: ir.Value, *axes: int) -> list[Any]:
        """Return the sizes of `axes` of `value`: an int if static, and otherwise a one-element tensor."""
        shape = get_shape(value)
        return [shape[axis] or self.add_op("Shape", value).gather([axis], axis=0) for axis in axes]

    def as_float(self, operand: Any) -> Any:
        """Return `operand`, a size or a tensor, as float32."""
        if isinstance(operand, int):
            return float(operand)
        tensor = self.as_tensor(operand)
        return tensor if tensor.value.dtype == FLOAT else tensor.cast(FLOAT)

    def create_range(self, size: Any) -> "GraphTensor":
        """Return the float32 tensor [0, 1, ..., `size` - 1]."""
        if isinstance(size, int):
            return self.as_tensor(np.arange(size, dtype=np.float32))
        return self.add_op("Range", 0, self.add_op("Squeeze", size, [0]), 1).cast(FLOAT)

    def compute_sum(
        self, term_count: "GraphTensor", term: Callable[["GraphTensor"], "GraphTensor"]
    ) -> "GraphTensor":
        """Return `term(0) + ... + term(term_count - 1)`, computed by a Loop. `term_count` must be at least 1."""
        first = term(self.as_tensor(0))
        prefix = f"{self.name}{self.scope}loop_{next(self.node_counter)}"
        iteration = ir.val(f"{prefix}_iteration", INT64, [])
        condition = ir.val(f"{prefix}_condition", ir.DataType.BOOL, [])
        total = ir.val(f"{prefix}_sum", FLOAT)
        outer_nodes = self.nodes
        self.nodes = []
        outputs = [
            self.add_op("Identity", condition).value,
            (term(self.as_tensor(iteration) + 1) + total).value,
        ]
        outputs[0].type, outputs[1].type = condition.type, total.type
        body = ir.Graph([iteration, condition, total], outputs, nodes=self.nodes, name=prefix)
        self.nodes = outer_nodes
        return self.add_op("Loop", term_count - 1, True, first, body=body)


def _create_binary_operator(op_type: str, swapped: bool = False) -> Any:
    def apply_operator(self: "GraphTensor", other: Any) -> "GraphTensor":
        return self.builder.add_op(op_type, *((other, self) if swapped else (self, other)))

    return apply_operator


@dataclass(frozen=True, eq=False)
class GraphTensor:
    """A graph `value` whose operators and methods add nodes to `builder`."""

    builder: NodeBuilder
    value: ir.Value

    # Makes NumPy defer `array + tensor` to `__radd__`.
    __array_ufunc__ = None

    __add__, __radd__ = _create_binary_operator("Add"), _create_binary_operator("Add", swapped=True)
    __sub__, __rsub__ = _create_binary_operator("Sub"), _create_binary_operator("Sub", swapped=True)
    __mul__, __rmul__ = _create_binary_operator("Mul"), _create_binary_operator("Mul", swapped=True)
    __truediv__, __rtruediv__ = _create_binary_operator("Div"), _create_binary_operator("Div", swapped=True)
    __floordiv__ = _create_binary_operator("Div")
    __lt__, __le__ = _create_binary_operator("Less"), _create_binary_operator("LessOrEqual")
    __gt__, __ge__ = _create_binary_operator("Greater"), _create_binary_operator("GreaterOrEqual")
    __and__ = _create_binary_operator("And")
    maximum, minimum = _create_binary_operator("Max"), _create_binary_operator("Min")

    def apply(self, op_type: str, *inputs: Any, **attributes: Any) -> "GraphTensor":
        return self.builder.add_op(op_type, self, *inputs, **attributes)

    def cast(self, dtype: ir.DataType) -> "GraphTensor":
        return self.apply("Cast", to=int(dtype))

    def gather(self, indices: Any, axis: int) -> "GraphTensor":
        return self.apply("Gather", indices, axis=axis)

    def reshape(self, *sizes: Any, label: str = "") -> "GraphTensor":
        if all(isinstance(size, int) for size in sizes):
            return self.apply("Reshape", sizes, label=label)
        parts = [[size] if isinstance(size, int) else size for size in sizes]
        return self.apply("Reshape", self.builder.add_op("Concat", *parts, axis=0), label=label)
