"""Sinks that draw the tracks on a copy of each frame: a video file and a window."""

import math
import os
from importlib import import_module

import numpy as np

from edgekit.arrays import BgrImage
from edgekit.crops import create_letterbox_crop
from edgekit.errors import EdgekitError
from edgekit.media.outputs import OutputFile
from edgekit.media.streams import BoundedExecutor
from edgekit.media.video import BoxAnnotation, VideoWriter, draw_annotations
from edgekit.media.window import Window
from edgekit.pipeline.interfaces import Sink
from edgekit.pipeline.results import FrameResult, RunSummary, TrackResult

_TILE_WIDTH, _TILE_HEIGHT = 640, 360


class VideoSink(Sink):
    """Writes the annotated frames to the MP4 file `path`, as H.264. It draws and encodes on its own thread."""

    supports_multiple_sources = False
    output: OutputFile

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.output = OutputFile(path)
        if self.output.path.suffix.lower() != ".mp4":
            raise EdgekitError(
                f"Video is written as H.264 in MP4, but the path is {path}.", "End the name with .mp4."
            )

    def open(self) -> None:
        import_module("av")  # Importing it with the first frame would make a live source drop frames.
        self._writer: VideoWriter | None = None
        self._executor = BoundedExecutor()

    def write(self, result: FrameResult) -> None:
        self._executor.submit(self._encode_result, result)

    def close(self, summary: RunSummary) -> None:
        try:
            self._executor.close()
        finally:
            if self._writer:
                self._writer.close()

    def _encode_result(self, result: FrameResult) -> None:
        if self._writer is None:
            source = result.frame.source
            self._writer = VideoWriter(self.output.current_path, source.fps, source.pixel_aspect)
        self._writer.write(render_result(result), result.frame.seconds)


class WindowSink(Sink):
    """Shows the annotated frames in `window`, as a grid if there are several sources. Closing it stops the run.

    Pass it in `shared_sinks`, so that it is drawn on the calling thread. It raises EdgekitError without a display.
    """

    def __init__(self) -> None:
        self.window = Window()
        self._images: list[BgrImage] = []

    def write(self, result: FrameResult) -> None:
        source = result.frame.source
        if source.source_count == 1:
            self._images = [render_result(result)]
            return
        if not self._images:
            self._images = [np.zeros((_TILE_HEIGHT, _TILE_WIDTH, 3), np.uint8)] * source.source_count
        self._images[source.index] = create_letterbox_crop(
            render_result(result), (_TILE_WIDTH, _TILE_HEIGHT)
        ).extract()

    def poll(self) -> bool:
        if images := self._images:
            self.window.show(_create_grid(images) if len(images) > 1 else images[0])
        return self.window.dismissed

    def close(self, summary: RunSummary) -> None:
        self.window.close()


def render_result(result: FrameResult) -> BgrImage:
    """Return a BGR copy of the frame of `result`, with each track's box and label drawn on it."""
    image = result.frame.image.copy()
    draw_annotations(
        image,
        [BoxAnnotation(track.id, track.box, _format_label(track), track.lost) for track in result.tracks],
    )
    return image


def _format_label(track: TrackResult) -> str:
    if track.class_name is not None:
        return f"{track.class_name} {track.id}"
    return f"{track.id}: lost" if track.lost else f"{track.id}: {track.score:.2f}"


def _create_grid(tiles: list[BgrImage]) -> BgrImage:
    column_count = math.ceil(math.sqrt(len(tiles)))
    padded = tiles + [np.zeros_like(tiles[0])] * (-len(tiles) % column_count)
    rows = [padded[start : start + column_count] for start in range(0, len(padded), column_count)]
    return np.vstack([np.hstack(row) for row in rows])
