from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgekit.cli import options
from edgekit.cli.console import defer_stop_signals, print_json, print_status, show_progress
from edgekit.cli.train import DeviceChoice

if TYPE_CHECKING:
    from edgekit.arrays import Box


def label(
    video: Annotated[Path, typer.Argument(help="A video or a directory of images.")],
    box: Annotated[
        list[str], typer.Option(metavar="X,Y,W,H", help="An object in the first frame; repeat for more.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIRECTORY", help="Each video gets a directory in it.")
    ],
    start: Annotated[int, typer.Option(min=0, help="The frame that the boxes are in, counted from 0.")] = 0,
    stride: Annotated[int, typer.Option(min=1, metavar="N", help="Label every Nth frame.")] = 1,
    frames: Annotated[int | None, typer.Option(min=1, help="Stop at this many labelled frames.")] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="SAM 2.1: a Hugging Face name or a directory. [default: facebook/sam2.1-hiera-tiny]"
        ),
    ] = None,
    device: Annotated[DeviceChoice, typer.Option(case_sensitive=False)] = DeviceChoice.auto,
    force: Annotated[
        bool, typer.Option("--force", help="Start again, and replace this video's labels.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Follow boxes with SAM 2.1, and write clips for train, quantize and eval. Repeat it to continue."""
    import numpy as np

    from edgekit.export.labelling import pipeline

    name = model or pipeline.DEFAULT_MODEL

    def load_labeller(boxes: list["Box"]) -> pipeline.Labeller:
        from edgekit.export.labelling.sam import SamTracker

        tracker = SamTracker(name, boxes, device.value)
        if tracker.device.type == "cpu":
            print_status(f"{name} is on the CPU, where a frame takes seconds. --stride labels fewer frames.")
        return tracker

    with defer_stop_signals() as stopped, show_progress() as progress:
        result = pipeline.label_video(
            video,
            [options.parse_box(text) for text in box],
            output,
            load_labeller,
            model=name,
            start=start,
            stride=stride,
            frames=frames,
            force=force,
            stopped=stopped,
            progress=progress,
        )
    absent_counts = np.isnan(result.boxes[..., 0]).sum(0).tolist()
    if json:
        print_json(
            {
                "folder": str(result.directory),
                "preview": str(result.preview),
                "labels": "model-labelled",
                "model": name,
                "frames": len(result.boxes),
                "resumed_at": result.resumed_at,
                "absent_frames": absent_counts,
                "interrupted": bool(stopped()),
            }
        )
    print_status(
        f"{result.directory} has {len(result.boxes)} model-labelled frames. Check them in {result.preview}."
    )
    for number, count in enumerate(absent_counts, 1):
        if count:
            print_status(f"Object {number} is marked absent in {count} of them.")
    if stopped():
        print_status("Repeat the command to continue.")
        raise typer.Exit(128 + stopped())
