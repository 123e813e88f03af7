"""The gate, on a small network of a user's own."""

import dataclasses
import struct

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx import numpy_helper

import edgekit
from edgekit import EdgekitError
from edgekit.backends.onnxrt import load_graph
from edgekit.backends.specs import TENSORRT
from edgekit.bundle.settings import ReidSettings
from edgekit.bundle.store import open_bundle
from edgekit.calib import search
from edgekit.calib.clips import find_clips
from edgekit.calib.pipeline import quantize
from edgekit.calib.probe_selection import get_tracker_probes
from edgekit.calib.reid import _collect_images
from edgekit.export.onnx_import import export_onnx
from edgekit.media.generated import generate_clip
from tests.support import run_cli_json, write_images, write_video

FRAMES = [frame[::8, ::10][:48, :48].copy() for seed in range(4) for frame in generate_clip(40, seed)[0]][::4]


def export_network(directory, outlier=False):
    """Six convolutions. With `outlier`, the fourth reads values with a large offset, and subtracts it."""
    random = np.random.default_rng(0)
    lines, arrays = [], {"offset": np.array(3000.0 * outlier).reshape(1)}
    for n, inputs in enumerate((3, 16, 16, 16, 16, 16)):
        arrays[f"w{n}"] = random.normal(size=(16, inputs, 3, 3)) * (2 / 9 / inputs) ** 0.5
        arrays[f"b{n}"] = -arrays[f"w{n}"].sum((1, 2, 3)) * arrays["offset"] * (n == 3)
        if n == 3:
            lines.append("shifted = Add(x3, offset)")
        lines += [
            f'["conv{n}"] c{n} = Conv({"shifted" if n == 3 else f"x{n}"}, w{n}, b{n})',
            f"x{n + 1} = Relu(c{n})",
        ]
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[1, 3, 48, 48] x0) => (float[1, 16, 36, 36] x6) {'
        + "\n".join(lines)
        + "}"
    )
    model.graph.initializer.extend(
        numpy_helper.from_array(a.astype(np.float32), name) for name, a in arrays.items()
    )
    onnx.save(model, directory / "net.onnx")
    (directory / "net.toml").write_text(
        '[pixels]\norder = "bgr"\nwhite = 1\nmean = [0.5, 0.5, 0.5]\nstd = [0.25, 0.25, 0.25]'
    )
    return export_onnx(directory / "net.onnx", directory / "fp32", settings=directory / "net.toml").path


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return export_network(tmp_path_factory.mktemp("network"))


@pytest.fixture(autouse=True)
def int8_ms(monkeypatch):
    """Mock the timer: float takes 2 ms, and INT8 the value in the returned list."""
    times = [1.0]
    monkeypatch.setattr(
        search,
        "measure_latencies",
        lambda steps, seconds: {n: 2.0 if n in ("none", "float") else times[0] for n in steps},
    )
    return times


def test_a_planted_outlier_layer_is_returned_to_float(tmp_path):
    result = quantize(export_network(tmp_path, outlier=True), FRAMES, tmp_path / "int8")
    for outcome in result.results:
        assert outcome.float_layers == ("/backbone:conv3",) == (next(iter(outcome.sensitivity)),)
        assert outcome.score >= 0.99
    # The calibration cache keeps no layer in float, so its score is low.
    assert result.cache_score < 0.9


def test_a_limit_that_cannot_be_met_writes_nothing(network, tmp_path):
    with pytest.raises(EdgekitError, match="even with 4 of 6 layers in float"):
        quantize(network, FRAMES, tmp_path / "int8", max_drop=1e-9)
    assert not list(tmp_path.iterdir())


def test_the_cpu_stays_in_float_where_int8_is_slower_and_that_replays(network, tmp_path, int8_ms):
    int8_ms[0] = 3.0
    slow = quantize(network, FRAMES, tmp_path / "slow", seed=5)
    assert "not faster" in slow.results[0].note
    with edgekit.load(tmp_path / "slow", "onnxruntime") as model:
        assert "main fp32" in model.backend.description
    assert TENSORRT.get_candidates(slow.bundle, "main")[0].precision == "int8"
    int8_ms[0] = 1.0
    assert (
        quantize(network, FRAMES, tmp_path / "again", replay=tmp_path / "slow").bundle.manifest
        == slow.bundle.manifest
    )
    assert quantize(network, FRAMES, tmp_path / "fast").results[0].int8_layer_count == 6


def test_the_users_own_metric_decides(network, tmp_path):
    def compute_mean_output(model):
        return float(model.run({"x0": FRAMES[0][None]})["x6"].mean())

    result = quantize(network, iter(FRAMES), tmp_path / "int8", metric=compute_mean_output)
    with edgekit.load(network, "onnxruntime") as model:
        assert (result.metric, result.float_score) == ("custom", pytest.approx(compute_mean_output(model)))


