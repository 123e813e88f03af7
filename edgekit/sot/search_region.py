"""The expected position and size of a lost target, and the order in which the frame is scanned for it."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from edgekit.arrays import Array
from edgekit.crops import Point, Size
from edgekit.sot.families.target import MIN_SIDE, Target, clamp, compute_scale_factors
from edgekit.sot.proposals import ProposalGenerator
from edgekit.sot.scene_change import SceneChange
from edgekit.sot.thresholds import RecoveryThresholds


class SearchRegion:
    """The expected position moves with a decaying velocity and with the camera, and may exit the frame.

    A camera that follows the target keeps it at the same frame coordinates, so those also count as near.

    Args:
        last_seen: The target in the last frame before the loss.
        velocity: Its velocity then, in pixels per frame.
        trusted_size: Its width and height in the last trusted frame, since boxes often grow before a loss.
        proposals: The source of scan positions other than the grid.
        thresholds: See `RecoveryThresholds`, which also defines context sides and edge depth.
    """

    def __init__(
        self,
        last_seen: Target,
        velocity: Point,
        trusted_size: Point,
        proposals: ProposalGenerator,
        thresholds: RecoveryThresholds,
    ) -> None:
        self._last_seen = last_seen
        self._velocity = velocity
        self._trusted_size = trusted_size
        self._proposals = proposals
        self._thresholds = thresholds
        self._centre = self._anchor = last_seen.centre
        self._near_radius = thresholds.near_radius
        self._size_tolerance = thresholds.size_tolerance
        self._scene_change = SceneChange()
        self._scan = self._generate_scan()
        depths = self._compute_resting_depths()
        self._exit_axis = depths.index(min(depths))
        self._was_exiting = min(depths) < thresholds.exit_depth

    @property
    def has_exited(self) -> bool:
        """Whether the target was lost at an edge, and the camera has not brought that position back into view."""
        return self._was_exiting and min(self._compute_resting_depths()) < self._thresholds.exit_depth

    def update(self, elapsed_frames: float, scene_change: SceneChange) -> None:
        """Widen the tolerances, and move the expected position over `elapsed_frames` and with the camera."""
        thresholds = self._thresholds
        self._near_radius += thresholds.near_radius_growth * elapsed_frames
        self._size_tolerance += thresholds.size_tolerance_growth * elapsed_frames
        self._scene_change = scene_change
        if scene_change.is_cut:
            self._restart_scan()
            return
        decay = thresholds.velocity_decay
        total_decay = decay**elapsed_frames
        x, y = self._extrapolate_centre(decay * (1 - total_decay) / (1 - decay))
        if scene_change.transform is not None:
            x, y = (scene_change.transform @ (x, y, 1)).tolist()
        self._centre = x, y
        self._velocity = self._velocity[0] * total_decay, self._velocity[1] * total_decay

    def get_expected_target(self) -> Target:
        """Return the target at its trusted size and its expected position, clamped to the frame."""
        return self._last_seen.copy_at_position(self._get_clamped_centre(), self._trusted_size)

    def get_next_scan_target(self) -> Target:
        """Return the target at the scan's next position and size."""
        return next(self._scan)

    def compute_distance_penalty(self, candidate: Target) -> float:
        """Return 0 if `candidate` is within the near radius, rising linearly to 1 at twice that radius."""
        distance = min(math.dist(candidate.centre, origin) for origin in self._get_origins())
        return clamp(distance / self._last_seen.context / self._near_radius - 1, 0, 1)

    def compute_size_penalty(self, candidate: Target) -> float:
        """Return how far the log change of the width or height of `candidate` exceeds the size tolerance."""
        sides = zip(candidate.size, self._trusted_size, strict=True)
        max_change = max(abs(math.log(side / trusted_side)) for side, trusted_side in sides)
        return max(max_change - self._size_tolerance, 0)

    def compute_edge_depth(self, candidate: Target) -> float:
        """Return the edge depth of `candidate` along the axis of the target's exit."""
        position = candidate.centre[self._exit_axis]
        # The frame's edge truncated the last box, so its side has a lower bound.
        side = max(self._last_seen.size[self._exit_axis], self._last_seen.context / 2)
        return min(position, self._last_seen.frame_size[self._exit_axis] - position) / side

    def _extrapolate_centre(self, frames: float) -> Point:
        return self._centre[0] + frames * self._velocity[0], self._centre[1] + frames * self._velocity[1]

    def _compute_resting_depths(self) -> list[float]:
        """Return the edge depth along each axis of the position at which the velocity decays to 0."""
        decay = self._thresholds.velocity_decay
        resting_centre = self._extrapolate_centre(decay / (1 - decay))
        axes = zip(resting_centre, self._last_seen.size, self._last_seen.frame_size, strict=True)
        return [min(position, extent - position) / side for position, side, extent in axes]

    def _restart_scan(self) -> None:
        """Discard the accumulated motion, which does not apply after a scene cut."""
        if self._was_exiting:
            width, height = self._last_seen.frame_size
            self._anchor = width / 2, height / 2
        self._was_exiting = False
        self._centre = self._anchor
        self._velocity = 0.0, 0.0
        self._scan = self._generate_scan()

    def _get_clamped_centre(self) -> Point:
        width, height = self._last_seen.frame_size
        return clamp(self._centre[0], 0, width), clamp(self._centre[1], 0, height)

    def _get_origins(self) -> tuple[Point, Point]:
        return self._get_clamped_centre(), self._anchor

    def _generate_scan(self) -> Iterator[Target]:
        """Yield in rotation a near grid position, a proposal, and a grid position in the rest of the frame."""
        near_count = self._thresholds.near_position_count
        near_targets = self._cycle_grid(slice(near_count))
        far_targets = self._cycle_grid(slice(near_count, None))
        # A grid for a small size has too many positions, so only proposals search for a target that has shrunk.
        proposal_scales = itertools.cycle(compute_scale_factors(max(self._last_seen.scan_scales)))
        while True:
            if near_target := next(near_targets):
                yield near_target
            if far_target := next(far_targets):
                size = self._scale_trusted_size(next(proposal_scales))
                if centre := self._proposals.propose_position(
                    self._scene_change, size, far_target.frame_size
                ):
                    yield self._last_seen.copy_at_position(centre, size)
                yield far_target

    def _scale_trusted_size(self, scale: float) -> Point:
        w, h = (scale * max(side, MIN_SIDE) for side in self._trusted_size)
        return w, h

    def _cycle_grid(self, grid_slice: slice) -> Iterator[Target | None]:
        """Yield `grid_slice` of the grid at each of the family's scales, repeatedly. An empty slice yields None."""
        for scale in itertools.cycle(self._last_seen.scan_scales):
            size = self._scale_trusted_size(scale)
            grid = _create_grid(
                self._get_origins(), size, self._last_seen.frame_size, self._thresholds.scan_step
            )
            positions = grid[grid_slice].tolist()
            if not positions:
                yield None
            for x, y in positions:
                yield self._last_seen.copy_at_position((x, y), size)


def _create_grid(origins: tuple[Point, Point], size: Point, frame_size: Size, scan_step: float) -> Array:
    """Return [N, 2] search centres that cover the frame, sorted by their distance to the nearer origin."""
    axes = []
    for centre, side, extent in zip(origins[0], size, frame_size, strict=True):
        step = scan_step * (side + sum(size) / 2)
        steps_before = math.ceil(centre / step - 0.5)
        steps_after = math.ceil((extent - centre) / step - 0.5)
        axes.append(np.clip(centre + step * np.arange(-steps_before, steps_after + 1), 0, extent))
    positions = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    distances = np.linalg.norm(positions[:, None] - origins, axis=2).min(1)
    return positions[np.argsort(distances, kind="stable")]
