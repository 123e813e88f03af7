from collections import Counter

import numpy as np
import onnx
import onnxruntime

from edgekit.bundle.store import open_bundle
from edgekit.graphs.editing import parse_model


def test_onnx_runtime_fuses_the_whole_backbone(siamfc_int8_bundle, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(siamfc_int8_bundle / "step.int8.onnxruntime.onnx", options)
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert (counts["QLinearConv"], counts["QLinearAdd"], counts["QuantizeLinear"], counts["Relu"]) == (
        48,
        14,
        2,
        0,
    )


def test_cpu_weights_cannot_saturate_without_vnni(siamfc_int8_bundle):
    tensors = onnx.load(siamfc_int8_bundle / "step.int8.onnxruntime.onnx").graph.initializer
    weights = [onnx.numpy_helper.to_array(t) for t in tensors if t.data_type == onnx.TensorProto.INT8]
    assert max(np.abs(weight.astype(int)).max() for weight in weights) == 64


def test_the_tensorrt_graph_satisfies_the_builders_constraints(siamfc_int8_bundle):
    graph = parse_model((siamfc_int8_bundle / "step.int8.tensorrt.onnx").read_bytes()).graph
    for node in graph:
        producer_types = [
            value.producer().op_type if value.producer() else None
            for value in node.inputs
            if value is not None
        ]
        if node.op_type.endswith("Linear"):
            scale, zero = (value.const_value.numpy() for value in node.inputs[1:])
            assert zero.dtype == np.int8 and not zero.any() and zero.shape == scale.shape
            assert (scale > 0).all() and (scale.astype(np.float16) == scale).all()
            assert node.op_type == "QuantizeLinear" or producer_types[0] == "QuantizeLinear"
        elif node.name.startswith("/backbone") and node.op_type == "Conv":
            assert producer_types == ["DequantizeLinear", "DequantizeLinear", None]
        elif node.name.startswith("/backbone") and node.op_type == "Add":
            assert producer_types == ["Conv", "DequantizeLinear"]
        elif node.op_type == "Relu":
            assert producer_types[0] in ("Conv", "Add")


def test_no_scale_of_the_included_bundle_is_an_fp16_subnormal():
    graph = parse_model(open_bundle("edgetrack").read("step.int8.tensorrt.onnx")).graph
    scales = [node.inputs[1].const_value.numpy() for node in graph if node.op_type == "DequantizeLinear"]
    assert min(scale.min() for scale in scales) >= np.finfo(np.float16).tiny
    # Raising the stem's scales to that limit would have left its weights a few levels.
    weight, scale, _ = (
        next(n for n in graph if n.op_type == "Conv").inputs[1].producer().inputs[0].producer().inputs
    )
    levels = np.abs(weight.const_value.numpy()).max((1, 2, 3)) / scale.const_value.numpy()
    assert np.median(levels) > 100
