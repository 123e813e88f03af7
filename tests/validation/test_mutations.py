"""Validation rejects an engine with any one output scaled, frozen, or copied from another batch row."""

import functools

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from edgekit.backends.onnxrt import load_graph
from edgekit.bundle.probes import concatenate_rows, split_rows
from edgekit.bundle.store import open_bundle
from edgekit.calib.pipeline import quantize
from edgekit.detection.onnx_file import create_bundle_from_onnx
from edgekit.export.onnx_import import export_onnx
from edgekit.graphs.half import with_half_rounding, with_half_scales
from edgekit.media.generated import generate_clip, generate_image
from edgekit.validation.outputs import ProbeSet, validate_outputs
from edgekit.validation.reference import load_reference
from edgekit.validation.tolerances import ensure_tolerances
from tests.bundle.released import extract_format_1_edgetrack
from tests.support import mark_exhaustive

# By precision: validation must detect an error of this fraction of an output's norm, or of a state's change.
MIN_DETECTED_ERROR = {"fp32": 0.03, "fp16": 0.1, "int8": 0.5}


@functools.cache
def can_simulate_half_scales():
    """Return whether QuantizeLinear rounds FP16 values. ONNX Runtime 1.23, JetPack 6's last, truncates them."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 19]>
        g (float16[1] x, float16 scale) => (uint8[1] y) { y = QuantizeLinear(x, scale) }
    """)
    feeds = {"x": np.array([0.75], np.float16), "scale": np.array(1, np.float16)}
    return load_graph(model.SerializeToString())(feeds)["y"][0] == 1


def simulate_engine(bundle, graph, variant):
    """Return a function that simulates a correct engine. Its rounding differs from that used to set the tolerances."""
    content = bundle.read(variant.file)
    if variant.precision == "fp16":
        (source,) = (v for v in graph.variants if (v.precision, v.form) == ("fp32", variant.form))
        return load_graph(with_half_rounding(bundle.read(source.file)))
    if variant.qdq == "symmetric":
        return load_reference(with_half_scales(content) if can_simulate_half_scales() else content)
    return load_graph(content)


def memoise_rows(run, has_batch_dimension):
    """Wrap `run` to compute each distinct row only once, which makes repeated validation fast."""
    cached_outputs = {}

    def run_row(feeds):
        key = b"".join(array.tobytes() for array in feeds.values())
        if key not in cached_outputs:
            cached_outputs[key] = run(feeds)
        return cached_outputs[key]

    return (
        (lambda feeds: concatenate_rows([run_row(row) for row in split_rows(feeds)]))
        if has_batch_dimension
        else run_row
    )


def generate_mutations(name, probe_set, fraction):
    """Yield (kind, mutate) for mutations that change the output `name` by at least `fraction` on most probes."""
    rows = [probe.outputs[name].astype(float) for probe in probe_set.probes]
    state = name.removeprefix("next_")
    norms = [np.linalg.norm(row) for row in rows]
    if np.median(norms) > 0:
        yield "scaled", lambda feeds, value: value * (1 + fraction)
    if name != state and any((p.inputs[state] != p.outputs[name]).any() for p in probe_set.probes):
        yield "never written", lambda feeds, value: feeds[state]
    if np.median([np.linalg.norm(row - rows[0]) for row in rows[1:]]) > fraction * max(norms):
        yield "frozen", lambda feeds, value: np.broadcast_to(rows[0], value.shape)
        if len(probe_set.batch_sizes) > 1:
            yield "copied", lambda feeds, value: np.broadcast_to(value[:1], value.shape)


