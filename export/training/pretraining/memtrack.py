"""Pre-training MemTrack from random weights, through three steps of its memory."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.export.models.basic_cir import STRIDE
from edgekit.export.models.memtrack import (
    CHANNELS,
    RESPONSE_SIDE,
    SEARCH_SIDE,
    TEMPLATE_SIDE,
    MemTrack,
    MemTrackInitGraph,
    State,
)
from edgekit.export.models.siamese import Correlation
from edgekit.export.training.losses import compute_location_labels, compute_location_loss
from edgekit.export.training.pretraining.objective import (
    TEMPLATE_SIZE,
    Objective,
    compute_context_side,
    crop_templates,
    enable_bfloat16,
    to_channels_last,
)
from edgekit.export.training.pretraining.rendering import CropGeometry, RenderedClips
from edgekit.export.training.sampling import sample_bernoulli, sample_normal, sample_uniform

# The first layer trains on RGB in [0, 1] minus this, which the checkpoint folds into its bias.
_PIXEL_MEAN = 0.45
_SCALE_GAIN = 3.0


class MemTrackObjective(Objective):
    geometry = CropGeometry(255, TEMPLATE_SIZE, is_stretched=False, max_shift=40, scale_error=0.06)
    frame_count = 4
    batch_size = 16

    def __init__(self, imagenet_weights: str) -> None:
        super().__init__(imagenet_weights)
        self.network = MemTrack()
        self.network.bn_response.weight.data.fill_(2)
        self.network.bn_response.bias.data.fill_(-3)

    def get_learning_rate(self, parameter_name: str) -> float:
        return 1.5e-3 if "feature_extraction" in parameter_name or "bn_response" in parameter_name else 4e-4

    def forward(self, clips: RenderedClips) -> dict[str, Tensor]:
        # From here on, tensors are ordered by frame and then by clip.
        pixels, centre, size, present = (
            t.transpose(0, 1) for t in (clips.pixels, clips.centre, clips.size, clips.present)
        )
        frame_count, clip_count = present.shape
        sides = compute_context_side(size)
        views = self._embed(_crop_views(pixels[:-1], centre[:-1], sides[:-1]))
        search, centre, sides, present = (
            t[1:].flatten(0, 1) for t in (pixels, centre, sides, present.float())
        )
        features = self._extract_features(search)

        first, *carried = MemTrackInitGraph(nn.Identity(), self.network).from_template(views[:clip_count])
        state = State(*carried)
        step_templates = []
        for step_features, view in zip(
            features.chunk(frame_count - 1), views.chunk(frame_count - 1), strict=True
        ):
            template, next_state = self.network.RNN(step_features, view, first, state, 1)
            state = State(*(new.reshape(old.shape) for new, old in zip(next_state, state, strict=True)))
            step_templates.append(template)
        templates = torch.cat(step_templates)
        response = Correlation(CHANNELS, TEMPLATE_SIDE, SEARCH_SIDE)(templates, features, 1).flatten(1)

        # The tracker chooses among three scales by their peaks, so the true scale must beat a wrong one.
        count = len(search)
        log_errors = sample_uniform(0.04, 0.2, count, 1) * torch.where(sample_bernoulli(0.5, count, 1), -1, 1)
        scaled_sides = sides[:, None] * functional.pad(log_errors, (1, 0)).exp()
        scaled = self._embed(
            crop_templates(search, centre[:, None] + sample_normal(2, count, 1, 2), scaled_sides)
        )
        peaks = (scaled.unflatten(0, (count, 2)) * templates).sum((2, 3))
        logits = self.network.bn_response(torch.cat([response, peaks], 1)[:, None, None])[:, 0, 0]
        labels = compute_location_labels(centre / STRIDE, present, RESPONSE_SIDE, sigma=0.6)
        scale_loss = functional.softplus(_SCALE_GAIN * (logits[:, -1] - logits[:, -2]))
        return {
            "location": compute_location_loss(logits[:, :-2], labels),
            "scale": 2 * (scale_loss * present).mean(),
        }

    def get_checkpoint(self) -> dict[str, Tensor]:
        tensors = {key: value.cpu() for key, value in self.network.state_dict().items()}
        offset = _PIXEL_MEAN * tensors["feature_extraction.conv1.weight"].sum((1, 2, 3))
        tensors["feature_extraction.conv1.bias"] = tensors["feature_extraction.conv1.bias"] - offset
        return tensors

    def _extract_features(self, bgr: Tensor) -> Tensor:
        layers = self.network.feature_extraction.create_layers(folded=False)
        with enable_bfloat16(bgr):
            return layers(to_channels_last(bgr.flip(1) / 255 - _PIXEL_MEAN)).float()

    def _embed(self, bgr: Tensor) -> Tensor:
        """Return templates of [n, taps, channels]."""
        return self._extract_features(bgr).flatten(2).mT


def _crop_views(pixels: Tensor, centre: Tensor, sides: Tensor) -> Tensor:
    """Crop the target in each of [frames, clips]: exactly in the first frame, and later as a drifting tracker does."""
    frame_count, clip_count = sides.shape
    is_later = (torch.arange(frame_count) > 0)[:, None, None]
    drift = sample_normal(10, 1, clip_count, 2) * sample_bernoulli(0.3, 1, clip_count, 1)
    centre = centre + is_later * (drift + sample_normal(3, frame_count, clip_count, 2))
    log_error = sample_normal(0.1, 1, clip_count, 1) + sample_normal(0.03, frame_count, clip_count, 1)
    sides = sides[..., None] * (is_later * log_error).exp()
    return crop_templates(pixels.flatten(0, 1), centre.flatten(0, 1)[:, None], sides.flatten(0, 1))
