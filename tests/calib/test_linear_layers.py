"""FP16 and INT8 for MatMul and Gemm, on a transformer block."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from edgekit.backends.trt.builder import find_tensorrt_module
from edgekit.calib import report, search
from edgekit.calib.pipeline import quantize
from edgekit.export.onnx_import import export_onnx
from edgekit.graphs.editing import parse_model
from tests.support import run_cli_json

BLOCK = """
    <ir_version: 8, opset_import: ["": 17]>
    g (float[1, 12, 16] x) => (float[1, 10] y) <float root = {5.6}, int64[2] flat = {1, -1}> {
        tokens = MatMul(x, embed)
        normal = LayerNormalization<epsilon = 1e-12>(tokens, gain)
        q = MatMul(normal, wq)
        k = MatMul(normal, wk)
        v = MatMul(normal, wv)
        turned = Transpose<perm = [0, 2, 1]>(k)
        logits = MatMul(q, turned)
        scaled = Div(logits, root)
        masked = Add(scaled, mask)
        weights = Softmax(masked)
        mixed = MatMul(weights, v)
        total = Add(mixed, tokens)
        row = Reshape(total, flat)
        hidden = Gemm<transB = 1>(row, w1, b1)
        active = Relu(hidden)
        y = Gemm(active, w2)
    }
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    directory, random = tmp_path_factory.mktemp("transformer"), np.random.default_rng(0)
    shapes = {
        "embed": (16, 32),
        "wq": (32, 32),
        "wk": (32, 32),
        "wv": (32, 32),
        "w1": (24, 384),
        "w2": (24, 10),
    }
    arrays = {name: random.normal(size=shape) / max(shape) ** 0.5 for name, shape in shapes.items()}
    # Tokens this large overflow FP16 when they are squared, and so does the mask as it is.
    arrays["embed"] *= 300
    arrays["w1"] /= 300
    arrays |= {"gain": np.ones(32), "b1": random.normal(size=24), "mask": np.triu(np.full((12, 12), -1e9), 1)}
    model = onnx.parser.parse_model(BLOCK)
    model.graph.initializer.extend(
        numpy_helper.from_array(a.astype("f4"), name) for name, a in arrays.items()
    )
    onnx.save(model, directory / "block.onnx")
    return export_onnx(directory / "block.onnx", directory / "fp16", precision="fp16")


def test_products_become_fp16_but_softmax_and_variances_do_not(bundle):
    graph = parse_model(bundle.read("main.fp16.onnx")).graph
    types = {(node.op_type, node.outputs[0].dtype.name) for node in graph}
    assert {kind for op, kind in types if op in ("MatMul", "Gemm")} == {"FLOAT16"}
    assert {kind for op, kind in types if op in ("Softmax", "Sqrt", "ReduceMean")} == {"FLOAT"}
    assert all(np.isfinite(value.const_value.numpy()).all() for value in graph.initializers.values())
    assert [(entry.name, entry.value) for entry in bundle.manifest.measurements[1:]] == [("fp16_share", 1)]


def test_linear_layers_run_in_integer_kernels(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(
        search, "measure_latencies", lambda steps, seconds: {n: 1.0 + (n == "none") for n in steps}
    )
    inputs = np.random.default_rng(1).normal(size=(32, 1, 12, 16)).astype("f4")
    result = quantize(bundle.path, inputs, tmp_path / "int8", method="mse")
    linear, attention = 12 * 16 * 32 + 3 * 12 * 32 * 32 + 24 * 384 + 24 * 10, 2 * 12 * 12 * 32
    for row in report.create_rows(result)[1:]:
        assert row["int8_layers"] == 6 and 0.99 <= row["score"] < 1
        assert row["int8_share"] == pytest.approx(linear / (linear + attention))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(result.bundle.read("main.int8.onnxruntime.onnx"), options)
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert (counts["MatMulIntegerToFloat"], counts["QGemm"]) == (4, 2)
    if find_tensorrt_module():
        assert run_cli_json("build", result.bundle.path, "--dry-run")["engines"]
