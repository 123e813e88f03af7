"""Optimisers whose steps do not depend on the scale of a layer's gradients."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.1
_SIZE_OF_ZEROS = 0.1


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised (Jordan et al., 2024). torch's own is recent, and takes no convolutions."""

    def __init__(self, weights: Iterable[Tensor], rate: float | Tensor) -> None:
        super().__init__(weights, {"lr": rate})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 1 - _MOMENTUM)
                nesterov = weight.grad.lerp(momentum, _MOMENTUM).flatten(1)
                update = _orthogonalise_matrix(nesterov).reshape(weight.shape)
                # This factor matches the RMS of Adam's update at the same learning rate.
                size = 0.2 * max(nesterov.shape) ** 0.5
                weight -= group["lr"] * (_WEIGHT_DECAY * weight + size * update)


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps bring every singular value near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


def create_relative_adam(weights: Iterable[Tensor], rate: float) -> torch.optim.Adam:
    """Return Adam with a learning rate of `rate` times each tensor's RMS, for checkpoints of any scale."""
    groups = []
    for weight in weights:
        rms = float(weight.detach().square().mean().sqrt())
        groups.append({"params": [weight], "lr": rate * (rms or _SIZE_OF_ZEROS)})
    return torch.optim.Adam(groups, fused=True)
