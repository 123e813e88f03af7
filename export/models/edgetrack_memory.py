"""MemTrack's memory, gated by the head's predicted IoU instead of an LSTM controller."""

from typing import NamedTuple

import torch
from torch import Tensor

from edgekit.export.models.edgetrack_head import HEADS, KEY_WIDTH, VIEW_CELLS, normalise_vectors
from edgekit.export.models.siamese import select_least_used

VIEW_SIZE = HEADS * VIEW_CELLS * KEY_WIDTH
_READ_STRENGTH = 30.0
# A view whose cosine similarity to every slot is below this is allocated a slot.
_NEW_BELOW = 0.7


class Slots(NamedTuple):
    """`memory` is [batch, slots, a flat view]; `read` and `usage` have a number for each slot."""

    memory: Tensor
    read: Tensor
    usage: Tensor

    @classmethod
    def from_view(cls, view: Tensor, count: int) -> "Slots":
        first = view[:, :, 0] * 0 + torch.eye(count)[0]
        return cls(view + torch.zeros(count, 1), first, first * 1)

    def read_memory(self) -> Tensor:
        return self.read[:, None] @ self.memory

    def write_view(self, view: Tensor, trust: Tensor, rate: float, count: int) -> "Slots":
        """Return the slots with `view` blended into similar ones at `rate`, or allocated one, scaled by `trust`."""
        similarity = (normalise_vectors(self.memory) * normalise_vectors(view)).sum(2)
        read = (_READ_STRENGTH * similarity).softmax(1)
        novel = (similarity.amax(1, keepdim=True) < _NEW_BELOW).float()
        allocated = novel * select_least_used(self.usage, count)
        write = trust * (rate * (1 - novel) * read + allocated)
        return Slots(
            self.memory + write[:, :, None] * (view - self.memory),
            self.read + trust * (read - self.read),
            self.usage + trust * (read + allocated - 0.01 * self.usage),
        )
