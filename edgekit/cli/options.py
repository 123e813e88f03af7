"""Options that several commands share."""

import re
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from edgekit.errors import EdgekitError


class BackendChoice(str, Enum):
    auto = "auto"
    onnxruntime = "onnxruntime"
    tensorrt = "tensorrt"


Backend = Annotated[
    BackendChoice, typer.Option(case_sensitive=False, help="auto is TensorRT where there is a GPU.")
]
BundleArgument = Annotated[
    Path, typer.Argument(metavar="BUNDLE", help="A directory from export or quantize, or `edgetrack`.")
]
Detector = Annotated[
    Path | None, typer.Option(metavar="F.onnx", help="A YOLOX or Ultralytics detector: ONNX file or bundle.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it is a bundle.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="BUNDLE", help="The directory to write.")]
Preset = Annotated[str | None, typer.Option(help="Tracker settings by name; `edgekit models` lists them.")]
Report = Annotated[
    Path | None, typer.Option(metavar="F.html", help="Also write a self-contained HTML report.")
]
Settings = Annotated[Path | None, typer.Option(metavar="F.toml", help="Your own pixel and tracker settings.")]
Threads = Annotated[
    int | None, typer.Option(min=1, help="CPU threads for ONNX Runtime. [default: the cores, up to 8]")
]

DetectorFormat = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The detector's output layout and pixel convention, where its file does not state them.",
    ),
]
ClassNames = Annotated[
    list[str] | None,
    typer.Option(
        "--class",
        metavar="NAME",
        help="A class by name or number; repeat for more, or give all. [default: person]",
    ),
]
DetectEvery = Annotated[
    int,
    typer.Option(min=1, metavar="N", help="Detect on every Nth frame, and follow by optical flow between."),
]
SOURCE_HELP = "A video, a directory of images, usb://0, csi://0, rtsp://... or gst://PIPELINE."
Video = Annotated[
    Path | None, typer.Option(metavar="F.mp4", help="Write the video with the boxes drawn on it.")
]
Jsonl = Annotated[
    bool, typer.Option("--jsonl", help="Write a line of JSON for each frame, with its capture time.")
]
Show = Annotated[bool, typer.Option("--show", help="Open a window; q closes it.")]
MaxFrames = Annotated[int | None, typer.Option("--frames", min=1, help="Stop after this many frames.")]


def validate_detector_format(detector_format: str | None, detector: Path | None) -> None:
    if detector_format is not None and detector is None:
        raise EdgekitError("--detector-format requires --detector.", "Add --detector F.onnx, or remove it.")


def parse_box(text: str) -> tuple[float, ...]:
    """Return the x, y, w and h in the value `text` of --box."""
    try:
        x, y, w, h = map(float, re.split(r"[,;\s]+", text.strip("()[] \t\r\n")))
    except ValueError as error:
        raise EdgekitError(
            f"--box {text!r} is not four numbers.",
            "Write it as X,Y,W,H in pixels, such as --box 120,80,64,96.",
        ) from error
    return x, y, w, h
