"""Training edgetrack's head on the cached features of its frozen backbone."""

import copy
import math
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import default_collate

from edgekit.crops import compute_mean_colour, create_stretched_crop
from edgekit.errors import EdgekitError
from edgekit.export.checkpoints import read_state_dict, resolve_checkpoint
from edgekit.export.models.basic_cir import STRIDE
from edgekit.export.models.edgetrack import MAP_SIDE, EdgeTrack
from edgekit.export.models.edgetrack_head import EdgeTrackHead, Maps
from edgekit.export.registry import RANDOM
from edgekit.export.training.clips import Clips
from edgekit.export.training.losses import compute_edgetrack_loss, simulate_templates
from edgekit.export.training.optimisers import Muon
from edgekit.export.training.pretraining.resnet import RESNET18_WEIGHTS
from edgekit.export.training.procedural import write_procedural_images
from edgekit.export.training.pruning import fill_from_resnet18
from edgekit.export.training.recipe import Job
from edgekit.export.training.sampling import sample_bernoulli
from edgekit.export.training.starts import IMAGENET, Start, StartOptions, create_default_start
from edgekit.export.training.synthetic import LabelledFrame
from edgekit.export.training.tracker_recipe import TrackerRecipe
from edgekit.export.training.tracking_data import TrackingData, find_tracking_data
from edgekit.sot.families.edgetrack import EdgeTrackSettings, compute_crop_steps

_CLIP_LENGTH = 5
# A clip's features are computed once, and reused about `_USES_PER_CLIP` times while it is in the cache.
_USES_PER_CLIP, _CACHED_CLIP_COUNT = 4, 1500
_PRUNING_CLIP_COUNT = 20
# The fraction of searches that are given another clip's templates, so that the target is absent.
_SWAP_PROBABILITY = 0.05
_PROCEDURAL_IMAGE_COUNT = 100
_REPLAY_WEIGHT = 2.0
_FINE_TUNING_RATE, _NEW_HEAD_RATE = 1.2e-3, 5e-3
# Keys of independent random streams.
_CLIP_STREAM, _BATCH_STREAM = range(2)


class _CachedClip(NamedTuple):
    """For each frame: its features (channels last), the target's box in cells, and the expected size in pixels."""

    features: Tensor
    centre: Tensor
    size: Tensor
    shape: Tensor
    present: Tensor


