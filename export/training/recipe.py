"""What the training loop needs from a family of models."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgekit.backends.functions import GraphFunction
from edgekit.bundle.settings import Pixels
from edgekit.export.family import Network
from edgekit.export.training.starts import Start, StartOptions, Untrained, create_default_start


@dataclass(frozen=True)
class Job:
    """`network` holds the starting weights. `untrained` says which of them are random."""

    network: Any
    untrained: Untrained
    settings: Any
    pixels: Pixels
    data: tuple[Path, ...]
    validation: tuple[Path, ...]
    batch: int
    seed: int
    rank: int
    device: torch.device
    search_norm: bool = False
    guess_boxes: bool = False
    replay: tuple[Path, ...] = ()

    def create_generator(self, *purpose: int) -> np.random.Generator:
        """Return a generator that depends only on the seed, the rank and `purpose`, so that runs resume exactly."""
        return np.random.default_rng([self.seed, self.rank, len(purpose), *purpose])


class Recipe(ABC):
    """`trained` holds every parameter that training changes. `files` are the training images."""

    metric: str
    trained: nn.Module
    files: list[Path]
    summary: str
    stored_as = torch.float32
    default_steps = 1000
    default_batch = 8
    # The options of `edgekit train` that not every family takes.
    extra_options: tuple[str, ...] = ()
    # Whether a step may leave a trainable parameter without a gradient. Several processes need to know.
    has_unused_parameters = False

    def __init__(self, job: Job) -> None:
        self.job = job

    @staticmethod
    def start(options: StartOptions) -> Start:
        return create_default_start(options)

    def prepare(self) -> None:  # noqa: B027
        """Called before the first step of a run, and not when it is resumed."""

    @abstractmethod
    def create_optimisers(self) -> list[torch.optim.Optimizer]:
        """Return the optimisers, at their peak learning rates."""

    @abstractmethod
    def compute_loss(self, step: int, done: float) -> Tensor:
        """The loss on this process's batch for `step`. `done` is the fraction of the run that is complete."""

    @abstractmethod
    def copy_network(self) -> Network:
        """A copy of the network as it would be exported now, on the CPU."""

    @abstractmethod
    def score(self, network: Network) -> float:
        """`metric` on the held-out data."""

    def with_validation_data(self) -> "Recipe | None":
        """Return a copy that samples its batches from the validation data, or None if that is unsupported."""
        return None

    def create_autocast(self) -> torch.autocast:
        """Return a BF16 autocast context, enabled if the hardware supports BF16 natively."""
        kind = self.job.device.type
        if kind == "cuda":
            return torch.autocast(
                kind, torch.bfloat16, torch.cuda.is_bf16_supported(including_emulation=False)
            )
        abilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
        return torch.autocast(kind, torch.bfloat16, bool(abilities.get("avx512_bf16")))

    def create_graph_functions(self, network: Network) -> dict[str, GraphFunction]:
        graphs = network.create_graphs(self.job.settings, self.job.pixels, network.FORMS[0])
        return {name: graph.run for name, graph in graphs.items()}

    def to_nchw(self, crops: Any) -> Tensor:
        return self.to_tensor(crops).permute(0, 3, 1, 2)

    def to_tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(np.asarray(values), device=self.job.device).float()
