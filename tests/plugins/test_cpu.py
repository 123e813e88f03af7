import ctypes
import math
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("numba")

from edgekit.plugins import cpu_conv, deform_conv2d, deform_psroi_pool, deform_roi_pool
from edgekit.plugins.operators import DeformConv
from tests.plugins import cases
from tests.plugins.cases import assert_close, call_operator


@pytest.fixture(params=cases.list_case_names(seeds=40))
def case(request):
    return cases.load_case(request)


def test_matches_the_reference(case):
    assert_close(call_operator(case.op, case.inputs), case.expected)


@pytest.mark.parametrize(
    ("shape", "outputs", "groups", "offset_groups"),
    [
        ((2, 150, 23, 19), 13, 1, 1),
        ((1, 210, 9, 31), 4, 3, 2),
        ((3, 70, 5, 3), 1, 70, 1),
        ((1, 200, 7, 7), 20, 1, 1),
        ((1, 288, 3, 6), 7, 2, 3),
    ],
)
def test_convolution_across_tiles_and_channel_blocks(shape, outputs, groups, offset_groups):
    op = DeformConv((3, 3), pads=(1, 1, 1, 1), group=groups, offset_group=offset_groups)
    case = cases.create_conv_case(np.random.default_rng(0), op, shape, outputs, extreme_offsets=True)
    assert_close(call_operator(op, case.inputs), case.expected)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("change", [cases.remove_rois, cases.insert_degenerate_rois])
def test_pooling_with_empty_or_degenerate_rois(change, seed):
    case = change(cases.create_random_pool(seed))
    assert_close(call_operator(case.op, case.inputs), case.expected)


def create_guarded_array(shape, at_end):
    """Return an array of `shape` whose end (if `at_end`) or start is adjacent to a guard page."""
    size, page = 4 * math.prod(shape), mmap.PAGESIZE
    span = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, span + 2 * page), np.uint8)
    for start in (0, page + span):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    return memory[page + (span - size) * at_end :][:size].view(np.float32).reshape(shape)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
def test_no_access_is_out_of_bounds(at_end, monkeypatch):
    monkeypatch.setattr(
        cpu_conv, "_get_scratch_array", lambda name, *shape: create_guarded_array(shape, at_end)
    )
    for case in (
        factory(seed)
        for factory in (cases.create_random_conv, cases.create_random_pool)
        for seed in range(1, 40, 2)
    ):
        inputs = case.inputs | {
            name: create_guarded_array(array.shape, at_end) for name, array in case.feeds.items()
        }
        for name, array in case.feeds.items():
            inputs[name][:] = array
        assert_close(call_operator(case.op, inputs), case.expected)


def test_an_empty_batch_gives_an_empty_result():
    result = deform_conv2d(zeros(0, 4, 5, 5), zeros(0, 18, 3, 3), zeros(6, 4, 3, 3))
    assert result.shape == (0, 6, 3, 3)


def test_strided_and_read_only_inputs():
    case = cases.create_random_conv(2)
    inputs = {name: np.asfortranarray(array) for name, array in case.feeds.items()}
    inputs["weight"] = case.inputs["weight"].copy()
    inputs["weight"].flags.writeable = False
    assert_close(call_operator(case.op, inputs), case.expected)


def test_calls_from_several_threads():
    batch = [cases.create_random_conv(seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as threads:
        for case, actual in zip(
            batch, threads.map(lambda case: call_operator(case.op, case.inputs), batch), strict=True
        ):
            assert_close(actual, case.expected)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": zeros(4, 5, 5)}, ValueError, r"input: expected shape \[N, C, H, W\].*got \[4, 5, 5\]"),
        ({"input": zeros(1, 6, 5, 5)}, ValueError, "input channels: expected a multiple of 4 .*got 6"),
        ({"input": zeros(1, 4, 2, 5)}, ValueError, "input height: expected at least 3 .*got 2"),
        ({"offset": zeros(1, 18, 5, 5)}, ValueError, r"offset: .* = \[1, 18, 3, 3\], got \[1, 18, 5, 5\]"),
        ({"offset": zeros(1, 27, 3, 3)}, ValueError, "offset channels: expected a multiple of 18 .*got 27"),
        ({"offset": zeros(1, 54, 3, 3)}, ValueError, r"expected a multiple of 3 \(offset groups\), got 4"),
        ({"mask": zeros(1, 18, 3, 3)}, ValueError, r"mask: .* = \[1, 9, 3, 3\], got \[1, 18, 3, 3\]"),
        ({"bias": zeros(4)}, ValueError, r"bias: .* = \[6\], got \[4\]"),
        ({"stride": 0}, ValueError, r"stride: expected 2 integers of at least 1, got \(0, 0\)"),
        ({"stride": 1.5}, ValueError, r"stride: expected 2 integers .*got \(1.5, 1.5\)"),
        ({"padding": (1, 1, 1)}, ValueError, r"padding: expected 2 integers .*got \(1, 1, 1\)"),
        ({"border": "clamp"}, ValueError, "expected 'zero' or 'legacy', got 'clamp'"),
        ({"weight": zeros(6, 4, 3, 3, dtype=float)}, TypeError, "weight: expected float32, got float64"),
        ({"input": [[1.0]]}, TypeError, "input: expected a NumPy or CUDA array, got list"),
        ({"offset": None}, TypeError, "offset: expected a NumPy array, like input, got NoneType"),
    ],
)
def test_convolution_rejects_invalid_arguments(change, error, message):
    arguments = {"input": zeros(1, 4, 5, 5), "offset": zeros(1, 18, 3, 3), "weight": zeros(6, 4, 3, 3)}
    with pytest.raises(error, match=message):
        deform_conv2d(**arguments | change)


@pytest.mark.parametrize(
    ("pool", "change", "message"),
    [
        (deform_roi_pool, {"rois": zeros(3, 4)}, r"rois: .* = \[any, 5\], got \[3, 4\]"),
        (deform_roi_pool, {"rois": zeros(3, 5) + 2}, "expected an image from 0 to 1 in column 0, got 2"),
        (deform_roi_pool, {"offset": zeros(3, 2, 3, 3)}, r"offset: .* = \[3, 2, 2, 2\], got \[3, 2, 3, 3\]"),
        (deform_roi_pool, {"spatial_scale": 0}, "spatial scale: expected a positive number, got 0"),
        (deform_psroi_pool, {"group_size": 3}, "input channels: expected a multiple of 9 .*got 8"),
        (deform_psroi_pool, {"offset": zeros(3, 6, 2, 2)}, r"expected a multiple of 3 \(classes\), got 8"),
        (deform_psroi_pool, {"sample_per_part": 0}, "expected an integer of at least 1, got 0"),
    ],
)
def test_pooling_rejects_invalid_arguments(pool, change, message):
    size = {"output_size" if pool is deform_roi_pool else "pooled_size": 2}
    with pytest.raises(ValueError, match=message):
        pool(**{"input": zeros(2, 8, 5, 5), "rois": zeros(3, 5), "offset": None} | size | change)
