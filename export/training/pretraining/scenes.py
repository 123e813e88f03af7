"""Random short clips, described as layers of objects from an `ImagePool`.

Tensors are [clips, frames, ...]. Object coordinates put an object's box at [-1, 1] on each axis. In scene
coordinates the target's box has an area of about 4. The first frame stands for a tracker's initial frame, long
before the others, so the target changes most between the first frame and the second.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from edgekit.export.training.pretraining.pool import ImagePool
from edgekit.export.training.pretraining.records import OBJECTS_PER_IMAGE
from edgekit.export.training.pretraining.segmenter import MASK_SIZE, create_grid
from edgekit.export.training.sampling import sample_bernoulli, sample_normal, sample_uniform

# A deformation field covers [-FIELD_EXTENT, FIELD_EXTENT] in object coordinates.
FIELD_EXTENT = 2.5
_FIELD_KNOTS, _FIELD_SIZE = 8, 32
_PASTED_PROBABILITY = 0.55
# Of objects whose side is at least this fraction of their image's: only a part is the target.
_PART_PROBABILITY, _MIN_SCALE_FOR_PARTS = 0.3, 0.27
# Of pasted targets: another object in the target's colours replaces it after the first frame, which stands for a
# change of pose or viewpoint that no warp can produce.
_REPLACED_PROBABILITY = 0.2
_ABSENT_PROBABILITY = 0.08
_MIN_TWIN_COLOUR_DISTANCE = 70


@dataclass(frozen=True)
class Layer:
    """One object in each frame.

    `matrix` [..., 2, 2] and `position` [..., 2] map object to scene coordinates. `field` [..., 3, size, size] holds
    a displacement (x, y) in object coordinates and a log gain. `colour_offset` [..., 2, 3] is added to the BGR of the
    object's upper and lower half.
    """

    object_ids: Tensor
    matrix: Tensor
    position: Tensor
    field: Tensor
    colour_offset: Tensor
    visible: Tensor


@dataclass(frozen=True)
class Scene:
    """`centre` and `size` are the target's box in scene coordinates. The last distractor is in front of the target.

    Unless `is_pasted`, the target is shown in its own image. A point `p` of the scene shows the image
    `background_indices` at `background_offset + background_scale * p`.
    """

    target: Layer
    distractors: list[Layer]
    centre: Tensor
    size: Tensor
    is_pasted: Tensor
    is_replaced: Tensor
    background_indices: Tensor
    background_offset: Tensor
    background_scale: Tensor


def sample_scene(pool: ImagePool, clip_count: int, frame_count: int) -> Scene:
    is_later = (torch.arange(frame_count) > 0).expand(clip_count, -1)
    first_ids = pool.sample_objects(clip_count, 1)
    image_indices = first_ids // OBJECTS_PER_IMAGE
    is_still = pool.records.view_count[image_indices] == 1
    is_pasted = sample_bernoulli(_PASTED_PROBABILITY, clip_count, 1) & is_still
    is_pasted = is_pasted | ~pool.records.has_context[image_indices]
    source_scale = pool.boxes[first_ids][..., 2:].prod(2).sqrt()
    is_part = (
        sample_bernoulli(_PART_PROBABILITY, clip_count, 1) & is_still & (source_scale > _MIN_SCALE_FOR_PARTS)
    )
    is_replaced = (
        sample_bernoulli(_REPLACED_PROBABILITY, clip_count, 1) & is_pasted & is_still & ~is_part & is_later
    )

    # Real views already differ in pose, and a part is magnified, so both are deformed less.
    deformation = torch.where(is_still & ~is_part, 1.0, 0.35)
    volatility = _sample_volatility(clip_count, frame_count)
    view_ids = pool.select_views(first_ids, 0.3 * _sample_random_walk(volatility))
    object_ids = pool.sample_similar_objects(first_ids).where(is_replaced, view_ids)
    matrix = _sample_pose(volatility) * pool.get_half_sizes(object_ids)[:, :, None]
    is_mirrored = sample_bernoulli(0.5, clip_count, 1)
    is_mirrored = is_mirrored ^ (sample_bernoulli(0.15, clip_count, 1) & is_pasted & ~is_part & is_later)
    colour_offset = (pool.colours[first_ids] - pool.colours[object_ids]) * is_replaced[..., None, None]
    colour_offset = colour_offset + is_pasted[..., None, None] * 4 * _sample_random_walk(volatility, 2, 3)
    target = Layer(
        object_ids,
        _apply_mirror(matrix, is_mirrored),
        torch.zeros(clip_count, frame_count, 2),
        _sample_field(volatility * deformation) + _sample_parallax(volatility * (is_still & ~is_pasted)),
        colour_offset,
        ~(sample_bernoulli(_ABSENT_PROBABILITY, clip_count, frame_count) & is_pasted & is_later),
    )
    centre, size = _compute_box(pool, target, is_part)

    distractors = [
        _sample_distractor(pool, first_ids, centre, size, is_pasted, in_front=False),
        _sample_distractor(pool, first_ids, centre, size, is_pasted, in_front=False),
        _sample_distractor(pool, first_ids, centre, size, is_pasted, in_front=True),
    ]
    backgrounds = torch.randint(pool.capacity, (clip_count, 2))
    has_moved = sample_bernoulli(0.5, clip_count, 1) & is_later
    # The background has the target's level of detail, or detail alone would reveal the target.
    background_scale = (source_scale[..., None] * sample_normal(0.3, clip_count, 1, 1).exp()).clamp(
        0.08, 0.35
    )
    camera_motion = sample_uniform(0, 1, clip_count, 1, 1) * _sample_random_walk(volatility, 2)
    return Scene(
        target,
        distractors,
        centre,
        size,
        is_pasted.expand_as(is_later),
        is_replaced,
        backgrounds[:, 1:].where(has_moved, backgrounds[:, :1]),
        sample_uniform(-0.4, 0.4, clip_count, 1, 2) + background_scale * camera_motion,
        background_scale.expand(-1, frame_count, 1),
    )


def sample_field_at(field: Tensor, points: Tensor) -> Tensor:
    """Interpolate `field` [n, channels, size, size] at `points` [n, height, width, 2] in object coordinates."""
    return functional.grid_sample(field, points / FIELD_EXTENT, padding_mode="border", align_corners=False)


def transform_points(matrix: Tensor, points: Tensor) -> Tensor:
    """Multiply `points` [n, height, width, 2] by `matrix` [n, 2, 2]."""
    return matrix[:, None, None, :, 0] * points[..., :1] + matrix[:, None, None, :, 1] * points[..., 1:]


def _sample_volatility(clip_count: int, frame_count: int) -> Tensor:
    """Return the size of the step that a random walk takes to reach each frame."""
    frame_indices = torch.arange(frame_count)
    volatility = sample_uniform(0.15, 0.8, clip_count, 1).expand(-1, frame_count)
    volatility = sample_uniform(0.2, 1.8, clip_count, 1).where(frame_indices == 1, volatility)
    return volatility.where(frame_indices > 0, 0.4)


def _sample_random_walk(volatility: Tensor, *shape: int) -> Tensor:
    steps = torch.randn(*volatility.shape, *shape)
    return (steps * volatility.reshape(*volatility.shape, *[1] * len(shape))).cumsum(1)


def _sample_pose(volatility: Tensor) -> Tensor:
    """Return matrices of rotation, shear and stretch."""
    clip_count = len(volatility)
    angle = torch.where(sample_bernoulli(0.15, clip_count, 1), 0.6, 0.09) * _sample_random_walk(volatility)
    shear = 0.07 * _sample_random_walk(volatility)
    stretch = (0.08 * _sample_random_walk(volatility) + sample_normal(0.1, clip_count, 1)).exp()
    cos, sin = angle.cos(), angle.sin()
    entries = [cos * stretch, cos * shear - sin / stretch, sin * stretch, sin * shear + cos / stretch]
    return torch.stack(entries, -1).unflatten(-1, (2, 2))


def _apply_mirror(matrix: Tensor, is_mirrored: Tensor) -> Tensor:
    signs = torch.where(is_mirrored, -1.0, 1.0)[..., None]
    return torch.stack([matrix[..., 0] * signs, matrix[..., 1]], -1)


def _sample_field(volatility: Tensor) -> Tensor:
    knots = _sample_random_walk(volatility, 3, _FIELD_KNOTS, _FIELD_KNOTS)
    amplitude = sample_uniform(0.03, 0.13, len(volatility), 1, 1, 1, 1)
    knots = torch.cat([amplitude * knots[:, :, :2], 0.13 * knots[:, :, 2:]], 2)
    field = functional.interpolate(knots.flatten(0, 1), _FIELD_SIZE, mode="bilinear")
    return functional.avg_pool2d(field, 3, 1, 1).unflatten(0, volatility.shape)


def _sample_parallax(volatility: Tensor) -> Tensor:
    """Return a field that moves an object's surroundings and not the object, so that context cannot locate it."""
    distance = FIELD_EXTENT * create_grid(_FIELD_SIZE, volatility.device).abs().amax(2)
    shift = functional.pad(0.35 * _sample_random_walk(volatility, 2), (0, 1))
    return shift[..., None, None] * ((distance - 1.15) / 1.2).clamp(0, 1)


