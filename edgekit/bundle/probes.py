"""Probes: stored inputs of a graph, with the outputs that the original float model produced."""

import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgekit.arrays import Array, Feeds

# The maximum number of probes that an export stores for one graph.
MAX_EXPORTED_PROBES = 8


@dataclass(frozen=True)
class Probe:
    inputs: Feeds
    outputs: Feeds


def select_evenly(calls: Sequence[Probe], count: int) -> list[Probe]:
    """Return up to `count` of `calls`, evenly spaced."""
    indices = np.unique(np.linspace(0, len(calls) - 1, count).round().astype(int))
    return [calls[index] for index in indices]


def split_batches(calls: Sequence[Probe]) -> list[Probe]:
    """Return one probe for each batch row."""
    return [
        Probe(inputs, outputs)
        for call in calls
        for inputs, outputs in zip(split_rows(call.inputs), split_rows(call.outputs), strict=True)
    ]


def split_rows(batch: Feeds) -> list[dict[str, Array]]:
    size = len(next(iter(batch.values())))
    return [{name: array[row : row + 1] for name, array in batch.items()} for row in range(size)]


def concatenate_rows(rows: Sequence[Feeds]) -> dict[str, Array]:
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def pack_probes(probes: Sequence[Probe]) -> bytes:
    arrays: dict[str, Array] = {
        f"{index}/{role}/{name}": array
        for index, probe in enumerate(probes)
        for role, feeds in (("input", probe.inputs), ("output", probe.outputs))
        for name, array in feeds.items()
    }
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def unpack_probes(content: bytes) -> list[Probe]:
    arrays_by_index: dict[int, dict[str, dict[str, Array]]] = defaultdict(lambda: {"input": {}, "output": {}})
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        for key in arrays.files:
            index, role, name = key.split("/", 2)
            arrays_by_index[int(index)][role][name] = arrays[key]
    return [
        Probe(arrays_by_index[index]["input"], arrays_by_index[index]["output"])
        for index in sorted(arrays_by_index)
    ]
