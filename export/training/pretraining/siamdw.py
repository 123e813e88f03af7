"""Pre-training SiamFC+ and SiamRPN+, from the first two stages of an ImageNet ResNet-50."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.export.checkpoints import read_state_dict, resolve_checkpoint
from edgekit.export.models.cir import CIRNet, Design, trim_border
from edgekit.export.models.siamese import Correlation
from edgekit.export.models.siamfc import compute_centre_weights
from edgekit.export.models.siamrpn import ANCHORS
from edgekit.export.registry import IMAGENET_PIXELS
from edgekit.export.training.factored_head import FactoredHead
from edgekit.export.training.losses import compute_location_labels, compute_siamrpn_loss
from edgekit.export.training.pretraining.objective import (
    TEMPLATE_SIZE,
    Objective,
    compute_context_side,
    crop_templates,
    enable_bfloat16,
    to_channels_last,
)
from edgekit.export.training.pretraining.rendering import CropGeometry, RenderedClips
from edgekit.export.training.sampling import sample_normal, sample_uniform

_SEARCH_SIZE = 223
_TEMPLATE_SIDE, _HEAD_WIDTH = 5, 256
# The backbone trains on `(bgr - _PIXEL_MEAN) / _PIXEL_STD`, which the checkpoint folds into its first layer.
_PIXEL_MEAN, _PIXEL_STD = 114.0, 64.0
# Gains from cosine similarities to logits.
_SCALE_GAIN, _SCORE_GAIN = 40.0, 10.0
_SCORE_BOUNDARY = 0.35


class SiamDWObjective(Objective):
    frame_count = 2
    batch_size = 64
    imagenet_weights = "hf://timm/resnet50.tv_in1k/model.safetensors"

    def __init__(self, imagenet_weights: str) -> None:
        super().__init__(imagenet_weights)
        self.backbone = CIRNet(Design())
        resnet = read_state_dict(resolve_checkpoint(imagenet_weights))
        tensors = {
            key: resnet.get(_get_resnet_key(key), value) for key, value in self.backbone.state_dict().items()
        }
        std = 255 * torch.tensor(IMAGENET_PIXELS.std).view(3, 1, 1)
        tensors["conv1.weight"] = (tensors["conv1.weight"] * _PIXEL_STD / std).flip(1)
        self.backbone.load_state_dict(tensors)

    def get_learning_rate(self, parameter_name: str) -> float:
        return 6e-4 if parameter_name.startswith("backbone.") else 2e-3

    def get_checkpoint(self) -> dict[str, Tensor]:
        tensors = {key: value.cpu() for key, value in self.backbone.state_dict().items()}
        # The backbone trims every cell that reads padding, so this fold is exact. It uses the stored FP16 values.
        weight = tensors["conv1.weight"] = (tensors["conv1.weight"] / _PIXEL_STD).half().float()
        tensors["bn1.running_mean"] = tensors["bn1.running_mean"] + _PIXEL_MEAN * weight.sum((1, 2, 3))
        return {f"features.features.{key}": value for key, value in tensors.items()}

    def extract_features(self, pixels: Tensor) -> Tensor:
        with enable_bfloat16(pixels):
            return self.backbone(to_channels_last((pixels - _PIXEL_MEAN) / _PIXEL_STD))


def _get_resnet_key(key: str) -> str:
    """The max pool of CIR-D has index 1 in stage 2, so the later units have an index one higher than ResNet's."""
    stage, _, remainder = key.partition(".")
    if stage == "layer2" and not remainder.startswith("0."):
        return f"layer2.{int(remainder[0]) - 1}{remainder[1:]}"
    return key


