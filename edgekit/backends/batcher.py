"""The sole owner of a model's runners. It batches input rows from any targets and frames into calls."""

import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from edgekit.arrays import Array, Feeds
from edgekit.backends.protocol import Backend, Runner
from edgekit.crops import Crop, CropBatch, Inputs, Row
from edgekit.errors import EdgekitError


class StageTimer(threading.local):
    """The duration in seconds of each stage of this thread's latest call of a model."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._start_time = 0.0

    def start(self) -> None:
        self.seconds = {}
        self._start_time = perf_counter()

    def add(self, stage: str, seconds: float) -> None:
        self.seconds[stage] = self.seconds.get(stage, 0.0) + seconds

    def finish(self, stage: str) -> None:
        """Add to `stage` the time since `start` that is not attributed to any stage."""
        self.add(stage, perf_counter() - self._start_time - sum(self.seconds.values()))


@dataclass(eq=False)
class StatefulBatch:
    """Rows that share each call of a graph, and the runner that stores their state in the order of `keys`."""

    graph: str
    runner: Runner
    keys: list[int]


@dataclass(eq=False)
class _PendingRequest:
    """One thread's rows, waiting for a GPU."""

    rows: Sequence[Row]
    outputs: dict[str, Array] | None = None


class Batcher:
    """Any number of threads may call `run` and `run_rows`, since each call has exclusive use of a runner.

    On a GPU, rows that arrive while it is busy share its next call.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.stage_timer = StageTimer()
        self.stateful_batches: list[StatefulBatch] = []
        self._runners: list[Runner] = []
        self._idle_runners: dict[str, list[Runner]] = defaultdict(list)
        self._request_queues: dict[str, deque[_PendingRequest]] = defaultdict(deque)
        self._gpu_lock = threading.Lock()
        self._closed = False

    def run(self, graph: str, inputs: Inputs) -> dict[str, Array]:
        """Run `graph` once on `inputs`, which include the batch axis, and return its outputs."""
        runner = self._acquire_runner(graph)
        try:
            return self._run_timed(runner, inputs)
        finally:
            self._idle_runners[graph].append(runner)

    def run_rows(self, graph: str, rows: Sequence[Row]) -> dict[str, Array]:
        """Return the outputs of `graph` for one or more `rows`, in as few calls as the backend allows."""
        if not self.backend.on_gpu:
            return self._run_in_chunks(graph, rows)
        own_request = _PendingRequest(rows)
        queue = self._request_queues[graph]
        queue.append(own_request)
        enqueue_time = perf_counter()
        with self._gpu_lock:
            self.stage_timer.add("network", perf_counter() - enqueue_time)
            if own_request.outputs is None:
                pending = [queue.popleft() for _ in range(len(queue))]
                other_requests = [request for request in pending if request is not own_request]
                try:
                    self._run_requests(graph, [own_request, *other_requests])
                except EdgekitError:
                    if not other_requests:
                        raise
                    # Another thread's rows may have caused the error, so each thread retries with its own.
                    self._run_requests(graph, [own_request])
        assert own_request.outputs is not None
        return own_request.outputs

    def add_row_state(self, graph: str, key: int, state: Feeds) -> None:
        """Store `state`, one row of `graph`'s inputs, on the device under `key`, in one of `stateful_batches`."""
        max_batch_size = self.backend.get_max_batch_size(graph)
        graph_batches = (batch for batch in self.stateful_batches if batch.graph == graph)
        batch = next((batch for batch in graph_batches if len(batch.keys) < max_batch_size), None)
        if batch is None:
            batch = StatefulBatch(graph, self._acquire_runner(graph), [])
            self.stateful_batches.append(batch)
        else:
            state = {
                name: np.concatenate([rows, state[name]]) for name, rows in batch.runner.get_state().items()
            }
        batch.runner.set_state(state)
        batch.keys.append(key)

    def get_row_state(self, key: int) -> dict[str, Array]:
        """Return a copy of the state stored under `key`. Each array has a batch axis of length 1."""
        batch, row = self._find_row(key)
        return {name: rows[row : row + 1] for name, rows in batch.runner.get_state().items()}

    def set_row_state(self, key: int, changes: Feeds) -> None:
        """Replace the arrays that `changes` names in the state stored under `key`. Other rows are unchanged."""
        batch, row = self._find_row(key)
        state = batch.runner.get_state()
        for name, value in changes.items():
            state[name][row : row + 1] = value
        batch.runner.set_state(state)

    def remove_row_state(self, key: int) -> None:
        """Delete the state stored under `key`."""
        batch, row = self._find_row(key)
        del batch.keys[row]
        if batch.keys:
            batch.runner.set_state(
                {name: np.delete(rows, row, 0) for name, rows in batch.runner.get_state().items()}
            )
        else:
            self.stateful_batches.remove(batch)
            self._idle_runners[batch.graph].append(batch.runner)

    def run_stateful_batch(self, batch: StatefulBatch, rows: Sequence[Row]) -> dict[str, Array]:
        """Run `batch` once, with one of `rows` for each of its keys, and return the outputs."""
        return self._run_timed(batch.runner, stack_rows(rows, len(rows)))

    def require_open(self) -> None:
        if self._closed:
            raise EdgekitError("This model is closed.", "Use it inside its `with` block, or load it again.")

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._idle_runners.clear()
            while self._runners:
                self._runners.pop().close()
            self.backend.close()

    def _find_row(self, key: int) -> tuple[StatefulBatch, int]:
        batch = next(batch for batch in self.stateful_batches if key in batch.keys)
        return batch, batch.keys.index(key)

    def _run_requests(self, graph: str, requests: Sequence[_PendingRequest]) -> None:
        outputs = self._run_in_chunks(graph, [row for request in requests for row in request.rows])
        start = 0
        for request in requests:
            end = start + len(request.rows)
            request.outputs = {name: array[start:end] for name, array in outputs.items()}
            start = end

    def _run_in_chunks(self, graph: str, rows: Sequence[Row]) -> dict[str, Array]:
        max_batch_size = self.backend.get_max_batch_size(graph)
        runner = self._acquire_runner(graph)
        try:
            chunk_outputs = []
            for start in range(0, len(rows), max_batch_size):
                chunk = rows[start : start + max_batch_size]
                batch_size = min(runner.get_padded_batch_size(len(chunk)), max_batch_size)
                outputs = self._run_timed(runner, stack_rows(chunk, batch_size))
                chunk_outputs.append({name: array[: len(chunk)] for name, array in outputs.items()})
        finally:
            self._idle_runners[graph].append(runner)
        if len(chunk_outputs) == 1:
            return chunk_outputs[0]
        return {name: np.concatenate([part[name] for part in chunk_outputs]) for name in chunk_outputs[0]}

    def _acquire_runner(self, graph: str) -> Runner:
        """Reuse an idle runner if possible, since a new one on a GPU allocates buffers and captures a CUDA graph."""
        self.require_open()
        try:
            return self._idle_runners[graph].pop()
        except IndexError:
            runner = self.backend.create_runner(graph)
            self._runners.append(runner)
            return runner

    def _run_timed(self, runner: Runner, inputs: Inputs) -> dict[str, Array]:
        start_time = perf_counter()
        outputs = runner.run(inputs)
        elapsed = perf_counter() - start_time
        if runner.crop_seconds:
            self.stage_timer.add("crop", runner.crop_seconds)
        self.stage_timer.add("copy", runner.copy_seconds)
        self.stage_timer.add("network", elapsed - runner.crop_seconds - runner.copy_seconds)
        return outputs


def stack_rows(rows: Sequence[Row], batch_size: int) -> Inputs:
    """Return `rows` as inputs with a batch axis, padded to `batch_size`."""
    return {name: _stack_values([row[name] for row in rows], batch_size) for name in rows[0]}


def _stack_values(values: list[Any], batch_size: int) -> Array | CropBatch:
    first = values[0]
    if isinstance(first, list):
        requests = [crop for crops in values for crop in crops]
        return CropBatch(requests, (batch_size, len(first), *first[0].shape))
    if isinstance(first, Crop):
        return CropBatch(values, (batch_size, *first.shape))
    dtype = first.dtype if isinstance(first, np.ndarray) else np.float32
    padding = [first] * (batch_size - len(values))
    return np.array(values + padding, dtype)
