from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from edgekit.cli import options
from edgekit.cli.console import print_json, print_status, print_table, show_progress
from edgekit.errors import EdgekitError

_MEANS_OVER_SEQUENCES = ("success_auc", "precision")


def evaluate(
    bundle: options.BundleArgument,
    dataset: Annotated[
        Path,
        typer.Argument(
            help="For trackers: a benchmark, or labels with track ids. For OSNet: Market-1501 or MOTChallenge."
        ),
    ],
    detector: options.Detector = None,
    detector_format: options.DetectorFormat = None,
    classes: options.ClassNames = None,
    backend: options.Backend = options.BackendChoice.auto,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Measure accuracy on labelled data."""
    from edgekit.bundle.store import open_bundle
    from edgekit.evaluation.confidence import CONFIDENCE_LEVEL, compute_confidence_interval
    from edgekit.evaluation.scoring import score_model
    from edgekit.loading import load_detector, load_model

    options.validate_detector_format(detector_format, detector)
    if classes and not detector:
        raise EdgekitError("--class selects the classes of --detector.", "Add --detector, or remove --class.")
    opened_bundle = open_bundle(bundle)
    opened_bundle.require_trained()
    with (
        load_model(opened_bundle, backend.value, threads) as model,
        load_detector(
            detector, backend.value, threads, classes=classes or (), detector_format=detector_format
        )
        if detector
        else nullcontext() as detector_model,
        show_progress() as progress,
    ):
        print_status(f"Backend: {model.backend.description}")
        report = score_model(model, dataset, detector_model, progress)
    rows = report.get("sequences", [])
    intervals = {
        name: compute_confidence_interval([row[name] for row in rows])
        for name in _MEANS_OVER_SEQUENCES
        if "success_auc" in report
    }
    if json:
        extra_fields = {"confidence_intervals": intervals} if intervals else {}
        return print_json({**report, **extra_fields, "backend": model.backend.name})
    report.pop("sequences", None)
    class_rows = report.pop("classes", [])
    columns = sorted(report, key=lambda name: isinstance(report[name], float))
    if rows:
        columns.insert(0, "name")
    print_table(columns, ([row[key] for key in columns] for row in (*rows, {**report, "name": "mean"})))
    for name, interval in intervals.items():
        if interval:
            print(
                f"{CONFIDENCE_LEVEL:.0%} confidence interval of {name}: {interval[0]:.3f} to {interval[1]:.3f}"
            )
    if any(row["name"] != "person" for row in class_rows):
        print_table(("class", *list(class_rows[0])[1:]), (list(row.values()) for row in class_rows))
