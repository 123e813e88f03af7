"""Crop requests of every kind that edgekit's models make, and the assertion that compares crops with OpenCV's."""

import numpy as np

from edgekit.crops import (
    CropBatch,
    Padded,
    Planar,
    Resize,
    create_letterbox_crop,
    create_square_crop,
    create_stretched_crop,
    create_whole_frame_crop,
)
from edgekit.sot.families.memtrack import create_subpixel_crops

FILL = 9, 99, 199


def create_batch(requests):
    return CropBatch(requests, (len(requests), *requests[0].shape))


def create_requests(frame, size):
    """Return lists of requests by name, of about `size` pixels: inside `frame`, over its corners, and outside it."""
    height, width = frame.shape[:2]
    centres = [
        (width / 2 + 0.3, height / 2 - 0.6),
        (3.2, 5.7),
        (width - 2.5, height - 7.1),
        (-2.0 * width, 9.0),
    ]
    sides = [height // 9, height // 2, width]
    searches = [(centre, side) for centre in centres[:3] for side in sides] + [(centres[3], sides[0])]
    extent = size + size // 10
    region_centre = (extent + 1) / 2, (extent + 1) / 2
    regions = [create_square_crop(frame, centre, side, extent, FILL) for centre, side in searches[1::3]]
    person_rects = [(7, 3, width // n, height // m) for n, m in ((30, 9), (7, 2), (3, 5), (2, 1.02))]
    return {
        "edgetrack": [
            create_stretched_crop(frame, centre, (s / size, 0.8 * s / size), size, FILL)
            for centre, s in searches
        ],
        "square": [create_square_crop(frame, centre, side, size, FILL) for centre, side in searches],
        "pyramid": [
            create_square_crop(r, region_centre, side, size, FILL)
            for r in regions
            for side in (size, extent - 1, extent)
        ],
        "canvas": [
            Padded(create_square_crop(frame, *s, size - 2, FILL), (1, 1), (size, size))
            for s in searches[1::3]
        ],
        "memtrack": [
            crop
            for centre in centres[:3]
            for crop in create_subpixel_crops(frame, centre, [height / 3, height / 2.8], size)
        ],
        "person": [
            Resize(frame, tuple(map(int, r)), (size // 2, size), filter="halving") for r in person_rects
        ],
        "stretched": [create_whole_frame_crop(frame, (size, size))],
        "letterbox": [
            create_letterbox_crop(frame, (size, size)),
            Padded(create_whole_frame_crop(frame, (size // 3, size)), (0, 0), (size, size), FILL),
        ],
        "float32 planes": [Planar(create_letterbox_crop(frame, (size, size)))],
        "float16 planes": [Planar(create_letterbox_crop(frame, (size, size)), "float16", 1 / 255, rgb=True)],
    }


def assert_matches_opencv(actual, requests, name):
    for index, (crop, request) in enumerate(zip(actual, requests, strict=True)):
        pixel_errors = np.abs(crop.astype(np.float32) - request.extract()) / getattr(request, "scale", 1)
        assert pixel_errors.mean() <= 1, f"{name} {index}"
        # The mean alone would miss an incorrect edge. Person crops are exempt: the kernel only approximates repeated
        # halving of an odd side.
        assert name.endswith("person") or pixel_errors.max() <= 8, f"{name} {index}"
