"""The records that pass from a source to a processor, and from a processor to sinks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

from edgekit.arrays import Array, BgrImage, Box
from edgekit.media.streams import Captured


@dataclass(frozen=True)
class SourceInfo:
    """One of a run's sources.

    `index` counts from 0, up to `source_count`. `name` has no credentials. `fps` is None if it is unknown.
    `pixel_aspect` is a pixel's width divided by its height.
    """

    name: str
    index: int = 0
    source_count: int = 1
    fps: float | None = None
    pixel_aspect: Fraction = Fraction(1)


@dataclass(frozen=True, slots=True)
class SourceFrame:
    """A captured frame and its position in its source.

    `index` counts from 0. In a file, frames that were lost to damage keep their indices; a live source counts
    only the frames that it delivers. `seconds` is the time that trackers use, and never decreases.
    `dropped_count` is the number of frames that the source has dropped or lost so far.
    """

    source: SourceInfo
    index: int
    seconds: float
    dropped_count: int
    captured: Captured = field(repr=False)

    @property
    def image(self) -> BgrImage:
        """The [height, width, 3] BGR uint8 pixels. All sinks share them, so copy them before drawing."""
        return self.captured.frame

    @property
    def time(self) -> float:
        """The Unix time at which a live frame was decoded, or the seconds into a file."""
        return self.seconds if self.captured.time is None else self.captured.time


@dataclass(frozen=True, slots=True)
class TrackResult:
    """One object in one frame. `box` is x, y, w, h in pixels, and `score` is at most 1.

    `TargetProcessor` sets `lost` and `velocity`, in pixels a second. `MultiObjectProcessor` sets `class_id`,
    `class_name` and, for a person under a re-ID model, the unit-length `embedding`.
    """

    id: int
    box: Box
    score: float
    lost: bool = False
    velocity: tuple[float, float] | None = None
    class_id: int | None = None
    class_name: str | None = None
    embedding: Array | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class FrameResult:
    """The `tracks` in `frame`, in order of id. `stage_seconds` is the processor's time, by stage."""

    frame: SourceFrame
    tracks: Sequence[TrackResult] = ()
    stage_seconds: Mapping[str, float] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class SourceSummary:
    """The outcome of one source. `error` is the cause of its failure, or None.

    `output_paths` has the files that its own sinks wrote, by label.
    """

    name: str
    frame_count: int = 0
    dropped_count: int = 0
    interrupted: bool = False
    error: str | None = None
    output_paths: Mapping[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class RunSummary:
    """The outcome of a run: one entry in `sources` for each pipeline, and the wall-clock `elapsed_seconds`."""

    sources: Sequence[SourceSummary]
    elapsed_seconds: float

    @property
    def frame_count(self) -> int:
        return sum(source.frame_count for source in self.sources)

    @property
    def dropped_count(self) -> int:
        return sum(source.dropped_count for source in self.sources)

    @property
    def fps(self) -> float:
        """Frames processed a second, over all sources."""
        return self.frame_count / self.elapsed_seconds

    @property
    def interrupted(self) -> bool:
        """Whether a stop request ended any source early."""
        return any(source.interrupted for source in self.sources)

    @property
    def failed(self) -> bool:
        """Whether any source ended with an error."""
        return any(source.error for source in self.sources)
