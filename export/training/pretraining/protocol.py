"""A validation protocol that tracks each sequence several times: reversed, from later frames, and skipping frames."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgekit.arrays import Array


@dataclass(frozen=True)
class Traversal:
    """Every `stride`th frame, backwards if it is negative, after skipping `start_fraction` of the sequence."""

    stride: int
    start_fraction: float = 0.0


FULL_PROTOCOL = (
    Traversal(1),
    Traversal(-1, 0.25),
    Traversal(2, 0.25),
    Traversal(-2),
    Traversal(2, 0.5),
    Traversal(3),
    Traversal(-3),
    Traversal(-3, 0.5),
)
# Half the frames of the full protocol, for searching settings.
SHORT_PROTOCOL = (Traversal(1), Traversal(-2), Traversal(3))


def select_frames(boxes: Array, protocol: Sequence[Traversal]) -> list[Array]:
    """Return each traversal's frame indices, from its first frame with a box. `boxes` has NaN for an absent target."""
    runs = []
    for traversal in protocol:
        indices = np.arange(len(boxes))[:: np.sign(traversal.stride)]
        indices = indices[int(traversal.start_fraction * len(indices)) :]
        present = np.flatnonzero(~np.isnan(boxes[indices, 0]))
        if len(present):
            runs.append(indices[present[0] :: abs(traversal.stride)])
    return runs
