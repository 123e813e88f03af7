"""What the pre-training loop needs from a tracker."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.export.training.pretraining.rendering import CropGeometry, RenderedClips
from edgekit.export.training.pretraining.segmenter import create_grid

TEMPLATE_SIZE = 127


class Objective(nn.Module, ABC):
    """A tracker's network with its training-only layers. A batch is `batch_size` clips of `frame_count` frames."""

    geometry: ClassVar[CropGeometry]
    frame_count: ClassVar[int]
    batch_size: ClassVar[int]
    # The ImageNet checkpoint that the constructor takes, if it needs one.
    imagenet_weights: ClassVar[str | None] = None

    @abstractmethod
    def __init__(self, imagenet_weights: str) -> None:
        super().__init__()

    @abstractmethod
    def forward(self, clips: RenderedClips) -> dict[str, Tensor]:
        """Return the named terms of the loss. It must not synchronise with the host, or copy from it."""

    @abstractmethod
    def get_checkpoint(self) -> dict[str, Tensor]:
        """Return the tensors of the weights file, on the CPU."""

    def get_learning_rate(self, parameter_name: str) -> float:
        """Return the peak learning rate of a parameter."""
        return 3e-3


def enable_bfloat16(tensor: Tensor) -> torch.autocast:
    """Return a context with BF16 convolutions if `tensor` is on a GPU. A CUDA graph cannot use the cast cache."""
    return torch.autocast(tensor.device.type, torch.bfloat16, enabled=tensor.is_cuda, cache_enabled=False)


def to_channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def crop_templates(images: Tensor, centres: Tensor, sides: Tensor) -> Tensor:
    """Resample squares of NCHW `images` to `TEMPLATE_SIZE`, and return them as one batch of n x k.

    `centres` are [n, k or 1, 2] in pixels from the image's centre, and `sides` are [n, k] in pixels.
    """
    grid = sides[..., None, None, None] / 2 * create_grid(TEMPLATE_SIZE, images.device)
    grid = (grid + centres[:, :, None, None]) * 2 / images.shape[-1]
    crops = functional.grid_sample(images, grid.flatten(1, 2), padding_mode="border", align_corners=False)
    return crops.unflatten(2, (-1, TEMPLATE_SIZE)).transpose(1, 2).flatten(0, 1)


def compute_context_side(size: Tensor) -> Tensor:
    """The tensor form of `context_side`, for sizes of [..., 2]."""
    return (size + size.mean(-1, keepdim=True)).prod(-1).sqrt()
