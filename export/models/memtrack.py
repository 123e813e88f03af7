"""MemTrack (Yang and Chan, ECCV 2018): a template that an LSTM keeps up to date from a memory of past templates."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.bundle.settings import Pixels
from edgekit.export.family import REFERENCE, GraphSpec, Network, NormalisedNetwork, rename_keys
from edgekit.export.folding import MID_GREY, fold_batch_norm, fold_pixels
from edgekit.export.models.siamese import (
    Correlation,
    Peak,
    compute_soft_norm,
    compute_update_gate,
    select_least_used,
    select_option,
    to_nchw,
)
from edgekit.sot.families.memtrack import MemTrackSettings

CHANNELS, HIDDEN, SLOTS = 256, 512, 8
TEMPLATE_SIDE, SEARCH_SIDE, RESPONSE_SIDE = 6, 22, 17
TAPS = TEMPLATE_SIDE**2
_FINE_SIDE = 272
_NORM_EPSILON = 1e-3

# From the names in the authors' TensorFlow checkpoints.
_KEY_RENAMES = (
    (r"^RNN/0/", "RNN/lstm/"),
    (r"/(kernel|gamma)$", "/weight"),
    (r"/beta$", "/bias"),
    (r"/moving_mean$", "/running_mean"),
    (r"/moving_variance$", "/running_var"),
    (r"/", "."),
)
_OPTIMISER_KEYS = r"global_step|beta\d_power|.*[./]Adam(_1)?$"


class State(NamedTuple):
    """For each target. `memory` is [batch, slots, taps x channels]; `gates` are skip, read and allocate."""

    cell: Tensor
    hidden: Tensor
    memory: Tensor
    write_weight: Tensor
    gates: Tensor
    decay: Tensor
    usage: Tensor


class Features(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths, kernels = (3, 96, 256, 384, 384, CHANNELS), (11, 5, 3, 3, 3)
        for n, (inputs, outputs, kernel) in enumerate(zip(widths, widths[1:], kernels, strict=False), 1):
            self.add_module(f"conv{n}", nn.Conv2d(inputs, outputs, kernel, stride=2 if n == 1 else 1))
            if n < 5:
                self.add_module(f"conv{n}_bn", nn.BatchNorm2d(outputs, _NORM_EPSILON))

    def create_layers(self, folded: bool) -> nn.Sequential:
        layers = nn.Sequential()
        for n in range(1, 5):
            pair = self.get_submodule(f"conv{n}"), self.get_submodule(f"conv{n}_bn")
            layers.extend([fold_batch_norm(*pair)] if folded else pair)
            layers.append(nn.ReLU())
            if n < 3:
                layers.append(nn.MaxPool2d(3, 2))
        return layers.append(self.get_submodule("conv5"))


class FoldedFeatures(nn.Module):
    def __init__(self, features: Features, pixels: Pixels) -> None:
        super().__init__()
        first, *rest = features.create_layers(folded=True)
        assert isinstance(first, nn.Conv2d)
        self.layers = nn.Sequential(fold_pixels(first, pixels), *rest)

    def forward(self, bgr: Tensor) -> Tensor:
        return self.layers(bgr - MID_GREY)


class LayerNorm(nn.Module):
    """Written out for TensorRT 8.5. Its epsilon underflows in FP16, so the controller stays FP32."""

    def __init__(self) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(HIDDEN)), nn.Parameter(torch.zeros(HIDDEN))

    def forward(self, x: Tensor) -> Tensor:
        return _standardise_features(x) * self.weight + self.bias


def _standardise_features(x: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred / ((centred * centred).mean(-1, keepdim=True) + 1e-12).sqrt()


class LSTM(nn.Linear):
    def __init__(self) -> None:
        super().__init__(CHANNELS + HIDDEN, 4 * HIDDEN, bias=False)
        self.input, self.transform, self.forget, self.output, self.state = (LayerNorm() for _ in range(5))

    def step(self, x: Tensor, cell: Tensor, scales: int) -> tuple[Tensor, Tensor]:
        """`x` is [batch, scales, inputs]. The four gates are normalised together, which is one launch on a GPU."""
        norms = self.input, self.transform, self.forget, self.output
        gates = _standardise_features(self(x).reshape(-1, scales, 4, HIDDEN)).reshape(-1, scales, 4 * HIDDEN)
        gates = gates * torch.cat([norm.weight for norm in norms]) + torch.cat([norm.bias for norm in norms])
        i, j, f, o = gates.split(HIDDEN, -1)
        cell = self.state(cell * (f + 1).sigmoid() + i.sigmoid() * j.tanh())
        return cell, cell.tanh() * o.sigmoid()


class Controller(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input_layer = nn.Conv2d(CHANNELS, CHANNELS, 1, bias=False)
        self.score = nn.Conv2d(CHANNELS, 1, 1, bias=False)
        self.query_layer = nn.Linear(HIDDEN, CHANNELS)
        self.lstm = LSTM()
        self.read_key, self.add_vector = nn.Linear(HIDDEN, CHANNELS), nn.Linear(HIDDEN, CHANNELS)
        self.write_strengths, self.write_decay = nn.Linear(HIDDEN, 1), nn.Linear(HIDDEN, 1)
        self.control_factors = nn.Linear(HIDDEN, 3)

    def forward(
        self, search: Tensor, latest: Tensor, first: Tensor, state: State, scales: int
    ) -> tuple[Tensor, State]:
        """Each scale's template and next state, from [batch x scales, channels, 22, 22] and one shared state.

        The `latest` and the `first` template are [batch, taps, channels]. The results have a dimension for
        the scale, but for the memory, whose write does not depend on it. Small products are written as sums,
        which TensorRT fuses with their neighbours.
        """
        pooled = functional.avg_pool2d(search, (TEMPLATE_SIDE, 1), 1)
        pooled = functional.avg_pool2d(pooled, (1, TEMPLATE_SIDE), 1)
        by_cell = (-1, scales, CHANNELS, RESPONSE_SIDE**2)
        projected = self.input_layer(pooled).reshape(by_cell)
        mixed = (projected + self.query_layer(state.hidden)[:, None, :, None]).tanh()
        attention = (self.score.weight.reshape(CHANNELS, 1) * mixed).sum(2, keepdim=True).softmax(-1)
        attended = (pooled.reshape(by_cell) * attention).sum(-1)
        each_scale = state.hidden[:, None] + torch.zeros(1, scales, 1)
        cell, hidden = self.lstm.step(torch.cat([attended, each_scale], -1), state.cell[:, None], scales)

        erase = (state.write_weight * (state.decay * state.gates[:, 1:2] + state.gates[:, 2:]))[:, :, None]
        memory = (1 - erase) * state.memory + erase * latest.reshape(-1, 1, TAPS * CHANNELS)
        keys = memory.reshape(-1, SLOTS, TAPS, CHANNELS).mean(2)
        key, add, strength, decay, factors = self._compute_heads(hidden)
        products = (key[:, :, None] * keys[:, None]).sum(-1)
        cosine = products / (compute_soft_norm(key) * compute_soft_norm(keys).transpose(1, 2) + 1e-6)
        read = (functional.softplus(strength) * cosine).softmax(-1)
        retrieved = (read @ memory).reshape(-1, scales, TAPS, CHANNELS)
        template = first[:, None] + add.sigmoid()[:, :, None] * retrieved

        gates = factors.softmax(-1)
        write = gates[..., 1:2] * read + gates[..., 2:] * select_least_used(state.usage, SLOTS)[:, None]
        usage = 0.99 * state.usage[:, None] + write + read
        return template, State(cell, hidden, memory, write, gates, decay.sigmoid(), usage)

    def _compute_heads(self, hidden: Tensor) -> list[Tensor]:
        """Five layers as one product. Rows of zeros round its width up, or TensorRT would launch kernels to pad it."""
        layers = self.read_key, self.add_vector, self.write_strengths, self.write_decay, self.control_factors
        widths = [layer.out_features for layer in layers]
        spare = -sum(widths) % 8
        weight = torch.cat(
            [*(layer.weight for layer in layers), torch.zeros(spare, HIDDEN, device=hidden.device)]
        )
        bias = torch.cat([*(layer.bias for layer in layers), torch.zeros(spare, device=hidden.device)])
        return list(functional.linear(hidden, weight, bias).split([*widths, spare], -1)[:-1])


class MemTrack(Network):
    FORMS = ("folded",)

    def __init__(self) -> None:
        super().__init__()
        self.feature_extraction = Features()
        self.RNN = Controller()
        self.c_state, self.h_state = nn.Linear(CHANNELS, HIDDEN), nn.Linear(CHANNELS, HIDDEN)
        self.bn_response = nn.BatchNorm2d(1, _NORM_EPSILON)

    @staticmethod
    def adapt_checkpoint(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        weights = {key: value for key, value in tensors.items() if not re.match(_OPTIMISER_KEYS, key)}
        # TensorFlow's kernels end in [inputs, outputs].
        orders = {2: (1, 0), 4: (3, 2, 0, 1)}
        for key, value in weights.items():
            if key.endswith("/kernel") and value.dim() in orders:
                weights[key] = value.permute(orders[value.dim()])
        return rename_keys(weights, _KEY_RENAMES)

    def create_graphs(self, settings: MemTrackSettings, pixels: Pixels, form: str) -> dict[str, GraphSpec]:
        features = self.feature_extraction
        if form == REFERENCE:
            backbone: nn.Module = NormalisedNetwork(features.create_layers(folded=False), pixels)
        else:
            backbone = FoldedFeatures(features, pixels)
        state = ("template", *State._fields)
        outputs = ("response", "shift", "scale", "score", *(f"next_{name}" for name in State._fields))
        return {
            "init": GraphSpec(MemTrackInitGraph(backbone, self), ("exemplar",), state, (backbone,)),
            "step": GraphSpec(
                MemTrackStepGraph(backbone, self, settings),
                ("search", "view", "learn", *state),
                outputs,
                (backbone,),
            ),
        }


def embed_template(backbone: nn.Module, crop: Tensor) -> Tensor:
    return backbone(to_nchw(crop, 127)).permute(0, 2, 3, 1).reshape(-1, TAPS, CHANNELS)


class MemTrackInitGraph(nn.Module):
    def __init__(self, backbone: nn.Module, network: MemTrack) -> None:
        super().__init__()
        self.backbone, self.c_state, self.h_state = backbone, network.c_state, network.h_state

    def forward(self, exemplar: Tensor) -> tuple[Tensor, ...]:
        return self.from_template(embed_template(self.backbone, exemplar))

    def from_template(self, template: Tensor) -> tuple[Tensor, ...]:
        key = template.mean(1)
        zero = key[:, :1] * 0  # Gives the constants their batch dimension.
        first_slot = zero + torch.eye(SLOTS)[0]
        memory = zero[:, None] + torch.zeros(SLOTS, 1) + template.reshape(-1, 1, TAPS * CHANNELS) * 0
        cell, hidden = self.c_state(key).tanh(), self.h_state(key).tanh()
        return template, *State(
            cell, hidden, memory, first_slot, zero + torch.eye(3)[2], zero, first_slot + zero
        )


class MemTrackStepGraph(nn.Module):
    """`view` is a crop of the target in the previous frame."""

    def __init__(self, backbone: nn.Module, network: MemTrack, settings: MemTrackSettings) -> None:
        super().__init__()
        self.backbone, self.controller, self.settings = backbone, network.RNN, settings
        with torch.no_grad():
            self.offset = float(network.bn_response(torch.zeros(1, 1, 1, 1)))
            assert network.bn_response.running_var is not None
            gain = float(
                network.bn_response.weight / (network.bn_response.running_var + _NORM_EPSILON).sqrt()
            )
        self.correlate = Correlation(CHANNELS, TEMPLATE_SIDE, SEARCH_SIDE, gain)
        self.peak = Peak(_create_tensorflow_bicubic(), 0.5, settings.window_influence, settings.scale_penalty)

    def forward(
        self, search: Tensor, view: Tensor, learn: Tensor, template: Tensor, *carried: Tensor
    ) -> tuple[Tensor, ...]:
        features = self.backbone(to_nchw(search, 255))
        state = State(*carried)
        templates, after = self.controller(features, embed_template(self.backbone, view), template, state, 3)
        response = self.correlate(templates, features, 3, 3) + self.offset
        scale, fine = self.peak.select_scale(response)
        row, column = self.peak.locate(fine)
        # The response was trained as a logit.
        score = self.peak.interpolate_at(select_option(response, scale, 3), row, column).sigmoid()

        keep = compute_update_gate(learn, score, self.settings.lost_below)
        results = []
        for name, old, new in zip(State._fields, state, after, strict=True):
            gate = keep.reshape(-1, *[1] * (old.dim() - 1))
            results.append(
                gate * (new if name == "memory" else select_option(new, scale, 3)) + (1 - gate) * old
            )
        return response, self.peak.shift(row, column), scale.int(), score, *results


def _create_tensorflow_bicubic() -> np.ndarray:
    """TensorFlow 1's resize as a matrix: corners aligned, and positions rounded to its table of 1024 steps."""
    positions = np.arange(_FINE_SIDE) * (RESPONSE_SIDE - 1) / (_FINE_SIDE - 1)
    starts = np.floor(positions).astype(int)
    fractions = np.round((positions - starts) * 1024) / 1024
    matrix = np.zeros((_FINE_SIDE, RESPONSE_SIDE))
    a = -0.75
    for tap in range(-1, 3):
        d = np.abs(fractions - tap)
        weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a)
        np.add.at(matrix, (np.arange(_FINE_SIDE), np.clip(starts + tap, 0, RESPONSE_SIDE - 1)), weights)
    return matrix
