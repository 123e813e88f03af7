"""Insertion of a network's preprocessing into its graph, so that it takes BGR uint8 crops."""

import numpy as np
import onnx_ir as ir

from edgekit.arrays import Array
from edgekit.bundle.settings import Pixels
from edgekit.graphs.editing import redirect_uses
from edgekit.plugins.builder import add_constant, add_node


def preprocess_frames(frames: Array, pixels: Pixels) -> Array:
    """Return BGR uint8 `frames` [N, H, W, 3] as the float32 [N, 3, H, W] input that `pixels` specifies."""
    nchw = frames.transpose(0, 3, 1, 2)
    if pixels.order == "rgb":
        nchw = nchw[:, ::-1]
    gain, mean = _compute_gain_and_mean(pixels)
    return np.ascontiguousarray((nchw - mean) * gain)


def insert_preprocessing(
    graph: ir.Graph, image: ir.Value, pixels: Pixels, name: str, fold: bool = False
) -> None:
    """Replace `image`, a float NCHW input of `graph`, by a uint8 NHWC input `name`, normalised as `pixels`
    specifies.

    With `fold`, the channel order and scales are folded into the weights if the only consumer of `image` is an
    ungrouped convolution.
    """
    assert image.shape is not None
    batch, _, height, width = image.shape
    uses = list(image.uses())
    frames = ir.val(name, ir.DataType.UINT8, ir.Shape([batch, height, width, 3]))
    graph.inputs[graph.inputs.index(image)] = frames
    scope = f"/pixels/{name}"
    value = add_node(graph, "Cast", f"{scope}/cast", [frames], {"to": int(ir.DataType.FLOAT)})
    value = add_node(graph, "Transpose", f"{scope}/nchw", [value], {"perm": [0, 3, 1, 2]})
    gain, mean = _compute_gain_and_mean(pixels)
    order = np.array([2, 1, 0] if pixels.order == "rgb" else [0, 1, 2], np.int64)
    if fold and len(uses) == 1 and _fold_into_weights(graph, uses[0].node, gain, order):
        gain = np.ones_like(gain)
        mean = mean[order]
    elif pixels.order == "rgb":
        value = add_node(
            graph,
            "Gather",
            f"{scope}/swap",
            [value, add_constant(graph, f"{scope}/order", order)],
            {"axis": 1},
        )
    # A convolution pads with zeros after normalising, so the mean cannot go into its bias.
    if mean.any():
        value = add_node(graph, "Sub", f"{scope}/centre", [value, add_constant(graph, f"{scope}/mean", mean)])
    if (gain != 1).any():
        value = add_node(graph, "Mul", f"{scope}/scale", [value, add_constant(graph, f"{scope}/gain", gain)])
    redirect_uses(uses, value)


def _fold_into_weights(graph: ir.Graph, layer: ir.Node, gain: Array, order: Array) -> bool:
    if layer.op_type != "Conv" or layer.attributes.get_int("group", 1) != 1:
        return False
    weight = layer.inputs[1]
    if weight is None or weight.const_value is None:
        return False
    folded = np.ascontiguousarray((weight.const_value.numpy() * gain)[:, order])
    layer.replace_input_with(1, add_constant(graph, f"{weight.name}/folded", folded))
    return True


def _compute_gain_and_mean(pixels: Pixels) -> tuple[Array, Array]:
    """Return the [3, 1, 1] gain and mean for pixel values from 0 to 255, in the network's channel order."""
    mean, std = (np.array(values, np.float32).reshape(3, 1, 1) for values in (pixels.mean, pixels.std))
    return pixels.white / 255 / std, mean * (255 / pixels.white)
