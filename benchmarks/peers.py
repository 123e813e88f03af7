"""Accuracy against latency, for the trackers that include weights and for comparable third-party trackers.

python -m benchmarks.peers DATA [--only edgetrack] [--plot docs/trackers.png] [--backend tensorrt]
"""

import tempfile
from pathlib import Path
from typing import Any

import typer
from matplotlib.figure import Figure

import edgekit
from benchmarks.bundles import create_bundles
from benchmarks.contest import HEADER, TrackerScores, compare_trackers
from benchmarks.imported import create_plain_loop
from benchmarks.opencv_peers import create_opencv_trackers
from benchmarks.timing import describe_machine
from edgekit.cli.console import print_table
from edgekit.export.registry import MODELS


def save_plot(rows: list[TrackerScores], path: Path) -> None:
    figure = Figure((7, 4), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="Milliseconds for a whole update", ylabel="Success AUC on sot")
    for row in rows:
        axes.scatter(
            row.milliseconds, row.sot_auc, color="tab:blue" if row.name.split()[0] in MODELS else "tab:gray"
        )
        is_label_above = "plain" not in row.name
        label_options: dict[str, Any] = {
            "xytext": (0, 7 if is_label_above else -14),
            "textcoords": "offset points",
            "ha": "center",
        }
        axes.annotate(row.name, (row.milliseconds, row.sot_auc), fontsize=9, **label_options)
    axes.set_title(describe_machine(), fontsize=9)
    axes.margins(0.15)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    figure.savefig(path)


def main(
    data: Path,
    plot: Path | None = None,
    backend: str = "onnxruntime",
    keep: Path | None = None,
    only: str | None = None,
) -> None:
    """Bundles are cached in the directory `keep`, if it is given. `only` selects one edgekit model."""
    trackers: dict[str, Any] = {}
    calibration = {"data": data / "train_clips"}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for model in (name for name, spec in MODELS.items() if spec.starter and only in (None, name)):
            bundles = create_bundles(model, (keep or Path(temporary_directory)) / model, backend, calibration)
            trackers |= {
                f"{model} {precision}": edgekit.load(path, backend) for precision, path in bundles.items()
            }
    trackers |= create_opencv_trackers(data / "peers")
    trackers["NanoTrack v3, plain loop"] = create_plain_loop("nanotrack_v3", data / "peers")
    rows = compare_trackers(trackers, data)
    print(f"{describe_machine()}; {backend}")
    print_table(HEADER, rows)
    if plot:
        save_plot(rows, plot)


if __name__ == "__main__":
    typer.run(main)
