"""The deformable CUDA kernels: on a GPU if there is one, and otherwise their PTX through the fake driver.

test_cuda_offline.py also runs these with their source in Numba's simulator.
"""

import itertools
import shutil
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import onnx_ir as ir
import pytest

pytest.importorskip("numba")

from numba import config

from edgekit.plugins import cuda_arrays, cuda_launch, route_to_plugins
from edgekit.plugins.operators import DeformConv
from tests.plugins import cases, tensorrt_driver
from tests.plugins.cases import assert_close, call_operator

SIMULATED = config.ENABLE_CUDASIM
# float16 rounds the samples and the result, each to 1 part in 2048.
HALF_TOLERANCE = 2e-3

pytestmark = pytest.mark.filterwarnings("ignore:cuBLAS was not found")


@pytest.fixture(autouse=True)
def cuda_device(has_gpu, request, monkeypatch):
    cuda_arrays._prepare_operator.cache_clear()
    monkeypatch.setattr(cuda_arrays._CudaConvolution, "use_packed_by_signature", {})
    monkeypatch.setattr(cuda_arrays._PooledMemory, "free_blocks", [])
    if has_gpu and not SIMULATED:
        return
    if not shutil.which("cc"):
        pytest.skip("needs a GPU, or a C compiler to run PTX with")
    driver = request.getfixturevalue("fake_driver")
    from tests.fakes.cuda import FakeNumbaCuda

    driver.runs_ptx = True
    cuda_launch._load_kernel.cache_clear()
    monkeypatch.setattr(cuda_arrays, "cuda", FakeNumbaCuda(driver))
    monkeypatch.setattr(cuda_arrays, "find_cublas", lambda: None)
    monkeypatch.setattr(cuda_arrays, "_TIMED_LAUNCHES", 1)
    if SIMULATED:
        monkeypatch.setattr(cuda_launch.Launch, "run", create_simulated_run(driver))


def create_simulated_run(driver):
    from edgekit.plugins import cuda_kernels

    def run(launch, addresses, stream=0):
        arguments = [
            driver.view(addresses[a.slot], a.shape, a.dtype)
            if isinstance(a, cuda_launch.TensorArgument)
            else a
            for a in launch.arguments
        ]
        kernel = getattr(cuda_kernels, launch.kernel)[launch.blocks, cuda_launch.THREADS_PER_BLOCK]
        driver.enqueue(lambda: kernel(*arguments), stream)

    return run


@pytest.fixture(params=cases.list_case_names(seeds=0 if SIMULATED else 24))
def case(request):
    return cases.load_case(request)


def to_device(array):
    return cuda_arrays.cuda.to_device(array)


def create_small_conv():
    """Return a case with extreme offsets, and more channels in an offset group than one thread samples."""
    op = DeformConv((2, 1), strides=(1, 2), pads=(1, 0, 1, 0), group=2)
    return cases.create_conv_case(np.random.default_rng(1), op, (2, 18, 3, 5), 2, extreme_offsets=True)


def compute_on_device(op, inputs):
    arrays = {name: array if array is None else to_device(array) for name, array in inputs.items()}
    return call_operator(op, arrays).copy_to_host()


def test_matches_the_reference(case):
    assert_close(compute_on_device(case.op, case.inputs), case.expected)


@pytest.mark.parametrize(
    "factory", [create_small_conv, lambda: cases.create_random_pool(3)], ids=["conv", "pool"]
)
def test_float16_matches_float32_on_the_same_values(factory):
    case = factory()
    with np.errstate(over="ignore"):
        half = {name: array.astype("f4" if name == "rois" else "f2") for name, array in case.feeds.items()}
    actual = compute_on_device(case.op, half)
    assert actual.dtype == np.float16
    assert_close(
        actual,
        compute_on_device(case.op, {name: array.astype("f4") for name, array in half.items()}),
        HALF_TOLERANCE,
    )


