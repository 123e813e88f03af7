"""The output options of `track` and `mot`: which sinks they select, and the summary that is printed."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from edgekit.cli.console import defer_stop_signals, print_json, print_status, show_progress
from edgekit.errors import EdgekitError
from edgekit.progress import ignore_progress

if TYPE_CHECKING:
    from edgekit.pipeline.interfaces import Processor, Sink
    from edgekit.pipeline.results import RunSummary
    from edgekit.pipeline.sources import SourceSpec


@dataclass(frozen=True)
class OutputOptions:
    """The values of --out, --video, --jsonl, --json, --embeddings and --frames."""

    out: Path | None
    video: Path | None
    jsonl: bool
    json: bool
    embeddings: bool = False
    max_frames: int | None = None

    def __post_init__(self) -> None:
        if self.video is not None and self.video.suffix.lower() != ".mp4":
            raise EdgekitError(
                f"--video writes H.264 in MP4, but the path is {self.video}.", "End the name with .mp4."
            )


def run_and_report(
    sources: Sequence["SourceSpec"],
    processors: Sequence["Processor"],
    options: OutputOptions,
    *,
    create_row_sink: Callable[[Path | None, int], "Sink"],
    window_sink: "Sink | None",
    input_paths: Sequence[Path],
    backend_name: str | None,
) -> None:
    """Run each source through its processor, print the summary, and exit with the run's status if it is not 0.

    `create_row_sink(path, source_index)` returns the sink of the command's own text format.
    """
    from edgekit.pipeline.runner import Pipeline, run_pipelines
    from edgekit.pipeline.text_sinks import JsonSink

    serialize = partial(_serialize_summary, backend_name=backend_name)
    source_sinks, shared_sinks = _create_sinks(options, len(sources), create_row_sink)
    if options.json and not options.out:
        shared_sinks.append(JsonSink(include_embeddings=options.embeddings, summary_serializer=serialize))
    if window_sink:
        shared_sinks.append(window_sink)
    pipelines = [Pipeline(*parts) for parts in zip(sources, processors, source_sinks, strict=True)]
    # Progress bars would overwrite results that go to the same terminal.
    results_use_terminal = not (options.out or options.json) and sys.stdout.isatty() and sys.stderr.isatty()
    with defer_stop_signals() as get_signal_number:
        with show_progress() as progress:
            summary = run_pipelines(
                pipelines,
                shared_sinks,
                max_frames=options.max_frames,
                should_stop=get_signal_number,
                input_paths=input_paths,
                progress=ignore_progress if results_use_terminal else progress,
            )
        shared_paths = [sink.output.current_path for sink in shared_sinks if sink.output]
        if options.json and options.out:
            out_path = next(iter(shared_paths), options.out)
            if len(sources) == 1:
                out_path = summary.sources[0].output_paths["--out"]
            print_json({"out": str(out_path), **serialize(summary)})
        _print_summary(summary, shared_paths)
    if signal_number := get_signal_number():
        raise typer.Exit(128 + signal_number)
    if summary.failed:
        raise typer.Exit(1)


def _create_sinks(
    options: OutputOptions, source_count: int, create_row_sink: Callable[[Path | None, int], "Sink"]
) -> tuple[list[list["Sink"]], list["Sink"]]:
    """Return each source's sinks, and the shared sinks.

    With several sources, JSON lines are shared, while rows and video go to a numbered file for each source.
    """
    from edgekit.pipeline.image_sinks import VideoSink
    from edgekit.pipeline.text_sinks import JsonLinesSink

    def get_source_path(path: Path | None, index: int) -> Path | None:
        return path.with_name(f"{path.stem}.{index}{path.suffix}") if path and source_count > 1 else path

    source_sinks: list[list[Sink]] = [[] for _ in range(source_count)]
    shared_sinks: list[Sink] = []
    if options.out or not options.json:
        if options.jsonl or (source_count > 1 and not options.out):
            sink = JsonLinesSink(options.out, include_embeddings=options.embeddings)
            (shared_sinks if source_count > 1 else source_sinks[0]).append(_set_label(sink, "--out"))
        else:
            for index, sinks in enumerate(source_sinks):
                row_sink = create_row_sink(get_source_path(options.out, index), index)
                sinks.append(_set_label(row_sink, "--out"))
    for index, sinks in enumerate(source_sinks):
        if video_path := get_source_path(options.video, index):
            sinks.append(_set_label(VideoSink(video_path), "--video"))
    return source_sinks, shared_sinks


def _set_label(sink: "Sink", option: str) -> "Sink":
    if sink.output:
        sink.output.label = option
    return sink


def _serialize_summary(summary: "RunSummary", backend_name: str | None) -> dict[str, Any]:
    from edgekit.pipeline.text_sinks import serialize_summary

    paths = [
        {option.removeprefix("--"): str(path) for option, path in source.output_paths.items()}
        for source in summary.sources
    ]
    if len(paths) == 1:
        return serialize_summary(summary, backend=backend_name, video=paths[0].get("video"))
    fields = serialize_summary(summary, backend=backend_name)
    for source_fields, source_paths in zip(fields["sources"], paths, strict=True):
        source_fields.update(source_paths)
    return fields


def _print_summary(summary: "RunSummary", shared_paths: Sequence[Path]) -> None:
    verb = "Stopped after" if summary.interrupted else "Tracked"
    sentences = [f"{verb} {summary.frame_count} frames, at {summary.fps:.1f} a second."]
    if summary.dropped_count:
        sentences.append(f"{summary.dropped_count} were dropped to keep up, or lost to damage.")
    source_paths = [path for source in summary.sources for path in source.output_paths.values()]
    sentences += [f"Wrote {path}." for path in (*shared_paths, *source_paths)]
    print_status(" ".join(sentences))
