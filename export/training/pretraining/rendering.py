"""Rendering a `Scene` directly into a tracker's crops, on the training device."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from edgekit.export.training.pretraining.pool import ImagePool
from edgekit.export.training.pretraining.records import OBJECTS_PER_IMAGE
from edgekit.export.training.pretraining.scenes import Layer, Scene, sample_field_at, transform_points
from edgekit.export.training.pretraining.segmenter import create_grid
from edgekit.export.training.sampling import sample_bernoulli, sample_normal, sample_uniform

_BLUR_KERNEL_SIZE = 11


@dataclass(frozen=True)
class CropGeometry:
    """Crops are `size` pixels square, and the expected box with its margin spans `context_size` of them.

    With `is_stretched`, each axis has its own scale. After the first frame, the target is up to `max_shift` pixels
    off centre, and the log of its expected size has an error with standard deviation `scale_error`.
    """

    size: int
    context_size: int
    is_stretched: bool
    max_shift: float
    scale_error: float


class RenderedClips(NamedTuple):
    """Tensors of [clips, frames, ...]. Boxes are in pixels, with positions measured from the crop's centre.

    `pixels` are BGR in [0, 255], as [..., 3, size, size]. `expected_size` is the size that the crop was scaled for.
    The distractors' tensors have one more dimension after the frames.
    """

    pixels: Tensor
    centre: Tensor
    size: Tensor
    expected_size: Tensor
    present: Tensor
    is_replaced: Tensor
    distractor_centres: Tensor
    distractor_sizes: Tensor
    distractor_visible: Tensor


def render_scene(pool: ImagePool, scene: Scene, geometry: CropGeometry) -> RenderedClips:
    clip_count, frame_count = scene.centre.shape[:2]
    is_later = (torch.arange(frame_count) > 0)[:, None]
    error = sample_normal(1, clip_count, frame_count, 1) + sample_normal(0.6, clip_count, frame_count, 2)
    error = error * geometry.scale_error * sample_uniform(0.4, 1.6, clip_count, 1, 1)
    expected_size = scene.size * (error * is_later).exp()
    context = expected_size + expected_size.mean(2, keepdim=True)
    if not geometry.is_stretched:
        context = context.prod(2, keepdim=True).sqrt().expand(-1, -1, 2)
    pixel_size = context / geometry.context_size
    shift = sample_uniform(-geometry.max_shift, geometry.max_shift, clip_count, frame_count, 2)
    shift = shift * torch.where(sample_bernoulli(0.35, clip_count, frame_count, 1), 0.25, 1.0) * is_later
    origin = scene.centre - shift * pixel_size

    grid = create_grid(geometry.size, origin.device) * geometry.size / 2
    points = _to_point_shape(origin) + _to_point_shape(pixel_size) * grid
    pixels = _simulate_camera(_compose_layers(pool, scene, points), clip_count, frame_count)
    distractors = scene.distractors
    return RenderedClips(
        pixels.unflatten(0, (clip_count, frame_count)),
        shift,
        scene.size / pixel_size,
        expected_size / pixel_size,
        scene.target.visible,
        scene.is_replaced,
        torch.stack([(layer.position - origin) / pixel_size for layer in distractors], 2),
        torch.stack([2 * layer.matrix.norm(dim=3) / pixel_size for layer in distractors], 2),
        torch.stack([layer.visible for layer in distractors], 2),
    )


def _to_point_shape(vectors: Tensor) -> Tensor:
    """Reshape [clips, frames, n] to broadcast against points of [clips x frames, height, width, n]."""
    return vectors.flatten(0, 1)[:, None, None]


def _to_image_shape(values: Tensor) -> Tensor:
    """Reshape [clips, frames] or [clips, frames, channels] to broadcast against NCHW images."""
    return values.reshape(values.shape[0] * values.shape[1], -1, 1, 1)


def _compose_layers(pool: ImagePool, scene: Scene, points: Tensor) -> Tensor:
    background = pool.get_images(scene.background_indices.flatten())
    grid = _to_point_shape(scene.background_offset) + _to_point_shape(scene.background_scale) * points
    image = functional.grid_sample(background, grid, padding_mode="reflection", align_corners=False)
    target, target_alpha, source_points = _sample_layer(pool, scene.target, points)
    in_own_image = ~_to_image_shape(scene.is_pasted)
    # A tracker fills what is outside the frame with the frame's mean colour.
    fill = target[..., ::8, ::8].mean((2, 3), keepdim=True)
    is_filled = ~scene.is_pasted & sample_bernoulli(0.6, len(scene.is_pasted), 1)
    image = fill.where(_to_image_shape(is_filled), image)
    image = target.where(in_own_image & (source_points.abs().amax(3) <= 1)[:, None], image)
    *behind, occluder = scene.distractors
    for layer in behind:
        image = image.lerp(*_sample_layer(pool, layer, points)[:2])
    return image.lerp(target, target_alpha).lerp(*_sample_layer(pool, occluder, points)[:2])


def _sample_layer(pool: ImagePool, layer: Layer, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the layer's colours and alpha at `points`, and the coordinates in its source image."""
    object_ids = layer.object_ids.flatten()
    a, b, c, d = layer.matrix.reshape(-1, 4).unbind(1)
    inverse = (torch.stack([d, -b, -c, a], 1) / (a * d - b * c)[:, None]).reshape(-1, 2, 2)
    local = transform_points(inverse, points - _to_point_shape(layer.position))
    field = sample_field_at(layer.field.flatten(0, 1), local)
    local = local + field[:, :2].permute(0, 2, 3, 1)
    masks = pool.masks[object_ids][:, None] * _to_image_shape(layer.visible)
    alpha = functional.grid_sample(masks, local, align_corners=False)

    boxes = pool.boxes[object_ids][:, None, None]
    source_points = torch.addcmul(boxes[..., :2], boxes[..., 2:], local)
    images = pool.get_images(object_ids // OBJECTS_PER_IMAGE)
    colours = functional.grid_sample(images, source_points, padding_mode="border", align_corners=False)
    upper, lower = map(_to_image_shape, layer.colour_offset.unbind(2))
    offset = upper.lerp(lower, (0.5 + 3 * local[:, None, :, :, 1]).clamp(0, 1))
    return torch.addcmul(offset, colours, field[:, 2:].exp()), alpha, source_points


def _simulate_camera(images: Tensor, clip_count: int, frame_count: int) -> Tensor:
    """Apply blur, lighting that varies between frames, loss of colour and contrast, and noise."""
    shape = clip_count, frame_count
    images = _apply_blur(images.clamp(0, 255) / 255, clip_count, frame_count)
    volatility = sample_uniform(0.1, 1.3, clip_count, 1, 1).square()
    darkness = sample_uniform(0, 1.2, clip_count, 1, 1) * sample_bernoulli(0.15, clip_count, 1, 1)
    log_gain = volatility * (sample_normal(0.25, *shape, 1) + sample_normal(0.05, *shape, 3))
    log_gain = log_gain + sample_normal(0.08, clip_count, 1, 3) - darkness
    gamma = (volatility * sample_normal(0.15, *shape, 1)).exp()
    haze = sample_uniform(0, 0.55, clip_count, 1) * sample_bernoulli(0.3, clip_count, 1)
    haze = haze * sample_uniform(0.7, 1.2, *shape)
    saturation = sample_uniform(0.5, 1.2, clip_count, 1) * sample_bernoulli(0.88, clip_count, 1)
    noise = sample_uniform(0, 0.17, clip_count, 1).square().expand(shape)

    images = images.clamp(min=1e-4).pow(_to_image_shape(gamma)) * _to_image_shape(
        log_gain.exp() * (1 - haze[..., None])
    )
    luma = images.mean(1, keepdim=True)
    noisy_luma = luma + _to_image_shape(haze / 2) + _to_image_shape(noise) * torch.randn_like(luma)
    images = torch.addcmul(noisy_luma, images - luma, _to_image_shape(saturation.expand(shape)))
    return (255 * images).clamp(0, 255)


def _apply_blur(images: Tensor, clip_count: int, frame_count: int) -> Tensor:
    """Convolve each frame with a Gaussian: isotropic for defocus, and elongated in some frames for motion."""
    shape = clip_count, frame_count
    defocus = sample_uniform(0.3, 1.5, clip_count, 1) * sample_bernoulli(0.35, clip_count, 1)
    defocus = 0.2 + defocus * sample_uniform(0.5, 1.3, *shape)
    motion = defocus + sample_uniform(0, 5, *shape) * sample_bernoulli(0.15, *shape)
    angle = _to_image_shape(sample_uniform(0, math.pi, *shape))
    x, y = (create_grid(_BLUR_KERNEL_SIZE, images.device) * _BLUR_KERNEL_SIZE / 2).unbind(2)
    parallel = (x * angle.cos() + y * angle.sin()) / _to_image_shape(motion)
    perpendicular = (y * angle.cos() - x * angle.sin()) / _to_image_shape(defocus.maximum(0.12 * motion))
    kernels = (-(parallel.square() + perpendicular.square()) / 2).exp()
    kernels = (kernels / kernels.sum((2, 3), keepdim=True)).expand(-1, 3, -1, -1).flatten(0, 1)[:, None]
    padded = functional.pad(images, [_BLUR_KERNEL_SIZE // 2] * 4, mode="replicate").contiguous()
    return functional.conv2d(padded.flatten(0, 1)[None], kernels, groups=len(kernels)).reshape(images.shape)