@pytest.mark.parametrize("kind", ["video", "images", "npy", "npz files"])
def test_each_data_format_is_read(network, tmp_path, kind):
    data = tmp_path / "data"
    if kind == "images":
        write_images(data, FRAMES)
    else:
        data.mkdir()
    if kind == "video":
        data = write_video(data / "clip.mp4", FRAMES)
    elif kind == "npy":
        np.save(data := data / "all.npy", np.stack(FRAMES))
    elif kind == "npz files":
        for n, frame in enumerate(FRAMES):
            np.savez(data / f"{n}.npz", x0=frame[None])
    assert quantize(network, data, tmp_path / "int8", method="mse").data.startswith("20 held-out")


def test_bad_data_is_rejected_with_its_cause(network, siamfc_fp32_bundle, untrained_osnet, tmp_path):
    (tmp_path / "empty").mkdir()
    black = write_images(tmp_path / "black", [np.zeros((120, 160, 3), np.uint8)] * 40)
    few, damaged, mixed = (
        write_images(tmp_path / name, FRAMES[:count])
        for name, count in (("few", 5), ("damaged", 40), ("mixed", 40))
    )
    for n in range(1, 40, 3):
        (damaged / f"{n}.png").write_text("not an image")
    np.save(mixed / "a.npy", FRAMES[0])
    for bundle in (network, siamfc_fp32_bundle, untrained_osnet):
        for data, message in [
            ("empty", "There are no"),
            (black, "are blank"),
            (few, "too few"),
            (damaged, "png is damaged"),
            ("none", "does not exist"),
        ]:
            with pytest.raises(EdgekitError, match=message):
                quantize(bundle, tmp_path / data, tmp_path / "int8", guess_boxes=True)
    with pytest.raises(EdgekitError, match="--guess-boxes"):
        quantize(siamfc_fp32_bundle, few, tmp_path / "int8")
    with pytest.raises(EdgekitError, match="mixes arrays and images"):
        quantize(network, mixed, tmp_path / "int8")
    assert not (tmp_path / "int8").exists()


def test_the_report_and_the_calibration_cache(network, tmp_path):
    output = tmp_path / "<script>"
    summary = run_cli_json(
        "quantize",
        network,
        "--data",
        write_images(tmp_path / "data", FRAMES),
        "-o",
        output,
        "--report",
        tmp_path / "r.html",
    )
    assert summary["output_agreement"] >= 0.99
    assert 0.9 < summary["cache_output_agreement"] < 1
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert "Sensitivity" in page and page.count("<svg") >= 6
    header, *lines = (output / "main.calibration.cache").read_text().splitlines()
    scales = {
        name: struct.unpack(">f", bytes.fromhex(value))[0]
        for name, value in (line.rsplit(": ", 1) for line in lines)
    }
    tensors = {name for node in onnx.load(output / "main.fp32.onnx").graph.node for name in node.output}
    assert header.startswith("TRT-") and {"c0", "x5"} <= scales.keys() <= tensors and min(scales.values()) > 0


def count_stored_frames(bundle_path):
    content = b"".join(path.read_bytes() for path in bundle_path.iterdir())
    return sum(frame.tobytes() in content for frame in FRAMES)


def get_int8_tolerance(bundle_path):
    (variant,) = (
        v for v in open_bundle(bundle_path).manifest.graphs["main"].variants if v.qdq == "symmetric"
    )
    return variant.tolerances["x6"]


@pytest.mark.slow
def test_samples_are_stored_only_on_request_and_the_check_is_as_strict(network, tmp_path):
    options = "--data", write_images(tmp_path / "data", FRAMES), "--method", "mse"
    run_cli_json("quantize", network, *options, "-o", tmp_path / "stored", "--store-samples")
    assert count_stored_frames(tmp_path / "stored") == 3
    # The source bundle's stored samples are not inherited either.
    run_cli_json("quantize", tmp_path / "stored", *options, "-o", tmp_path / "default")
    assert count_stored_frames(tmp_path / "default") == 0
    assert get_int8_tolerance(tmp_path / "default") <= get_int8_tolerance(tmp_path / "stored")


