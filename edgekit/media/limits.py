"""Limits on frame size and frame rate."""

from edgekit.errors import EdgekitError

# 8K video has 33 million pixels.
MAX_PIXELS = 80_000_000
# OpenCV's warps address pixels with 16-bit integers.
MAX_SIDE = 32_000
MIN_FPS, MAX_FPS = 0.001, 100_000


def require_frame_size(width: int, height: int, source: object) -> None:
    """Raise EdgekitError, naming `source`, if a frame of `width` by `height` pixels exceeds the limits."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise create_frame_size_error(source)


def create_frame_size_error(source: object) -> EdgekitError:
    return EdgekitError(
        f"{source} is too large: a frame may have {MAX_PIXELS // 10**6} megapixels, and {MAX_SIDE} pixels a side.",
        "Scale the frames down, or replace the file if it is damaged.",
    )


def require_frame_rate(fps: float, source: object) -> float:
    """Return `fps`, or raise EdgekitError, naming `source`, if it is outside the limits."""
    if not MIN_FPS <= fps <= MAX_FPS:
        raise EdgekitError(
            f"{source} gives a frame rate of {fps:g}.",
            f"Give a rate from {MIN_FPS} to {MAX_FPS} frames per second.",
        )
    return fps
