"""Tracing of a PyTorch module to a simplified opset-17 graph."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from edgekit.arrays import Feeds
from edgekit.export.family import GraphSpec
from edgekit.graphs.editing import OPSET, parse_model, serialise_model
from edgekit.graphs.marks import mark_node
from edgekit.plugins.lowering import lower_deformable

_BOUNDARY_DOMAIN = "edgekit_tracing"


def to_onnx(spec: GraphSpec, example: Feeds, dynamic: Mapping[str, Mapping[int, str]]) -> bytes:
    """Return torch's serialised ONNX export of `spec`, traced on the inputs `example`.

    `dynamic` maps an input or output name to its dynamic axes, as in {"image": {0: "batch"}}.
    """
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # dynamo=True does not give valid opset-17 graphs for every model; see docs/development.md.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            spec.module.eval(),
            spec.get_arguments(example),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            input_names=spec.inputs,
            output_names=spec.outputs,
            dynamic_axes=dynamic,
        )
    return buffer.getvalue()


def trace_graph(spec: GraphSpec, example: Feeds) -> bytes:
    """Return `spec`, traced on the inputs `example`, as a serialised graph with a dynamic batch axis.

    The nodes that may run in low precision are marked, and deformable operators are lowered.
    """
    with warnings.catch_warnings(), _insert_precision_boundaries(spec):
        # Instance norm's shape checks cause tracer warnings. The result is validated with probes.
        warnings.simplefilter("ignore")
        traced = to_onnx(spec, example, {name: {0: "batch"} for name in (*spec.inputs, *spec.outputs)})
    model = ir.from_proto(onnx.load_from_string(traced))
    assert model.opset_imports[""] == OPSET
    _mark_low_precision_nodes(model)
    model = parse_model(ir.to_proto(model).SerializeToString())
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    lower_deformable(model)
    return serialise_model(model)


class _PrecisionBoundary(torch.autograd.Function):
    """An identity node that records in the trace whether the following nodes may run in low precision."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, low_precision: bool) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def symbolic(graph: Any, x: Any, low_precision: bool) -> Any:
        return graph.op(f"{_BOUNDARY_DOMAIN}::Border", x, low_precision_i=int(low_precision)).setType(
            x.type()
        )


@contextmanager
def _insert_precision_boundaries(spec: GraphSpec) -> Iterator[None]:
    def insert_boundary(low_precision: bool, module: nn.Module, *arguments_and_result: Any) -> Any:
        values = arguments_and_result[-1]
        if isinstance(values, Tensor):
            return _PrecisionBoundary.apply(values, low_precision)
        return _PrecisionBoundary.apply(values[0], low_precision), *values[1:]

    with ExitStack() as hooks:
        for modules, is_low_precision in ((spec.low_precision, True), (spec.keep_fp32, False)):
            for module in modules:
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(insert_boundary, is_low_precision))
                )
                hooks.enter_context(
                    module.register_forward_hook(partial(insert_boundary, not is_low_precision))
                )
        yield


def _mark_low_precision_nodes(model: ir.Model) -> None:
    """Mark the nodes between boundaries. This relies on the exporter keeping the nodes in execution order."""
    low_precision = False
    for node in model.graph:
        if node.domain == _BOUNDARY_DOMAIN:
            low_precision = bool(node.attributes.pop("low_precision").value)
            node.domain = ""
            node.op_type = "Identity"
        else:
            mark_node(node, low_precision)
    model.opset_imports.pop(_BOUNDARY_DOMAIN, None)
