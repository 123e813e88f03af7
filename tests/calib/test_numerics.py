import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from edgekit import EdgekitError
from edgekit.backends.onnxrt import load_graph
from edgekit.calib.activations import create_activation_reader
from edgekit.calib.equalise import equalise_channels
from edgekit.calib.ranges import METHODS, select_range
from edgekit.calib.rounding import round_weights
from edgekit.calib.statistics import Histogram, gather_statistics
from tests.support import assert_close

RANDOM = np.random.default_rng(0)
WEIGHTS = {"a": (8, 3, 3, 3), "a_bias": (8,), "b": (8, 4, 3, 3), "c": (4, 8, 1, 1)}


@pytest.fixture(scope="module")
def network():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (uint8[1, 3, 24, 24] image) => (float[1, 4, 22, 22] y) {
            x = Cast<to = 1>(image)
            ["/backbone/a"] first = Conv(x, a, a_bias)
            ["/backbone/relu"] hidden = Relu(first)
            ["/backbone/b"] branch = Conv<group = 2, pads = [1, 1, 1, 1]>(hidden, b)
            ["/backbone/add"] total = Add(branch, hidden)
            ["/backbone/c"] y = Conv(total, c)
        }
    """)
    arrays = {name: RANDOM.normal(size=shape).astype(np.float32) for name, shape in WEIGHTS.items()}
    arrays["a"][0] = np.abs(arrays["a"][0]) * 50
    arrays["b"][:, 0] /= 50
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model.SerializeToString(), arrays


@pytest.fixture(scope="module")
def dark_samples():
    """Smooth and dark."""
    return [
        {"image": (RANDOM.integers(20, 80) + RANDOM.integers(0, 4, (1, 3, 24, 24))).astype(np.uint8)}
        for _ in range(16)
    ]


def test_equalising_preserves_the_function_and_scales_down_the_outlier_channel(network, dark_samples):
    content, _ = network
    equalised = equalise_channels(content, dark_samples)
    assert_close(load_graph(equalised)(dark_samples[0])["y"], load_graph(content)(dark_samples[0])["y"])
    assert (
        create_activation_reader(equalised, ["hidden"])(dark_samples[0])["hidden"].max()
        < create_activation_reader(content, ["hidden"])(dark_samples[0])["hidden"].max() / 3
    )


def test_pixels_keep_their_full_range(network, dark_samples):
    assert select_range(gather_statistics(network[0], dark_samples).histograms["x"], "mse") == (0, 255)


@pytest.mark.parametrize("method", METHODS)
def test_only_minmax_lets_one_outlier_set_the_range(method):
    histogram = Histogram()
    for _ in range(40):
        histogram.add_values(np.maximum(RANDOM.normal(size=30000), 0).astype(np.float32), RANDOM)
    histogram.add_values(np.array([40], np.float32), RANDOM)
    low, high = select_range(histogram, method)
    assert low == 0
    assert high == 40 if method == "minmax" else 3 < high < 30


def test_rounding_for_the_output_beats_rounding_each_weight(network, dark_samples):
    content, arrays = network
    moments = gather_statistics(content, dark_samples).moments["/backbone/a"]
    weight = arrays["a"].reshape(8, -1)
    scales = np.abs(weight).max(1) / 64
    levels, correction = round_weights(weight, scales, 64, moments)
    assert np.abs(levels).max() <= 64

    def compute_noise(rounded):
        error = weight / scales[:, None] - rounded
        return np.einsum("oi,ij,oj->", error, moments.covariance[0], error)

    assert compute_noise(levels) < compute_noise(np.round(weight / scales[:, None])) / 4
    np.testing.assert_allclose(
        levels * scales[:, None] @ moments.mean[0] + correction, weight @ moments.mean[0], 1e-5
    )


def test_activations_that_are_not_finite_are_named(network, dark_samples):
    model = onnx.load_from_string(network[0])
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(np.full(8, np.inf, np.float32), "a_bias"))
    with pytest.raises(EdgekitError, match="NaN or infinity"):
        gather_statistics(model.SerializeToString(), dark_samples)
