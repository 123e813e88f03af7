"""The base classes of processors and sinks. A source is any `edgekit.media.streams.Stream`."""

from abc import ABC, abstractmethod

from edgekit.media.outputs import OutputFile
from edgekit.media.streams import Stream
from edgekit.pipeline.results import FrameResult, RunSummary, SourceFrame


class Processor(ABC):
    """Turns each frame of one source into a `FrameResult`. All its methods run on that source's thread."""

    def start(self, stream: Stream) -> None:  # noqa: B027
        """Prepare for the first frame of `stream`, discarding the state of any earlier run."""

    @abstractmethod
    def process(self, frame: SourceFrame) -> FrameResult:
        """Return the result for `frame`, without modifying its pixels."""

    def finish(self) -> None:  # noqa: B027
        """Called after the last frame, unless the run failed."""


class Sink(ABC):
    """Consumes results, and never modifies a frame's pixels. Calls to `write` do not overlap.

    A sink that writes a file sets `output`, and writes to `output.current_path`. The runner creates that file
    before `open` and renames it after `close`. A sink whose format cannot tell sources apart sets
    `supports_multiple_sources` to False.
    """

    output: OutputFile | None = None
    supports_multiple_sources = True

    def open(self) -> None:  # noqa: B027
        """Acquire resources, before the first frame."""

    @abstractmethod
    def write(self, result: FrameResult) -> None:
        """Consume `result`, on its source's thread."""

    def poll(self) -> bool:
        """Handle pending events, and return True to stop the run.

        A shared sink is polled on the thread that called `run_pipelines`, as GUI toolkits require.
        """
        return False

    def close(self, summary: RunSummary) -> None:  # noqa: B027
        """Flush and release resources, also after an error. `summary` covers the sources that this sink served."""
