"""Per-stage latency of a model, measured in the pipeline's own frame loop."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter

import numpy as np

from edgekit.arrays import BgrImage
from edgekit.backends.graph_model import GraphModel, create_image_inputs
from edgekit.backends.model import Model
from edgekit.errors import EdgekitError
from edgekit.media.frames import Source
from edgekit.media.generated import generate_clip, generate_feeds
from edgekit.pipeline.interfaces import Processor
from edgekit.pipeline.results import FrameResult, SourceFrame
from edgekit.pipeline.runner import process_stream
from edgekit.pipeline.sources import IterableStream
from edgekit.pipeline.targets import TargetProcessor
from edgekit.reid.embedder import Embedder
from edgekit.sot.tracker import Tracker

WARM_UP_CALL_COUNT = 10
_GENERATED_FRAME_COUNT = 24
# The seconds that one call spent in each stage, and in `total`.
Timing = dict[str, float]


class _EmbeddingProcessor(Processor):
    """Embeds the same `boxes` in every frame."""

    def __init__(self, model: Embedder, boxes: Sequence[Sequence[float]]) -> None:
        self._model = model
        self._boxes = boxes

    def process(self, frame: SourceFrame) -> FrameResult:
        self._model.embed(frame.image, self._boxes)
        return FrameResult(frame, stage_seconds=self._model.stage_seconds)


class _GraphProcessor(Processor):
    """Runs a graph on each frame if `use_frames` and its only input is an image, otherwise on generated inputs."""

    def __init__(self, model: GraphModel, use_frames: bool) -> None:
        self._model = model
        self._feeds = generate_feeds(model.settings, 0)
        self._use_frames = use_frames and model.settings.image and len(self._feeds) == 1

    def process(self, frame: SourceFrame) -> FrameResult:
        stage_seconds = {}
        if self._use_frames:
            start_time = perf_counter()
            self._feeds = create_image_inputs(frame.image, self._model.settings)
            stage_seconds["crop"] = perf_counter() - start_time
        self._model.run(self._feeds)
        return FrameResult(frame, stage_seconds={**stage_seconds, **self._model.stage_seconds})


def time_model_calls(
    model: Model, source: Source | None = None, boxes: Sequence[Sequence[float]] = (), target_count: int = 1
) -> Iterator[Timing]:
    """Yield the timing of each call of `model` on `source` with `boxes` (x, y, w, h in pixels), endlessly.

    Without `source`, the frames are generated in advance, so there is no `decode` stage, and `boxes` defaults to
    `target_count` copies of the generated target.
    """
    images: Iterable[BgrImage] | None = source
    if images is None:
        clip, true_boxes = generate_clip(_GENERATED_FRAME_COUNT)
        frames = list(clip)
        images = itertools.cycle([*frames, *frames[-2:0:-1]])
        boxes = boxes or [true_boxes[0].tolist()] * target_count
    processor: Processor
    if isinstance(model, Tracker):
        processor = TargetProcessor(model, boxes, use_timestamps=False)
    elif isinstance(model, Embedder):
        processor = _EmbeddingProcessor(model, boxes)
    else:
        assert isinstance(model, GraphModel)
        processor = _GraphProcessor(model, use_frames=source is not None)
    # A tracker's first frame runs `init`, which is not the per-frame cost.
    first_index = 1 if isinstance(model, Tracker) else 0
    return time_processor(processor, IterableStream(images), first_index, include_decode=source is not None)


def time_processor(
    processor: Processor, stream: IterableStream, first_index: int = 0, include_decode: bool = True
) -> Iterator[Timing]:
    """Yield the timing of each frame of `stream` from `first_index` on, restarting both whenever it ends."""
    while True:
        timing = None
        start_time = perf_counter()
        for result in process_stream(stream, processor):
            total_seconds = perf_counter() - start_time
            if result.frame.index >= first_index:
                decode = {"decode": stream.read_seconds} if include_decode else {}
                timing = {**decode, **result.stage_seconds, "total": total_seconds}
                yield timing
            start_time = perf_counter()
        if timing is None:
            raise EdgekitError("The source has only one frame.", "Profile on a longer clip.")


def summarize_timings(timings: Iterable[Timing]) -> dict[str, dict[str, float]]:
    """Return `p50_ms`, `p95_ms`, `p99_ms` and `mean_ms` for each stage."""
    stage_samples = defaultdict(list)
    for timing in timings:
        for stage, seconds in timing.items():
            stage_samples[stage].append(seconds)
    return {
        stage: {
            **{f"p{rank}_ms": float(np.percentile(samples, rank) * 1e3) for rank in (50, 95, 99)},
            "mean_ms": float(np.mean(samples) * 1e3),
        }
        for stage, samples in stage_samples.items()
    }


def measure_median_ms(
    timings: Iterator[Timing], run_count: int, warm_up_count: int = WARM_UP_CALL_COUNT
) -> float:
    """Return the median total, in milliseconds, of `run_count` timings after the first `warm_up_count`."""
    samples = itertools.islice(timings, warm_up_count, warm_up_count + run_count)
    return summarize_timings(samples)["total"]["p50_ms"]
