"""SiamFC+: a CIR backbone, cross-correlation, and the authors' NumPy post-processing as graph operators."""

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.bundle.settings import Pixels
from edgekit.export.family import GraphSpec
from edgekit.export.models.siamese import (
    TINY,
    Correlation,
    Peak,
    SiamDW,
    compute_feature_shape,
    compute_update_gate,
    select_option,
    to_float_tensor,
    to_nchw,
)
from edgekit.sot.families.siamfc import SiamFCSettings

RESPONSE_GAIN = 0.1
_PIXELS_PER_STEP = 0.5
# The update rate of the running template.
_RECENT_RATE = 0.1
# The width, in cells, of the Gaussian that weights a template for the score.
_CENTRE_WIDTH = 1.0


class SiamFC(SiamDW):
    def create_graphs(self, settings: SiamFCSettings, pixels: Pixels, form: str) -> dict[str, GraphSpec]:
        backbone = self.create_backbone(form, pixels)
        outputs = ("response", "shift", "scale", "score")
        if settings.scale_search == "full":
            full = FullScaleStep(backbone, settings, self.backbone.stride)
            step = GraphSpec(full, ("search", "template"), outputs, (backbone,))
        else:
            local = LocalScaleStep(backbone, settings, self.backbone.stride)
            step = GraphSpec(
                local, ("search", "learn", "template", "recent"), (*outputs, "next_recent"), (backbone,)
            )
        state = tuple(name for name in step.inputs if name not in ("search", "learn"))
        return {
            "init": GraphSpec(SiamFCInitGraph(backbone, settings), ("exemplar",), state, (backbone,)),
            "step": step,
        }


def compute_centre_weights(side: int) -> Tensor:
    """Return a Gaussian over a template of `side` x `side` cells, as [taps, 1]."""
    gaussian = np.exp(-(((np.arange(side) - (side - 1) / 2) / _CENTRE_WIDTH) ** 2) / 4)
    return to_float_tensor(np.outer(gaussian, gaussian).reshape(-1, 1))


class Embedding(nn.Module):
    """What `init` and `step` share. Templates, and the embeddings of other crops, are [..., taps, channels]."""

    centre: Tensor

    def __init__(self, backbone: nn.Module, settings: SiamFCSettings) -> None:
        super().__init__()
        self.backbone, self.settings = backbone, settings
        self.channels, self.side = compute_feature_shape(backbone, settings.template_size)
        self.taps = self.side**2
        self.register_buffer("centre", compute_centre_weights(self.side))

    def embed(self, pixels: Tensor) -> Tensor:
        return self.backbone(pixels).permute(0, 2, 3, 1).reshape(-1, self.taps, self.channels)

    def weight_centre(self, embedding: Tensor) -> Tensor:
        """Return a unit vector weighted towards the centre, since the context remains when the target is absent."""
        weighted = embedding * self.centre
        return weighted / (compute_norm(weighted)[:, None, None] + TINY)


class SiamFCInitGraph(Embedding):
    def forward(self, exemplar: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        template = self.embed(to_nchw(exemplar, self.settings.template_size))
        return template if self.settings.scale_search == "full" else (template, self.weight_centre(template))


class SiamFCStepGraph(Embedding):
    def __init__(self, backbone: nn.Module, settings: SiamFCSettings, stride: int) -> None:
        super().__init__(backbone, settings)
        self.correlate = Correlation(
            self.channels, self.side, compute_feature_shape(backbone, settings.search_size)[1], RESPONSE_GAIN
        )
        size = self.correlate.size
        # Bicubic resizing is linear, so resizing the identity gives its matrix.
        upsampler = cv2.resize(
            np.eye(size), (size, round(size * stride / _PIXELS_PER_STEP)), interpolation=cv2.INTER_CUBIC
        )
        self.peak = Peak(upsampler, _PIXELS_PER_STEP, settings.window_influence, settings.scale_penalty)

    def search_features(self, pixels: Tensor) -> Tensor:
        features = self.backbone(pixels)
        if not self.settings.unit_cells:
            return features
        return features / ((features * features).sum(1, keepdim=True).sqrt() + TINY)


class FullScaleStep(SiamFCStepGraph):
    """The authors' search: three whole crops, and the highest peak picks the scale."""

    def forward(self, search: Tensor, template: Tensor) -> tuple[Tensor, ...]:
        features = self.search_features(to_nchw(search, self.settings.search_size))
        size = self.correlate.size
        response = self.correlate(template[:, None], features, 3, 3)
        scale, fine = self.peak.select_scale(response)
        row, column = self.peak.locate(fine)

        energy = functional.avg_pool2d((features * features).sum(1, keepdim=True), self.side, 1) * self.taps
        lengths = energy.reshape(-1, 3, size, size).sqrt() * compute_norm(template)[:, None, None, None]
        score = self.peak.interpolate_at(
            select_option(response / (RESPONSE_GAIN * lengths + TINY), scale, 3), row, column
        )
        return response, self.peak.shift(row, column), scale.int(), score.clamp(-1, 1)


class LocalScaleStep(SiamFCStepGraph):
    """One whole crop locates the target; three template-sized crops around it pick the scale.

    The score is the chosen crop's cosine similarity to the template, or to a running mean of recent crops.
    """

    grid: Tensor

    def __init__(self, backbone: nn.Module, settings: SiamFCSettings, stride: int) -> None:
        super().__init__(backbone, settings, stride)
        size = settings.template_size
        steps = (torch.arange(size) - (size - 1) / 2) * 2 / settings.search_size
        grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
        self.register_buffer("grid", torch.cat([grid * scale for scale in settings.scales])[None])

    def forward(self, search: Tensor, learn: Tensor, template: Tensor, recent: Tensor) -> tuple[Tensor, ...]:
        settings = self.settings
        size = settings.template_size
        pixels = to_nchw(search, settings.search_size)
        response = self.correlate(template[:, None], self.search_features(pixels), 1)
        fine = self.peak.upsample(response.reshape(-1, self.correlate.size, self.correlate.size))
        row, column = self.peak.locate(fine)
        shift = self.peak.shift(row, column)

        grid = self.grid + shift[:, None, None] * (2 / settings.search_size)
        crops = functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
        scaled = self.embed(crops.reshape(-1, 3, 3, size, size).transpose(1, 2).reshape(-1, 3, size, size))
        scaled = scaled.reshape(-1, 3, self.taps, self.channels)
        similarity = (scaled * template[:, None]).sum((2, 3)) / (compute_norm(scaled) + TINY)
        scale = (similarity * self.peak.penalties).argmax(1)

        chosen = self.weight_centre(select_option(scaled, scale, 3))
        to_recent = (chosen * recent).sum((1, 2)) / (compute_norm(recent) + TINY)
        to_template = (chosen * self.weight_centre(template)).sum((1, 2))
        score = torch.maximum(to_recent, to_template).clamp(-1, 1)
        rate = _RECENT_RATE * compute_update_gate(learn, score, settings.lost_below)
        return response, shift, scale.int(), score, recent + rate[:, None, None] * (chosen - recent)


def compute_norm(embeddings: Tensor) -> Tensor:
    return (embeddings * embeddings).sum((-2, -1)).sqrt()
