"""Streams that capture frames on a background thread while the caller processes the previous one."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol

import cv2

from edgekit.arrays import BgrImage
from edgekit.media.cameras import is_live, open_camera
from edgekit.media.frames import open_source
from edgekit.media.source import DEFAULT_FPS, Source, TimedFrame

log = logging.getLogger("edgekit")

_RECONNECT_DELAY_SECONDS = 0.5
# A decoder outputs frames in bursts, which a short queue smooths.
_MAX_PREFETCH_FRAMES = 4
_MAX_PREFETCH_BYTES = 2**25


@dataclass(frozen=True)
class Captured:
    """One frame of a stream.

    Attributes:
        frame: The BGR uint8 image, of shape [height, width, 3].
        seconds: A monotonically increasing timestamp, for motion models.
        time: The Unix time of arrival, or None for a file.
        index: The 0-based frame number in a file, which counts frames lost to damage. None for a live source.
    """

    frame: BgrImage
    seconds: float
    time: float | None = None
    index: int | None = None


class Stream(Protocol):
    name: str
    length: int | None
    fps: float | None
    pixel_aspect: Fraction
    dropped: int

    def frames(self, stopped: Callable[[], object] = ...) -> Iterator[Captured]:
        """Yield frames until the source ends or `stopped()` is true."""

    def close(self) -> None: ...


def open_stream(address: str | Path) -> Stream:
    """Open `address`. A live source always yields its newest frame; a video or a directory yields every frame."""
    if is_live(str(address)):
        return LiveStream(str(address))
    return FileStream(open_source(Path(address)), str(address))


class FileStream:
    """`dropped` counts the frames lost to damage."""

    def __init__(self, source: Source, name: str) -> None:
        self.source = source
        self.name = name
        self.length = source.length
        self.fps = source.fps
        self.pixel_aspect = source.pixel_aspect
        self.dropped = 0

    def frames(self, stopped: Callable[[], object] = bool) -> Iterator[Captured]:
        frames = (
            self.source.read_timed_frames()
            if self.source.read_timed_frames
            else self._read_evenly_spaced_frames()
        )
        self.dropped = 0
        index = 0
        with ThreadPoolExecutor(1) as executor:
            pending = deque([executor.submit(next, frames, None)])
            while (timed_frame := pending.popleft().result()) is not None and not stopped():
                prefetch_count = max(
                    min(_MAX_PREFETCH_FRAMES, _MAX_PREFETCH_BYTES // timed_frame.frame.nbytes), 1
                )
                while len(pending) < prefetch_count:
                    pending.append(executor.submit(next, frames, None))
                self.dropped += timed_frame.lost_count
                index += timed_frame.lost_count
                yield Captured(timed_frame.frame, timed_frame.seconds, index=index)
                index += 1

    def close(self) -> None:
        """Do nothing: each pass over the source closes its own file."""

    def _read_evenly_spaced_frames(self) -> Iterator[TimedFrame]:
        period = 1 / (self.fps or DEFAULT_FPS)
        return (TimedFrame(frame, index * period) for index, frame in enumerate(self.source))


class LiveStream:
    """A camera that reconnects after a failure. `dropped` counts the frames overwritten before they were read."""

    length: int | None = None
    pixel_aspect = Fraction(1)

    def __init__(self, address: str) -> None:
        self._camera, capture = open_camera(address)
        self.name = self._camera.name
        self.dropped = 0
        # A stream with no frame rate reports its clock rate instead.
        self.fps = rate if 0 < (rate := capture.get(cv2.CAP_PROP_FPS)) <= 1000 else None
        self._latest_frame: Captured | None = None
        self._frame_ready = threading.Condition()
        self._closing = threading.Event()
        self._has_delivered_frame = False
        self._capture_thread = threading.Thread(target=self._capture_frames, args=(capture,), daemon=True)
        self._capture_thread.start()

    def frames(self, stopped: Callable[[], object] = bool) -> Iterator[Captured]:
        while not (stopped() or self._closing.is_set()):
            with self._frame_ready:
                self._frame_ready.wait_for(lambda: self._latest_frame, timeout=0.1)
                captured = self._latest_frame
                self._latest_frame = None
            if captured:
                self._has_delivered_frame = True
                yield captured

    def close(self) -> None:
        self._closing.set()
        self._capture_thread.join(timeout=10)

    def _capture_frames(self, capture: cv2.VideoCapture) -> None:
        was_connected = True
        while not self._closing.is_set():
            is_connected, frame = capture.read()
            if is_connected != was_connected:
                log.warning(
                    "%s is back." if is_connected else "%s was lost. Reconnecting until it is back.",
                    self.name,
                )
            was_connected = is_connected
            if is_connected:
                with self._frame_ready:
                    if self._has_delivered_frame and self._latest_frame is not None:
                        self.dropped += 1
                    self._latest_frame = Captured(frame, time.monotonic(), time.time())
                    self._frame_ready.notify()
            else:
                capture.release()
                if not self._closing.wait(_RECONNECT_DELAY_SECONDS):
                    capture = self._camera.open()
        capture.release()


class BoundedExecutor:
    """Runs calls in order on one worker thread, with at most `max_pending` queued. Errors propagate to the caller."""

    def __init__(self, max_pending: int = 2) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._max_pending = max_pending
        self._pending: deque[Future[Any]] = deque()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._pending.append(self._executor.submit(function, *arguments))
        while len(self._pending) > self._max_pending:
            self._pending.popleft().result()

    def close(self) -> None:
        self._executor.shutdown()
        while self._pending:
            self._pending.popleft().result()
