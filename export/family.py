"""The interface that a network implements to be exported."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from edgekit.arrays import Array, Feeds
from edgekit.bundle.settings import Pixels
from edgekit.export.folding import normalise_pixels

# The name of the form without graph rewrites, against which the other forms are validated.
REFERENCE = "reference"


@dataclass(frozen=True)
class GraphSpec:
    """A module to export as one graph. The first dimension of every input and output is the batch.

    `inputs` and `outputs` name the arguments and results of `module`, in order. Nodes inside the
    `low_precision` modules may run in FP16 or INT8, except inside their `keep_fp32` submodules. All other
    nodes stay in FP32. `gpu_batches` is the minimum, optimal and maximum batch size on the GPU, and
    `cpu_batch` is the batch size on the CPU.
    """

    module: nn.Module
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    low_precision: tuple[nn.Module, ...] = ()
    keep_fp32: tuple[nn.Module, ...] = ()
    gpu_batches: tuple[int, int, int] = (1, 1, 8)
    cpu_batch: int = 1

    def get_arguments(self, feeds: Feeds) -> tuple[Tensor, ...]:
        """Return the arrays of `feeds` as the positional arguments of `module`."""
        return tuple(torch.tensor(feeds[name]) for name in self.inputs)

    def run(self, feeds: Feeds) -> dict[str, Array]:
        """Run `module` in PyTorch on `feeds`, and return its outputs by name."""
        with torch.no_grad():
            results = self.module(*self.get_arguments(feeds))
        tensors = results if isinstance(results, tuple) else (results,)
        return {name: tensor.contiguous().numpy() for name, tensor in zip(self.outputs, tensors, strict=True)}


class Network(nn.Module, ABC):
    """The weights of a registry model, and the graphs that deploy them."""

    # Equivalent forms of the graphs, starting with the one with the fewest operations. `build` times them
    # all.
    FORMS: ClassVar[tuple[str, ...]] = ("plain",)

    @abstractmethod
    def create_graphs(self, settings: Any, pixels: Pixels, form: str) -> dict[str, GraphSpec]:
        """Return the graphs by name: `init` and `step` for a tracker, or `embed` for a re-ID model.

        `settings` is the model's settings record, and `pixels` is the normalisation that the weights expect.
        `form` is one of `FORMS`, or `REFERENCE`.
        """

    def adapt_settings(self, settings: Any) -> Any:
        """Return `settings`, with any values that these weights do not support replaced."""
        return settings

    @staticmethod
    def infer_arguments(tensors: Mapping[str, Tensor]) -> Mapping[str, Any]:
        """Return the constructor arguments that the checkpoint's `tensors` determine, such as the size of a head."""
        return {}

    @staticmethod
    def adapt_checkpoint(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Convert `tensors` to this network's keys and layouts, and drop those that only training uses."""
        return tensors


def rename_keys(tensors: Mapping[str, Tensor], renames: Iterable[tuple[str, str]]) -> Mapping[str, Tensor]:
    """Apply each (pattern, replacement) pair of `renames` to the keys of `tensors`, in order."""
    for pattern, replacement in renames:
        tensors = {re.sub(pattern, replacement, key): value for key, value in tensors.items()}
    return tensors


class NormalisedNetwork(nn.Module):
    """The unmodified `network`, preceded by the normalisation in `pixels`. It is the reference for graph rewrites."""

    def __init__(self, network: nn.Module, pixels: Pixels) -> None:
        super().__init__()
        self.network, self.pixels = network, pixels

    def forward(self, bgr: Tensor) -> Tensor:
        return self.network(normalise_pixels(bgr, self.pixels))
