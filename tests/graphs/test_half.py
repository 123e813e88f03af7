import numpy as np
import onnx

from edgekit.backends.onnxrt import load_graph
from edgekit.graphs.editing import parse_model
from edgekit.graphs.half import with_half_backbone, with_half_rounding

GRAPH = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 17]>
    g (float[2] x) => (float[2] y) <float k = {1000.0}> {
        ["/backbone/up"] big = Mul(x, k)
        ["/backbone/down"] small = Div(big, k)
        ["/head"] y = Mul(small, k)
    }
""").SerializeToString()


def test_only_the_backbone_becomes_fp16():
    types = {node.name: node.outputs[0].dtype.name for node in parse_model(with_half_backbone(GRAPH)).graph}
    assert (types["/backbone/up"], types["/backbone/down"], types["/head"]) == ("FLOAT16", "FLOAT16", "FLOAT")


def test_rounding_reproduces_overflow_and_precision_loss():
    y = load_graph(with_half_rounding(GRAPH))({"x": np.array([1.0001, 100], np.float32)})["y"]
    assert y.tolist() == [1000, np.inf]
