"""The frame loop, and the runner that connects any number of sources to their processors and sinks."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

from edgekit.errors import EdgekitError
from edgekit.media.outputs import validate_outputs, write_outputs
from edgekit.media.streams import Stream
from edgekit.pipeline.interfaces import Processor, Sink
from edgekit.pipeline.results import FrameResult, RunSummary, SourceInfo, SourceSummary
from edgekit.pipeline.sources import SourceSpec, get_source_name, open_source_stream, read_frames
from edgekit.progress import Progress, ignore_progress, iterate_with_progress
from edgekit.redaction import redact_text

log = logging.getLogger("edgekit")

_POLL_INTERVAL_SECONDS = 0.03


@dataclass(frozen=True)
class Pipeline:
    """A `source` (an address for `open_stream`, or an open stream), with its own `processor` and `sinks`."""

    source: SourceSpec
    processor: Processor
    sinks: Sequence[Sink] = ()


def process_stream(
    stream: Stream,
    processor: Processor,
    *,
    max_frames: int | None = None,
    should_stop: Callable[[], object] = bool,
    source_index: int = 0,
    source_count: int = 1,
) -> Iterator[FrameResult]:
    """Yield the result of `processor` for each frame of `stream`, on the caller's thread.

    It ends with the stream, after `max_frames` frames, or when `should_stop()` is true. `source_index` and
    `source_count` go into each result's `SourceInfo`.
    """
    processor.start(stream)
    source = SourceInfo(get_source_name(stream), source_index, source_count, stream.fps, stream.pixel_aspect)
    for frame in islice(read_frames(stream, source, should_stop), max_frames):
        yield processor.process(frame)
    processor.finish()


def run_pipelines(
    pipelines: Sequence[Pipeline],
    shared_sinks: Sequence[Sink] = (),
    *,
    max_frames: int | None = None,
    should_stop: Callable[[], object] = bool,
    input_paths: Sequence[Path] = (),
    progress: Progress = ignore_progress,
) -> RunSummary:
    """Run `pipelines` until all their sources have ended, and return the summary.

    A single pipeline runs on the caller's thread, and its error is raised. Several run on one thread each, so
    a source that stalls or fails does not block the others: its error is logged and recorded in the
    summary, and an error is raised only if every source fails.

    Args:
        pipelines: One for each source. They may share models, but not processors or sinks.
        shared_sinks: Sinks that receive the results of every source.
        max_frames: The number of frames after which each source ends.
        should_stop: Called between frames, from any thread. A true value stops every source.
        input_paths: Files that no sink may overwrite, in addition to the sources.
        progress: Called with each source's frame count.
    """
    _validate_pipelines(pipelines, shared_sinks, input_paths)
    return _Runner(pipelines, shared_sinks, max_frames, should_stop, progress).run()


def _validate_pipelines(
    pipelines: Sequence[Pipeline], shared_sinks: Sequence[Sink], input_paths: Sequence[Path]
) -> None:
    sinks = [*shared_sinks, *(sink for pipeline in pipelines for sink in pipeline.sinks)]
    components = [*sinks, *(pipeline.processor for pipeline in pipelines)]
    if not pipelines:
        raise EdgekitError("pipelines is empty.", "Pass one Pipeline for each source.")
    if len(set(map(id, components))) < len(components):
        raise EdgekitError(
            "The same processor or sink is used more than once.",
            "Create a processor for each pipeline, and pass a sink for all sources in shared_sinks.",
        )
    for sink in shared_sinks:
        if len(pipelines) > 1 and not sink.supports_multiple_sources:
            raise EdgekitError(
                f"A {type(sink).__name__} cannot hold the results of several sources.",
                "Give each Pipeline its own, or share a JsonLinesSink.",
            )
    source_paths = [Path(get_source_name(pipeline.source)) for pipeline in pipelines]
    validate_outputs([sink.output for sink in sinks if sink.output], [*source_paths, *input_paths])


class _Runner:
    """The state of one call to `run_pipelines`. Each source's thread writes only its own entry of `_summaries`."""

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        shared_sinks: Sequence[Sink],
        max_frames: int | None,
        should_stop: Callable[[], object],
        progress: Progress,
    ) -> None:
        self._pipelines = pipelines
        self._shared_sinks = shared_sinks
        self._max_frames = max_frames
        self._should_stop = should_stop
        self._progress = progress
        self._is_threaded = len(pipelines) > 1
        self._summaries = [SourceSummary(get_source_name(pipeline.source)) for pipeline in pipelines]
        self._shared_sink_lock = threading.Lock()
        self._stop_event = threading.Event()
        self._start_time = perf_counter()

    def run(self) -> RunSummary:
        with _open_sinks(self._shared_sinks, self._get_summary):
            if self._is_threaded:
                self._run_in_threads()
            else:
                self._run_source(0)
        return self._get_summary()

    def _run_in_threads(self) -> None:
        with ThreadPoolExecutor(len(self._pipelines)) as pool:
            pending = {pool.submit(self._run_source, index) for index in range(len(self._pipelines))}
            try:
                while pending:
                    finished, pending = wait(pending, _POLL_INTERVAL_SECONDS)
                    for future in finished:
                        future.result()
                    self._poll_sinks(self._shared_sinks)
            finally:
                self._stop_event.set()
        if all(summary.error for summary in self._summaries):
            raise EdgekitError("Every source failed.", "See the errors above.")

    def _run_source(self, index: int) -> None:
        pipeline = self._pipelines[index]
        try:
            with (
                _open_sinks(pipeline.sinks, lambda: self._get_summary(index)),
                self._record_error(index),
                open_source_stream(pipeline.source) as stream,
            ):
                self._write_results(index, stream)
        except (EdgekitError, OSError) as error:
            self._update_summary(index, error=_get_cause(error))
            if not self._is_threaded or isinstance(error, BrokenPipeError):
                raise
            log.error("Error in source %d: %s", index, error)
        else:
            paths = {sink.output.label: sink.output.current_path for sink in pipeline.sinks if sink.output}
            self._update_summary(index, output_paths=paths)

    def _write_results(self, index: int, stream: Stream) -> None:
        pipeline = self._pipelines[index]
        polled_sinks = pipeline.sinks if self._is_threaded else [*pipeline.sinks, *self._shared_sinks]
        results = process_stream(
            stream,
            pipeline.processor,
            max_frames=self._max_frames,
            should_stop=lambda: self._check_stop(index),
            source_index=index,
            source_count=len(self._pipelines),
        )
        stage = f"Source {index}" if self._is_threaded else "Tracking"
        frame_count = 0
        try:
            for result in iterate_with_progress(
                results, stage, self._max_frames or stream.length, self._progress
            ):
                with self._shared_sink_lock:
                    for sink in self._shared_sinks:
                        sink.write(result)
                for sink in pipeline.sinks:
                    sink.write(result)
                frame_count += 1
                self._poll_sinks(polled_sinks)
        finally:
            self._update_summary(index, frame_count=frame_count, dropped_count=stream.dropped)
        if not frame_count:
            raise EdgekitError(
                f"{stream.name} ended or was stopped before its first frame.", "Nothing was written."
            )

    def _poll_sinks(self, sinks: Sequence[Sink]) -> None:
        for sink in sinks:
            if sink.poll():
                self._stop_event.set()

    def _check_stop(self, index: int) -> bool:
        """Return whether source `index` has to stop, and if so record that it is incomplete."""
        if self._stop_event.is_set() or self._should_stop():
            self._update_summary(index, interrupted=True)
        return self._summaries[index].interrupted

    @contextmanager
    def _record_error(self, index: int) -> Iterator[None]:
        """Put any exception in the summary of source `index` before its sinks are closed."""
        try:
            yield
        except BaseException as error:
            self._update_summary(index, error=_get_cause(error))
            raise

    def _update_summary(self, index: int, **changes: Any) -> None:
        self._summaries[index] = replace(self._summaries[index], **changes)

    def _get_summary(self, index: int | None = None) -> RunSummary:
        """Return the summary of source `index`, or of all sources."""
        sources = tuple(self._summaries) if index is None else (self._summaries[index],)
        return RunSummary(sources, perf_counter() - self._start_time)


def _get_cause(error: BaseException) -> str:
    return error.cause if isinstance(error, EdgekitError) else redact_text(f"{type(error).__name__}: {error}")


@contextmanager
def _open_sinks(sinks: Sequence[Sink], get_summary: Callable[[], RunSummary]) -> Iterator[None]:
    """Open `sinks`. On exit, close them all and then commit their files together."""

    def is_complete() -> bool:
        summary = get_summary()
        return not (summary.interrupted or summary.failed)

    def close_sink(sink: Sink) -> None:
        sink.close(get_summary())

    with write_outputs([sink.output for sink in sinks if sink.output], is_complete), ExitStack() as stack:
        for sink in sinks:
            sink.open()
            stack.callback(close_sink, sink)
        yield
