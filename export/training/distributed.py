"""The processes that `torchrun` started, or the current process alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed

from edgekit.errors import EdgekitError


@dataclass(frozen=True)
class ProcessGroup:
    rank: int
    size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def is_set_anywhere(self, flag: bool) -> bool:
        """Return whether `flag` is set in any process. This is a collective call."""
        if self.size == 1:
            return flag
        count = torch.tensor(int(flag), device=self.device)
        distributed.all_reduce(count)
        return bool(count)


@contextmanager
def process_group(device: str) -> Iterator[ProcessGroup]:
    """`device` is auto, cpu or cuda."""
    gpus = torch.cuda.device_count()
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    on_gpu = device == "cuda" or (device == "auto" and gpus > 0)
    if on_gpu and gpus < needed:
        raise EdgekitError(
            f"PyTorch sees {gpus} GPUs here, and {needed} would be used.",
            "Start one process for each GPU, with a CUDA build of PyTorch; or pass --device cpu.",
        )
    own = torch.device("cpu")
    if on_gpu:
        own = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(own)
    group = ProcessGroup(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), own)
    if group.size > 1:
        distributed.init_process_group("nccl" if on_gpu else "gloo")
    try:
        yield group
    finally:
        if group.size > 1:
            distributed.destroy_process_group()
