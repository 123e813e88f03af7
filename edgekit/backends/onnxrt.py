"""The ONNX Runtime backend, on the CPU."""

import ctypes
import json
import logging
import os
import platform
import tempfile
import weakref
from collections import defaultdict
from pathlib import Path
from statistics import median
from types import ModuleType
from typing import Any

from edgekit import cache
from edgekit.arrays import Feeds
from edgekit.backends.functions import FunctionBackend, GraphFunction
from edgekit.backends.specs import ONNX_RUNTIME, describe_variants
from edgekit.bundle.manifest import Variant
from edgekit.bundle.store import Bundle
from edgekit.errors import EdgekitError
from edgekit.jetson import board
from edgekit.jetson.offline_cores import find_onnxruntime_error

_PROVIDERS = ["CPUExecutionProvider"]
_PROFILE_RUN_COUNT = 10
_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def _leak_sessions() -> None:
    """Keep all sessions alive in a forked child: a destructor would join threads that only the parent has."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_sessions)


def import_onnxruntime() -> ModuleType:
    """Import and return `onnxruntime`. All of edgekit uses this, since an unchecked import can abort the process."""
    if error := find_onnxruntime_error(board.ROOT):
        raise error
    import onnxruntime

    return onnxruntime


def get_default_thread_count(spare: int = 0) -> int:
    """Return the number of cores available to this process minus `spare`, clamped to [1, 8].

    These small networks cannot use more than 8 threads.
    """
    # ONNX Runtime's default counts all of the host's cores, and ignores the CPU affinity mask (`taskset`).
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(core_count - spare, 1), 8)


def load_graph(model: bytes, threads: int | None = None, simulate_int8: bool = False) -> GraphFunction:
    """Return a function that runs an ONNX graph on the CPU.

    Args:
        model: The serialised ONNX model.
        threads: The intra-op thread count. None selects `get_default_thread_count()`.
        simulate_int8: Run Q/DQ nodes in float. Graphs quantized for TensorRT need this, because their 8-bit weights
            saturate the x86 integer kernels.
    """
    options = _create_session_options(threads)
    options.add_session_config_entry("session.disable_quant_qdq", str(int(simulate_int8)))
    session = import_onnxruntime().InferenceSession(model, options, providers=_PROVIDERS)
    _sessions.add(session)
    output_names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(output_names, session.run(output_names, feeds), strict=True))


def _create_session_options(threads: int | None) -> Any:
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads or get_default_thread_count()
    options.log_severity_level = 3
    # Worker threads that spin-wait after a run take CPU time from decoding, encoding and other sessions.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # So do threads that spin-wait within a run for a preempted thread. Older releases ignore this setting.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "20")
    return options


def get_rejection_path(bundle: Bundle, graph: str, variant: Variant) -> Path:
    """Return the cache path where `build` records that `variant` of `graph` in `bundle` failed validation here."""
    hashes = [bundle.manifest.files[file] for file in (variant.file, bundle.manifest.graphs[graph].probes)]
    return cache.get_entry_path(".rejected", hashes, import_onnxruntime().__version__, platform.node())


def _select_variant(bundle: Bundle, graph: str) -> Variant:
    """Return the first variant of `graph` in fallback order that `build` has not rejected on this machine."""
    for (variant,) in ONNX_RUNTIME.get_fallback_order(bundle, graph):
        if cache.load_entry(get_rejection_path(bundle, graph, variant)) is None:
            return variant
        logging.getLogger("edgekit").warning(
            "The %s `%s` graph failed its probes here.", variant.precision, graph
        )
    raise EdgekitError(
        f"No variant of the `{graph}` graph gives correct results on this CPU.",
        f"For the reasons, or to check again: edgekit build {bundle.path} --backend onnxruntime",
    )


class OnnxRuntimeBackend(FunctionBackend):
    """A `Backend` that runs the graphs of `bundle` on `threads` CPU threads (None selects the default)."""

    spec = ONNX_RUNTIME
    name = spec.name

    def __init__(self, bundle: Bundle, threads: int | None = None) -> None:
        threads = threads or get_default_thread_count()
        self._bundle = bundle
        self._threads = threads
        self._entries = bundle.manifest.graphs
        self.variants = {graph: _select_variant(bundle, graph) for graph in self._entries}
        super().__init__(
            {graph: load_graph(bundle.read(v.file), threads) for graph, v in self.variants.items()}
        )
        version = import_onnxruntime().__version__
        self.description = (
            f"onnxruntime {version}, CPU threads: {threads} ({describe_variants(self.variants)})"
        )

    def profile_layers(self, graph: str, feeds: Feeds) -> dict[str, float]:
        options = _create_session_options(self._threads)
        durations_by_layer = defaultdict(list)
        with tempfile.TemporaryDirectory() as profile_directory:
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(profile_directory, "profile"))
            model = self._bundle.read(self.variants[graph].file)
            session = import_onnxruntime().InferenceSession(model, options, providers=_PROVIDERS)
            for _ in range(_PROFILE_RUN_COUNT):
                session.run(None, feeds)
            for event in json.loads(Path(session.end_profiling()).read_bytes()):
                if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
                    node = event["name"].removesuffix("_kernel_time")
                    durations_by_layer[f"{node} ({event['args']['op_name']})"].append(event["dur"])
        return {layer: median(microseconds) / 1e3 for layer, microseconds in durations_by_layer.items()}

    def get_max_batch_size(self, graph: str) -> int:
        return self._entries[graph].cpu_batch
