"""Rewrite other toolkits' deformable nodes as edgekit's."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from edgekit.plugins.nodes import (
    DOMAIN,
    annotate_node_errors,
    get_attributes,
    get_inputs,
    get_shape,
    is_deformable,
    iterate_checked_nodes,
    make_node,
    remove_unused_domains,
    replace_node,
)
from edgekit.plugins.operators import (
    DeformConv,
    Operator,
    create_mmcv_pool,
    from_torchvision,
    to_pair,
    to_symmetric_pads,
)

ParsedNode = tuple[Operator, list[Any]]


def normalize_deformable(model: ir.Model) -> int:
    """Convert the deformable nodes of `model` to the canonical form, in place, and return the number converted.

    It supports ONNX's `DeformConv` and the nodes of mmcv, mmdeploy (including its OpenVINO node), torchvision and
    TensorRT's stock plugin, at any opset. Invalid shapes or attributes raise a ValueError that names the node.
    """
    functions = list(model.functions.values())
    if any(
        _find_reader(node) or is_deformable(node) for function in functions for node in function.all_nodes()
    ):
        InlinePass()(model)
        remove_unused_domains(model, {function.domain for function in functions})
    foreign = [(node, read) for node in model.graph.all_nodes() if (read := _find_reader(node))]
    if foreign:
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
        model.opset_imports[DOMAIN] = 1
    for node, read in foreign:
        with annotate_node_errors(node):
            try:
                op, inputs = read(node, get_attributes(node))
            except KeyError as error:
                raise ValueError(f"expected attribute {error}, got {sorted(node.attributes)}") from error
        canonical = make_node(op, inputs, node.name)
        replace_node(node, [canonical], canonical.outputs[0])
    remove_unused_domains(model, {node.domain for node, _ in foreign})
    list(iterate_checked_nodes(model))
    return len(foreign)


def _find_reader(node: ir.Node) -> Callable[[ir.Node, dict[str, Any]], ParsedNode] | None:
    # TensorRT finds a plugin by its op type alone, so exporters put it in any domain.
    if node.op_type == "ModulatedDeformConv2d":
        return _read_tensorrt
    return _READERS.get((node.domain, node.op_type))


def _read_onnx(node: ir.Node, attributes: dict[str, Any]) -> ParsedNode:
    inputs = get_inputs(node, 5)
    settings = {"kernel_shape": attributes.get("kernel_shape") or _get_kernel_shape(inputs[1]), **attributes}
    fields = {name: settings[name] for name in DeformConv.__dataclass_fields__ if name in settings}
    arguments: dict[str, Any] = {name: v if isinstance(v, int) else tuple(v) for name, v in fields.items()}
    return DeformConv(**arguments), inputs


def _read_mmcv(node: ir.Node, attributes: dict[str, Any]) -> ParsedNode:
    if "Modulated" in node.op_type:
        input, offset, mask, weight, bias = get_inputs(node, 5)
    else:
        input, offset, weight = get_inputs(node, 3)
        bias = mask = None
    padding = attributes["padding"]
    # mmdeploy writes four values in the order top, bottom, left, right.
    pads = (
        tuple(padding[index] for index in (0, 2, 1, 3)) if len(padding) == 4 else to_symmetric_pads(padding)
    )
    geometry = (
        _get_kernel_shape(weight),
        to_pair(attributes["stride"]),
        pads,
        to_pair(attributes["dilation"]),
    )
    op = DeformConv(*geometry, attributes["groups"], attributes["deform_groups"])
    return op, [input, weight, offset, _get_optional_input(bias), mask]


def _read_openvino(node: ir.Node, attributes: dict[str, Any]) -> ParsedNode:
    names = {
        "stride": "strides",
        "padding": "pads",
        "dilation": "dilations",
        "deform_groups": "deformable_groups",
    }
    return _read_mmcv(node, attributes | {mmcv: attributes[openvino] for mmcv, openvino in names.items()})


def _read_tensorrt(node: ir.Node, attributes: dict[str, Any]) -> ParsedNode:
    return _read_mmcv(
        node, attributes | {"groups": attributes["group"], "deform_groups": attributes["deformable_group"]}
    )


def _read_torchvision(node: ir.Node, _: dict[str, Any]) -> ParsedNode:
    input, weight, offset, mask, bias, *settings = get_inputs(node, 14)
    constants: list[Any] = [value and ir.convenience.get_const_tensor(value) for value in settings]
    if any(constant is None for constant in constants):
        raise ValueError("expected nine constants after the five tensors, got a missing or computed one")
    op, masked = from_torchvision(
        _get_kernel_shape(weight), [int(value.numpy().item()) for value in constants]
    )
    return op, [input, weight, offset, bias, mask if masked else None]


def _read_mmcv_pool(node: ir.Node, attributes: dict[str, Any]) -> ParsedNode:
    input, rois, offset = get_inputs(node, 3)
    size = attributes["pooled_height"], attributes["pooled_width"]
    op = create_mmcv_pool(
        size, attributes["spatial_scale"], int(attributes["sampling_ratio"]), attributes["gamma"]
    )
    return op, [input, rois, _get_optional_input(offset)]


def _get_kernel_shape(weight: ir.Value | None) -> tuple[int, ...]:
    shape = get_shape(weight) if weight else ()
    if len(shape) != 4 or None in shape[2:]:
        raise ValueError(f"weight: expected a known shape [O, C / groups, kH, kW], got {list(shape)}")
    return shape[2:]


def _get_optional_input(value: ir.Value | None) -> ir.Value | None:
    """Return `value`, or None if it is the empty vector that mmcv passes for an absent input."""
    return None if value is None or get_shape(value) == (0,) else value


_READERS = {
    ("", "DeformConv"): _read_onnx,
    ("mmcv", "MMCVDeformConv2d"): _read_mmcv,
    ("mmcv", "MMCVModulatedDeformConv2d"): _read_mmcv,
    ("mmcv", "MMCVDeformRoIPool"): _read_mmcv_pool,
    ("mmdeploy", "MMCVDeformConv2d"): _read_mmcv,
    ("mmdeploy", "MMCVModulatedDeformConv2d"): _read_mmcv,
    ("mmdeploy", "MMCVDeformRoIPool"): _read_mmcv_pool,
    ("org.openvinotoolkit", "DeformableConv2D"): _read_openvino,
    ("torchvision", "deform_conv2d"): _read_torchvision,
}
