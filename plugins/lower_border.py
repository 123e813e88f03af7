"""The border rules as graph operators."""

from typing import Any

from edgekit.plugins.builder import GraphTensor
from edgekit.plugins.operators import Border


def is_inside(position: GraphTensor, size: Any, border: Border) -> GraphTensor:
    """Return a mask of where `position` is valid under `border`, on an axis of `size` pixels."""
    end = size + border.end
    return (position >= border.start) & (position <= end if border.closed else position < end)


def clamp_position(
    position: GraphTensor, size: Any, border: Border, fill_position: float
) -> tuple[GraphTensor, GraphTensor]:
    """Return the mask of `is_inside`, and `position` clamped as `border` requires on an axis of `size` pixels.

    Invalid positions, including NaN, are replaced by `fill_position`.
    """
    inside = is_inside(position, size, border)
    clamped = position.maximum(0.0).minimum(size - 1.0) if border.clamps else position
    return inside, inside.apply("Where", clamped, fill_position)