def _compute_box(pool: ImagePool, target: Layer, is_part: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centre and size of the box around the warped mask, or around a warped part of the object."""
    clip_count, frame_count = target.object_ids.shape
    grid = create_grid(MASK_SIZE, is_part.device)
    masks = pool.masks[target.object_ids]
    part_centre, part_half_size = _sample_part(pool, target.object_ids[:, 0])
    # The mask's bounds are stretched to the labelled box, which the segmenter may fall short of.
    is_inside = masks >= 0.5 * masks.amax((2, 3), keepdim=True)
    mask_centre, mask_size = _compute_bounds(grid, is_inside)
    points = 2 * (grid - mask_centre[:, :, None, None]) / mask_size[:, :, None, None].clamp(min=0.1)
    part_points = part_centre[:, None, None, None] + part_half_size[:, None, None, None] * grid
    points = part_points.where(is_part[..., None, None, None], points).flatten(0, 1)
    is_inside = (grid.abs().pow(2.5).sum(2) <= 1).where(is_part[..., None, None], is_inside)

    # The field maps rendered points to source points. Fixed-point iteration inverts it.
    displacement = target.field.flatten(0, 1)[:, :2]
    warped = points
    for _ in range(3):
        warped = points - sample_field_at(displacement, warped).permute(0, 2, 3, 1)
    warped = transform_points(target.matrix.flatten(0, 1), warped).unflatten(0, (clip_count, frame_count))
    centre, size = _compute_bounds(warped, is_inside)
    # Annotators draw boxes loosely or tightly, and expect the tracker to keep their convention.
    looseness = sample_uniform(-0.12, 0.3, clip_count, 1, 1) + sample_normal(0.08, clip_count, 1, 2)
    return centre, size.clamp(min=0.1) * (looseness * sample_bernoulli(0.25, clip_count, 1, 1)).exp()


def _compute_bounds(points: Tensor, is_inside: Tensor) -> tuple[Tensor, Tensor]:
    low = points.where(is_inside[..., None], torch.inf).amin((2, 3))
    high = points.where(is_inside[..., None], -torch.inf).amax((2, 3))
    return (low + high) / 2, high - low


def _sample_part(pool: ImagePool, object_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centre and half size, in object coordinates, of the object's top (often a head) or of any part."""
    count = len(object_ids)
    top_profile = pool.masks[object_ids][:, : MASK_SIZE // 6].sum(1) + 1e-3
    columns = create_grid(MASK_SIZE, object_ids.device)[0, :, 0]
    top_x = (top_profile * columns).sum(1) / top_profile.sum(1)
    top_half_size = (sample_uniform(0.26, 0.42, count, 1) / pool.get_half_sizes(object_ids)).clamp(max=0.9)
    top_centre = torch.stack([top_x, 1.1 * top_half_size[:, 1] - 1], 1)
    half_size = sample_uniform(0.4, 0.85, count, 2)
    centre = (1 - half_size) * sample_uniform(-0.8, 0.8, count, 2)
    is_top = sample_bernoulli(0.5, count, 1)
    return top_centre.where(is_top, centre), top_half_size.where(is_top, half_size)


def _sample_distractor(
    pool: ImagePool, target_ids: Tensor, centre: Tensor, size: Tensor, is_pasted: Tensor, in_front: bool
) -> Layer:
    """Return an object near the target: one of its class, its twin in other colours, or any object."""
    clip_count, frame_count = centre.shape[:2]
    kind = torch.rand(clip_count, 1)
    is_twin, is_similar = kind < 0.15, kind < (0.6 if in_front else 0.8)
    object_ids = pool.sample_similar_objects(target_ids).where(is_similar, pool.sample_objects(clip_count, 1))
    object_ids = target_ids.where(is_twin, object_ids)
    colours = pool.colours[object_ids]
    pull = sample_uniform(-0.6, 0.6, clip_count, 1, 1, 1).relu()
    colour_offset = _sample_recolouring(colours).where(
        is_twin[..., None, None], pull * (pool.colours[target_ids] - colours)
    )

    volatility = _sample_volatility(clip_count, frame_count)
    scale = size.prod(2).sqrt() / 2 * sample_normal(0.2, clip_count, 1).exp()
    half_sizes = scale[..., None] * pool.get_half_sizes(object_ids)
    matrix = _apply_mirror(
        _sample_pose(volatility) * half_sizes[:, :, None], sample_bernoulli(0.5, clip_count, 1)
    )
    angle = sample_uniform(0, 2 * math.pi, clip_count, 1) + 1.5 * _sample_random_walk(volatility)
    distance = sample_uniform(*((0.3, 1.1) if in_front else (0.45, 1.7)), clip_count, frame_count, 1)
    direction = torch.stack([angle.cos(), angle.sin()], -1)
    visible = torch.rand(clip_count, 1) < (0.45 if in_front else torch.where(is_pasted, 0.7, 0.3))
    visible = visible & sample_bernoulli(0.65 if in_front else 0.85, clip_count, frame_count)
    if in_front:
        visible = visible & ((torch.arange(frame_count) > 0) | (distance[..., 0] > 0.8))
    return Layer(
        object_ids.expand(-1, frame_count),
        matrix,
        centre + distance * direction * (size / 2 + half_sizes),
        _sample_field(volatility),
        colour_offset.expand(-1, frame_count, -1, -1),
        visible,
    )


def _sample_recolouring(colours: Tensor) -> Tensor:
    """Return offsets that give one or both halves of an object a clearly different colour."""
    count = len(colours)
    offset = sample_uniform(20, 210, count, 1, 2, 1) + sample_normal(40, count, 1, 2, 3) - colours
    offset = offset * (_MIN_TWIN_COLOUR_DISTANCE / (offset.norm(dim=3, keepdim=True) + 1e-3)).clamp(min=1)
    choice = torch.rand(count, 1, 1, 1)
    return offset * torch.cat([choice < 0.8, choice > 0.55], 2)
