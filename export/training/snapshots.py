"""The state of an unfinished run, in one file that holds no code."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from edgekit.errors import EdgekitError
from edgekit.files import write_atomically

_KEY = "edgekit-run"


@dataclass(frozen=True)
class Evaluation:
    """The loss on a few fixed training batches; and on held-out data, the score and a tracker's loss."""

    step: int
    loss: float
    score: float
    held_out_loss: float | None


@dataclass
class TrainingState:
    """`options` determine the result, so a run resumes only if they are unchanged."""

    options: dict[str, Any]
    step: int
    checks: list[Evaluation]


def convert_weights(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the float tensors, with matrices as `dtype`. Vectors stay FP32: a running variance can overflow FP16."""
    floats = {key: value for key, value in tensors.items() if value.is_floating_point()}
    return {key: value.to(dtype) if value.dim() > 1 else value for key, value in floats.items()}


def serialise_tensors(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> bytes:
    return save({key: value.detach().cpu().contiguous() for key, value in tensors.items()}, metadata)


def save_snapshot(
    path: Path,
    state: TrainingState,
    trained: nn.Module,
    optimisers: Sequence[torch.optim.Optimizer],
    best: Mapping[str, Tensor],
) -> None:
    parts = {"trained": trained.state_dict(), "best": best}
    for number, optimiser in enumerate(optimisers):
        for index, moments in optimiser.state_dict()["state"].items():
            parts[f"{number}:{index}"] = moments
    tensors = {f"{name}/{key}": value for name, part in parts.items() for key, value in part.items()}
    write_atomically(path, serialise_tensors(tensors, {_KEY: msgspec.json.encode(state).decode()}))


def restore_snapshot(
    path: Path, options: dict[str, Any], trained: nn.Module, optimisers: Sequence[torch.optim.Optimizer]
) -> tuple[TrainingState, dict[str, Tensor]]:
    """Fill `trained` and `optimisers`; return the run's state and its best weights."""
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    try:
        with safe_open(path, "pt") as file:
            state = msgspec.json.decode((file.metadata() or {}).get(_KEY, ""), type=TrainingState)
            for name in file.keys():  # noqa: SIM118
                part, _, key = name.partition("/")
                parts[part][key] = file.get_tensor(name).clone()
    except (SafetensorError, msgspec.DecodeError) as error:
        raise EdgekitError(
            f"{path} is damaged, or is not an unfinished run.", "Move it away to start again."
        ) from error
    if changed := [name for name, value in options.items() if state.options.get(name) != value]:
        differences = "; ".join(f"{name} was {state.options.get(name)}" for name in changed)
        raise EdgekitError(
            f"{path} is an unfinished run with other options: {differences}.",
            "Repeat its command to finish it. To start again, give -o a new path or add --force.",
        )
    trained.load_state_dict(parts["trained"])
    for number, optimiser in enumerate(optimisers):
        weights = [weight for group in optimiser.param_groups for weight in group["params"]]
        for index, weight in enumerate(weights):
            for key, value in parts[f"{number}:{index}"].items():
                # Fused optimisers need a weight and its moments to have the same device and memory format.
                like = torch.empty_like(weight) if value.dim() else weight.new_empty(())
                optimiser.state[weight][key] = like.copy_(value)
    return state, parts["best"]
