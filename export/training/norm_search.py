"""OSNet-AIN's search for where each block has instance normalisation (Zhou et al., TPAMI 2021).

The paper gives each of the four candidates its own convolutions. Here they share the block's, so the search
costs little more than training does, and can start from trained weights.
"""

import numpy as np
import torch
from torch import Tensor, nn

from edgekit.export.models.osnet import NORMS, OmniScaleBlock, OSNet

# The search takes this fraction of the run, and the blocks that it chose are trained for the rest.
_SEARCH_FRACTION = 0.5
_FIRST_TEMPERATURE, _LAST_TEMPERATURE = 10.0, 1.0


class Candidates(nn.Module):
    """A block with every placement at once. With no `noise`, only the likeliest one runs."""

    def __init__(self, block: OmniScaleBlock) -> None:
        super().__init__()
        channels = block.conv3.conv.out_channels
        inner, outer = block.instance_norms
        self.block = block
        self.batch_norm = nn.BatchNorm2d(channels)
        self.inner, self.outer = (nn.InstanceNorm2d(channels, affine=True) for _ in range(2))
        # Each normalisation that is new starts with the gain and offset of the one that it replaces.
        trained = block.conv3.bn if isinstance(inner, nn.Identity) else inner
        for norm, source in ((self.batch_norm, trained), (self.inner, trained), (self.outer, outer)):
            norm.load_state_dict(source.state_dict(), strict=False)
        self._outer_is_new = isinstance(outer, nn.Identity)
        # Ties go to the block's original placement.
        self.logits = nn.Parameter(1e-3 * torch.eye(len(NORMS))[NORMS.index(block.norm)])
        self.noise: Tensor | None = None
        self.temperature = _FIRST_TEMPERATURE

    def forward(self, x: Tensor) -> Tensor:
        branch = self.block.conv3.conv(self.block.sum_gated_streams(x))
        shortcut = self.block.downsample(x)
        if self._outer_is_new:
            self._outer_is_new = False
            output = self.block.compute_pre_activation(x)
            self.outer.load_state_dict({"weight": output.std((2, 3)).mean(0), "bias": output.mean((0, 2, 3))})
        if self.noise is None:
            norm = NORMS[int(self.logits.argmax())]
            total = (self.inner if norm in ("inside", "both") else self.batch_norm)(branch) + shortcut
            return (self.outer(total) if norm in ("outside", "both") else total).relu()
        sums = [self.batch_norm(branch) + shortcut, self.inner(branch) + shortcut]
        weights = ((self.logits.log_softmax(0) + self.noise) / self.temperature).softmax(0)
        sums += [self.outer(total) for total in sums]
        mixed = [weight * total.relu() for weight, total in zip(weights, sums, strict=True)]
        return sum(mixed[1:], mixed[0])

    def get_chosen_block(self) -> OmniScaleBlock:
        self.block.assign_norms(NORMS[int(self.logits.argmax())], self.batch_norm, self.inner, self.outer)
        return self.block


class NormSearch:
    """Replaces each block of a network by its candidates, and holds the parameters that they add."""

    def __init__(self, network: OSNet) -> None:
        network.layers = [Candidates(x) if isinstance(x, OmniScaleBlock) else x for x in network.layers]
        self._blocks = [layer for layer in network.layers if isinstance(layer, Candidates)]
        self.norms = nn.ModuleList(norm for c in self._blocks for norm in (c.batch_norm, c.inner, c.outer))
        self.logits = nn.ParameterList(candidates.logits for candidates in self._blocks)

    def sample(self, done: float, random: np.random.Generator) -> None:
        """Set the Gumbel noise and the temperature for a step, when the fraction `done` of the run is complete."""
        searched = done / _SEARCH_FRACTION
        for candidates in self._blocks:
            noise = candidates.logits.new_tensor(random.gumbel(size=len(NORMS)))
            candidates.noise = noise if searched < 1 else None
            candidates.temperature = _FIRST_TEMPERATURE * (_LAST_TEMPERATURE / _FIRST_TEMPERATURE) ** searched


def select_chosen_blocks(network: OSNet) -> None:
    network.layers = [x.get_chosen_block() if isinstance(x, Candidates) else x for x in network.layers]
    network.record_norms()
