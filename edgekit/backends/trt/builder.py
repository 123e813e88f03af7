"""Importing the installed TensorRT, and building engines from ONNX graphs with it."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from edgekit.backends.trt.gpu import Gpu
from edgekit.errors import EdgekitError
from edgekit.plugins.trt_fields import can_read_plugin_fields

_MODULE_NAMES = ("tensorrt", "tensorrt_rtx")
_INSTALL_REMEDY = (
    "On a Jetson: sudo apt install python3-libnvinfer, and make the venv with --system-site-packages. "
    "Elsewhere: pip install tensorrt (or tensorrt-rtx)."
)
_INSTALL_DLA_REMEDY = (
    "Some JetPack 6 images lack it: sudo apt install nvidia-l4t-dla-compiler && sudo ldconfig"
)
_MAX_WORKSPACE_BYTES = 512 << 20


def find_tensorrt_module() -> str | None:
    """Return the name of the installed TensorRT module, without importing it."""
    return next((name for name in _MODULE_NAMES if importlib.util.find_spec(name)), None)


@functools.cache
def load_builder() -> "TensorRTBuilder":
    """Return the process's one builder. TensorRT keeps the first logger that it is given."""
    name = find_tensorrt_module()
    if name is None:
        raise EdgekitError("TensorRT is not installed.", _INSTALL_REMEDY)
    try:
        module = importlib.import_module(name)
    except (ImportError, OSError) as error:
        remedy = _INSTALL_DLA_REMEDY if "libnvdla" in str(error) else _INSTALL_REMEDY
        raise EdgekitError(f"{name} is installed but does not load: {error}", remedy) from error
    if name == "tensorrt" and _parse_version(module) < (10, 3):
        raise EdgekitError(
            f"edgekit runs on TensorRT 10.3 or later, and this is {module.__version__}.",
            "Upgrade to JetPack 6.1 or later, or give the bundle's ONNX files to trtexec.",
        )
    return TensorRTBuilder(module, name)


def load_builder_for_gpu(gpu: Gpu) -> "TensorRTBuilder":
    """Return the builder, or raise EdgekitError if the installed TensorRT does not support `gpu`."""
    builder = load_builder()
    if not builder.supports_gpu(gpu):
        raise EdgekitError(
            f"{builder.description} does not run on this GPU ({gpu.description}).",
            "Install the full TensorRT: pip install tensorrt",
        )
    return builder


def _parse_version(module: Any) -> tuple[int, ...]:
    return tuple(map(int, module.__version__.split(".")[:2]))


class TensorRTBuilder:
    """The TensorRT module `trt`, with the capabilities that differ between its editions and releases."""

    def __init__(self, module: Any, name: str) -> None:
        self.trt = module
        self.description = f"{name} {module.__version__}"
        # TensorRT for RTX times no tactics while building, and aborts the process on a plugin node.
        self._is_rtx = name == "tensorrt_rtx"
        self._is_early_rtx = self._is_rtx and _parse_version(module) < (1, 7)
        self.supports_plugins = not self._is_rtx and can_read_plugin_fields(module)
        self.supports_int8 = not self._is_early_rtx
        if self._is_rtx:
            # It ignores the builder's TF32 flag, and compiles at run time, so the variable has to stay set.
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        self.logger = module.Logger(module.Logger.ERROR)
        if not self._is_rtx:
            # The parser maps RoiAlign and others to stock plugins, which parsing and loading both need.
            module.init_libnvinfer_plugins(self.logger, "")

    def supports_gpu(self, gpu: Gpu) -> bool:
        """From 1.7, TensorRT for RTX loads no engine on a GPU that `ComputeCapability` does not list."""
        if not self._is_rtx or self._is_early_rtx:
            return True
        return hasattr(self.trt.ComputeCapability, f"SM{gpu.capability}")

    def register_plugins(self) -> None:
        from edgekit.plugins import register_plugins

        register_plugins(self.trt)

    def build(
        self,
        graph: bytes,
        dims: Mapping[str, tuple[int, int, int]],
        timings: bytes = b"",
        for_this_gpu: bool = True,
        available_bytes: int | None = None,
    ) -> tuple[bytes, bytes]:
        """Build a strongly typed engine.

        Args:
            graph: A serialised ONNX model.
            dims: The minimum, typical and maximum size of each named input dimension.
            timings: A serialised timing cache to start from.
            for_this_gpu: False lets TensorRT for RTX build without a GPU.
            available_bytes: The free memory that the GPU shares with the CPU, which then limits the builder.

        Returns:
            The serialised engine, and `timings` with the entries that this build added.
        """
        trt = self.trt
        builder = trt.Builder(self.logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self.logger)
        if not parser.parse(graph):
            reasons = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
            raise EdgekitError(
                f"{self.description} cannot parse the graph: {reasons}",
                "Use --backend onnxruntime, or a newer TensorRT.",
            )
        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)  # TF32 has FP16's mantissa, which flips arg-max decisions.
        if for_this_gpu and self._is_rtx:
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
        if available_bytes:
            self._limit_memory(config, available_bytes)
        config.add_optimization_profile(_create_profile(builder, graph, dims))
        timing_cache = None if self._is_rtx else _attach_timing_cache(config, timings)
        engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise EdgekitError(
                f"{self.description} could not build an engine; its reason is printed above.",
                "If it ran out of memory, close other programs. --backend onnxruntime needs no engine.",
            )
        return bytes(engine), b"" if timing_cache is None else bytes(timing_cache.serialize())

    def _limit_memory(self, config: Any, available_bytes: int) -> None:
        """By default, tactics may use 75% of a board's total memory, however little of it is free."""
        tactic_bytes = 1 << (available_bytes.bit_length() - 1)  # TACTIC_DRAM takes only a power of two.
        workspace_bytes = min(_MAX_WORKSPACE_BYTES, tactic_bytes // 2)
        config.set_memory_pool_limit(self.trt.MemoryPoolType.TACTIC_DRAM, tactic_bytes)
        config.set_memory_pool_limit(self.trt.MemoryPoolType.WORKSPACE, workspace_bytes)


def _create_profile(builder: Any, graph: bytes, dims: Mapping[str, tuple[int, int, int]]) -> Any:
    from edgekit.graphs.editing import get_input_specs

    profile = builder.create_optimization_profile()
    for name, spec in get_input_specs(graph).items():
        ranges = [dims[size] if isinstance(size, str) else (size,) * 3 for size in spec.shape]
        min_shape, typical_shape, max_shape = ([sizes[index] for sizes in ranges] for index in range(3))
        profile.set_shape(name, min_shape, typical_shape, max_shape)
    return profile


def _attach_timing_cache(config: Any, timings: bytes) -> Any:
    """Attach the timing cache `timings` to `config`, or an empty one if TensorRT rejects it."""
    timing_cache = config.create_timing_cache(timings)
    if timing_cache is None or not config.set_timing_cache(timing_cache, False):
        timing_cache = config.create_timing_cache(b"")
        config.set_timing_cache(timing_cache, False)
    return timing_cache
