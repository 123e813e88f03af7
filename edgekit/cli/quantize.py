from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from edgekit.cli import options
from edgekit.cli.console import print_json, print_table, show_progress


class Method(str, Enum):
    auto = "auto"
    mse = "mse"
    minmax = "minmax"
    percentile = "percentile"
    entropy = "entropy"


def quantize(
    bundle: options.BundleArgument,
    data: Annotated[
        list[Path],
        typer.Option(
            help="Data like the deployment inputs: videos, images, a benchmark, arrays. Repeatable."
        ),
    ],
    output: options.Output,
    box: Annotated[
        str | None, typer.Option(metavar="X,Y,W,H", help="A tracker's target in an unlabelled clip.")
    ] = None,
    guess_boxes: Annotated[
        bool, typer.Option("--guess-boxes", help="In unlabelled clips, track the most detailed patch.")
    ] = False,
    detector_format: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A detector's output layout, where its file does not state it."),
    ] = None,
    max_drop: Annotated[
        float, typer.Option(min=0, max=1, help="The largest accepted drop of the task's metric.")
    ] = 0.01,
    method: Annotated[
        Method, typer.Option(case_sensitive=False, help="How ranges are set; auto tries all.")
    ] = Method.auto,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    replay: Annotated[
        Path | None,
        typer.Option(
            metavar="BUNDLE", help="Reuse that result's seed, method, limit and timed layer selection."
        ),
    ] = None,
    store_samples: Annotated[
        bool,
        typer.Option("--store-samples", help="Store a few inputs from --data in the bundle, as its probes."),
    ] = False,
    report: options.Report = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Make an INT8 bundle, gated on the task's own metric and on speed."""
    from edgekit.calib import pipeline
    from edgekit.calib import report as reporting
    from edgekit.errors import EdgekitError
    from edgekit.media.outputs import open_atomic_outputs

    if report and any(directory.resolve() in report.resolve().parents for directory in (output, bundle)):
        raise EdgekitError(f"--report {report} lies inside a bundle.", "Put it beside the bundle.")
    with open_atomic_outputs({"--report": report}, [*data, output]) as paths, show_progress() as progress:
        result = pipeline.quantize(
            bundle,
            data,
            output,
            box=None if box is None else options.parse_box(box),
            guess_boxes=guess_boxes,
            detector_format=detector_format,
            max_drop=max_drop,
            method=method.value,
            seed=seed,
            replay=replay,
            rank_layers=report is not None,
            store_samples=store_samples,
            force=force,
            progress=progress,
        )
        if report:
            paths["--report"].write_text(reporting.format_html(result), encoding="utf-8")
    rows = reporting.create_rows(result)
    if json:
        scores = {
            result.metric: min(row["score"] for row in rows[1:]),
            f"fp32_{result.metric}": result.float_score,
            f"cache_{result.metric}": result.cache_score,
        }
        return print_json(
            {"bundle": str(output), "metric": result.metric, **scores, "data": result.data, "graphs": rows}
        )
    print_table(reporting.HEADER, (list(row.values()) for row in rows))
    print(f"{reporting.format_caption(result)}\nWrote {output}{f' and {report}' if report else ''}.")
