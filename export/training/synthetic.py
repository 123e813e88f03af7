"""Short clips made from photographs, whose boxes are exact.

Their frames stand for moments that are far apart in a real clip, so the target changes much between them.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from edgekit.arrays import Array, BgrImage, Box
from edgekit.export.training.augmentation import adjust_lighting, apply_motion_blur, simulate_camera
from edgekit.export.training.cutouts import Cutout
from edgekit.export.training.stills import Stills


class LabelledFrame(NamedTuple):
    """`box` is where the target is, or would be if it were present."""

    frame: BgrImage
    box: Box
    present: bool = True


_BEND_KNOTS = 5
# Under rotation a box grows as a shape between a rectangle (1) and an ellipse (2) does.
_ROUNDNESS = 1.7


@dataclass
class Pose:
    """A random walk of rotation, shear, stretch, bending and shading. `volatility` scales its steps."""

    random: np.random.Generator
    volatility: float
    spin: float = 0.1
    # How many times larger the step after the first frame is.
    gap: float = 1.0
    steps: int = 0
    shape: Array = field(default_factory=lambda: np.zeros(3))
    bend: Array = field(default_factory=lambda: np.zeros((_BEND_KNOTS, _BEND_KNOTS, 3)))

    def step(self) -> None:
        pace = self.volatility * self.gap if self.steps == 1 else self.volatility
        self.steps += 1
        self.shape = self.shape + self.random.normal(0, pace * np.array([self.spin, 0.06, 0.08]))
        self.bend = self.bend + self.random.normal(0, pace * np.array([0.055, 0.055, 0.12]), self.bend.shape)

    @property
    def matrix(self) -> Array:
        angle, shear, stretch = self.shape
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        return rotation @ np.array([[np.exp(stretch), shear], [0, np.exp(-stretch)]])


class Sprite:
    """A cut-out that changes from frame to frame."""

    def __init__(self, cutout: Cutout, side: float, pose: Pose, stretch: float = 0.0) -> None:
        size = np.array(cutout.box[2:]) * np.exp([stretch, -stretch])
        size = np.maximum(size * side / np.sqrt(size.prod()), 4).clip(max=3 * side + 4).astype(int)
        self.pixels = cv2.resize(cutout.pixels, size.tolist(), interpolation=cv2.INTER_AREA)
        self.pixels = self.pixels[:, :: pose.random.choice([1, -1])].copy()
        self.pose = pose

    def draw(self, frame: BgrImage, centre: Array, part: Box | None = None) -> Box:
        """Paste the next pose, and return its box, or that of `part`, which is given in fractions of the cut-out."""
        self.pose.step()
        random, matrix = self.pose.random, self.pose.matrix
        size = np.array(self.pixels.shape[1::-1])
        width, height = extent = (np.abs(matrix) @ size * 1.3 + 4).astype(int).tolist()
        bend = self.pose.bend * (0.2, 0.2, 1) if part else self.pose.bend
        field = cv2.resize(bend.astype(np.float32), extent, interpolation=cv2.INTER_CUBIC)
        grid = np.dstack(np.meshgrid(np.arange(width), np.arange(height))) - (np.array(extent) - 1) / 2
        sources = (grid @ np.linalg.inv(matrix).T + field[..., :2] * size + (size - 1) / 2).astype(np.float32)
        sprite = cv2.remap(self.pixels, sources, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        sprite[..., 3] = cv2.remap(self.pixels[..., 3].copy(), sources, None, cv2.INTER_LINEAR)
        x, y, w, h = cv2.boundingRect((sprite[..., 3] > 127).astype(np.uint8))
        if random.random() < 0.1:
            sprite = apply_motion_blur(
                sprite, random.uniform(0, 0.25) * size.mean(), random.uniform(0, np.pi)
            )

        left, top = (centre - np.array(extent) / 2).round().astype(int).tolist()
        under = frame[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
        x0, y0 = max(-left, 0), max(-top, 0)
        visible = np.s_[y0 : y0 + under.shape[0], x0 : x0 + under.shape[1]]
        colours = np.minimum(sprite[..., :3] * np.exp(field[..., 2:]), 255)[visible]
        under[:] = under + (colours - under) * (sprite[visible][..., 3:] / np.float32(255))
        if part:
            middle = (np.array(part[:2]) + np.array(part[2:]) / 2 - 0.5) * size
            return warp_box(matrix @ middle + (left + width / 2, top + height / 2), size * part[2:], matrix)
        return Box(left + x, top + y, max(w, 2), max(h, 2))


def generate_clip(stills: Stills, length: int, random: np.random.Generator) -> list[LabelledFrame]:
    """A clip of one of four kinds: a boxed object or any patch of a photograph, or a pasted object or its part."""
    side = float(np.exp(random.uniform(np.log(16), np.log(76))))
    canvas = (side * random.uniform(3.5, 6.5, 2)).astype(int)
    centre = canvas / 2 + random.uniform(-0.6, 0.6, 2) * side
    volatility = random.uniform(0.15, 1.0)
    spin = 0.6 if random.random() < 0.25 else 0.1
    gap = random.uniform(1, 2.2) / volatility if random.random() < 0.6 else 1
    pose = Pose(random, volatility, spin, gap)
    kind = random.choice(["boxed", "patch", "pasted", "part"], p=[0.27, 0.05, 0.57, 0.11])
    distractors = [
        Sprite(stills.sample_cutout(random), side * random.uniform(0.6, 1.5), Pose(random, 0.5))
        for _ in range(random.integers(4))
    ]
    if kind in ("boxed", "patch"):
        subject = stills.sample_boxed_photo(random) if kind == "boxed" else None
        photo, box = subject or sample_textured_patch(stills.sample_photo(random), random)
        samples = _generate_warped_frames(photo, box, side, canvas, centre, pose, length)
        for frame, *_ in samples:
            for distractor in distractors[:1]:
                distractor.draw(frame, centre + _sample_offset(random, 1.0, 2.0) * side)
    else:
        samples = _generate_pasted_frames(
            stills, distractors, kind == "part", side, canvas, centre, pose, length
        )
    if random.random() < 0.4:
        occluder = Sprite(stills.sample_cutout(random), side * random.uniform(0.6, 1.2), Pose(random, 0.5))
        for frame, box, _ in samples[1:]:
            if random.random() < 0.6:
                occluder.draw(frame, box.centre + _sample_offset(random, 0.35, 0.8) * box[2:])
    # Annotators draw boxes loosely, and expect the tracker to keep their convention.
    padding = random.uniform(-0.05, 0.15, (2, 2))
    if random.random() >= 0.25:
        padding[:] = 0
    frames = simulate_camera([sample.frame for sample in samples], side, random)
    return [
        LabelledFrame(
            frame, Box(*(box[:2] - padding[0] * box[2:]), *(box[2:] * (1 + padding.sum(0)))), present
        )
        for frame, (_, box, present) in zip(frames, samples, strict=True)
    ]


def _generate_warped_frames(
    photo: BgrImage, box: Box, side: float, canvas: Array, centre: Array, pose: Pose, length: int
) -> list[LabelledFrame]:
    zoom = side / np.sqrt(box.w * box.h)
    shrink = min(1.5 * zoom, 1.0)
    photo = cv2.resize(photo, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
    mirror = np.diag([pose.random.choice([1, -1]), 1])
    border = cv2.BORDER_REFLECT_101 if zoom > 0.5 else cv2.BORDER_CONSTANT
    samples = []
    for _ in range(length):
        pose.step()
        matrix = pose.matrix @ mirror * zoom
        to_frame = np.c_[matrix / shrink, centre - 0.5 - matrix @ np.subtract(box.centre, 0.5 / shrink)]
        frame = cv2.warpAffine(photo, to_frame, canvas.tolist(), borderMode=border)
        samples.append(LabelledFrame(frame, warp_box(centre, np.array(box[2:]), matrix)))
    return samples


def _generate_pasted_frames(
    stills: Stills,
    distractors: list[Sprite],
    only_part: bool,
    side: float,
    canvas: Array,
    centre: Array,
    pose: Pose,
    length: int,
) -> list[LabelledFrame]:
    random = pose.random
    cutout = stills.sample_cutout(random)
    background = stills.sample_photo(random)
    camera_motion = random.choice([0.1, 0.3, 1.0])
    if random.random() < 0.4:
        cutout = match_background_colour(cutout, background, random)
    stretch = random.normal(-0.12, 0.28)
    fraction = random.uniform(0.45, 0.8, 2) if only_part else np.ones(2)
    part = Box(*((1 - fraction) * random.uniform(0.2, 0.8, 2)), *fraction) if only_part else None
    target = Sprite(cutout, side / np.sqrt(fraction.prod()), pose, stretch)
    for _ in range(random.choice(3, p=[0.5, 0.35, 0.15])):
        twin = create_similar_object(cutout, stills.sample_cutout(random), random)
        distractors = [
            *distractors[-3:],
            Sprite(twin, side * random.uniform(0.8, 1.25), Pose(random, 1.0), stretch),
        ]
    zoom, corner = sample_framing(background, side, canvas, random)
    reach = (side + np.array(target.pixels.shape[1::-1]) * fraction) / 2
    offsets = [_sample_offset(random, 0.8, 2.0) for _ in distractors]
    samples = []
    for index in range(length):
        if index == 1 and pose.gap > 1 and random.random() < 0.6:
            # A long gap: the background changes, and so may the target's appearance.
            background = stills.sample_photo(random)
            zoom, corner = sample_framing(background, side, canvas, random)
            if random.random() < 0.35:
                target.pixels = create_similar_object(
                    Cutout(target.pixels), stills.sample_cutout(random), random
                ).pixels
            if not part and random.random() < 0.3:
                target.pixels = target.pixels[:, ::-1].copy()
        corner += random.normal(0, camera_motion * side, 2)
        frame = cv2.warpAffine(
            background, np.c_[zoom * np.eye(2), -corner], canvas.tolist(), borderMode=cv2.BORDER_REFLECT_101
        )
        offsets = [
            _sample_offset(random, 0.45, 1.6) if random.random() < 0.4 else offset for offset in offsets
        ]
        for distractor, offset in zip(distractors[:-1], offsets, strict=False):
            distractor.draw(frame, centre + offset * reach)
        present = index == 0 or random.random() > 0.08
        in_front = random.random() < 0.3 and index > 0
        if distractors and not in_front:
            distractors[-1].draw(frame, centre + offsets[-1] * reach)
        samples.append(
            LabelledFrame(frame, target.draw(frame if present else frame.copy(), centre, part), present)
        )
        if distractors and in_front:
            distractors[-1].draw(frame, centre + offsets[-1] * reach)
    return samples


def sample_framing(
    background: BgrImage, side: float, canvas: Array, random: np.random.Generator
) -> tuple[float, Array]:
    """Zoom and corner. The background must be as finely detailed as the target, or detail would reveal it."""
    extent = np.array(background.shape[1::-1])
    zoom = side / extent.min() * random.uniform(2.2, 6)
    return zoom, random.uniform(0.3, 0.7, 2) * extent * zoom - canvas / 2


def match_background_colour(cutout: Cutout, background: BgrImage, random: np.random.Generator) -> Cutout:
    """Return `cutout` shifted towards the mean colour of `background`, as under common lighting."""
    pixels = cutout.pixels.copy()
    pull = random.uniform(0, 0.8) * np.subtract(cv2.mean(background), cv2.mean(pixels, pixels[..., 3]))[:3]
    pixels[..., :3] = (pixels[..., :3] + pull).clip(0, 255)
    return Cutout(pixels)


def create_similar_object(cutout: Cutout, other: Cutout, random: np.random.Generator) -> Cutout:
    """Return a distractor with the mask of `cutout`, other colours, and some of the texture of `other`."""
    extent = cutout.pixels.shape[1::-1]
    mix = cv2.resize(random.uniform(-0.3, 1, (3, 2)).astype(np.float32), extent).clip(0, 1)[..., None]
    pixels = adjust_lighting(cutout.pixels, random.normal(0, 0.3), random.normal(0, 0.15, 3))
    pixels[..., :3] = (1 - mix) * pixels[..., :3] + mix * cv2.resize(other.pixels, extent)[..., :3]
    return Cutout(pixels)


def sample_textured_patch(photo: BgrImage, random: np.random.Generator) -> tuple[BgrImage, Box]:
    """Return `photo` and the one of four random boxes whose pixels vary most."""
    extent = np.array(photo.shape[1::-1])
    size = np.maximum(extent.min() * random.uniform(0.1, 0.3) * np.exp(random.normal(0, 0.2, 2)), 2)
    boxes = [Box(*(random.uniform(0.15, 0.85, 2) * np.maximum(extent - size, 0)), *size) for _ in range(4)]
    return photo, max(
        boxes, key=lambda b: photo[int(b.y) : int(b.y + b.h), int(b.x) : int(b.x + b.w)].std((0, 1)).sum()
    )


def warp_box(centre: Array, size: Array, matrix: Array) -> Box:
    extent = np.linalg.norm(matrix * size, _ROUNDNESS, axis=1)
    return Box(*(centre - extent / 2), *extent)


def _sample_offset(random: np.random.Generator, nearest: float, farthest: float) -> Array:
    angle = random.uniform(0, 2 * np.pi)
    return random.uniform(nearest, farthest) * np.array([np.cos(angle), np.sin(angle)])
