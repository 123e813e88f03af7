"""The tracking losses that fine-tuning and pre-training share. Positions are measured from the centre of a map."""

import torch
from torch import Tensor
from torch.nn import functional

from edgekit.export.models.basic_cir import STRIDE
from edgekit.export.models.edgetrack import MAP_SIDE
from edgekit.export.models.edgetrack_head import Maps, create_cell_positions, pool_view
from edgekit.export.training.sampling import sample_bernoulli, sample_normal

# An anchor's weight in the ranking and box losses is its IoU with the target, raised to this power.
_ANCHOR_IOU_POWER = 5
_POSITIVE_ANCHOR_IOU = 0.5


def compute_centred_iou(offset: Tensor, size: Tensor, other_size: Tensor) -> Tensor:
    """Return the IoU of boxes whose centres are `offset` apart. The last dimension is (x, y)."""
    overlap = torch.minimum((size + other_size) / 2 - offset.abs(), torch.minimum(size, other_size))
    intersection = _compute_area(overlap.relu())
    return intersection / (_compute_area(size) + _compute_area(other_size) - intersection)


def _compute_area(size: Tensor) -> Tensor:
    # The gradient of `prod` synchronises with the host, which a CUDA graph cannot capture.
    return size[..., 0] * size[..., 1]


def compute_location_labels(centre: Tensor, present: Tensor, side: int, sigma: float) -> Tensor:
    """Return a Gaussian over the `side` x `side` cells for each row of `centre`, or zeros where `present` is 0."""
    squared_distance = (create_cell_positions(side) - centre[:, None]).square().sum(2)
    return (-squared_distance / (2 * sigma**2)).softmax(1) * present[:, None]


def compute_location_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy over [batch, cells], with an extra class of logit 0 for an absent target."""
    labels = torch.cat([labels, 1 - labels.sum(1, keepdim=True)], 1)
    return -(labels * functional.pad(logits.float(), (0, 1)).log_softmax(1)).sum(1).mean()


def simulate_templates(keys: Tensor, centre: Tensor, size: Tensor, present: Tensor) -> Tensor:
    """Return edgetrack's first template and a simulated memory, for each frame after the first.

    `centre` and `size` are [clips, frames, 2] in cells. The memory blends the clip's other frames, pooled over
    inaccurate boxes, as it does after some tracking. The result is [clips, frames - 1, 2, heads, cells, width].
    """
    clip_count, frame_count = present.shape
    is_first = (torch.arange(frame_count) == 0)[:, None]
    drift = sample_normal(1.5, clip_count, 1, 2) * sample_bernoulli(0.25, clip_count, 1, 1)
    offset = sample_normal(0.35, clip_count, frame_count, 2) + drift
    growth = sample_normal(0.12, clip_count, 1, 1) + sample_normal(0.08, clip_count, frame_count, 2)
    offset = sample_normal(0.07, clip_count, 1, 2).where(is_first, offset)
    growth = sample_normal(0.025, clip_count, 1, 2).where(is_first, growth)
    templates = pool_view(
        keys, (centre + offset).flatten(0, 1), (size * growth.exp()).flatten(0, 1), MAP_SIDE
    )
    templates = templates.unflatten(0, (clip_count, frame_count))

    weights = torch.empty(clip_count, frame_count - 1, frame_count).exponential_()
    weights = (
        weights * (1 - torch.eye(frame_count)[1:]) * sample_bernoulli(0.7, clip_count, frame_count - 1, 1)
    )
    weights = (weights + 0.05 * is_first.T) * present[:, None]
    memory = (weights / weights.sum(2, keepdim=True)) @ templates.flatten(2)
    memory = memory.unflatten(2, templates.shape[2:])
    return torch.stack([templates[:, :1].expand_as(memory), memory], 2)


def compute_edgetrack_loss(
    maps: Maps, centre: Tensor, size: Tensor, shape: Tensor, present: Tensor
) -> Tensor:
    """Return the location loss, plus L1 and IoU losses on boxes near the target, plus the error of their predicted IoU.

    `centre` and `size` are [batch, 2] in cells, and `shape` is the expected size in pixels.
    """
    labels = compute_location_labels(centre, present, MAP_SIDE, sigma=0.8)
    size = size[:, None]
    predicted_size = shape[:, None] / STRIDE * maps.log_growth.clamp(-2, 2).exp()
    offset = maps.centre - centre[:, None]
    iou = compute_centred_iou(offset, predicted_size, size)
    error = (offset.abs() / size + (predicted_size / size).log().abs()).mean(2)
    box_loss = (labels * (error + 1 - iou)).sum(1).mean()

    weights = (labels + maps.logit.detach().softmax(1)) / 2
    target_iou = iou.detach() * present[:, None]
    quality_loss = functional.binary_cross_entropy_with_logits(
        maps.quality, target_iou, weights, reduction="sum"
    )
    return compute_location_loss(maps.logit, labels) + 3 * box_loss + 2 * quality_loss / len(labels)


def compute_siamrpn_loss(
    logits: Tensor, deltas: Tensor, anchors: Tensor, centre: Tensor, size: Tensor, present: Tensor
) -> Tensor:
    """Train each anchor's score to be its proposal's IoU (Li et al., 2020), to rank the anchors, and to regress.

    `logits` are [batch, anchors, side, side] and `deltas` [batch, 4 x anchors, side, side]. `anchors` are sizes of
    [anchors, 2]; they, `centre` and `size` are in pixels.
    """
    offset = centre[:, None, None] - STRIDE * create_cell_positions(logits.shape[-1])
    size, anchors, present = size[:, None, None], anchors[:, None], present[:, None, None]
    logits = logits.float().flatten(2)
    deltas = deltas.float().flatten(2).unflatten(1, (4, -1)).movedim(1, -1)
    anchor_iou = compute_centred_iou(offset, anchors, size)
    weights = (
        functional.normalize(anchor_iou.flatten(1) ** _ANCHOR_IOU_POWER, 1, eps=1e-30).view_as(logits)
        * present
    )
    shift_error = offset - deltas[..., :2] * anchors
    size_error = deltas[..., 2:] - (size / anchors).log()
    iou = compute_centred_iou(shift_error, anchors * deltas[..., 2:].clamp(-3, 3).exp(), size)
    error = ((shift_error / size).abs() + size_error.abs()).mean(3) + 1 - iou
    box_loss = (weights * error).sum((1, 2)).mean()

    # A thin target fits no anchor well, so the threshold falls to just under its best IoU.
    threshold = (0.85 * anchor_iou.amax((1, 2), keepdim=True)).clamp(max=_POSITIVE_ANCHOR_IOU)
    is_positive = (anchor_iou > threshold) * present
    target_score = iou.detach() * is_positive
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, target_score, reduction="none")
    score_loss = (cross_entropy * (logits.sigmoid() - target_score).square()).sum() / (is_positive.sum() + 1)
    ranking_loss = -(weights.flatten(1) * logits.flatten(1).log_softmax(1)).sum(1).mean()
    return 4 * score_loss + 0.5 * ranking_loss + 4 * box_loss
