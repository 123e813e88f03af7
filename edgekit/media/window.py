"""The window of `--show`."""

import os
import sys

import cv2

from edgekit.arrays import BgrImage
from edgekit.errors import EdgekitError

_TITLE = "edgekit"
_QUIT_KEYS = (ord("q"), 27)


class Window:
    """An OpenCV window. `dismissed` becomes True when the user closes it, or presses q or Escape."""

    def __init__(self) -> None:
        # With no display, OpenCV aborts the process instead of raising.
        if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            raise EdgekitError(
                "There is no display for a window.",
                "Write --video instead of --show; `track` then needs --box.",
            )
        try:
            cv2.namedWindow(_TITLE, cv2.WINDOW_AUTOSIZE | cv2.WINDOW_GUI_NORMAL)
        except cv2.error as error:
            raise EdgekitError(
                "This OpenCV cannot open windows.", "Install opencv-python, not its headless build."
            ) from error
        self.dismissed = self._was_visible = False

    def select_box(self, frame: BgrImage) -> tuple[float, ...]:
        """Let the user drag a box on `frame`, and return it as x, y, w, h in pixels."""
        box = cv2.selectROI(_TITLE, frame, showCrosshair=False)
        if not min(box[2:]):
            raise EdgekitError(
                "No box was drawn.", "Drag a box around the target and press Enter, or give --box."
            )
        return tuple(box)

    def show(self, frame: BgrImage) -> None:
        cv2.imshow(_TITLE, frame)
        key = cv2.waitKey(1) & 0xFF
        # Not every toolkit reports visibility, so only a change from visible counts as closing.
        visible = cv2.getWindowProperty(_TITLE, cv2.WND_PROP_VISIBLE) >= 1
        self.dismissed |= key in _QUIT_KEYS or (self._was_visible and not visible)
        self._was_visible = visible

    def close(self) -> None:
        cv2.destroyAllWindows()