@pytest.mark.slow
def test_every_data_path_is_used_for_calibration_and_validation(network, tmp_path):
    bright_frames = [frame | 0x80 for frame in FRAMES[:2]]
    paths = [
        write_images(tmp_path / "bright", bright_frames),
        write_images(tmp_path / "dark", [f // 2 for f in FRAMES]),
    ]
    result = quantize(network, [*paths, paths[1]], tmp_path / "int8", method="mse")
    assert result.data.startswith("21 held-out")
    assert sum(call.inputs["x0"].min() >= 0x80 for call in result.calls) == 1
    summary = run_cli_json(
        "quantize", network, "--data", paths[0], "--data", paths[1], "-o", tmp_path / "cli", "--method", "mse"
    )
    assert summary["data"] == result.data


def test_a_path_with_many_clips_does_not_exclude_another(tmp_path):
    for index in range(31):
        write_images(tmp_path / "many" / str(index), FRAMES[:2])
    paths = [tmp_path / "many", write_images(tmp_path / "single", FRAMES[:2])]
    assert "single" in [clip.name for clip in find_clips(paths, guess_boxes=True)]
    with pytest.raises(EdgekitError, match="--box describes one clip"):
        find_clips(paths, box=(1, 1, 9, 9))


def test_identities_of_different_reid_data_sets_stay_distinct(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        for identity in range(1, 7):
            (tmp_path / name / f"{identity:04}_c1s1_000001_00.jpg").touch()
    calibration, validation = _collect_images(
        list(tmp_path.iterdir()), ReidSettings(), np.random.default_rng(0)
    )
    assert (len(calibration), len(validation)) == (4, 8)
    assert len({image.label for image in calibration + validation}) == 12


@pytest.mark.parametrize(
    ("activation", "expected_float_layers"),
    [("Relu(d)", ()), ("Clip(d, zero, six)", ()), ("HardSwish(d)", ("/backbone:depthwise",))],
)
def test_a_depthwise_layer_is_int8_for_tensorrt_only_with_an_int8_result(
    tmp_path, activation, expected_float_layers
):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[1, 8, 12, 12] x) => (float[1, 8, 10, 10] y) <float zero = {{0}}, float six = {{6}}> {{
            ["depthwise"] d = Conv<group = 8>(x, w1)
            a = {activation}
            ["pointwise"] y = Conv(a, w2)
        }}
    """)
    random = np.random.default_rng(0)
    for name, shape in {"w1": (8, 1, 3, 3), "w2": (8, 8, 1, 1)}.items():
        model.graph.initializer.append(numpy_helper.from_array(random.normal(size=shape).astype("f4"), name))
    onnx.save(model, tmp_path / "net.onnx")
    source = export_onnx(tmp_path / "net.onnx", tmp_path / "fp32").path
    cpu, gpu = quantize(source, random.random((16, 1, 8, 12, 12)), tmp_path / "int8", method="mse").results
    assert (cpu.float_layers, gpu.float_layers) == ((), expected_float_layers)


def test_scores_beside_pixel_boxes_are_kept_accurate(tmp_path, int8_ms):
    """The output is [1, 5, 64], and 5 is also the cell count of an 8 x 8 image with a P2 level."""
    int8_ms[0] = 3.0  # The CPU stays in FP32, so only TensorRT's graph is gated.
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[1, 3, 8, 8] x) => (float[1, 5, 64] y) <int64[3] shape = {1, 1, 64}> {
            shifted = Conv(x, w1, b1)
            ["score"] logits = Conv(shifted, w2, b2)
            probabilities = Sigmoid(logits)
            scores = Reshape(probabilities, shape)
            y = Concat<axis = 1>(boxes, scores)
        }
    """)
    random = np.random.default_rng(0)
    arrays = {
        "w1": np.full((4, 3, 1, 1), 0.3),
        "b1": np.full(4, 400),
        "w2": np.full((1, 4, 1, 1), 3),
        "b2": np.array([-12 * 400.45]),
        "boxes": random.integers(30, 600, (1, 4, 64)),
    }
    model.graph.initializer.extend(
        numpy_helper.from_array(a.astype("f4"), name) for name, a in arrays.items()
    )
    onnx.save(model, tmp_path / "net.onnx")
    source = export_onnx(tmp_path / "net.onnx", tmp_path / "fp32").path
    result = quantize(source, random.random((16, 1, 3, 8, 8)), tmp_path / "int8", method="mse")
    assert result.metric == "output_agreement"
    assert result.results[1].float_layers == ("/backbone:score",)


def test_the_samples_in_a_quantised_format_1_tracker_are_not_inherited():
    bundle = open_bundle("edgetrack").with_precision("fp32")
    functions = {
        name: load_graph(bundle.read(graph.variants[0].file))
        for name, graph in bundle.manifest.graphs.items()
    }
    format_1_bundle = dataclasses.replace(bundle, manifest=replace(bundle.manifest, format_version=1))
    stored, generated = (
        {
            probe.inputs[name].tobytes()
            for probe in get_tracker_probes(source, functions)
            for name in probe.inputs
            if probe.inputs[name].dtype == np.uint8
        }
        for source in (bundle, format_1_bundle)
    )
    assert len(generated) >= 7 and not stored & generated
