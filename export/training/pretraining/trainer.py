"""The pre-training step: render a batch, compute the loss and update the weights, as one CUDA graph."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from edgekit.export.training.optimisers import Muon
from edgekit.export.training.pretraining.objective import Objective
from edgekit.export.training.pretraining.pool import ImagePool
from edgekit.export.training.pretraining.rendering import render_scene
from edgekit.export.training.pretraining.scenes import sample_scene

_MAX_GRADIENT_NORM = 10.0
# Steps that run eagerly before the capture, so that cuDNN's plans and the optimisers' states exist.
_EAGER_STEPS = 3
# Muon takes the weights of convolutions and linear layers that have at least this many outputs.
_MIN_MUON_OUTPUTS = 16


class PretrainingStep:
    """`losses` holds the latest step's loss terms, on the device."""

    def __init__(self, objective: Objective, pool: ImagePool, batch_size: int, use_cuda_graph: bool) -> None:
        self._objective, self._pool, self._batch_size = objective, pool, batch_size
        self._device = pool.masks.device
        self._use_cuda_graph = use_cuda_graph and self._device.type == "cuda"
        self._graph: torch.cuda.CUDAGraph | None = None
        self._eager_step_count = 0
        self.optimisers = _create_optimisers(objective, self._device)
        self.losses: dict[str, Tensor] = {}

    def run(self, rate_factor: float) -> None:
        """Take one step, at `rate_factor` times each parameter's peak learning rate."""
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"].fill_(rate_factor * group["peak_lr"])
        if not self._use_cuda_graph:
            self._update_weights()
        elif self._eager_step_count < _EAGER_STEPS:
            self._eager_step_count += 1
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                self._update_weights()
            torch.cuda.synchronize()
        else:
            self._graph = self._graph or self._capture_graph()
            self._graph.replay()

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        self._objective.zero_grad()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._update_weights()
        return graph

    def _update_weights(self) -> None:
        objective = self._objective
        objective.zero_grad()
        with self._device:
            with torch.no_grad():
                scene = sample_scene(self._pool, self._batch_size, objective.frame_count)
                clips = render_scene(self._pool, scene, objective.geometry)
            losses = objective(clips)
        torch.stack(list(losses.values())).sum().backward()
        nn.utils.clip_grad_norm_(objective.parameters(), _MAX_GRADIENT_NORM)
        for optimiser in self.optimisers:
            optimiser.step()
        self.losses = {name: loss.detach() for name, loss in losses.items()}


def _create_optimisers(objective: Objective, device: torch.device) -> list[torch.optim.Optimizer]:
    """Return one optimiser for each algorithm and peak rate. Rates are tensors, which a CUDA graph reads on replay."""
    groups: dict[tuple[bool, float], list[Tensor]] = defaultdict(list)
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad:
            is_matrix = (
                name.endswith("weight") and parameter.dim() > 1 and len(parameter) >= _MIN_MUON_OUTPUTS
            )
            groups[is_matrix, objective.get_learning_rate(name)].append(parameter)
    optimisers: list[torch.optim.Optimizer] = []
    for (is_matrix, peak_rate), parameters in groups.items():
        rate = torch.tensor(peak_rate, device=device)
        if is_matrix:
            optimisers.append(Muon(parameters, rate))
        else:
            capturable = device.type == "cuda"
            optimisers.append(
                torch.optim.AdamW(parameters, rate, (0.9, 0.99), weight_decay=0, capturable=capturable)
            )
        optimisers[-1].param_groups[0]["peak_lr"] = peak_rate
    return optimisers
