import re
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgekit.cli import options
from edgekit.cli.console import print_status
from edgekit.cli.running import OutputOptions, run_and_report
from edgekit.errors import EdgekitError

if TYPE_CHECKING:
    from edgekit.pipeline.targets import TargetSpec

_NEVER_LOST_WARNING = (
    "With these settings no target is ever reported as lost: after it leaves, the box follows something else. "
    "Pass --lost-below with a score between those of a visible target and an absent one."
)
# Above this many pixels a frame, decoding takes longer than the included tracker, so one core is left to it.
_SLOW_DECODING_PIXEL_COUNT = 1280 * 720


def _parse_target(text: str, max_frames: int | None) -> "TargetSpec":
    """Parse the value `text` of --box: X,Y,W,H, optionally followed by @FIRST or @FIRST-LAST."""
    from edgekit.pipeline.targets import TargetSpec

    box_text, separator, range_text = text.partition("@")
    match = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", range_text if separator else "0")
    if not match or (match[2] and int(match[1]) > int(match[2])):
        raise EdgekitError(
            f"--box {text!r} has an invalid frame range.", "Write X,Y,W,H@FIRST or X,Y,W,H@FIRST-LAST."
        )
    first_frame = int(match[1])
    if max_frames and first_frame >= max_frames:
        raise EdgekitError(
            f"A --box starts at frame {first_frame}, but --frames stops before it.",
            "Frames are counted from 0.",
        )
    return TargetSpec(options.parse_box(box_text), first_frame, int(match[2]) if match[2] else None)


def track(
    source: Annotated[str, typer.Argument(help=options.SOURCE_HELP)],
    model: Annotated[
        Path | None,
        typer.Option(metavar="BUNDLE", help="A tracker's bundle. [default: the included edgetrack]"),
    ] = None,
    box: Annotated[
        list[str] | None,
        typer.Option(
            metavar="X,Y,W,H",
            help="A target; repeat for more. Add @FIRST or @FIRST-LAST for other frames. [default: draw one]",
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="F.csv", help="[default: standard output]")] = None,
    video: options.Video = None,
    reid: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="OSNet, to confirm a lost person's return.")
    ] = None,
    lost_below: Annotated[
        float | None,
        typer.Option(
            metavar="S", min=-1, max=1, help="The score under which a target is lost. [default: the bundle's]"
        ),
    ] = None,
    jsonl: options.Jsonl = False,
    show: options.Show = False,
    max_frames: options.MaxFrames = None,
    backend: options.Backend = options.BackendChoice.auto,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Follow targets through a video or a live stream. Ctrl-C keeps the frames done so far."""
    from edgekit.backends.onnxrt import get_default_thread_count
    from edgekit.bundle.store import open_bundle, open_included_bundle
    from edgekit.loading import load_model
    from edgekit.media.streams import FileStream, open_stream
    from edgekit.pipeline.image_sinks import WindowSink
    from edgekit.pipeline.targets import TargetProcessor
    from edgekit.pipeline.text_sinks import CsvSink

    output_options = OutputOptions(out, video, jsonl, json, max_frames=max_frames)
    targets = [_parse_target(text, max_frames) for text in box or ()]
    bundle = (
        open_bundle(model).require_task("tracking", "a single-target tracker")
        if model
        else open_included_bundle()
    )
    reid_bundle = open_bundle(reid).require_task("reid", "a re-identification model") if reid else None
    window_sink = WindowSink() if show or not targets else None
    with ExitStack() as stack:
        stream = stack.enter_context(closing(open_stream(source)))
        pixel_count = stream.source.video_pixel_count if isinstance(stream, FileStream) else 0
        if model is None and pixel_count > _SLOW_DECODING_PIXEL_COUNT:
            threads = threads or get_default_thread_count(spare=1)
        tracker = stack.enter_context(load_model(bundle, backend.value, threads))
        if reid_bundle:
            tracker.reid = stack.enter_context(load_model(reid_bundle, backend.value, threads))
        if lost_below is not None:
            tracker.lost_below = lost_below
        print_status(f"Backend: {tracker.backend.description}")
        if tracker.lost_below <= 0:
            print_status(_NEVER_LOST_WARNING)
        if not targets:
            print_status("Drag a box around the target, then press Enter.")
        select_box = window_sink.window.select_box if window_sink else None
        run_and_report(
            [stream],
            [TargetProcessor(tracker, targets, select_box=select_box)],
            output_options,
            create_row_sink=lambda path, index: CsvSink(path),
            window_sink=window_sink,
            input_paths=[*bundle.paths, *(reid_bundle.paths if reid_bundle else ())],
            backend_name=tracker.backend.name,
        )