def _get_first_templates(clips: RenderedClips) -> Tensor:
    return trim_border(clips.pixels[:, 0], (_SEARCH_SIZE - TEMPLATE_SIZE) // 2)


class SiamFCObjective(SiamDWObjective):
    """Trains the three comparisons of `LocalScaleStep`, with `unit_cells`: location, scale and score."""

    geometry = CropGeometry(_SEARCH_SIZE, TEMPLATE_SIZE, is_stretched=False, max_shift=36, scale_error=0.07)
    centre_weights: Tensor

    def __init__(self, imagenet_weights: str) -> None:
        super().__init__(imagenet_weights)
        self.log_gain = nn.Parameter(torch.tensor([3.0]))
        self.register_buffer("centre_weights", compute_centre_weights(_TEMPLATE_SIDE))

    def forward(self, clips: RenderedClips) -> dict[str, Tensor]:
        count = len(clips.pixels)
        search, centre, present = clips.pixels[:, 1], clips.centre[:, 1], clips.present[:, 1].float()
        # The target at its true scale, and then one step smaller and larger.
        scales = sample_uniform(1.04, 1.2, count, 1) ** ((torch.arange(3) + 1) % 3 - 1)
        sides = compute_context_side(clips.size[:, 1])[:, None] * scales
        crops = crop_templates(search, centre[:, None] + sample_normal(1.5, count, 1, 2), sides)
        embedded = (
            self.extract_features(torch.cat([_get_first_templates(clips), crops])).float().flatten(2).mT
        )
        template, scaled = embedded[:count], embedded[count:].unflatten(0, (count, 3))

        features = functional.normalize(self.extract_features(search).float())
        correlate = Correlation(self.backbone.channels, _TEMPLATE_SIDE, features.shape[-1])
        response = (
            correlate(_normalise_embeddings(template).view_as(template)[:, None], features, 1)
            / _TEMPLATE_SIDE
        )
        labels = compute_location_labels(centre / self.backbone.stride, present, correlate.size, sigma=0.6)
        location_loss = -(labels * (self.log_gain.exp() * response.flatten(1)).log_softmax(1)).sum(1).mean()

        similarity = (_normalise_embeddings(template)[:, None] * _normalise_embeddings(scaled)).sum(2)
        scale_loss = -((_SCALE_GAIN * similarity).log_softmax(1)[:, 0] * present).mean()

        scores = (
            _normalise_embeddings(template * self.centre_weights)
            @ _normalise_embeddings(scaled[:, 0] * self.centre_weights).T
        )
        logits = _SCORE_GAIN * (scores - _SCORE_BOUNDARY)
        other_weights = (1 - torch.eye(count)) / count
        score_loss = functional.binary_cross_entropy_with_logits(logits.diagonal(), present)
        score_loss = score_loss + (other_weights * functional.softplus(logits)).sum(1).mean()
        return {"location": location_loss, "scale": 2 * scale_loss, "score": 0.5 * score_loss}


def _normalise_embeddings(embeddings: Tensor) -> Tensor:
    """Flatten [..., taps, channels] to unit vectors."""
    return functional.normalize(embeddings.flatten(-2), dim=-1)


class SiamRPNObjective(SiamDWObjective):
    geometry = CropGeometry(_SEARCH_SIZE, TEMPLATE_SIZE, is_stretched=False, max_shift=46, scale_error=0.14)
    anchors: Tensor

    def __init__(self, imagenet_weights: str) -> None:
        super().__init__(imagenet_weights)
        self.head = FactoredHead(self.backbone.channels, _HEAD_WIDTH)
        self.register_buffer("anchors", torch.tensor(ANCHORS).float())

    def forward(self, clips: RenderedClips) -> dict[str, Tensor]:
        template = self.extract_features(_get_first_templates(clips))
        search = self.extract_features(clips.pixels[:, 1])
        with enable_bfloat16(search):
            logits, deltas = self.head(template, search)
        labels = clips.centre[:, 1], clips.size[:, 1], clips.present[:, 1].float()
        return {"tracking": compute_siamrpn_loss(logits, deltas, self.anchors, *labels)}

    def get_checkpoint(self) -> dict[str, Tensor]:
        return super().get_checkpoint() | self.head.get_factors()
