"""Type aliases for the arrays that modules exchange, and `Box`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

Array = NDArray[Any]
Feeds = Mapping[str, Array]
BgrImage = NDArray[Any]  # uint8 BGR [height, width, 3], as OpenCV returns it.


class Box(NamedTuple):
    """The top left corner `x`, `y`, the width `w` and the height `h`, in pixels from the image's top left (0, 0)."""

    x: float
    y: float
    w: float
    h: float

    @property
    def centre(self) -> tuple[float, float]:
        return self.x + self.w / 2, self.y + self.h / 2
