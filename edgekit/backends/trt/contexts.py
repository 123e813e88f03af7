"""Execution contexts. TensorRT for RTX compiles kernels for each, which takes seconds unless they are cached."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from edgekit import cache
from edgekit.errors import EdgekitError


class ContextFactory:
    """Creates execution contexts with user-managed scratch memory.

    Args:
        trt: The TensorRT module.
        engine: The deserialised `ICudaEngine`.
        kernel_cache_path: The cache entry for the kernels that TensorRT for RTX compiles.
    """

    def __init__(self, trt: Any, engine: Any, kernel_cache_path: Path) -> None:
        self._engine = engine
        self._kernel_cache_path = kernel_cache_path
        self._strategy_or_config = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._runtime_cache = None
        self._stored_size = 0
        if hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
            config = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(self._strategy_or_config)
            # The shape-specialised kernels would otherwise be compiled only after the CUDA graph is captured.
            config.dynamic_shapes_kernel_specialization_strategy = (
                trt.DynamicShapesKernelSpecializationStrategy.EAGER
            )
            self._runtime_cache = config.create_runtime_cache()
            self._strategy_or_config = config
            if (stored := cache.load_entry(kernel_cache_path)) and self._runtime_cache.deserialize(stored):
                self._stored_size = len(stored)
            config.set_runtime_cache(self._runtime_cache)

    def create_context(self) -> Any:
        """Return a new `IExecutionContext`. The caller sets its scratch memory."""
        context = self._engine.create_execution_context(self._strategy_or_config)
        if context is None:
            raise EdgekitError(
                "TensorRT could not create an execution context.", "See TensorRT's error message above."
            )
        return context

    def save_kernels(self) -> None:
        """Write the compiled kernels to the cache, if they have grown since the last read or write."""
        content = b"" if self._runtime_cache is None else bytes(self._runtime_cache.serialize())
        if len(content) > self._stored_size:
            with suppress(EdgekitError):  # A full or read-only disk must not stop a running tracker.
                cache.save_entry(self._kernel_cache_path, content)
            self._stored_size = len(content)
