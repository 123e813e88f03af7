from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from edgekit.cli import options
from edgekit.cli.console import print_json, print_status, print_table, show_progress
from edgekit.errors import EdgekitError

OVER_BUDGET_EXIT_CODE = 3


def profile(
    bundles: Annotated[
        list[Path] | None, typer.Argument(metavar="BUNDLE...", help="One or more, measured alternately.")
    ] = None,
    source: Annotated[
        Path | None,
        typer.Option(help="A video or a directory of images. [default: a generated 640x480 clip]"),
    ] = None,
    box: Annotated[list[str] | None, typer.Option(metavar="X,Y,W,H", help="A target in --source.")] = None,
    detector: Annotated[
        Path | None,
        typer.Option(metavar="F.onnx", help="Time all of `mot` on --source. The bundles are OSNet."),
    ] = None,
    detector_format: options.DetectorFormat = None,
    classes: options.ClassNames = None,
    detect_every: options.DetectEvery = 1,
    data: Annotated[Path | None, typer.Option(help="Labelled data, to show accuracy as well.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="Calls to time, after a warm-up.")] = 200,
    budget_ms: Annotated[
        float | None, typer.Option(min=0, help=f"Exit with {OVER_BUDGET_EXIT_CODE} if a p95 is above this.")
    ] = None,
    report: options.Report = None,
    backend: options.Backend = options.BackendChoice.auto,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Measure latency by stage and by layer, memory, power, and throughput."""
    from edgekit.bundle.store import open_bundle
    from edgekit.loading import load_detector
    from edgekit.media.frames import open_source
    from edgekit.media.outputs import open_atomic_outputs
    from edgekit.profiling import report as views
    from edgekit.profiling.comparison import profile_bundles

    options.validate_detector_format(detector_format, detector)
    opened_bundles = [open_bundle(path) for path in bundles or ()]
    if detector:
        for reid_bundle in opened_bundles:
            reid_bundle.require_task("reid", "a re-identification model")
        if source is None or box or (data and not opened_bundles):
            raise EdgekitError(
                "--detector needs --source, and takes no --box. With --data it needs OSNet too.",
                "Run: edgekit profile OSNET --detector F.onnx --source CLIP",
            )
    elif not opened_bundles or classes or detect_every > 1:
        raise EdgekitError("Name a bundle. --class and --detect-every need --detector.", "See --help.")
    elif source is not None and not box and any(bundle.manifest.task != "graph" for bundle in opened_bundles):
        raise EdgekitError(
            "--source needs a target.", "Add --box X,Y,W,H, or for all of `mot` --detector F.onnx."
        )
    input_paths = [
        *filter(None, [source, detector]),
        *(path for bundle in opened_bundles for path in bundle.paths),
    ]
    with (
        open_atomic_outputs({"--report": report}, input_paths) as paths,
        load_detector(
            detector, backend.value, threads, classes=classes or (), detector_format=detector_format
        )
        if detector
        else nullcontext() as detector_model,
        show_progress() as progress,
    ):
        result = profile_bundles(
            opened_bundles,
            backend=backend.value,
            threads=threads,
            runs=runs,
            source=open_source(source) if source else None,
            boxes=[options.parse_box(text) for text in box or ()],
            detector=detector_model,
            detect_every=detect_every,
            data=data,
            budget_ms=budget_ms,
            progress=progress,
        )
        if report:
            paths["--report"].write_text(views.render_html(result), encoding="utf-8")
    if json:
        print_json(result)
    else:
        for bundle in result["bundles"]:
            print(f"{bundle['bundle']} on {bundle['backend']}\n")
            for table in (*views.build_detail_tables(bundle), views.build_layer_table(bundle)):
                if table[1]:
                    print_table(*table)
                    print()
        print_table(*views.build_overview_table(result))
        print(f"\n{views.format_machine_line(result)}")
    if budget_ms is not None:
        for bundle in result["bundles"]:
            status = "is within budget" if bundle["budget_met"] else "is over budget"
            print_status(
                f"{bundle['bundle']} {status}: its p95 is {bundle['p95_ms']:.2f} ms, against {budget_ms:g}."
            )
        if not result["budget_met"]:
            raise typer.Exit(OVER_BUDGET_EXIT_CODE)
