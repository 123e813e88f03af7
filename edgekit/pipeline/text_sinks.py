"""Sinks that write results as CSV, MOTChallenge text, JSON lines and JSON. docs/pipeline.md lists the fields."""

import json
import os
import sys
import tempfile
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from edgekit.media.outputs import OutputFile
from edgekit.pipeline.interfaces import Sink
from edgekit.pipeline.results import FrameResult, RunSummary, TrackResult
from edgekit.redaction import redact_json

TextDestination = str | os.PathLike[str] | None
_EMBEDDING_DECIMALS = 5


class TextSink(Sink):
    """Writes and flushes each frame's text, to the file `path` or, if that is None, to standard output."""

    def __init__(self, path: TextDestination = None) -> None:
        self.output = None if path is None else OutputFile(path)

    @abstractmethod
    def format_result(self, result: FrameResult) -> str:
        """Return the lines for `result`, each ending with a newline."""

    def open(self) -> None:
        self._file = self.output.current_path.open("w", newline="") if self.output else sys.stdout

    def write(self, result: FrameResult) -> None:
        self._file.write(self.format_result(result))
        self._file.flush()

    def close(self, summary: RunSummary) -> None:
        if self.output:
            self._file.close()


class CsvSink(TextSink):
    """Writes a header and rows of frame, id, x, y, w, h, score and lost, to `path` or standard output."""

    supports_multiple_sources = False

    def open(self) -> None:
        super().open()
        # The header goes out with the first frame, so that a run that fails before it leaves no file.
        self._pending_header = "frame,id,x,y,w,h,score,lost\n"

    def format_result(self, result: FrameResult) -> str:
        lines = [self._pending_header]
        self._pending_header = ""
        for track in result.tracks:
            box = ",".join(f"{value:.3f}" for value in track.box)
            lines.append(f"{result.frame.index},{track.id},{box},{track.score:.4f},{int(track.lost)}\n")
        return "".join(lines)


class MotSink(TextSink):
    """Writes MOTChallenge rows, in which frames and pixels count from 1, to `path` or standard output.

    The eighth column is the class id if `include_classes`, and otherwise -1, as in MOTChallenge's own results.
    """

    supports_multiple_sources = False

    def __init__(self, path: TextDestination = None, *, include_classes: bool = True) -> None:
        super().__init__(path)
        self._include_classes = include_classes

    def format_result(self, result: FrameResult) -> str:
        lines = []
        for track in result.tracks:
            x, y, w, h = track.box
            box = f"{x + 1:.2f},{y + 1:.2f},{w:.2f},{h:.2f}"
            class_id = track.class_id if self._include_classes and track.class_id is not None else -1
            lines.append(f"{result.frame.index + 1},{track.id},{box},{track.score:.3f},{class_id},-1,-1\n")
        return "".join(lines)


class JsonLinesSink(TextSink):
    """Writes one line of JSON for each frame, to `path` or standard output.

    With `include_embeddings`, each track has its `embedding`.
    """

    def __init__(self, path: TextDestination = None, *, include_embeddings: bool = False) -> None:
        super().__init__(path)
        self._include_embeddings = include_embeddings

    def format_result(self, result: FrameResult) -> str:
        return json.dumps(serialize_result(result, self._include_embeddings)) + "\n"


class JsonSink(JsonLinesSink):
    """Writes one JSON document to `path` or standard output when the run ends, also after an error.

    The document has the fields that `summary_serializer` returns, then `results`, with one entry for each frame.
    With `include_embeddings`, each track has its `embedding`.
    """

    def __init__(
        self,
        path: TextDestination = None,
        *,
        include_embeddings: bool = False,
        summary_serializer: Callable[[RunSummary], dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(path, include_embeddings=include_embeddings)
        self._summary_serializer = summary_serializer or serialize_summary

    def open(self) -> None:
        super().open()
        # Results are spooled to disk, so that memory does not grow with the length of the run.
        self._spool = tempfile.TemporaryFile("w+")  # noqa: SIM115

    def write(self, result: FrameResult) -> None:
        self._spool.write(self.format_result(result))

    def close(self, summary: RunSummary) -> None:
        try:
            with self._spool:
                if self._spool.tell():
                    self._write_document(summary)
        finally:
            super().close(summary)

    def _write_document(self, summary: RunSummary) -> None:
        header = json.dumps(redact_json(self._summary_serializer(summary)), indent=2)
        self._file.write(header.removesuffix("\n}") + ',\n  "results": [')
        self._spool.seek(0)
        for index, line in enumerate(self._spool):
            self._file.write(f"{',' if index else ''}\n    {line.rstrip()}")
        self._file.write("\n  ]\n}\n")
        self._file.flush()


def serialize_result(result: FrameResult, include_embeddings: bool = False) -> dict[str, Any]:
    """Return `result` as the JSON object of one frame."""
    frame = result.frame
    return {
        **({"source": frame.source.index} if frame.source.source_count > 1 else {}),
        "frame": frame.index,
        "time": frame.time,
        "dropped": frame.dropped_count,
        "tracks": [_serialize_track(track, include_embeddings) for track in result.tracks],
    }


def serialize_summary(summary: RunSummary, **extra_fields: Any) -> dict[str, Any]:
    """Return `summary` as a JSON object, with `extra_fields` after the totals."""
    fields = {
        "frames": summary.frame_count,
        "dropped": summary.dropped_count,
        "fps": summary.fps,
        "interrupted": summary.interrupted,
        **extra_fields,
    }
    if len(summary.sources) > 1:
        fields["sources"] = [
            {
                "name": source.name,
                "frames": source.frame_count,
                "dropped": source.dropped_count,
                "error": source.error,
            }
            for source in summary.sources
        ]
    elif summary.failed:
        fields["error"] = summary.sources[0].error
    return fields


def _serialize_track(track: TrackResult, include_embeddings: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"id": track.id, **track.box._asdict(), "score": track.score}
    if track.velocity is not None:
        fields |= {"lost": track.lost, "vx": track.velocity[0], "vy": track.velocity[1]}
    if track.class_id is not None:
        fields |= {"class": track.class_name, "class_id": track.class_id}
    if include_embeddings:
        embedding = track.embedding
        fields["embedding"] = (
            None if embedding is None else embedding.astype(float).round(_EMBEDDING_DECIMALS).tolist()
        )
    return fields
