"""Inputs with known outputs, shared by the tests of every route."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as Unimplemented

from edgekit import plugins
from edgekit.plugins.nodes import DOMAIN
from edgekit.plugins.operators import (
    DeformConv,
    DeformPool,
    Operator,
    create_authors_pool,
    create_mmcv_pool,
    to_attributes,
)

EXTREME_VALUES = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9, -3e9, 7e4], np.float32)


@dataclass(frozen=True)
class OperatorCase:
    op: Operator
    inputs: dict  # In the operator's order, with None for an absent one.
    expected: np.ndarray

    @property
    def feeds(self):
        return {name: array for name, array in self.inputs.items() if array is not None}


def list_case_names(seeds):
    """Return the names of all golden cases, and of `seeds` random cases for each operator."""
    listing = Path(os.environ.get("EDGEKIT_ASSETS", "")) / "reference/golden/deformable.cases.json"
    golden = list(json.loads(listing.read_text())) if listing.is_file() else ["golden"]
    return golden + [f"{kind}:{seed}" for kind in ("conv", "pool") for seed in range(seeds)]


def load_case(request):
    kind, _, seed = request.param.partition(":")
    if seed:
        return {"conv": create_random_conv, "pool": create_random_pool}[kind](int(seed))
    return load_golden_case(request.getfixturevalue("golden"), kind)


def load_golden_case(directory, name):
    spec = json.loads((directory / "deformable.cases.json").read_text())[name]
    with np.load(directory / "deformable.npz") as stored:
        arrays = {key.partition(".")[2]: stored[key] for key in stored if key.startswith(f"{name}.")}
    if spec["op"] == "deform_conv":
        geometry = (arrays["weight"].shape[2:], spec["stride"], spec["padding"] * 2, spec["dilation"])
        op = DeformConv(
            *map(tuple, geometry), spec["groups"], spec["offset_groups"], spec["border"] == "legacy"
        )
        rest = {key: arrays.get(key) for key in ("weight", "offset", "bias", "mask")}
        return OperatorCase(op, {"input": arrays["x"], **rest}, arrays["y"])
    if spec["op"] == "deform_roi_pool":
        op = create_mmcv_pool(
            *(spec[key] for key in ("output_size", "spatial_scale", "sampling_ratio", "gamma"))
        )
    else:
        keys = ("pooled_size", "spatial_scale", "group_size", "sample_per_part", "trans_std")
        op = create_authors_pool(*(spec[key] for key in keys))
    offset = arrays.get("offset", arrays.get("trans"))
    return OperatorCase(op, {"input": arrays["x"], "rois": arrays["rois"], "offset": offset}, arrays["y"])


def create_random_conv(seed):
    """Return a case with irregular shapes, from ONNX Runtime's DeformConv. An odd `seed` adds extreme offsets."""
    rng = np.random.default_rng(seed)
    kernel, strides, dilations = (tuple(rng.integers(1, top, 2).tolist()) for top in (4, 4, 3))
    padding = tuple(rng.integers(0, 3, 2).tolist())
    groups, offset_groups = rng.integers(1, 4, 2).tolist()
    op = DeformConv(kernel, strides, padding * 2, dilations, groups, offset_groups)
    channels = math.lcm(groups, offset_groups) * int(rng.choice([1, 2, 5, 19]))
    kernel_extent = np.multiply(dilations, np.subtract(kernel, 1)) + 1
    size = np.maximum(kernel_extent - 2 * np.array(padding), 1) + rng.integers(0, 7, 2)
    return create_conv_case(
        rng, op, (int(rng.integers(1, 4)), channels, *size), int(rng.integers(1, 9)), extreme_offsets=seed % 2
    )


