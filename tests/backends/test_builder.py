"""The installed TensorRT's builder, and what differs between editions and releases. See also test_bindings.py."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import onnx
import pytest

from edgekit import EdgekitError
from edgekit.backends.trt import builder
from edgekit.backends.trt.contexts import ContextFactory
from edgekit.bundle.store import open_bundle
from edgekit.validation.candidates import get_buildable_tiers

HOPPER, ADA = (
    SimpleNamespace(capability=capability, description=f"sm_{capability}") for capability in ("90", "89")
)
GRAPH = """
<ir_version: 8, opset_import: ["" : 17, "unknown" : 1]>
graph (float[batch, 4] x) => (float[batch, 4] y) {{ y = {operator}(x) }}
"""


@pytest.fixture
def build_engine(has_gpu):
    """A function that builds a one-operator engine. TensorRT for RTX can build without a GPU."""
    if builder.find_tensorrt_module() != "tensorrt_rtx" and not (has_gpu and builder.find_tensorrt_module()):
        pytest.skip("needs a TensorRT that can build here")

    def build_operator(operator, batch):
        graph = onnx.parser.parse_model(GRAPH.format(operator=operator)).SerializeToString()
        return builder.load_builder().build(graph, {"batch": batch}, for_this_gpu=has_gpu)[0]

    return build_operator


def test_the_real_builder_builds_an_engine_with_a_dynamic_batch_size(build_engine):
    assert (
        build_engine("Relu", (1, 2, 8))[1:4] == b"trt"
    )  # The magic number. Its first byte depends on the edition.


def test_a_parse_error_includes_the_parsers_message(build_engine):
    with pytest.raises(EdgekitError, match="cannot parse the graph: .*[pP]lugin"):
        build_engine("unknown.Mystery", (1, 1, 1))


@pytest.fixture
def install_tensorrt(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")

    def install_version(name, version):
        capabilities = SimpleNamespace(SM89=89)
        mock_builder = builder.TensorRTBuilder(
            MagicMock(__version__=version, ComputeCapability=capabilities), name
        )
        monkeypatch.setattr(builder, "load_builder", lambda: mock_builder)
        return mock_builder

    return install_version


def test_a_gpu_unsupported_by_rtx_is_named_in_the_error(install_tensorrt):
    for name, version in [("tensorrt", "10.3.0"), ("tensorrt_rtx", "1.6.1.120")]:
        assert install_tensorrt(name, version) is builder.load_builder_for_gpu(HOPPER)
    assert install_tensorrt("tensorrt_rtx", "1.7.1.116") is builder.load_builder_for_gpu(ADA)
    with pytest.raises(EdgekitError, match=r"does not run on this GPU \(sm_90\)"):
        builder.load_builder_for_gpu(HOPPER)


def test_only_rtx_disables_tf32_process_wide(install_tensorrt):
    install_tensorrt("tensorrt", "10.3.0")
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "1"
    install_tensorrt("tensorrt_rtx", "1.7.1.116")
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"


@pytest.mark.parametrize(("version", "precisions"), [("1.6.1", ["fp16"]), ("1.7.1", ["int8", "fp16"])])
def test_int8_is_a_candidate_only_on_releases_that_support_it(
    install_tensorrt, siamfc_int8_bundle, version, precisions
):
    first_tier = get_buildable_tiers(
        open_bundle(siamfc_int8_bundle), "step", install_tensorrt("tensorrt_rtx", version)
    )[0]
    assert [variant.precision for variant in first_tier] == precisions


def test_compiled_kernels_are_cached_for_the_next_process(tmp_path):
    first_engine, second_engine = MagicMock(), MagicMock()
    first_cache, second_cache = (
        engine.create_runtime_config().create_runtime_cache() for engine in (first_engine, second_engine)
    )
    first_cache.serialize.return_value = b"kernels"
    ContextFactory(MagicMock(), first_engine, tmp_path / "entry").save_kernels()
    ContextFactory(MagicMock(), second_engine, tmp_path / "entry")
    ContextFactory(MagicMock(), first_engine, tmp_path / "entry" / "unwritable").save_kernels()
    first_cache.deserialize.assert_not_called()
    second_cache.deserialize.assert_called_once_with(b"kernels")


def test_stock_plugins_are_registered_before_any_engine_is_parsed_or_loaded(install_tensorrt):
    mock_builder = install_tensorrt("tensorrt", "10.3.0")
    mock_builder.trt.init_libnvinfer_plugins.assert_called_once_with(mock_builder.logger, "")


def test_the_error_for_a_missing_dla_library_names_its_package(tmp_path, monkeypatch):
    (tmp_path / "tensorrt.py").write_text("import ctypes; ctypes.CDLL('/absent/libnvdla_compiler.so')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)
    with pytest.raises(EdgekitError, match="apt install nvidia-l4t-dla-compiler"):
        builder.load_builder.__wrapped__()


@pytest.mark.parametrize(("available_mib", "expected_mib"), [(3000, [2048, 512]), (700, [512, 256])])
def test_the_builders_memory_pools_fit_the_available_memory(install_tensorrt, available_mib, expected_mib):
    mock_builder = install_tensorrt("tensorrt", "10.3.0")
    graph = onnx.parser.parse_model(GRAPH.format(operator="Relu")).SerializeToString()
    mock_builder.trt.Builder().build_serialized_network.return_value = b"engine"
    config = mock_builder.trt.Builder().create_builder_config()
    config.create_timing_cache().serialize.return_value = b"timings"
    mock_builder.build(graph, {"batch": (1, 1, 1)}, available_bytes=available_mib << 20)
    limits = dict(call.args for call in config.set_memory_pool_limit.call_args_list)
    pools = mock_builder.trt.MemoryPoolType
    assert [limits[pools.TACTIC_DRAM] >> 20, limits[pools.WORKSPACE] >> 20] == expected_mib
