"""The training loop: step, validate, keep the best weights, and save snapshots to resume from."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR

from edgekit.errors import EdgekitError
from edgekit.export.training import snapshots
from edgekit.export.training.distributed import ProcessGroup
from edgekit.export.training.recipe import Recipe
from edgekit.export.training.snapshots import Evaluation, TrainingState
from edgekit.progress import Progress

_WARM_UP_STEPS, _DECAY_FRACTION = 20, 0.7
_MAX_GRADIENT_NORM = 10.0
# The steps whose batches give the loss that is reported.
_FIXED_STEPS = (0, 8, 16, 24)
_SECONDS_BETWEEN_SNAPSHOTS = 30


@dataclass(frozen=True)
class Schedule:
    steps: int
    rate: float
    check_every: int
    keep_last: bool

    def get_rate_factor(self, step: int) -> float:
        """A linear warm-up, a plateau, and a linear decay to zero."""
        warm_up = (step + 1) / min(_WARM_UP_STEPS, self.steps / 4)
        decay = (self.steps - step) / (_DECAY_FRACTION * self.steps)
        return self.rate * min(warm_up, 1, decay)

    def get_norm_momentum(self, step: int) -> float:
        """Return the batch-norm momentum: a cumulative mean at first, and higher in a short run."""
        return max(1 / (step + 1), min(20 / self.steps, 0.3), 0.05)


class _Loss(nn.Module):
    """A recipe's loss as one forward pass, which is what DistributedDataParallel wraps."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self.trained = recipe, recipe.trained

    def forward(self, step: int, done: float) -> Tensor:
        device = self.recipe.job.device
        # The networks make their constants on the default device. Setting that costs time on every call.
        with nullcontext() if device.type == "cpu" else device:
            return self.recipe.compute_loss(step, done)


class Trainer:
    """`best` holds the weights of the selected evaluation. Only the main process validates and writes."""

    def __init__(
        self, recipe: Recipe, schedule: Schedule, group: ProcessGroup, snapshot: Path, options: dict[str, Any]
    ) -> None:
        self.recipe, self.schedule, self.group, self.snapshot = recipe, schedule, group, snapshot
        self.state = TrainingState(options, 0, [])
        self.best: dict[str, Tensor] = {}
        self._optimisers = recipe.create_optimisers()

    @property
    def selected(self) -> Evaluation:
        """The last evaluation with `keep_last`, and otherwise the best one, which may be that of step 0."""
        if self.schedule.keep_last:
            return self.state.checks[-1]
        return max(reversed(self.state.checks), key=lambda evaluation: evaluation.score)

    def resume(self, force: bool) -> bool:
        """Load the snapshot, if there is one. One with other options is an error, unless `force` discards it."""
        if not self.snapshot.exists():
            return False
        try:
            self.state, self.best = snapshots.restore_snapshot(
                self.snapshot, self.state.options, self.recipe.trained, self._optimisers
            )
        except EdgekitError:
            if not force:
                raise
        return self.state.step > 0

    def fit(self, log: Callable[[str], None], progress: Progress, stopped: Callable[[], Any]) -> bool:
        """Train to the end, unless any process is asked to stop; return whether the end was reached."""
        state, steps = self.state, self.schedule.steps
        loss: nn.Module = _Loss(self.recipe)
        if self.group.size > 1:
            loss = DistributedDataParallel(loss, find_unused_parameters=self.recipe.has_unused_parameters)
        first = state.step
        schedulers = [
            LambdaLR(optimiser, lambda taken: self.schedule.get_rate_factor(first + taken))
            for optimiser in self._optimisers
        ]
        saved_at = monotonic()
        if self.group.is_main and not state.checks:
            self._evaluate(log)
        while state.step < steps:
            progress("Training", state.step, steps)
            self._train_step(loss, schedulers)
            stop = self.group.is_set_anywhere(bool(stopped())) and state.step < steps
            due = state.step % self.schedule.check_every == 0 or state.step == steps
            if self.group.is_main and due:
                self._evaluate(log)
            if self.group.is_main and (stop or due or monotonic() - saved_at > _SECONDS_BETWEEN_SNAPSHOTS):
                snapshots.save_snapshot(
                    self.snapshot, state, self.recipe.trained, self._optimisers, self.best
                )
                saved_at = monotonic()
            if stop:
                return False
        progress("Training", steps, steps)
        return True

    def _train_step(self, loss: nn.Module, schedulers: list[LambdaLR]) -> None:
        step, trained = self.state.step, self.recipe.trained
        trained.train().zero_grad()
        for module in trained.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.momentum = self.schedule.get_norm_momentum(step)
        loss(step, step / self.schedule.steps).backward()
        groups = [group for optimiser in self._optimisers for group in optimiser.param_groups]
        weights = [weight for group in groups for weight in group["params"]]
        if not math.isfinite(nn.utils.clip_grad_norm_(weights, _MAX_GRADIENT_NORM)):
            raise EdgekitError(
                f"Training diverged at step {step + 1}.",
                "Check the weights' pixel conventions, or run it again with --rate 0.3 --force.",
            )
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.step()
        self.state.step += 1

    @torch.no_grad()
    def _evaluate(self, log: Callable[[str], None]) -> None:
        recipe, step = self.recipe, self.state.step
        recipe.trained.eval()
        network = recipe.copy_network()
        loss = _compute_fixed_loss(recipe)
        score = recipe.score(network)
        message = f"Step {step}: loss {loss:.3f}; held out: {recipe.metric} {score:.3f}"
        held_out_loss = None
        if held_out := recipe.with_validation_data():
            held_out_loss = _compute_fixed_loss(held_out)
            message += f", loss {held_out_loss:.3f}"
        log(message)
        self.state.checks.append(Evaluation(step, loss, score, held_out_loss))
        if self.selected.step == step:
            self.best = network.state_dict()


def _compute_fixed_loss(recipe: Recipe) -> float:
    return fmean(float(_Loss(recipe)(step, 1.0)) for step in _FIXED_STEPS)