def create_conv_case(rng, op, shape, outputs_per_group, extreme_offsets=False):
    outputs = op.group * outputs_per_group
    batch, _, *size = op.get_columns_shape(shape, (None,) * 4)
    points = op.offset_group * op.taps
    inputs = {
        "input": sample_normal(rng, *shape),
        "weight": sample_normal(rng, outputs, shape[1] // op.group, *op.kernel_shape),
        "offset": 1.5 * sample_normal(rng, batch, 2 * points, *size),
        "bias": sample_normal(rng, outputs) if rng.random() < 0.6 else None,
        "mask": sample_normal(rng, batch, points, *size) if rng.random() < 0.6 else None,
    }
    if extreme_offsets:
        insert_extreme_values(rng, inputs["offset"])
    attributes = {name: value for name, value in to_attributes(op).items() if name != "legacy_border"}
    reference = create_single_node_model("", "DeformConv", inputs, attributes, opset=19)
    return OperatorCase(op, inputs, run_model(reference, inputs))


def create_random_pool(seed):
    """Return a case of either form, with inverted and out-of-image RoIs. An odd `seed` adds extreme offsets."""
    rng = np.random.default_rng(seed)
    authors = seed % 4 >= 2
    bins, group_size, parts, classes = rng.integers(1, 4, 4).tolist()
    if authors:
        op = create_authors_pool(bins, 0.2871, group_size, 1 + seed % 3, 0.1)
        offset_shape = (2 * classes, parts, parts)
    else:
        op = create_mmcv_pool((bins, parts), 0.2871, seed % 3, 0.2)
        offset_shape = (2, bins, parts)
        classes = 1
    images, count = int(rng.integers(1, 4)), int(rng.integers(3, 7))
    channels = classes * int(rng.choice([1, 3, 9])) * op.group_size**2
    corners = rng.uniform(-8, 20, (count, 2))
    rois = np.column_stack(
        [rng.integers(0, images, count), corners, corners + rng.uniform(-4, 40, (count, 2))]
    )
    rois[0, 1:] = 0.3, 0.2, 14.6, 9.1
    rois[1, 1:] = -170, -60, 150, 90
    inputs = {
        "input": sample_normal(rng, images, channels, *rng.integers(1, 12, 2)),
        "rois": rois.astype(np.float32),
        "offset": sample_normal(rng, count, *offset_shape) if seed % 5 != 4 else None,
    }
    if seed % 2 and inputs["offset"] is not None:
        insert_extreme_values(rng, inputs["offset"][1:])
    return OperatorCase(op, inputs, compute_reference_pool(op, **inputs))


def compute_reference_pool(op, input, rois, offset):
    """Compute the papers' definition in float64, one bin at a time."""
    k = op.group_size
    bins = np.array(op.output_size)
    out = np.zeros((len(rois), input.shape[1] // k**2, *bins))
    for r, c, i, j in np.ndindex(out.shape):
        low, high = rois[r, [2, 1]].astype(float), rois[r, [4, 3]].astype(float)
        if op.authors_form:
            low, high = np.trunc(low + np.copysign(0.5, low)), np.trunc(high + np.copysign(0.5, high)) + 1
        extent = np.maximum((high - low) * op.spatial_scale, 0.1 if op.authors_form else -np.inf)
        start = low * op.spatial_scale - 0.5 + (i, j) * extent / bins
        if offset is not None:
            pair = 2 * (c // (out.shape[1] // (offset.shape[1] // 2)))
            part = (i, j) * np.array(offset.shape[2:]) // bins
            with np.errstate(invalid="ignore"):
                start += op.offset_scale * extent * offset[r, [pair + 1, pair], part[0], part[1]]
        plane = input[int(rois[r, 0]), (c * k + i * k // bins[0]) * k + j * k // bins[1]]
        rows, columns = (
            compute_mean_weights(op, start[a], extent[a] / bins[a], plane.shape[a]) for a in (0, 1)
        )
        out[r, c, i, j] = rows @ plane @ columns
    return out


def compute_mean_weights(op, start, length, size):
    """Return each pixel's weight in the mean of a bin's samples along one axis."""
    count = op.samples or max(math.ceil(length), 0)
    positions = start + (np.arange(count) + (0 if op.authors_form else 0.5)) * length / max(count, 1)
    margin = 0.5 if op.authors_form else 1
    valid_positions = positions[(positions >= -margin) & (positions <= size - 1 + margin)].clip(0, size - 1)
    bilinear_weights = np.maximum(1 - np.abs(valid_positions[:, None] - np.arange(size)), 0)
    return bilinear_weights.sum(0) / max(len(valid_positions) if op.authors_form else count, 1)


def sample_normal(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32)


def insert_extreme_values(rng, array):
    mask = rng.random(array.shape) < 0.15
    array[mask] = rng.choice(EXTREME_VALUES, mask.sum())


def call_operator(op, inputs):
    """Compute `op` on `inputs` through the public function for it."""
    if isinstance(op, DeformConv):
        geometry = {"stride": op.strides, "padding": op.pads[:2], "dilation": op.dilations}
        return plugins.deform_conv2d(**inputs, **geometry, border="legacy" if op.legacy_border else "zero")
    if op.authors_form:
        settings = (op.output_size[0], op.spatial_scale, op.group_size, op.samples, op.offset_scale)
        return plugins.deform_psroi_pool(*inputs.values(), *settings)
    return plugins.deform_roi_pool(
        *inputs.values(), op.output_size, op.spatial_scale, op.samples, op.offset_scale
    )


def create_single_node_model(domain, op_type, inputs, attributes, opset=17, dynamic_axes=()):
    """Return a model with weight and bias as initializers, and the other `inputs` dynamic on `dynamic_axes`."""
    graph_inputs, initializers = [], []
    for name, array in inputs.items():
        if array is not None and name in ("weight", "bias"):
            initializers.append(onnx.numpy_helper.from_array(array, name))
        elif array is not None:
            input_dynamic_axes = (
                dynamic_axes if name == "input" or "rois" not in inputs else {0} & set(dynamic_axes)
            )
            shape = [
                f"{name}_{axis}" if axis in input_dynamic_axes else size
                for axis, size in enumerate(array.shape)
            ]
            element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            graph_inputs.append(onnx.helper.make_tensor_value_info(name, element_type, shape))
    names = [name if array is not None else "" for name, array in inputs.items()]
    node = onnx.helper.make_node(op_type, names, ["output"], "/layer", domain=domain, **attributes)
    output = onnx.helper.make_tensor_value_info(
        "output", graph_inputs[0].type.tensor_type.elem_type, [None] * 4
    )
    graph = onnx.helper.make_graph([node], "one node", graph_inputs, [output], initializers)
    imports = [onnx.helper.make_opsetid(*pair) for pair in {domain: 1, "": opset}.items()]
    return ir.from_proto(onnx.helper.make_model(graph, opset_imports=imports, ir_version=9))


def create_case_model(case, **options):
    return create_single_node_model(
        DOMAIN, type(case.op).__name__, case.inputs, to_attributes(case.op), **options
    )


def lower_and_check(model):
    """Lower `model`, assert that it is valid and has only standard operators, and return it."""
    assert plugins.lower_deformable(model) > 0
    assert set(model.opset_imports) == {""}
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    return model


def run_model(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    try:
        session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    except Unimplemented as error:
        if "DeformConv(" not in str(error):
            raise
        pytest.skip(f"ONNX Runtime {onnxruntime.__version__} has no DeformConv to compare with")
    return session.run(None, {spec.name: inputs[spec.name] for spec in session.get_inputs()})[0]


def remove_rois(case):
    assert isinstance(case.op, DeformPool)
    inputs = {name: array if name == "input" else array[:0] for name, array in case.feeds.items()}
    return OperatorCase(case.op, case.inputs | inputs, case.expected[:0])


def insert_degenerate_rois(case):
    """Replace all RoIs but the first by non-finite or extremely large ones, which pool to zero."""
    rois, expected = case.inputs["rois"].copy(), case.expected.copy()
    degenerate = [(np.nan,) * 4, (-1e30, -1e30, 1e30, 1e30), (-np.inf, 0, np.inf, 5), (3e9, 3e9, 4e9, 4e9)]
    rois[1:, 1:] = np.resize(degenerate, rois[1:, 1:].shape)
    expected[1:] = 0
    return OperatorCase(case.op, case.inputs | {"rois": rois}, expected)


def insert_invalid_image_indices(case):
    rois, expected = case.inputs["rois"].copy(), case.expected.copy()
    rois[1:, 0] = np.resize([len(case.inputs["input"]), -1, np.nan, 1e30], len(rois) - 1)
    expected[1:] = 0
    return OperatorCase(case.op, case.inputs | {"rois": rois}, expected)


def assert_close(actual, expected, tolerance=1e-4):
    """Assert that the maximum error is within `tolerance` times the maximum magnitude, as the golden vectors
    specify.
    """
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max(initial=0) <= tolerance * np.abs(expected).max(initial=0)