def create_half_conv(channels, offset_groups, offsets="f2"):
    """Return an operator that supports channel packing, and its inputs in float16."""
    op = DeformConv((2, 2), pads=(1, 0, 1, 0), offset_group=offset_groups)
    case = cases.create_conv_case(
        np.random.default_rng(channels), op, (2, channels, 3, 4), 3, extreme_offsets=True
    )
    with np.errstate(over="ignore"):
        return op, {name: a.astype(offsets if name == "offset" else "f2") for name, a in case.feeds.items()}


def patch_timer(monkeypatch, plain, packed):
    """Make the kernels take `plain` and `packed` seconds. Each is timed twice, and the second timing is used."""
    ticks = itertools.accumulate(itertools.cycle([0, 0, 0, plain, 0, 0, 0, packed]))
    monkeypatch.setattr(cuda_arrays, "perf_counter", lambda: next(ticks))


def record_kernel_names(monkeypatch):
    names, run = [], cuda_launch.Launch.run
    monkeypatch.setattr(
        cuda_launch.Launch, "run", lambda self, *rest: (names.append(self.kernel), run(self, *rest))
    )
    return names


@pytest.mark.parametrize("packed_seconds", [1, 3])
@pytest.mark.parametrize("layer", [(8, 1), (48, 2, "f4")])
def test_channels_are_packed_where_that_is_faster(layer, packed_seconds, monkeypatch):
    op, half = create_half_conv(*layer)
    expected = compute_on_device(op, {name: array.astype("f4") for name, array in half.items()})
    patch_timer(monkeypatch, 2, packed_seconds)
    compute_on_device(op, half | {"input": 0 * half["input"]})
    assert not cuda_arrays._CudaConvolution.use_packed_by_signature
    patch_timer(monkeypatch, 2, packed_seconds)
    assert_close(compute_on_device(op, half), expected, HALF_TOLERANCE)
    names = record_kernel_names(monkeypatch)
    assert_close(compute_on_device(op, half), expected, HALF_TOLERANCE)
    sampling = ["pack_channels", "sample_packed_columns"] if packed_seconds < 2 else ["sample_columns"]
    assert [name for name in names if name != "add_product"] == sampling


def test_incorrect_packing_falls_back_to_plain_sampling(monkeypatch):
    op, half = create_half_conv(8, 1)
    pack = cuda_launch.pack_channels
    monkeypatch.setattr(
        cuda_launch, "pack_channels", lambda packed, input: pack(packed, input.reshape(2, 8, 1, 6))
    )
    patch_timer(monkeypatch, 2, 1)
    with pytest.warns(UserWarning, match="faster kernel fails"):
        actual = compute_on_device(op, half)
    assert_close(
        actual,
        compute_on_device(op, {name: array.astype("f4") for name, array in half.items()}),
        HALF_TOLERANCE,
    )


def test_result_memory_is_reused_only_after_deletion():
    case = cases.create_random_pool(3)
    arrays = {name: to_device(array) for name, array in case.feeds.items()}
    first = call_operator(case.op, case.inputs | arrays)
    second = call_operator(case.op, case.inputs | arrays | {"input": to_device(-case.inputs["input"])})
    assert_close(first.copy_to_host(), case.expected)
    freed = get_address(second)
    del second
    assert get_address(call_operator(case.op, case.inputs | arrays)) == freed


def test_a_strided_array_is_rejected():
    interface = to_device(np.zeros((2, 3), "f4")).__cuda_array_interface__ | {"strides": (4, 8)}
    with pytest.raises(ValueError, match="offset: expected a C-contiguous array"):
        cuda_arrays.wrap_cuda_array("offset", interface)


def test_extreme_offsets():
    for case in (create_small_conv(), cases.create_random_pool(3)):
        assert_close(compute_on_device(case.op, case.inputs), case.expected)


