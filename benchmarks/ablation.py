"""What each part of edgetrack gains and costs, in FP32.

python -m benchmarks.ablation DATA [WEIGHTS ...]
"""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.contest import HEADER, compare_trackers
from benchmarks.timing import describe_machine
from edgekit.cli.console import print_table
from edgekit.export.pipeline import export_model
from edgekit.loading import load_model

SETTINGS = (
    "",
    "memory_slots = 0",
    "memory_slots = 8",
    "velocity_rate = 0",
    "size_rate = 0",
    "verifier = false",
    "search_size = 176",
)


def main(data: Path, weights: Annotated[list[Path] | None, typer.Argument()] = None) -> None:
    """The included weights with one setting changed at a time, and then `weights` with none."""
    variants = {line or "default": (line, None) for line in SETTINGS} | {
        p.stem: ("", p) for p in weights or ()
    }
    trackers = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, (line, file) in variants.items():
            (settings := Path(scratch, "settings.toml")).write_text(f"[tracker]\n{line}")
            bundle = export_model(
                "edgetrack", Path(scratch, "bundle"), weights=file, settings=settings, force=True
            )
            trackers[name] = load_model(bundle, "onnxruntime")
    rows = compare_trackers(trackers, data)
    print(describe_machine())
    print_table(HEADER, rows)


if __name__ == "__main__":
    typer.run(main)
