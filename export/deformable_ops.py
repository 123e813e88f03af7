"""The deformable operators in plain PyTorch, with gradients. Each exports as one `edgekit::` node."""

import json
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgekit.graphs.editing import OPSET
from edgekit.plugins.nodes import DOMAIN, OPERATORS
from edgekit.plugins.operators import (
    MIN_AUTHORS_ROI_SIZE,
    SAMPLE_COUNT_MARGIN,
    Border,
    DeformConv,
    DeformPool,
    Operator,
    Shape,
    from_attributes,
    from_torchvision,
    to_attributes,
)


def apply_operator(op: Operator, *inputs: Tensor | None) -> Tensor:
    """Run `op` on `inputs`, in the order that its class documents, with None for an omitted one."""
    if torch.onnx.is_in_onnx_export():
        return _run_custom_op(type(op).__name__, json.dumps(to_attributes(op)), *inputs)
    return _compute_operator(op, *inputs)


def register_torchvision_symbolic() -> None:
    """Make `torchvision.ops.deform_conv2d`, and so its layer, export as the same node."""
    torch.onnx.register_custom_op_symbolic("torchvision::deform_conv2d", _export_torchvision_op, OPSET)


@torch.library.custom_op("edgekit::deformable", mutates_args=())
def _run_custom_op(
    kind: str,
    attributes: str,
    input: Tensor,
    second: Tensor,
    third: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Compute the operator as one custom op, which the tracer records as a single node."""
    op = _decode_operator(kind, attributes)
    return _compute_operator(op, *(input, second, third, bias, mask)[: len(op.RANKS)])


def _decode_operator(kind: str, attributes: str) -> Operator:
    return from_attributes(OPERATORS[kind], json.loads(attributes))


def _export_custom_op(graph: Any, kind: Any, attributes: Any, *inputs: Any) -> Any:
    return _add_node(
        graph, _decode_operator(kind.node().s("value"), attributes.node().s("value")), list(inputs)
    )


torch.onnx.register_custom_op_symbolic("edgekit::deformable", _export_custom_op, OPSET)


def _export_torchvision_op(graph: Any, *arguments: Any) -> Any:
    input, weight, offset, mask, bias, *settings = arguments
    numbers = [int(value.node().t("value")) for value in settings]
    op, masked = from_torchvision(_get_graph_shape(weight, 4)[2:], numbers)
    inputs = [input, weight, offset, bias]
    return _add_node(graph, op, [*inputs, mask] if masked else inputs)


def _add_node(graph: Any, op: Operator, inputs: list[Any]) -> Any:
    while inputs[-1].node().mustBeNone():
        inputs.pop()
    attributes = {
        f"{name}_{'f' if isinstance(v, float) else 'i'}": v for name, v in to_attributes(op).items()
    }
    output = graph.op(f"{DOMAIN}::{type(op).__name__}", *inputs, **attributes)
    # Later layers, adaptive pooling among them, need the static part of the shape.
    shapes: list[Any] = [_get_graph_shape(value, rank) for value, rank in zip(inputs, op.RANKS, strict=False)]
    return output.setType(inputs[0].type().with_sizes(op.get_output_shape(*shapes)))


def _get_graph_shape(value: Any, rank: int) -> Shape:
    sizes = None if value.node().mustBeNone() else value.type().varyingSizes()
    return tuple(sizes or [None] * rank)


def _compute_operator(op: Operator, *inputs: Any) -> Tensor:
    shapes: list[Any] = [None if tensor is None else tuple(tensor.shape) for tensor in inputs]
    shape = op.get_output_shape(*shapes)
    return (
        _compute_convolution(op, *inputs)
        if isinstance(op, DeformConv)
        else _compute_pooling(op, shape[1], *inputs)
    )


def _compute_convolution(
    op: DeformConv,
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    batch, channels, *size = input.shape
    outputs = offset.shape[2:]
    sources = batch * op.offset_group
    per_group = channels // op.offset_group
    shifts = _promote_to_float32(offset).reshape(sources, *op.kernel_shape, 2, *outputs)
    positions = []
    for axis in (0, 1):
        taps = (
            _create_axis_range(1 + axis, op.kernel_shape[axis], 5, shifts) * op.dilations[axis]
            - op.pads[axis]
        )
        pixels = _create_axis_range(3 + axis, outputs[axis], 5, shifts) * op.strides[axis]
        positions.append(taps + pixels + shifts[:, :, :, axis])
    gain = shifts.new_ones(()) if mask is None else mask.reshape(positions[0].shape)
    map_index = torch.arange(sources, device=input.device).reshape(-1, 1, 1, 1, 1)
    samples = _sample_bilinear(
        input.reshape(sources, per_group, 1, *size), map_index, positions, gain, op.border, summed_axes=0
    )
    columns = samples.movedim(-1, 1).reshape(batch, channels * op.taps, *outputs)
    return functional.conv2d(columns, weight.flatten(1)[:, :, None, None], bias, groups=op.group)


def _compute_pooling(
    op: DeformPool, outputs: int, input: Tensor, rois: Tensor, offset: Tensor | None = None
) -> Tensor:
    """Compute the pooling. Tensors broadcast to [RoI, class, bin row, bin column, sample row, sample column]."""
    images, _, *size = input.shape
    boxes = _promote_to_float32(rois.detach()).reshape(-1, 5, 1, 1, 1, 1, 1)
    if offset is None:
        offset = boxes.new_zeros(len(boxes), 2, 1, 1)
    count, offset_channels, *parts = offset.shape
    classes = offset_channels // 2
    shifts = offset[:, :, op.get_cell_indices(0, parts[0])][:, :, :, op.get_cell_indices(1, parts[1])]
    shifts = _promote_to_float32(shifts).reshape(count, classes, 2, *op.output_size, 1, 1)
    (y, y_gain), (x, x_gain) = (_compute_bin_samples(op, axis, boxes, shifts, size[axis]) for axis in (0, 1))

    is_valid_image = (boxes[:, 0] >= 0) & (boxes[:, 0] < images)
    maps = torch.as_tensor(op.get_bin_maps(classes), device=input.device)[..., None, None]
    map_index = boxes[:, 0].where(is_valid_image, 0).long() * classes * op.group_size**2 + maps
    by_class = input.reshape(images * classes, outputs // classes, op.group_size**2, *size)
    means = _sample_bilinear(
        by_class, map_index, [y, x], y_gain * x_gain * is_valid_image, op.border, summed_axes=2
    )
    return means.movedim(-1, 2).reshape(count, outputs, *op.output_size)


def _compute_bin_samples(
    op: DeformPool, axis: int, boxes: Tensor, shifts: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """Return the sample positions along `axis`, and each sample's weight in the mean of its bin."""
    low, high = boxes[:, 2 - axis], boxes[:, 4 - axis]
    if op.authors_form:
        low, high = _round_half_away(low), _round_half_away(high) + 1
    start = low * op.spatial_scale - 0.5
    extent = high * op.spatial_scale - 0.5 - start
    if op.authors_form:
        extent = extent.clamp(min=float(MIN_AUTHORS_ROI_SIZE))
    pitch = extent / op.output_size[axis]
    start = start + shifts[:, :, 1 - axis] * op.offset_scale * extent
    start = start + _create_axis_range(2 + axis, op.output_size[axis], 6, boxes) * pitch

    total = torch.full_like(pitch, op.samples) if op.samples else pitch.ceil().nan_to_num(0, 0, 0)
    step = pitch / total.clamp(min=1)
    max_samples = op.samples or max(1, int(total.max()) if len(total) else 0)
    samples = _create_axis_range(
        4 + axis, op.samples or min(max_samples, 2 * size + SAMPLE_COUNT_MARGIN), 6, boxes
    )
    if not op.samples:
        before = (float(op.border.start) - start.detach()) / step.clamp(min=0.5)
        samples = samples + (before.floor() - 1).clamp(min=0)
    position = start + (samples + op.phase) * step
    if op.authors_form:
        total = _is_inside(position, size, op.border).sum(4 + axis, keepdim=True)
        return position, 1 / total.clamp(min=1).to(position.dtype)
    return position, (samples < total) / total.clamp(min=1)


def _sample_bilinear(
    maps: Tensor, map_index: Tensor, positions: list[Tensor], gain: Tensor, border: Border, summed_axes: int
) -> Tensor:
    """Return bilinear samples with channels last, summed over the last `summed_axes` axes of `positions`.

    `maps` is [A, channel, B, H, W], and `map_index` is a flat index into A x B. Unlike `grid_sample`, this reads
    a different map for each sample and has exact gradients at integer positions, where training starts.
    """
    _, channels, _, height, width = maps.shape
    rows, columns = (
        _compute_neighbours(positions[0], height, border),
        _compute_neighbours(positions[1], width, border),
    )
    indices = torch.stack([(map_index * height + y) * width + x for y, _ in rows for x, _ in columns], -1)
    weights = torch.stack([gain * y * x for _, y in rows for _, x in columns], -1).expand_as(indices)
    table = _promote_to_float32(maps).movedim(1, -1).reshape(-1, channels)
    bags, bag_weights = (tensor.flatten(-1 - summed_axes).flatten(0, -2) for tensor in (indices, weights))
    samples = functional.embedding_bag(
        bags, table, per_sample_weights=bag_weights.to(table.dtype), mode="sum"
    )
    return samples.reshape(*indices.shape[: -1 - summed_axes], channels).to(maps.dtype)


def _compute_neighbours(position: Tensor, size: int, border: Border) -> list[tuple[Tensor, Tensor]]:
    inside = _is_inside(position, size, border)
    position = position.where(inside, 0)
    if border.clamps:
        position = position.clamp(0, size - 1)
    low = position.detach().floor()
    sides = ((low, 1 - (position - low)), (low + 1, position - low))
    return [
        (index.clamp(0, size - 1).long(), weight * (inside & (index >= 0) & (index < size)))
        for index, weight in sides
    ]


def _is_inside(position: Tensor, size: int, border: Border) -> Tensor:
    end = size + float(border.end)
    return (position >= float(border.start)) & (position <= end if border.closed else position < end)


def _round_half_away(value: Tensor) -> Tensor:
    return value.trunc() + value.sign() * (value.frac().abs() >= 0.5)


def _create_axis_range(axis: int, count: int, rank: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device).reshape(-1, *[1] * (rank - 1 - axis))


def _promote_to_float32(tensor: Tensor) -> Tensor:
    """Promote `tensor` to at least float32, which coordinates need under mixed precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
