"""Sources: opening them, and numbering their frames."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from fractions import Fraction
from time import perf_counter

from edgekit.arrays import BgrImage
from edgekit.media.source import DEFAULT_FPS
from edgekit.media.streams import Captured, Stream, open_stream
from edgekit.pipeline.results import SourceFrame, SourceInfo
from edgekit.redaction import redact_address

# An address for `open_stream`, or a stream that is already open.
SourceSpec = str | os.PathLike[str] | Stream


class IterableStream:
    """A stream of BGR `images`, evenly spaced at `fps`, that reads each one on demand on the caller's thread.

    `read_seconds` is the time that reading the latest image took.
    """

    length: int | None = None
    pixel_aspect = Fraction(1)
    dropped = 0

    def __init__(self, images: Iterable[BgrImage], fps: float | None = None, name: str = "images") -> None:
        self.name = name
        self.fps = fps
        self.read_seconds = 0.0
        self._images = images

    def frames(self, stopped: Callable[[], object] = bool) -> Iterator[Captured]:
        start_time = perf_counter()
        for index, image in enumerate(self._images):
            self.read_seconds = perf_counter() - start_time
            if stopped():
                return
            yield Captured(image, index / (self.fps or DEFAULT_FPS), index=index)
            start_time = perf_counter()

    def close(self) -> None:
        """There is nothing to release."""


def get_source_name(source: SourceSpec) -> str:
    """Return the name of `source`, without credentials."""
    return redact_address(os.fspath(source) if isinstance(source, str | os.PathLike) else source.name)


def open_source_stream(source: SourceSpec) -> AbstractContextManager[Stream]:
    """Return a context with the stream of `source`. It closes the stream only if it opened it."""
    if isinstance(source, str | os.PathLike):
        return closing(open_stream(os.fspath(source)))
    return nullcontext(source)


def read_frames(
    stream: Stream, source: SourceInfo, should_stop: Callable[[], object]
) -> Iterator[SourceFrame]:
    """Yield the frames of `stream` with their indices, until it ends or `should_stop()` is true."""
    for delivered_count, captured in enumerate(stream.frames(should_stop)):
        index = delivered_count if captured.index is None else captured.index
        yield SourceFrame(source, index, captured.seconds, stream.dropped, captured)
