import itertools
import shlex
import subprocess
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgekit.cli import options
from edgekit.cli.console import print_json, print_status

if TYPE_CHECKING:
    from edgekit.arrays import Array
    from edgekit.demo.deformable import DeformableResult
    from edgekit.demo.tracking import PrecisionResult

_FRAME_COUNT = 120
_DEFAULT_DIRECTORY = Path("edgekit-demo")
_DEFORMABLE_COLUMNS = ("Deformable layer", "Precision", "Probe error", "ms a call", "Result")
_COLUMNS = ("Backend", "Requested", "Ran", "Success AUC", "IoU with CPU FP32", "ms a frame", "Result")


def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The directory for the clip and the results.")
    ] = _DEFAULT_DIRECTORY,
    backend: options.Backend = options.BackendChoice.auto,
    json: options.Json = False,
) -> None:
    """Track a generated clip at every precision, and print a table for a bug report."""
    from importlib.metadata import version

    from edgekit.demo.backends import find_usable_backends
    from edgekit.demo.tracking import compare_precisions
    from edgekit.jetson.doctor import check_installation

    backends = find_usable_backends(backend.value)
    directory = _find_empty_directory(output)
    directory.mkdir(parents=True, exist_ok=True)
    clip = directory / "clip.mp4"
    truth = _write_clip(clip)
    rows = list(compare_precisions(backends, clip, truth))
    layers = _check_deformable_layer() if backends[-1].on_gpu else []
    video = _run_track(clip, truth[0], backends[-1].name)
    machine = {"edgekit": version("edgekit")} | {
        finding.check: finding.detail for finding in check_installation()
    }

    if json:
        records = [{"bundle": "edgetrack", **asdict(row)} for row in rows]
        report = {**records[-1], "video": video and str(video), "bundles": records, "machine": machine}
        print_json({**report, "deformable": [asdict(layer) for layer in layers]})
    else:
        _print_markdown(("Part", "Found"), list(machine.items()))
        print()
        _print_markdown(_COLUMNS, [_format_tracking_row(row) for row in rows])
        if layers:
            print()
            _print_markdown(_DEFORMABLE_COLUMNS, [_format_deformable_row(layer) for layer in layers])
    if video:
        print_status(f"\nOpen {video} to watch it.")
    if not video or any(row.fault for row in rows) or any(layer.fault for layer in layers):
        raise typer.Exit(1)


def _check_deformable_layer() -> list["DeformableResult"]:
    from edgekit.demo.deformable import check_deformable_layer

    return list(check_deformable_layer())


def _find_empty_directory(directory: Path) -> Path:
    """Return `directory` if it is missing or empty, or else a new subdirectory, so that no file is replaced."""
    candidates = itertools.chain([directory], (directory / f"run{number}" for number in itertools.count(2)))
    return next(path for path in candidates if not path.exists() or not any(path.iterdir()))


def _write_clip(path: Path) -> "Array":
    from edgekit.media.generated import generate_clip
    from edgekit.media.video import VideoWriter

    frames, boxes = generate_clip(_FRAME_COUNT, seed=0)
    with closing(VideoWriter(path, frames.fps)) as writer:
        for frame in frames:
            writer.write(frame)
    return boxes


def _run_track(clip: Path, box: "Array", backend: str) -> Path | None:
    """Run `edgekit track` as a user would. Return the annotated video's path, or None if the command failed."""
    video = clip.with_name("track.mp4")
    command = ["edgekit", "track", str(clip.absolute()), "--box", ",".join(f"{value:g}" for value in box)]
    command += ["--backend", backend, "--out", str(video.with_suffix(".csv")), "--video", str(video)]
    print_status(f"$ {shlex.join(command)}")
    return None if subprocess.run([sys.executable, "-m", *command], check=False).returncode else video


def _format_tracking_row(row: "PrecisionResult") -> list[str]:
    figures = _format_number(row.success_auc, ".3f"), _format_number(row.iou_with_cpu, ".3f")
    latency = _format_number(row.p50_ms, ".2f")
    return [row.backend, row.requested, row.ran or "", *figures, latency, row.fault or "ok"]


def _format_deformable_row(layer: "DeformableResult") -> list[str]:
    figures = _format_number(layer.probe_error, ".1e"), _format_number(layer.p50_ms, ".2f")
    status = f"skipped: {layer.skipped}" if layer.skipped else layer.fault or "ok"
    return [layer.route, layer.precision, *figures, status]


def _format_number(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)


def _print_markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a Markdown table that is also aligned in a terminal. The last column may be long, and is not padded."""
    table = [[" ".join(cell.replace("|", "/").split()) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    widths[-1] = len(header[-1])
    table.insert(1, ["-" * width for width in widths])
    for row in table:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
