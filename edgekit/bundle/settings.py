"""Pixel conventions and task settings, which weights do not record. A tracker's are in its family's module."""

import functools
import operator
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from msgspec import Meta

from edgekit.crops import Filter, Size
from edgekit.records import Record
from edgekit.sot.families import FAMILIES
from edgekit.sot.families.target import TrackerSettings

Mean = Annotated[float, Meta(ge=0, le=255)]
Deviation = Annotated[float, Meta(gt=0, le=255)]
Task = Literal["tracking", "reid", "graph"]


class Pixels(Record, frozen=True):
    """The network was trained on (pixel - mean) / std, with pixels from 0 to `white` in this order."""

    order: Literal["bgr", "rgb"] = "bgr"
    white: Literal[1, 255] = 255
    mean: tuple[Mean, Mean, Mean] = (0.0, 0.0, 0.0)
    std: tuple[Deviation, Deviation, Deviation] = (1.0, 1.0, 1.0)

    def __post_init__(self) -> None:
        if self.white == 255 and (0 < max(self.mean) < 1 or max(self.std) < 1):
            raise ValueError("mean and std look meant for pixels from 0 to 1, which needs `white = 1`")
        if self.white == 1 and max(*self.mean, *self.std) > 1:
            raise ValueError("mean and std look meant for pixels from 0 to 255, which needs `white = 255`")


class ReidSettings(Record, frozen=True, tag_field="kind", tag="reid"):
    """`pillow` resizes exactly as Torchreid does, at about ten times the cost of `fast`."""

    task: ClassVar[Task] = "reid"
    height: Annotated[int, Meta(ge=32, le=1024, multiple_of=16)] = 256
    width: Annotated[int, Meta(ge=32, le=1024, multiple_of=16)] = 128
    resize: Literal["fast", "pillow"] = "fast"

    @property
    def size(self) -> Size:
        return self.width, self.height

    @property
    def filter(self) -> Filter:
        return "pillow" if self.resize == "pillow" else "halving"


class TensorSpec(Record, frozen=True):
    """In `shape`, a dynamic dimension is a name."""

    dtype: str
    shape: tuple[int | str, ...]


class GraphSettings(Record, frozen=True, tag_field="kind", tag="graph"):
    """`dims` gives the smallest, typical and largest of each named size. `image` is the input that takes frames."""

    task: ClassVar[Task] = "graph"
    inputs: dict[str, TensorSpec]
    dims: dict[str, tuple[int, int, int]]
    image: str | None = None
    letterbox: bool = False

    def get_typical_shape(self, name: str) -> tuple[int, ...]:
        return tuple(
            self.dims[size][1] if isinstance(size, str) else size for size in self.inputs[name].shape
        )


if TYPE_CHECKING:
    Settings = TrackerSettings | ReidSettings | GraphSettings
else:
    # msgspec distinguishes the members of a union by their `kind`, so it needs every family's class.
    _TRACKER_SETTINGS = [family.settings for family in FAMILIES.values()]
    Settings = functools.reduce(operator.or_, [*_TRACKER_SETTINGS, ReidSettings, GraphSettings])
