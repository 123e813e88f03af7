"""Synthetic frames: people drawn on a textured background that is wide enough for a camera pan."""

import cv2
import numpy as np

from edgekit.geometry import compute_iou

WIDTH, HEIGHT = 480, 270
SIZE = 36, 86
RED, DARK_RED, GREEN = (40, 40, 200), (60, 50, 170), (60, 150, 40)
_BACKGROUND = cv2.resize(
    np.random.default_rng(0).integers(90, 150, (27, 144, 3), np.uint8), (3 * WIDTH, HEIGHT)
)


def render_scene(*people, pan=0):
    """Render a frame. Each person is `(x, y, colour)`, where x is in the coordinates of `pan=0`."""
    frame = _BACKGROUND[:, WIDTH + pan : 2 * WIDTH + pan].copy()
    for scene_x, y, colour in people:
        x = round(scene_x) - pan
        cv2.circle(frame, (x + 18, y + 9), 9, (150, 170, 220), -1)
        cv2.rectangle(frame, (x + 2, y + 18), (x + 34, y + 52), colour, -1)
        for leg_offset in (6, 21):
            cv2.rectangle(frame, (x + leg_offset, y + 52), (x + leg_offset + 9, y + 86), (70, 40, 20), -1)
    return frame


def is_tracked_at(result, x, y, zoom=1):
    return not result.lost and compute_iou(np.array(result.box), zoom * np.array([x, y, *SIZE])) > 0.6
