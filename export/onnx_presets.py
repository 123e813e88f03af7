"""Presets for published ONNX trackers, which need no settings file. This module imports no heavy library."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# The model name for any other template-and-search tracker, which a settings file describes.
CUSTOM_TRACKER = "onnx_tracker"

Tables = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class OnnxTracker:
    """An importable ONNX tracker. Each of its `presets` has the tables of a settings file."""

    summary: str
    presets: Mapping[str, Tables] = field(default_factory=dict)
    published_at: str | None = None
    # Selects a preset by the channel count of the head's inputs, if there are several presets.
    presets_by_channel_count: Mapping[int, str] = field(default_factory=dict)


def _create_nanotrack_preset(order: str, penalty: float, size_rate: float) -> Tables:
    return {
        "graph": {"template": "input1", "search": "input2", "score": "output1", "box": "output2"},
        "pixels": {"order": order, "white": 255},
        "tracker": {
            "crop": "context",
            "template_size": 127,
            "search_size": 255,
            "template_factor": 1,
            "search_factor": 255 / 127,
            "decoder": "sides",
            "scores": "softmax",
            "stride": 16,
            "penalty": penalty,
            "window_influence": 0.455,
            "size_update": "weighted",
            "size_rate": size_rate,
            # NanoTrack scores over 0.99 on nearly every target, and up to 0.9 on a blank frame.
            "lost_below": 0.9,
        },
    }


_VITTRACK: Tables = {
    "graph": {
        "template": "template",
        "search": "search",
        "score": "output1",
        "box": "output2",
        "offset": "output3",
    },
    "pixels": {"order": "bgr", "white": 1, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "tracker": {
        "crop": "area",
        "template_size": 128,
        "search_size": 256,
        "template_factor": 2,
        "search_factor": 4,
        "fill": "black",
        "decoder": "centre_size",
        "scores": "probability",
        "stride": 16,
        "grid": "corner",
        "window": "multiply",
        "window_influence": 1,
        "whole_pixels": True,
        "lost_below": 0.2,
    },
}

ONNX_TRACKERS = {
    "nanotrack": OnnxTracker(
        "NanoTrack v2 or v3, from its ONNX backbone and head",
        # v2 has OpenCV's settings, and v3 has its author's.
        {
            "v2": _create_nanotrack_preset("rgb", 0.055, 0.37),
            "v3": _create_nanotrack_preset("bgr", 0.138, 0.348),
        },
        "https://github.com/HonglinChu/SiamTrackers",
        {48: "v2", 96: "v3"},
    ),
    "vittrack": OnnxTracker(
        "VitTrack, from its ONNX file", {"default": _VITTRACK}, "https://github.com/opencv/opencv_zoo"
    ),
    CUSTOM_TRACKER: OnnxTracker("Your own template-and-search tracker, from ONNX files and --settings"),
}
