"""A graph's float outputs, computed without TensorRT, as the reference for validating engines."""

import hashlib
import io
import logging

import numpy as np

from edgekit import cache
from edgekit.arrays import Array, Feeds
from edgekit.backends.functions import GraphFunction
from edgekit.backends.onnxrt import load_graph
from edgekit.jetson import board
from edgekit.jetson.offline_cores import find_onnxruntime_error

log = logging.getLogger("edgekit")


def load_reference(model: bytes) -> GraphFunction:
    """Load `model` in ONNX Runtime or, where that would abort, in ONNX's slow NumPy evaluator with a disk cache."""
    if find_onnxruntime_error(board.ROOT) is None:
        return load_graph(model, simulate_int8=True)

    def run(feeds: Feeds) -> dict[str, Array]:
        inputs = [(name, array.shape, _hash_bytes(array.tobytes())) for name, array in sorted(feeds.items())]
        path = cache.get_entry_path(".reference", _hash_bytes(model), inputs)
        stored = cache.load_entry(path)
        if stored is None:
            stored = _evaluate_with_numpy(model, feeds)
            cache.save_entry(path, stored)
        with np.load(io.BytesIO(stored), allow_pickle=False) as arrays:
            names, *outputs = arrays.values()
        return dict(zip(names.tolist(), outputs, strict=True))

    return run


def _evaluate_with_numpy(model: bytes, feeds: Feeds) -> bytes:
    """Return an .npz file whose first array holds the output names, followed by the outputs."""
    from onnx.reference import ReferenceEvaluator

    log.info(
        "ONNX Runtime cannot run with cores offline, so NumPy computes the reference. This is done once."
    )
    evaluator = ReferenceEvaluator(model)
    # The evaluator's sigmoid computes both branches, and the unused one overflows.
    with np.errstate(all="ignore"):
        outputs = evaluator.run(None, dict(feeds))
    buffer = io.BytesIO()
    np.savez(buffer, evaluator.output_names, *outputs)
    return buffer.getvalue()


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