def assert_mutations_are_rejected(bundle):
    missed, tried = [], set()
    for name, graph in bundle.manifest.graphs.items():
        probe_set = ProbeSet.from_bundle(bundle, name)
        for stored in graph.variants:
            variant = ensure_tolerances(bundle, name, stored, probe_set)
            run = memoise_rows(simulate_engine(bundle, graph, variant), graph.batch_dim)
            assert validate_outputs(run, probe_set, variant).failure is None, variant.file
            for output in probe_set.probes[0].outputs:
                for kind, mutate in generate_mutations(
                    output, probe_set, MIN_DETECTED_ERROR[variant.precision]
                ):
                    tried.add((variant.precision, kind))
                    if not validate_outputs(
                        functools.partial(run_with_mutation, run, output, mutate), probe_set, variant
                    ).failure:
                        missed.append((variant.file, output, kind))
    assert not missed
    return tried


def run_with_mutation(run, output, mutate, feeds):
    outputs = run(feeds)
    return outputs | {output: mutate(feeds, outputs[output])}


def pair_with_all_precisions(*kinds):
    return {(precision, kind) for precision in MIN_DETECTED_ERROR for kind in kinds}


def test_mutations_of_the_included_edgetrack_are_rejected():
    tried = assert_mutations_are_rejected(open_bundle("edgetrack"))
    assert tried == pair_with_all_precisions("scaled", "never written", "frozen", "copied")


@pytest.mark.parametrize("output", ["growth", "score"])
@pytest.mark.parametrize("format_version", [1, 2])
def test_a_scalar_edgetrack_output_stuck_at_one_is_rejected(output, format_version, tmp_path):
    bundle = open_bundle("edgetrack" if format_version == 2 else extract_format_1_edgetrack(tmp_path))
    graph, probe_set = bundle.manifest.graphs["step"], ProbeSet.from_bundle(bundle, "step")
    for variant in graph.variants:
        run_stuck = functools.partial(
            run_with_mutation, simulate_engine(bundle, graph, variant), output, lambda _, x: np.ones_like(x)
        )
        assert (
            f"`{output}`"
            in validate_outputs(
                run_stuck, probe_set, ensure_tolerances(bundle, "step", variant, probe_set)
            ).failure
        )


def test_mutations_of_a_format_1_bundle_are_rejected(tmp_path):
    tried = assert_mutations_are_rejected(open_bundle(extract_format_1_edgetrack(tmp_path)))
    assert {kind for _, kind in tried} == {"scaled", "never written", "frozen", "copied"}


@pytest.mark.slow
def test_mutations_of_siamfc_with_local_search_are_rejected(siamfc_int8_bundle):
    assert assert_mutations_are_rejected(open_bundle(siamfc_int8_bundle)) == pair_with_all_precisions(
        "scaled", "never written", "frozen", "copied"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "weights", mark_exhaustive(["siamfc_res22", "siamrpn_res22_thinner", "memtrack"], except_for={"memtrack"})
)
def test_mutations_of_the_published_trackers_are_rejected(weights, export, golden_checkpoint, clip, tmp_path):
    model = weights.removesuffix("_thinner")
    source = export(model, tmp_path / "fp32", weights=golden_checkpoint(weights), preset="default")
    data = [(clip[0][:27], clip[1])]
    result = quantize(
        source.path, data, tmp_path / "int8", method="mse", metric=lambda loaded: 1.0, store_samples=False
    )
    assert assert_mutations_are_rejected(result.bundle) >= pair_with_all_precisions("scaled")


@pytest.mark.slow
def test_mutations_of_osnet_are_rejected(osnet, data, tmp_path):
    result = quantize(osnet, data / "reid_train", tmp_path / "int8", method="mse", metric=lambda loaded: 1.0)
    assert assert_mutations_are_rejected(result.bundle) == pair_with_all_precisions(
        "scaled", "frozen", "copied"
    )