@pytest.mark.parametrize("seed", [0, 3])
@pytest.mark.parametrize(
    "change", [cases.remove_rois, cases.insert_degenerate_rois, cases.insert_invalid_image_indices]
)
def test_pooling_with_empty_or_degenerate_rois(change, seed):
    case = change(cases.create_random_pool(seed))
    assert_close(compute_on_device(case.op, case.inputs), case.expected)


def test_the_product_kernel_is_used_without_cublas(monkeypatch):
    monkeypatch.setattr(cuda_arrays, "find_cublas", lambda: None)
    case = create_small_conv()
    with pytest.warns(UserWarning, match="cuBLAS was not found"):
        assert_close(compute_on_device(case.op, case.inputs), case.expected)


def test_mixed_host_and_device_arrays_are_rejected():
    case = create_small_conv()
    with pytest.raises(TypeError, match="weight: expected a CUDA array, like input, got ndarray"):
        call_operator(case.op, case.inputs | {"input": to_device(case.inputs["input"])})


class PluginRun:
    """A routed case's plugin, reloaded as from an engine, with its tensors on the device."""

    def __init__(self, case):
        trt = tensorrt_driver.import_tensorrt()
        node = tensorrt_driver.create_routed_node(case)
        self.case = case
        self.plugin = tensorrt_driver.reload_plugin(trt, tensorrt_driver.create_plugin(trt, node))
        self.inputs = [to_device(case.inputs[value.name]) for value in node.inputs]
        self.output = to_device(np.full(tuple(node.outputs[0].shape), np.nan, np.float32))
        self.shapes = [
            [tensorrt_driver.describe_tensor(trt, array.shape) for array in side]
            for side in (self.inputs, [self.output])
        ]

    def enqueue(self, stream):
        pointers = [[get_address(array) for array in side] for side in (self.inputs, [self.output])]
        self.plugin.enqueue(*self.shapes, *pointers, 0, stream)

    def compute_result(self):
        """Return the output of the routed graph, computed from the plugin's output."""
        model = cases.create_case_model(self.case)
        route_to_plugins(model)
        node = next(node for node in model.graph if node.domain)
        if node.outputs[0].is_graph_output():
            return self.output.copy_to_host()
        fed = ir.Value(name="fed", type=node.outputs[0].type, shape=node.outputs[0].shape)
        node.outputs[0].replace_all_uses_with(fed)
        model.graph.remove(node, safe=True)
        model.graph.inputs[:] = [fed]
        return cases.run_model(model, {"fed": self.output.copy_to_host()})


def get_address(array):
    return array.__cuda_array_interface__["data"][0]


def check_result(result):
    status, *values = result
    assert status == 0, status
    return values[0] if values else None


@pytest.mark.skipif(SIMULATED, reason="the simulator captures nothing")
def test_enqueue_inside_a_captured_graph(case):
    """Capture in global mode fails on any allocation, synchronous copy or synchronisation."""
    from cuda.bindings import driver

    plugin_run = PluginRun(case)
    plugin_run.plugin.on_shape_change(*plugin_run.shapes)
    stream = check_result(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
    with getattr(cuda_arrays.cuda, "defer_cleanup", nullcontext)():
        check_result(
            driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        )
        plugin_run.enqueue(int(stream))
        graph = check_result(driver.cuStreamEndCapture(stream))
    assert np.isnan(plugin_run.output.copy_to_host()).all()
    check_result(driver.cuGraphLaunch(check_result(driver.cuGraphInstantiate(graph, 0)), stream))
    check_result(driver.cuStreamSynchronize(stream))
    assert_close(plugin_run.compute_result(), case.expected)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_clean_under_compute_sanitizer(has_gpu):
    if not has_gpu:
        pytest.skip("needs a GPU")
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-n0",
        __file__,
        "-k",
        "reference or float16 or extreme or degenerate or packed",
    ]
    assert subprocess.run(["compute-sanitizer", "--error-exitcode", "1", *tests]).returncode == 0
