"""A layer's weights in one layout, with a row for each output, whether it is a Conv, a Gemm or a MatMul."""

import onnx_ir as ir

from edgekit.arrays import Array


def get_output_axis(layer: ir.Node) -> int:
    """Return the axis of the stored weights that indexes the outputs."""
    return 0 if layer.op_type == "Conv" or layer.attributes.get_int("transB", 0) == 1 else 1


def get_weight(layer: ir.Node) -> Array:
    weight = layer.inputs[1]
    assert weight is not None and weight.const_value is not None
    return weight.const_value.numpy().swapaxes(0, get_output_axis(layer))


def get_bias(layer: ir.Node) -> Array | None:
    bias = layer.inputs[2] if len(layer.inputs) > 2 else None
    return None if bias is None or bias.const_value is None else bias.const_value.numpy().ravel()


def has_plain_weights(layer: ir.Node) -> bool:
    """Return whether the weights of `layer` are constant, and it has no Gemm option that integer kernels lack."""
    if not all(value is None or value.const_value is not None for value in layer.inputs[1:]):
        return False
    attributes = layer.attributes
    is_scaled = attributes.get_float("alpha", 1.0) != 1 or attributes.get_float("beta", 1.0) != 1
    bias = get_bias(layer)
    return not (is_scaled or attributes.get_int("transA", 0) == 1) and (
        bias is None or len(bias) == len(get_weight(layer))
    )