class EdgeTrackRecipe(TrackerRecipe):
    """Fine-tuning also distils the starting head on replayed general data (Li and Hoiem, 2016), to limit forgetting."""

    stored_as = torch.float16
    extra_options = ("--deformable", f"--weights {IMAGENET}", "--replay")

    def __init__(self, job: Job) -> None:
        if not job.untrained:
            self.max_real_fraction = 0.9
        super().__init__(job)
        job.network.requires_grad_(False)
        self._head = job.network.head.to(memory_format=torch.channels_last).requires_grad_(True)
        self._backbone = job.network.wrap_backbone(job.pixels)
        self._crop_size = job.network.smallest_search
        self._starting_head = copy.deepcopy(self._head).eval().requires_grad_(False)
        self._replay_clips = None if job.untrained else self._load_replay_clips()
        self._get_clip = lru_cache(2 * (_CACHED_CLIP_COUNT + job.batch))(self._create_clip)

    @staticmethod
    def start(options: StartOptions) -> Start:
        if options.weights == RANDOM:
            raise EdgekitError(
                "`train` does not change edgetrack's backbone, so --weights cannot be random.",
                f"Pass --weights {IMAGENET}.",
            )
        if options.weights == IMAGENET:
            defaults = create_default_start(
                replace(options, weights=None, preset=options.preset or "default")
            )
            assert isinstance(defaults.settings, EdgeTrackSettings)
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(options.seed)
                network = EdgeTrack(compact=False).eval()
            origin = "an ImageNet backbone and a random head"
            start = Start(network, network.adapt_settings(defaults.settings), defaults.pixels, "head", origin)
        else:
            start = create_default_start(options)
        if options.deformable:
            start.network.head.tower.make_deformable()
        return start

    def prepare(self) -> None:
        """Fill a new network's backbone from ResNet-18."""
        if not self.job.untrained:
            return
        random = np.random.default_rng(self.job.seed)
        clips = (self.clips.sample_clip(_CLIP_LENGTH, random) for _ in range(_PRUNING_CLIP_COUNT))
        crops = np.concatenate([_crop_clip(clip, self._crop_size, random)[0] for clip in clips])
        fill_from_resnet18(
            self._backbone.cpu(),
            read_state_dict(resolve_checkpoint(RESNET18_WEIGHTS)),
            self.to_nchw(crops).cpu(),
        )
        # Round to FP16 now, so that the head trains on the backbone as it is stored.
        self._backbone.half().float().to(self.job.device)

    def create_optimisers(self) -> list[torch.optim.Optimizer]:
        rate = _NEW_HEAD_RATE if self.job.untrained else _FINE_TUNING_RATE
        blocks = [block for block in self._head.modules() if isinstance(block, nn.Sequential)]
        matrices = [block.get_parameter("0.weight") for block in blocks]
        others = [weight for weight in self._head.parameters() if not any(weight is w for w in matrices)]
        return [
            Muon(matrices, rate),
            torch.optim.AdamW(others, rate, (0.9, 0.99), weight_decay=0, fused=True),
        ]

    def compute_loss(self, step: int, done: float) -> Tensor:
        random = self.job.create_generator(_BATCH_STREAM, step)
        if not self.job.untrained:
            # A short run would replace the batch norms' statistics with those of its first few batches.
            self._head.eval()
        clips = self._sample_batch(self.clips, self.job.batch, step, random)
        maps, present = self._run_head(self._head, clips, int(random.integers(2**31)))
        centre, size, shape = (
            tensor[:, 1:].flatten(0, 1) for tensor in (clips.centre, clips.size, clips.shape)
        )
        loss = compute_edgetrack_loss(maps, centre, size, shape, present)
        if self._replay_clips is None:
            return loss

        replayed = self._sample_batch(self._replay_clips, max(self.job.batch // 2, 2), step, random)
        seed = int(random.integers(2**31))
        student, teacher = (
            self._run_head(head, replayed, seed)[0] for head in (self._head, self._starting_head)
        )
        return loss + _REPLAY_WEIGHT * _compute_distillation_loss(student, teacher)

    def _load_replay_clips(self) -> Clips:
        if self.job.replay:
            return Clips(find_tracking_data(self.job.replay, guess_boxes=True), self.max_real_fraction)
        self._procedural_directory = TemporaryDirectory(prefix="edgekit-replay-")
        photos = write_procedural_images(Path(self._procedural_directory.name), _PROCEDURAL_IMAGE_COUNT)
        return Clips(TrackingData([], photos), 0)

    def _sample_batch(self, source: Clips, count: int, step: int, random: np.random.Generator) -> _CachedClip:
        """Return `count` clips, of which one in `_USES_PER_CLIP` is new and the rest come from the cache."""
        new_count = math.ceil(count / _USES_PER_CLIP)
        end = count + new_count * step
        cached = np.arange(max(end - _CACHED_CLIP_COUNT, 0), end - new_count)
        indices = [
            *range(end - new_count, end),
            *random.choice(cached, count - new_count, replace=False).tolist(),
        ]
        return default_collate([self._get_clip(source, index) for index in indices])

    def _run_head(self, head: EdgeTrackHead, clips: _CachedClip, seed: int) -> tuple[Maps, Tensor]:
        """Return the maps of every frame after the first, and whether each shows its templates' target."""
        shape = clip_count, frame_count = clips.present.shape
        device = self.job.device
        with self.create_autocast(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            keys, plain = head.describe(clips.features.flatten(0, 1).permute(0, 3, 1, 2).float(), MAP_SIDE)
            templates = simulate_templates(keys, clips.centre, clips.size, clips.present)
            is_swapped = sample_bernoulli(_SWAP_PROBABILITY, clip_count, frame_count - 1)
            templates = templates.roll(1, 0).where(is_swapped[..., None, None, None, None], templates)
            keys, plain = (tensor.unflatten(0, shape)[:, 1:].flatten(0, 1) for tensor in (keys, plain))
            maps = head(keys, plain, templates.flatten(0, 1), clips.shape[:, 1:].flatten(0, 1), MAP_SIDE)
        return maps, (clips.present[:, 1:] * ~is_swapped).flatten()

    @torch.no_grad()
    def _create_clip(self, source: Clips, index: int) -> _CachedClip:
        random = self.job.create_generator(_CLIP_STREAM, index)
        crops, *labels = _crop_clip(source.sample_clip(_CLIP_LENGTH, random), self._crop_size, random)
        with self.create_autocast():
            features = self._backbone(self.to_nchw(crops)).permute(0, 2, 3, 1).bfloat16().contiguous()
        return _CachedClip(features, *map(self.to_tensor, labels))


def _crop_clip(samples: list[LabelledFrame], size: int, random: np.random.Generator) -> list[np.ndarray]:
    """Crop the first frame as `init` does, and the others as `update` does from an inaccurate box."""
    scale_jitter, aspect_jitter = random.uniform((0.08, 0.05), (0.2, 0.12))
    rows = []
    for index, (frame, box, present) in enumerate(samples):
        error = random.normal(0, scale_jitter) + random.normal(0, aspect_jitter, 2)
        shift = random.normal(0, 5, 2) if random.random() < 0.5 else random.uniform(-52, 52, 2)
        if index == 0:
            error = shift = np.zeros(2)
        expected_size = box[2:] * np.exp(error)
        steps = np.array(compute_crop_steps(tuple(expected_size)))
        crop_centre = box.centre - shift * steps
        crop = create_stretched_crop(
            frame, tuple(crop_centre), tuple(steps), size, compute_mean_colour(frame)
        )
        rows.append(
            (crop.extract(), shift / STRIDE, box[2:] / steps / STRIDE, expected_size / steps, present)
        )
    return [np.stack(column) for column in zip(*rows, strict=True)]


def _compute_distillation_loss(student: Maps, teacher: Maps) -> Tensor:
    """Return the KL divergence of the locations, plus the errors of box and quality where `teacher` sees the target."""
    student_log_probability, teacher_log_probability = (
        functional.pad(maps.logit, (0, 1)).log_softmax(1) for maps in (student, teacher)
    )
    divergence = functional.kl_div(
        student_log_probability, teacher_log_probability, reduction="batchmean", log_target=True
    )
    # A target is about six cells wide, so this weights a shift like the same relative change of size.
    box_error = (student.centre - teacher.centre).abs() / 6 + (student.log_growth - teacher.log_growth).abs()
    quality_error = (student.quality.sigmoid() - teacher.quality.sigmoid()).abs()
    error = 3 * box_error.sum(2) + 2 * quality_error
    return divergence + (teacher.logit.softmax(1) * error).sum(1).mean()
