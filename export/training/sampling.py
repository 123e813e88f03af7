"""Random tensors on the default device, from its global generator."""

import torch
from torch import Tensor


def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
    return low + (high - low) * torch.rand(shape)


def sample_normal(std: float, *shape: int) -> Tensor:
    return std * torch.randn(shape)


def sample_bernoulli(probability: float, *shape: int) -> Tensor:
    return torch.rand(shape) < probability
