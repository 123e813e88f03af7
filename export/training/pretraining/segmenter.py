"""A network that predicts an object's mask from its box, so that box-labelled objects can be pasted elsewhere.

python -m edgekit.export.training.pretraining.segmenter DATA/cutouts segmenter.safetensors
"""

from pathlib import Path

import cv2
import numpy as np
import torch
import typer
from torch import Tensor, nn
from torch.nn import functional

from edgekit.export.models.cir import trim_border
from edgekit.export.models.edgetrack_head import create_conv_bn
from edgekit.export.training.pretraining.resnet import RESNET18_WEIGHTS, STAGE_CHANNELS, ResNet18Encoder
from edgekit.export.training.snapshots import serialise_tensors
from edgekit.files import write_atomically
from edgekit.media.frames import read_image

MASK_SIZE = 40
# The box fills the central `2 * MASK_SIZE` pixels of an input crop.
_CROP_SIZE = 96
_DECODER_CHANNELS = (16, 32, 64, 96)
_BATCH_SIZE = 24
_ENCODER_LEARNING_RATE, _DECODER_LEARNING_RATE = 2e-4, 4e-3
_TRAINING_IMAGE_SIZE = 160


class BoxSegmenter(nn.Module):
    """Maps crops from `crop_boxes` to mask logits of [batch, MASK_SIZE, MASK_SIZE], which span the box."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = ResNet18Encoder()
        coarser_channels = (*_DECODER_CHANNELS[1:], 0)
        self.decoder = nn.ModuleList(
            # The two extra input channels are the pixel's coordinates in the box.
            nn.Sequential(
                create_conv_bn(skip + coarser + 2, width, 1),
                nn.ReLU(),
                create_conv_bn(width, width, 3),
                nn.ReLU(),
            )
            for skip, coarser, width in zip(STAGE_CHANNELS, coarser_channels, _DECODER_CHANNELS, strict=True)
        )
        self.output = nn.Conv2d(_DECODER_CHANNELS[0], 1, 1)

    def forward(self, crops: Tensor) -> Tensor:
        decoded: list[Tensor] = []
        for features, block in reversed(list(zip(self.encoder(crops), self.decoder, strict=True))):
            size = features.shape[-1]
            coordinates = create_grid(size, features.device).permute(2, 0, 1).to(features.dtype)
            upsampled = [functional.interpolate(x, size, mode="bilinear") for x in decoded]
            inputs = torch.cat([features, coordinates.expand(len(crops), -1, -1, -1), *upsampled], 1)
            decoded = [block(inputs.contiguous(memory_format=torch.channels_last))]
        return trim_border(self.output(decoded[0]), (_CROP_SIZE // 2 - MASK_SIZE) // 2)[:, 0].float()

    @torch.no_grad()
    def predict_masks(self, images: Tensor, boxes: Tensor) -> Tensor:
        """Return alpha masks in [0, 1], each of which touches all four sides of its box. See `crop_boxes`."""
        with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
            probability = self(crop_boxes(images, boxes)).sigmoid()
        # Raise the maximum of the outermost rows and columns, where the network tends to predict nothing.
        row_maximum = probability.amax(2, keepdim=True)
        column_maximum = probability.amax(1, keepdim=True)
        probability = probability / torch.minimum(row_maximum, column_maximum).clamp(min=1e-6).sqrt()
        return (4 * probability - 1.2).clamp(0, 1)


def create_grid(size: int, device: torch.device) -> Tensor:
    """Return the pixel centres of a square image as [size, size, (x, y)], with its edges at -1 and 1."""
    axis = (2 * torch.arange(size, device=device) + 1) / size - 1
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)


def crop_boxes(images: Tensor, boxes: Tensor) -> Tensor:
    """Resample each NCHW image around its box, given as (centre x, centre y, half width, half height) in [-1, 1]."""
    grid = create_grid(_CROP_SIZE, images.device) * _CROP_SIZE / (2 * MASK_SIZE)
    grid = boxes[:, None, None, :2] + boxes[:, None, None, 2:] * grid
    return functional.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)


def read_masked_images(paths: list[Path]) -> tuple[Tensor, Tensor]:
    """Return NCHW uint8 images whose fourth channel is the PNG mask beside each JPEG, and the masks' boxes."""
    images, boxes = [], []
    for path in paths:
        mask = read_image(path.with_suffix(".png"))[..., 0].copy()
        x, y, w, h = cv2.boundingRect(mask)
        boxes.append(np.array([2 * x + w, 2 * y + h, w, h]) / np.tile(mask.shape[::-1], 2) - (1, 1, 0, 0))
        bgra = np.dstack([read_image(path), mask])
        images.append(cv2.resize(bgra, (_TRAINING_IMAGE_SIZE,) * 2, interpolation=cv2.INTER_AREA))
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), torch.tensor(np.stack(boxes)).float()


def _sample_batch(images: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    indices = torch.randint(len(images), (_BATCH_SIZE,))
    centres, half_sizes = boxes[indices].split(2, 1)
    centres = centres + 0.03 * half_sizes * torch.randn_like(centres)
    half_sizes = half_sizes * (0.04 * torch.randn_like(centres)).exp()
    half_sizes[::2, 0] *= -1  # A negative width mirrors the crop.
    crops = crop_boxes(images[indices], torch.cat([centres, half_sizes], 1))
    gains = (0.25 * torch.randn(_BATCH_SIZE, 1, 1, 1) + 0.12 * torch.randn(_BATCH_SIZE, 3, 1, 1)).exp()
    masks = functional.avg_pool2d(trim_border(crops[:, 3:], _CROP_SIZE // 2 - MASK_SIZE), 2)[:, 0] / 255
    return (gains * crops[:, :3]).clamp(max=255).contiguous(memory_format=torch.channels_last), masks


def train_segmenter(
    cutouts: Path,
    output: Path,
    pattern: str = "coco_*.jpg",
    steps: int = 1000,
    resnet18: str = RESNET18_WEIGHTS,
) -> None:
    """Train on the images in `cutouts` that match `pattern`, and write the weights to `output`."""
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    images, boxes = (tensor.to(device) for tensor in read_masked_images(sorted(cutouts.glob(pattern))))
    segmenter = BoxSegmenter().to(device)
    segmenter.encoder.load_imagenet_weights(resnet18)
    for module in (segmenter.encoder.conv1, segmenter.encoder.bn1, segmenter.encoder.layer1):
        module.requires_grad_(False)
    decoder_parameters = [*segmenter.decoder.parameters(), *segmenter.output.parameters()]
    optimiser = torch.optim.AdamW(
        [{"params": list(segmenter.encoder.parameters())}, {"params": decoder_parameters}]
    )
    peak_rates = [_ENCODER_LEARNING_RATE, _DECODER_LEARNING_RATE]
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, peak_rates, total_steps=steps, pct_start=0.1)
    for step in range(1, steps + 1):
        with device:
            crops, masks = _sample_batch(images, boxes)
        loss = functional.binary_cross_entropy_with_logits(segmenter(crops), masks)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        scheduler.step()
        if step % 50 == 0:
            typer.echo(f"Step {step}: loss {loss.item():.3f}")
    tensors = {
        key: value.half() if value.is_floating_point() else value
        for key, value in segmenter.state_dict().items()
    }
    write_atomically(output, serialise_tensors(tensors, {}))


if __name__ == "__main__":
    typer.run(train_segmenter)
