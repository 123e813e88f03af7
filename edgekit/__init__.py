"""Siamese trackers and re-ID, from a checkpoint to a checked TensorRT deployment. Start with `edgekit.load`."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from edgekit.errors import EdgekitError

if TYPE_CHECKING:
    from edgekit.loading import load, load_detector
    from edgekit.media.streams import open_stream
    from edgekit.mot.multi_tracker import MultiTracker
    from edgekit.people.tracker import PeopleTracker
    from edgekit.pipeline.embedding_sink import EmbeddingSink
    from edgekit.pipeline.image_sinks import VideoSink, WindowSink
    from edgekit.pipeline.interfaces import Processor, Sink
    from edgekit.pipeline.multi_object import MultiObjectProcessor
    from edgekit.pipeline.results import FrameResult, RunSummary, SourceFrame, TrackResult
    from edgekit.pipeline.runner import Pipeline, process_stream, run_pipelines
    from edgekit.pipeline.sources import IterableStream
    from edgekit.pipeline.targets import TargetProcessor, TargetSpec
    from edgekit.pipeline.text_sinks import CsvSink, JsonLinesSink, JsonSink, MotSink
    from edgekit.validation.building import build

# Otherwise ONNX Runtime stores an id for this device, and reports its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "CsvSink",
    "EdgekitError",
    "EmbeddingSink",
    "FrameResult",
    "IterableStream",
    "JsonLinesSink",
    "JsonSink",
    "MotSink",
    "MultiObjectProcessor",
    "MultiTracker",
    "PeopleTracker",
    "Pipeline",
    "Processor",
    "RunSummary",
    "Sink",
    "SourceFrame",
    "TargetProcessor",
    "TargetSpec",
    "TrackResult",
    "VideoSink",
    "WindowSink",
    "build",
    "load",
    "load_detector",
    "open_stream",
    "process_stream",
    "run_pipelines",
]
_MODULES = {
    "build": "validation.building",
    "load": "loading",
    "load_detector": "loading",
    "open_stream": "media.streams",
    "MultiTracker": "mot.multi_tracker",
    "PeopleTracker": "people.tracker",
    "Pipeline": "pipeline.runner",
    "process_stream": "pipeline.runner",
    "run_pipelines": "pipeline.runner",
    "Processor": "pipeline.interfaces",
    "Sink": "pipeline.interfaces",
    "FrameResult": "pipeline.results",
    "RunSummary": "pipeline.results",
    "SourceFrame": "pipeline.results",
    "TrackResult": "pipeline.results",
    "IterableStream": "pipeline.sources",
    "TargetProcessor": "pipeline.targets",
    "TargetSpec": "pipeline.targets",
    "MultiObjectProcessor": "pipeline.multi_object",
    "CsvSink": "pipeline.text_sinks",
    "JsonLinesSink": "pipeline.text_sinks",
    "JsonSink": "pipeline.text_sinks",
    "MotSink": "pipeline.text_sinks",
    "VideoSink": "pipeline.image_sinks",
    "WindowSink": "pipeline.image_sinks",
    "EmbeddingSink": "pipeline.embedding_sink",
}


def _import_lazily(name: str) -> Any:
    """Import `name` on first use, so that `edgekit --help` does not load NumPy and OpenCV."""
    if name not in _MODULES:
        raise AttributeError(f"module 'edgekit' has no attribute {name!r}")
    return getattr(import_module(f"edgekit.{_MODULES[name]}"), name)


# A type checker that saw this would accept any misspelt name.
if not TYPE_CHECKING:
    __getattr__ = _import_lazily
