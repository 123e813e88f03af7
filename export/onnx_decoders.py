"""Graph nodes that decode an imported tracker's score and box maps to one proposal."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from edgekit.arrays import Array
from edgekit.errors import EdgekitError
from edgekit.plugins.builder import GraphTensor, NodeBuilder
from edgekit.sot.families.imported import ImportedSettings

# Keeps the product of a decoded width and height within the FP32 range.
_MAX_LOG_RATIO = 30.0
# Maps (left, top, right, bottom) distances to (x shift, y shift, width, height).
_DISTANCES_TO_BOX = np.array([[-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5], [1, 0, 1, 0], [0, 1, 0, 1]])


def decode_maps(
    builder: NodeBuilder,
    maps: Mapping[str, ir.Value],
    previous_size: ir.Value | None,
    settings: ImportedSettings,
) -> dict[str, tuple[GraphTensor, list[int]]]:
    """Add the decoder that `settings` selects to `builder`. Return the step graph's outputs and their shapes.

    `maps` has the head's `score`, `box` and optional `offset` outputs, each [1, channels, size, size].
    `previous_size` is the target's previous [1, (width, height)], or None for no size penalty. The `proposal`
    output is a shift from the crop centre and a size. Shifts and sizes are in crop pixels.
    """
    anchors = _compute_anchor_sizes(settings)
    map_size = _require_map_shapes(maps, settings, len(anchors))
    candidate_count = len(anchors) * map_size**2
    response = builder.as_tensor(maps["score"]).reshape(1, -1, candidate_count)
    regression = builder.as_tensor(maps["box"]).reshape(1, -1, candidate_count)
    if settings.decoder == "centre_size":
        offsets = builder.as_tensor(maps["offset"]).reshape(1, 2, candidate_count)
        regression = builder.add_op("Concat", offsets, regression, axis=1)
    boxes = _decode_boxes(builder, regression, anchors, map_size, settings)
    scores = _compute_probabilities(response, settings)

    candidate_values = {"proposal": boxes, "score": scores}
    ranking_scores = scores
    if previous_size is not None:
        candidate_values["penalty"] = _compute_penalties(
            boxes, builder.as_tensor(previous_size).reshape(1, 2, 1), settings.penalty
        )
        ranking_scores = ranking_scores * candidate_values["penalty"]
    influence = settings.window_influence
    if influence and settings.window == "blend":
        window = _create_window(np.hanning(map_size), len(anchors))
        ranking_scores = ranking_scores * (1 - influence) + influence * window
    elif influence:
        # A multiplicative window must be non-zero at the border. As in OpenCV, the score includes it.
        window = _create_window(np.hanning(map_size + 2)[1:-1], len(anchors))
        ranking_scores = ranking_scores * (1 - influence + influence * window)
        candidate_values["score"] = ranking_scores
    best_index = ranking_scores.apply("ArgMax", axis=2, keepdims=0).reshape(1)
    outputs = {
        "response": (response, [1, 2 if settings.scores == "softmax" else 1, candidate_count]),
        "regression": (regression, [1, 4, candidate_count]),
    }
    for name, values in candidate_values.items():
        sizes = [1, 4] if name == "proposal" else [1]
        outputs[name] = values.gather(best_index, axis=2).reshape(*sizes), sizes
    return outputs


def _require_map_shapes(maps: Mapping[str, ir.Value], settings: ImportedSettings, anchor_count: int) -> int:
    """Return the side length of `maps` in cells. Raise EdgekitError if their shapes do not match `settings`."""
    channels = {
        "score": anchor_count * (2 if settings.scores == "softmax" else 1),
        "box": 4 * anchor_count,
        "offset": 2,
    }
    if settings.decoder == "centre_size":
        channels["box"] = 2
    shapes = {role: list(value.shape or ()) for role, value in maps.items()}
    map_size = shapes["score"][-1] if shapes["score"] else 0
    for role, shape in shapes.items():
        if not isinstance(map_size, int) or shape != [1, channels[role], map_size, map_size]:
            raise EdgekitError(
                f"The `{role}` output has shape {shape}, but the decoder {settings.decoder!r} with "
                f"{settings.scores!r} scores reads [1, {channels[role]}, side, side].",
                "Check the output names under [graph], and `decoder` and `scores` under [tracker].",
            )
    assert isinstance(map_size, int)
    if (map_size - 1) * settings.stride > settings.search_size:
        raise EdgekitError(
            f"{map_size} cells that are {settings.stride:g} pixels apart "
            f"do not fit a search of {settings.search_size}.",
            "Check `stride` and `search_size` under [tracker].",
        )
    return map_size


def _compute_anchor_sizes(settings: ImportedSettings) -> Array:
    """Return [anchors, (width, height)], rounded down as in pysot. Anchor-free decoders have one box per cell."""
    if settings.decoder != "anchors":
        return np.ones((1, 2))
    sizes = []
    for ratio in settings.anchor_ratios:
        width = int(settings.stride / math.sqrt(ratio))
        sizes += [(width * scale, int(width * ratio) * scale) for scale in settings.anchor_scales]
    return np.array(sizes, float).reshape(-1, 2)


def _decode_boxes(
    builder: NodeBuilder, regression: GraphTensor, anchors: Array, map_size: int, settings: ImportedSettings
) -> GraphTensor:
    """Return the candidates as [1, (x shift, y shift, width, height), candidates], in crop pixels."""
    grid_start = (
        -(map_size // 2) * settings.stride if settings.grid == "centre" else -settings.search_size / 2
    )
    points = np.tile(
        grid_start + settings.stride * np.indices((map_size, map_size))[::-1].reshape(2, -1), len(anchors)
    )
    origins = np.concatenate([points, np.zeros_like(points)]).astype(float)
    if settings.decoder == "sides":
        return builder.add_op("MatMul", _DISTANCES_TO_BOX, regression) + origins
    if settings.decoder == "centre_size":
        units = np.array([settings.stride] * 2 + [settings.search_size] * 2, float)
        return regression * units[:, None] + origins
    log_ratios = _slice_channels(regression, 2, 4).apply("Clip", -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    relative = builder.add_op("Concat", _slice_channels(regression, 0, 2), log_ratios.apply("Exp"), axis=1)
    return relative * np.tile(anchors.T.repeat(map_size**2, axis=1), (2, 1)) + origins


def _compute_probabilities(response: GraphTensor, settings: ImportedSettings) -> GraphTensor:
    if settings.scores == "softmax":
        return (_slice_channels(response, 1, 2) - _slice_channels(response, 0, 1)).apply("Sigmoid")
    return response.apply("Sigmoid") if settings.scores == "sigmoid" else response


def _compute_penalties(boxes: GraphTensor, previous_size: GraphTensor, weight: float) -> GraphTensor:
    """Return SiamRPN's penalty on each box's change of size and aspect ratio from `previous_size`."""
    sizes = _slice_channels(boxes, 2, 4).maximum(1e-3)
    # In log space, max(r, 1 / r) is an absolute value, and one matrix product gives both ratios.
    context_matrix = np.array([[1, 0], [0, 1], [1.5, 0.5], [0.5, 1.5]])
    log_sizes, previous_log_sizes = (
        boxes.builder.add_op("MatMul", context_matrix, size).apply("Log") for size in (sizes, previous_size)
    )
    log_ratios = boxes.builder.add_op(
        "MatMul", np.array([[1, -1, 0, 0], [0, 0, 0.5, 0.5]]), log_sizes - previous_log_sizes
    )
    change = log_ratios.apply("Abs").apply("ReduceSum", [1]).minimum(_MAX_LOG_RATIO).apply("Exp")
    return (weight - change * weight).apply("Exp")


def _create_window(window_1d: Array, anchor_count: int) -> Array:
    return np.tile(np.outer(window_1d, window_1d).ravel(), anchor_count)


def _slice_channels(tensor: GraphTensor, start: int, stop: int) -> GraphTensor:
    return tensor.apply("Slice", [start], [stop], [1])