def write_detector(directory, top_k):
    """Write a detector to `directory`. It outputs pixel boxes and scores in [0, 1], for a grid or the top 50 rows."""
    random = np.random.default_rng(0)
    corners = [(x, y, x + 8, y + 16, 0, 0) for y in range(0, 128, 8) for x in range(0, 128, 8)]
    arrays = {
        "w1": random.normal(0, 0.2, (16, 3, 8, 8)),
        "w2": random.normal(0, 0.3, (6, 16, 1, 1)),
        "corners": np.array(corners)[None],
    }
    top_k_nodes = """
        scores = Gather<axis = 2>(rows, column)
        top, indices = TopK(scores, k)
        order = Gather(indices, first)
        out = Gather<axis = 1>(rows, order)
    """
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[1, 3, 128, 128] images) => (float[1, {50 if top_k else 256}, 6] out)
        <int64[3] flat = {{1, 6, -1}}, int64 column = {{4}}, int64[1] k = {{50}}, int64 first = {{0}}> {{
            a = Conv<strides = [8, 8]>(images, w1)
            b = Relu(a)
            c = Conv(b, w2)
            d = Sigmoid(c)
            e = Reshape(d, flat)
            f = Transpose<perm = [0, 2, 1]>(e)
            rows = Add(f, corners)
            {top_k_nodes if top_k else "out = Identity(rows)"}
        }}
    """)
    model.graph.initializer.extend(numpy_helper.from_array(a.astype("f4"), n) for n, a in arrays.items())
    onnx.save(model, directory / "detector.onnx")
    (directory / "pixels.toml").write_text('[pixels]\norder = "rgb"\nwhite = 1')
    return directory / "detector.onnx"


@pytest.mark.parametrize("top_k", [False, True])
def test_a_detectors_scores_and_boxes_are_each_checked(top_k, tmp_path):
    path = write_detector(tmp_path, top_k)
    fp32 = export_onnx(path, tmp_path / "fp32", settings=tmp_path / "pixels.toml")
    images = [generate_image(seed, 128, 128) for seed in range(16)]
    int8 = quantize(fp32.path, images, tmp_path / "int8", method="mse", metric=lambda loaded: 1.0).bundle
    assert {variant.precision for variant in int8.manifest.graphs["main"].variants} == set(MIN_DETECTED_ERROR)
    for bundle in (create_bundle_from_onnx(path), int8):
        graph, probe_set = bundle.manifest.graphs["main"], ProbeSet.from_bundle(bundle, "main")
        for variant in graph.variants:
            run = simulate_engine(bundle, graph, variant)
            gain = 1 + MIN_DETECTED_ERROR[variant.precision]
            first_output = probe_set.probes[0].outputs["out"]
            mutations = {
                "none": lambda out: out,
                "reordered": lambda out: out[:, ::-1],
                "zeros": np.zeros_like,
                "frozen": lambda out, first_output=first_output: first_output,
                "scores": lambda out, gain=gain: out * [1, 1, 1, 1, gain, 1],
                "boxes": lambda out, gain=gain: out * [gain, gain, gain, gain, 1, 1],
            }
            passed = {
                name
                for name, mutate in mutations.items()
                if not validate_outputs(
                    lambda x, f=mutate, run=run: {"out": f(run(x)["out"])}, probe_set, variant
                ).failure
            }
            assert passed == ({"none", "reordered"} if top_k else {"none"}), variant.file


@pytest.mark.slow
def test_mutations_of_yolox_are_rejected(yolox_int8):
    assert assert_mutations_are_rejected(open_bundle(yolox_int8)) >= pair_with_all_precisions("scaled")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_correct_graphs_pass_at_ten_calibration_seeds(tmp_path):
    frames, boxes = generate_clip(36, seed=3)
    options = {"method": "mse", "store_samples": False, "metric": lambda loaded: 1.0}
    bundles = [
        quantize("edgetrack", [(list(frames), boxes)], tmp_path / str(seed), seed=seed, **options).bundle
        for seed in range(10)
    ]
    probe_set = ProbeSet.from_bundle(bundles[0], "step")
    variants = [(b, v) for b in bundles for v in b.manifest.graphs["step"].variants if v.qdq]
    assert len(variants) >= 10
    for bundle, variant in variants:
        assert (
            validate_outputs(
                simulate_engine(bundle, bundle.manifest.graphs["step"], variant), probe_set, variant
            ).failure
            is None
        )
