"""The common type of video files and image directories."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from edgekit.arrays import BgrImage

DEFAULT_FPS = 30.0


class TimedFrame(NamedTuple):
    """`lost_count` is the number of frames lost to damage immediately before this one."""

    frame: BgrImage
    seconds: float
    lost_count: int = 0


@dataclass(frozen=True)
class Source:
    """A sequence of BGR frames. Each iteration starts from the first frame, except on a pipe.

    Attributes:
        read: Returns an iterator over the frames, which raises EdgekitError at a frame lost to damage.
        length: The frame count. For a video it comes from the header, and may be wrong.
        fps: Frames per second, if known.
        read_timed_frames: For a video, returns an iterator over timestamped frames, which continues after damage.
        frame_numbers: The number in each image's name, if the names differ in nothing else.
        pixel_aspect: A pixel's width divided by its height.
        video_pixel_count: The pixel count of each frame of a video, and 0 for images.
    """

    read: Callable[[], Iterator[BgrImage]]
    length: int | None
    fps: float | None = None
    read_timed_frames: Callable[[], Iterator[TimedFrame]] | None = None
    frame_numbers: Sequence[int] | None = None
    pixel_aspect: Fraction = Fraction(1)
    video_pixel_count: int = 0

    def __iter__(self) -> Iterator[BgrImage]:
        return self.read()
