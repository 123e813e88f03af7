"""The interface between the tracking loop and a tracker family."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Generic, Literal, TypeVar

from msgspec import Meta

from edgekit.arrays import Array, Box, Feeds
from edgekit.crops import Point, Row
from edgekit.frame import FrameLike
from edgekit.records import Record, Score

ScaleStep = Annotated[float, Meta(ge=1, le=1.5)]

NEVER_LOST = -1.0
MIN_SIDE = 10.0
# Above this score, a regressed size is applied even while the target is lost. If the size froze during a brief
# drop of the score, every later search would use the wrong scale.
MIN_RESIZE_SCORE = 0.5


class TrackerSettings(Record, frozen=True, kw_only=True, tag_field="kind"):
    """The base class of a family's settings. A subclass has its key in `FAMILIES` as the `tag`."""

    task: ClassVar[Literal["tracking"]] = "tracking"
    lost_below: Score = NEVER_LOST

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class Target(ABC):
    """One target's state on the host, in pixels. Its graph inputs have no batch axis, and `copy.copy` forks it."""

    # The sizes at which a lost target is searched for, as multiples of its last trusted size.
    scan_scales: ClassVar[tuple[float, ...]] = (1.0,)

    def __init__(self, frame: FrameLike, box: Box) -> None:
        self.frame_size = frame.shape[1], frame.shape[0]
        self.centre = box.centre
        self.size = box.w, box.h

    @property
    def box(self) -> Box:
        x, y = self.centre
        w, h = self.size
        return Box(x - w / 2, y - h / 2, w, h)

    @property
    def context(self) -> float:
        """The context side of the current box, in pixels. See `compute_context_side`."""
        return compute_context_side(*self.size)

    @abstractmethod
    def get_init_inputs(self, frame: FrameLike) -> Row:
        """Return the `init` graph's inputs for `frame`. Its outputs stay on the device as inputs of `step`."""

    @abstractmethod
    def get_step_inputs(self, frame: FrameLike, learn: bool) -> Row:
        """Return the `step` graph's inputs for `frame`. If `learn` is False, they must not change the device state."""

    @abstractmethod
    def apply_outputs(self, outputs: Feeds, frame: FrameLike, is_visible: bool) -> None:
        """Update the box from the `step` graph's `outputs` for `frame`, which always include `score`.

        If `is_visible` is False, the target is lost, and nothing may be learnt from `frame`.
        """

    def copy_at_position(self, centre: Point, size: Point | None = None) -> "Target":
        """Return a copy at `centre` with zero velocity, and optionally a new `size`. Extend it for other geometry."""
        target = copy.copy(self)
        target.centre = centre
        target.size = size or self.size
        return target

    def copy_for_frame_size(self, frame_size: tuple[int, int]) -> "Target":
        """Return a copy for frames of `frame_size`, width by height, that show the same view."""
        scale_x = frame_size[0] / self.frame_size[0]
        scale_y = frame_size[1] / self.frame_size[1]
        x, y = self.centre
        w, h = self.size
        target = self.copy_at_position((x * scale_x, y * scale_y), (w * scale_x, h * scale_y))
        target.frame_size = frame_size
        return target

    def compute_reseeded_state(self, current_state: Feeds, initial_state: Feeds) -> dict[str, Array]:
        """Return the entries of `current_state` to replace, given `initial_state`, the `init` outputs for a new box."""
        return {}

    def _clamp_to_frame(self) -> None:
        width, height = self.frame_size
        x, y = self.centre
        w, h = self.size
        self.centre = clamp(x, 0, width), clamp(y, 0, height)
        self.size = clamp(w, MIN_SIDE, width), clamp(h, MIN_SIDE, height)


SettingsT = TypeVar("SettingsT", bound=TrackerSettings)


@dataclass(frozen=True)
class Family(Generic[SettingsT]):
    """A family's settings class, and the constructor of its targets."""

    settings: type[SettingsT]
    target: Callable[[SettingsT, FrameLike, Box], Target]


def compute_context_side(w: float, h: float) -> float:
    """Return the side of a square with the area of a `w` by `h` box plus its context margin."""
    margin = (w + h) / 2
    return math.sqrt((w + margin) * (h + margin))


def compute_scale_factors(step: float) -> tuple[float, float, float]:
    return 1 / step, 1.0, step


def clamp(value: float, low: float, high: float) -> float:
    return max(low, min(high, value))
