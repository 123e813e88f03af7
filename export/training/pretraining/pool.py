"""A fixed-size buffer of images on the training device, through which a data set of any size is streamed."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import default_collate

from edgekit.export.training.pretraining.records import IMAGE_SIZE, OBJECTS_PER_IMAGE, ImageRecord
from edgekit.export.training.pretraining.segmenter import MASK_SIZE, BoxSegmenter, create_grid

_SEGMENTER_BATCH_SIZE = 256
# Objects that are this close in the order by class and aspect ratio count as similar.
_NEIGHBOUR_RANGE = 40


class ImagePool:
    """`capacity` streamed images, followed by resident ones. An object's id is its index among all box slots.

    Every tensor is updated in place, and no sampling method synchronises with the host, so they can be captured
    in a CUDA graph. `resident_groups` pair records with the fraction of all samples that they should receive.
    """

    def __init__(
        self,
        capacity: int,
        resident_groups: Sequence[tuple[list[ImageRecord], float]],
        segmenter: BoxSegmenter,
        device: torch.device,
    ) -> None:
        self.capacity = capacity
        self._segmenter = segmenter
        image_count = capacity + sum(len(records) for records, _ in resident_groups)
        object_count = image_count * OBJECTS_PER_IMAGE
        with device:
            self.records = ImageRecord(
                image=torch.zeros(image_count, IMAGE_SIZE, IMAGE_SIZE, 3, dtype=torch.uint8),
                aspect_ratio=torch.ones(image_count),
                boxes=torch.ones(image_count, OBJECTS_PER_IMAGE, 4),
                classes=torch.zeros(image_count, OBJECTS_PER_IMAGE),
                weights=torch.zeros(image_count, OBJECTS_PER_IMAGE),
                view_index=torch.zeros(image_count, dtype=torch.long),
                view_count=torch.ones(image_count, dtype=torch.long),
                has_context=torch.ones(image_count, dtype=torch.bool),
            )
            self.masks = torch.ones(object_count, MASK_SIZE, MASK_SIZE)
            # The mean BGR colour of each object's upper and lower half.
            self.colours = torch.zeros(object_count, 2, 3)
            self._cumulative_weights = torch.zeros(object_count, dtype=torch.float64)
            self._order = torch.zeros(object_count, dtype=torch.long)
            self._ranks = torch.zeros(object_count, dtype=torch.long)
            self._usable_count = torch.ones((), dtype=torch.long)
        self._groups = [(slice(0, capacity), 1 - sum(fraction for _, fraction in resident_groups))]
        for records, fraction in resident_groups:
            start = self._groups[-1][0].stop
            self.write_batch(start, default_collate(records))
            self._groups.append((slice(start, start + len(records)), fraction))

    @property
    def boxes(self) -> Tensor:
        """[objects, 4], in the convention of `ImageRecord.boxes`."""
        return self.records.boxes.flatten(0, 1)

    def get_images(self, image_indices: Tensor) -> Tensor:
        """Return float NCHW images for a one-dimensional `image_indices`."""
        return self.records.image[image_indices].permute(0, 3, 1, 2).float()

    def get_half_sizes(self, object_ids: Tensor) -> Tensor:
        """Return each object's true half width and half height, scaled so that their product is 1."""
        box_width, box_height = self.boxes[object_ids][..., 2:].unbind(-1)
        ratio = (self.records.aspect_ratio[object_ids // OBJECTS_PER_IMAGE] * box_width / box_height).sqrt()
        return torch.stack([ratio, 1 / ratio], -1)

    def write_batch(self, start: int, batch: ImageRecord) -> None:
        """Overwrite the images from index `start`, and segment their objects. Call `update_index` afterwards."""
        for destination, source in zip(self.records, batch, strict=True):
            destination[start : start + len(source)] = source
        object_ids = batch.weights.flatten().nonzero()[:, 0].to(self.masks.device) + start * OBJECTS_PER_IMAGE
        for chunk in object_ids.split(_SEGMENTER_BATCH_SIZE) if len(object_ids) else ():
            if chunk.is_cuda:
                # cuDNN plans each new batch size, so the last chunk is padded with repeats.
                chunk = chunk[torch.arange(_SEGMENTER_BATCH_SIZE, device=chunk.device) % len(chunk)]
            self._segment_objects(chunk)

    def _segment_objects(self, object_ids: Tensor) -> None:
        images = self.get_images(object_ids // OBJECTS_PER_IMAGE)
        boxes = self.boxes[object_ids]
        masks = self._segmenter.predict_masks(images, boxes)
        self.masks[object_ids] = masks
        grid = boxes[:, None, None, :2] + boxes[:, None, None, 2:] * create_grid(MASK_SIZE, boxes.device)
        pixels = torch.nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        weights = masks[:, None] + 1e-4
        sums = (pixels * weights).reshape(len(masks), 3, 2, -1).sum(3)
        self.colours[object_ids] = (sums / weights.reshape(len(masks), 1, 2, -1).sum(3)).mT

    def update_index(self) -> None:
        """Recompute the sampling weights, and the order by class and aspect ratio."""
        weights = self.records.weights.double()
        for group, fraction in self._groups:
            weights[group] *= fraction / weights[group].sum()
        self._cumulative_weights.copy_(weights.flatten().cumsum(0))
        object_ids = torch.arange(len(self.masks), device=self.masks.device)
        aspect_key = self.get_half_sizes(object_ids)[:, 0].log().sigmoid()
        # Views of one object have similar aspect ratios, and must not be each other's neighbours.
        has_views = self.records.view_count[object_ids // OBJECTS_PER_IMAGE] > 1
        keys = self.records.classes.flatten() + aspect_key.where(
            ~has_views, 0.3 + 0.15 * torch.rand_like(aspect_key)
        )
        is_usable = weights.flatten() > 0
        self._order.copy_(keys.where(is_usable, torch.inf).argsort())
        self._ranks[self._order] = object_ids
        self._usable_count.copy_(is_usable.sum())

    def sample_objects(self, *shape: int) -> Tensor:
        quantiles = torch.rand(shape, dtype=torch.float64, device=self.masks.device)
        return torch.searchsorted(self._cumulative_weights, quantiles * self._cumulative_weights[-1])

    def sample_similar_objects(self, object_ids: Tensor) -> Tensor:
        """Return, for each id, another object of about its aspect ratio, and almost always of its class."""
        distances = torch.randint_like(object_ids, 1, _NEIGHBOUR_RANGE)
        signs = 2 * torch.randint_like(object_ids, 2) - 1
        return self._order[(self._ranks[object_ids] + signs * distances) % self._usable_count]

    def select_views(self, object_ids: Tensor, offsets: Tensor) -> Tensor:
        """Return other views of the same objects. `offsets` are fractions of each object's number of views."""
        image_indices = object_ids // OBJECTS_PER_IMAGE
        index, count = self.records.view_index[image_indices], self.records.view_count[image_indices]
        position = (index + (offsets * count).round().long()) % (2 * count)
        reflected = torch.minimum(position, 2 * count - 1 - position)
        return object_ids + (reflected - index) * OBJECTS_PER_IMAGE
