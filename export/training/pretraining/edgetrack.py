"""Pre-training edgetrack's backbone, head and verifier together, from random weights."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.export.folding import fold_batch_norm
from edgekit.export.models.basic_cir import CHANNELS, STRIDE
from edgekit.export.models.compact import CompactNet
from edgekit.export.models.edgetrack import MAP_SIDE
from edgekit.export.models.edgetrack_head import EdgeTrackHead
from edgekit.export.models.edgetrack_verifier import Verifier
from edgekit.export.training.losses import compute_centred_iou, compute_edgetrack_loss, simulate_templates
from edgekit.export.training.pretraining.objective import Objective, enable_bfloat16, to_channels_last
from edgekit.export.training.pretraining.rendering import CropGeometry, RenderedClips
from edgekit.export.training.pretraining.resnet import RESNET18_WEIGHTS, STAGE_CHANNELS, ResNet18Encoder
from edgekit.export.training.sampling import sample_bernoulli, sample_normal, sample_uniform

_VERIFIER_WEIGHT, _DISTILLATION_WEIGHT = 0.4, 2.0
# The fraction of searches that are given another clip's templates, so that the target is absent.
_SWAP_PROBABILITY = 0.04
# The verifier pushes matching and other pairs to either side of this cosine similarity.
_SIMILARITY_BOUNDARY, _TEMPERATURE = 0.5, 0.1
_MAX_NEGATIVE_IOU = 0.25
# The backbone's first cell has the same centre as this cell of ResNet-18's stride-8 map.
_TEACHER_CELL_OFFSET = 2


class EdgeTrackObjective(Objective):
    """The backbone also has to predict ResNet-18's features, which keeps it from specialising in rendered clips."""

    geometry = CropGeometry(size=144, context_size=100, is_stretched=True, max_shift=54, scale_error=0.14)
    frame_count = 4
    batch_size = 64
    imagenet_weights = RESNET18_WEIGHTS

    def __init__(self, imagenet_weights: str) -> None:
        super().__init__(imagenet_weights)
        self.backbone = insert_batch_norms(CompactNet())
        self.head = EdgeTrackHead(CHANNELS)
        self.verifier = Verifier()
        self.teacher = ResNet18Encoder().requires_grad_(False)
        self.teacher.load_imagenet_weights(imagenet_weights)
        self.teacher_projection = nn.Conv2d(CHANNELS, sum(STAGE_CHANNELS[2:]), 1)

    def forward(self, clips: RenderedClips) -> dict[str, Tensor]:
        shape = clip_count, frame_count = clips.present.shape
        centre, size = clips.centre / STRIDE, clips.size / STRIDE
        is_swapped = sample_bernoulli(_SWAP_PROBABILITY, clip_count, frame_count - 1)
        expected_size = clips.expected_size[:, 1:].flatten(0, 1)
        with enable_bfloat16(clips.pixels):
            features = self.backbone(to_channels_last(clips.pixels.flatten(0, 1)))
            keys, plain = self.head.describe(features, MAP_SIDE)
            templates = simulate_templates(keys, centre, size, clips.present)
            templates = templates.roll(1, 0).where(is_swapped[..., None, None, None, None], templates)
            keys, plain = (tensor.unflatten(0, shape)[:, 1:].flatten(0, 1) for tensor in (keys, plain))
            maps = self.head(keys, plain, templates.flatten(0, 1), expected_size, MAP_SIDE)
            cells = self.verifier.cells(features)
            distillation_loss = self._compute_distillation_loss(clips.pixels[:, 1], features[1::frame_count])
        present = (clips.present[:, 1:] & ~is_swapped).flatten().float()
        centre, size = centre[:, 1:].flatten(0, 1), size[:, 1:].flatten(0, 1)
        return {
            "tracking": compute_edgetrack_loss(maps, centre, size, expected_size, present),
            "verifier": _VERIFIER_WEIGHT * self._compute_verifier_loss(cells, clips),
            "distillation": _DISTILLATION_WEIGHT * distillation_loss,
        }

    def get_checkpoint(self) -> dict[str, Tensor]:
        parts = {"backbone": fold_batch_norms(self.backbone), "head": self.head, "verifier": self.verifier}
        return {key: value.cpu() for key, value in nn.ModuleDict(parts).state_dict().items()}

    def _compute_distillation_loss(self, pixels: Tensor, features: Tensor) -> Tensor:
        with torch.no_grad():
            *_, stride8, stride16 = self.teacher.eval()(to_channels_last(pixels))
            # With aligned corners, cell `i` at stride 16 becomes cell `2 i` at stride 8.
            upsampled = functional.interpolate(
                stride16, 2 * stride16.shape[-1] - 1, mode="bilinear", align_corners=True
            )
            window = slice(_TEACHER_CELL_OFFSET, _TEACHER_CELL_OFFSET + MAP_SIDE)
            target = torch.cat([maps[..., window, window].float() for maps in (stride8, upsampled)], 1)
            std, mean = torch.std_mean(target, (0, 2, 3), keepdim=True)
            target = (target - mean) / (std + 0.02)
        return functional.mse_loss(self.teacher_projection(features).float(), target)

    def _compute_verifier_loss(self, cells: Tensor, clips: RenderedClips) -> Tensor:
        """Return InfoNCE over the batch, plus a binomial loss on the pairs within each clip."""
        clip_count, frame_count = clips.present.shape
        # Each frame's boxes are the target, the distractors, and a random box of the target's size.
        centre, size = clips.centre[:, :, None], clips.size[:, :, None]
        random_centre = sample_uniform(-45, 45, clip_count, frame_count, 1, 2)
        centres = torch.cat([centre, clips.distractor_centres, random_centre], 2)
        sizes = torch.cat([size, clips.distractor_sizes, size], 2)
        box_count = centres.shape[2]
        is_target = (torch.arange(box_count) == 0) & clips.present[..., None]
        overlaps_target = compute_centred_iou(centres - centre, sizes, size) > _MAX_NEGATIVE_IOU
        is_negative = ~(overlaps_target & clips.present[..., None]) & (
            centres.abs().amax(3) < STRIDE * MAP_SIDE / 2
        )
        is_negative = is_negative & functional.pad(clips.distractor_visible, (1, 1), value=True)

        centres = centres + sizes * sample_normal(0.05, *sizes.shape)
        sizes = sizes * sample_normal(0.08, *sizes.shape).exp()
        centres, sizes = (tensor.flatten(0, 1) / STRIDE for tensor in (centres, sizes))
        embeddings = self.verifier.embed_boxes(cells, centres, sizes, MAP_SIDE).reshape(
            clip_count, frame_count, box_count, -1
        )
        anchors = embeddings[:, :, 0]
        # Logits are [clips, anchor's frame, other frame x box] within a clip, and [clips, frames, clips] across clips.
        logits = (anchors @ embeddings.flatten(1, 2).mT - _SIMILARITY_BOUNDARY) / _TEMPERATURE
        other_logits = (anchors @ anchors[:, 0].T - _SIMILARITY_BOUNDARY) / _TEMPERATURE
        is_anchor = clips.present[..., None]
        same_object = (clips.is_replaced[:, :, None] == clips.is_replaced[:, None]) & (
            torch.eye(frame_count) == 0
        )
        positive = (same_object[..., None] & is_target[:, None]).flatten(2) & is_anchor
        negative = is_negative.flatten(1)[:, None] & is_anchor
        competitors = [
            (logits + 1).masked_fill(~negative, -1e4),
            other_logits - 1e4 * torch.eye(clip_count)[:, None],
        ]
        ranking = functional.softplus(torch.cat(competitors, 2).logsumexp(2, keepdim=True) - logits)
        positive_loss = ((ranking + functional.softplus(-logits)) * positive).sum() / (positive.sum() + 1)
        return positive_loss + (functional.softplus(logits) * negative).sum() / (negative.sum() + 1)


def insert_batch_norms(backbone: CompactNet) -> CompactNet:
    """Add a batch norm after each convolution of `backbone`, in place."""
    for name, layer in list(backbone.named_modules()):
        if isinstance(layer, nn.Conv2d):
            norm = nn.BatchNorm2d(layer.out_channels)
            if name.endswith("conv2"):
                nn.init.constant_(norm.weight, 0.3)
            layer.bias = None
            backbone.set_submodule(name, nn.Sequential(layer, norm))
    return backbone


def fold_batch_norms(backbone: CompactNet) -> CompactNet:
    """Return a CPU copy of `backbone` with the norms of `insert_batch_norms` folded into their convolutions."""
    folded = copy.deepcopy(backbone).cpu().eval()
    for name, layer in list(folded.named_modules()):
        if isinstance(layer, nn.Sequential) and isinstance(layer[-1], nn.BatchNorm2d):
            folded.set_submodule(name, fold_batch_norm(*layer))
    return folded
