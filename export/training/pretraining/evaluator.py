"""Scoring weights and settings with the real tracking loop, batched over runs and spread over processes."""

import multiprocessing
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from edgekit.arrays import Array, BgrImage, Feeds
from edgekit.backends.functions import FunctionBackend
from edgekit.evaluation.boxes import compute_one_pass_scores
from edgekit.evaluation.one_pass import require_sequences, track_target
from edgekit.export.family import GraphSpec
from edgekit.export.networks import load_network
from edgekit.export.registry import find_model
from edgekit.export.training.pretraining.protocol import Traversal, select_frames
from edgekit.sot.families.target import TrackerSettings
from edgekit.sot.tracker import Tracker

# cuDNN plans each new batch size, so GPU batches are padded to a multiple of this.
_GPU_BATCH_MULTIPLE = 8

# Maps a weights file, settings and a protocol to each sequence's mean success AUC, in the order of their names.
Evaluator = Callable[[str | None, TrackerSettings, Sequence[Traversal]], Array]
# A graph's name, one run's inputs, and where to put its outputs. None says that a run has ended.
_Request = tuple[str, Feeds, Future[dict[str, Array]]] | None


@contextmanager
def open_evaluator(model: str, dataset: Path, worker_count: int) -> Iterator[Evaluator]:
    """Start `worker_count` processes, each of which keeps its share of the decoded frames in memory."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(worker_count)]

        def evaluate(weights: str | None, settings: TrackerSettings, protocol: Sequence[Traversal]) -> Array:
            futures = [
                worker.submit(score_shard, model, weights, settings, protocol, dataset, index, worker_count)
                for index, worker in enumerate(workers)
            ]
            scores = {name: score for future in futures for name, score in future.result().items()}
            return np.array([scores[name] for name in sorted(scores)])

        yield evaluate


def score_shard(
    model: str,
    weights: str | None,
    settings: TrackerSettings,
    protocol: Sequence[Traversal],
    dataset: Path,
    shard_index: int = 0,
    shard_count: int = 1,
) -> dict[str, float]:
    """Return the mean success AUC over `protocol`, by name, for one in every `shard_count` sequences."""
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    network = load_network(model, weights).network
    settings = network.adapt_settings(settings)
    graphs = network.create_graphs(settings, find_model(model).pixels, network.FORMS[0])
    for graph in graphs.values():
        graph.module.to("cuda" if torch.cuda.is_available() else "cpu")
    runs = [
        (name, [frames[index] for index in indices], boxes[indices])
        for name, frames, boxes in _decode_shard(dataset, shard_index, shard_count)
        for indices in select_frames(boxes, protocol)
    ]
    requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
    with ThreadPoolExecutor(max(len(runs), 1)) as threads:
        futures = [threads.submit(_score_run, requests, settings, frames, boxes) for _, frames, boxes in runs]
        _serve_requests(graphs, requests, len(runs))
    scores: dict[str, list[float]] = {}
    for (name, *_), future in zip(runs, futures, strict=True):
        scores.setdefault(name, []).append(future.result())
    return {name: float(np.mean(values)) for name, values in scores.items()}


@cache
def _decode_shard(
    dataset: Path, shard_index: int, shard_count: int
) -> list[tuple[str, list[BgrImage], Array]]:
    sequences = require_sequences(dataset)[shard_index::shard_count]
    return [(sequence.name, list(sequence.frames), sequence.boxes) for sequence in sequences]


def _score_run(requests: Any, settings: TrackerSettings, frames: list[BgrImage], boxes: Array) -> float:
    def run_graph(name: str, feeds: Feeds) -> dict[str, Array]:
        outputs: Future[dict[str, Array]] = Future()
        requests.put((name, feeds, outputs))
        return outputs.result()

    try:
        backend = FunctionBackend({name: partial(run_graph, name) for name in ("init", "step")})
        with Tracker(backend, settings) as tracker:
            track = np.array([result.box for result in track_target(tracker, frames, boxes[0])])
    finally:
        requests.put(None)
    return compute_one_pass_scores(track, boxes)["success_auc"]


def _serve_requests(graphs: dict[str, GraphSpec], requests: Any, run_count: int) -> None:
    """Wait for one request from every unfinished run, and answer them in one batch for each graph."""
    while run_count:
        pending = [request for _ in range(run_count) if (request := requests.get())]
        run_count = len(pending)
        for name, graph in graphs.items():
            batch = [(feeds, future) for graph_name, feeds, future in pending if graph_name == name]
            try:
                outputs = _run_batch(graph, [feeds for feeds, _ in batch]) if batch else {}
            except Exception as error:  # Each run raises it in turn, so that no thread waits forever.
                for _, future in batch:
                    future.set_exception(error)
                continue
            for row, (_, future) in enumerate(batch):
                future.set_result({key: array[row : row + 1] for key, array in outputs.items()})


@torch.no_grad()
def _run_batch(graph: GraphSpec, rows: list[Feeds]) -> dict[str, Array]:
    device = next(graph.module.parameters()).device
    if device.type == "cuda":
        rows = rows + rows[:1] * (-len(rows) % _GPU_BATCH_MULTIPLE)
    inputs = [
        torch.from_numpy(np.concatenate([row[name] for row in rows])).to(device) for name in graph.inputs
    ]
    with device:
        results = graph.module(*inputs)
    tensors = results if isinstance(results, tuple) else (results,)
    return {name: tensor.cpu().numpy() for name, tensor in zip(graph.outputs, tensors, strict=True)}
