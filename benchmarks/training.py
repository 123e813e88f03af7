"""A step of edgetrack's training, against the same step done plainly: FP32, and every crop made and run afresh.

python -m benchmarks.training DATA
"""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import typer

from benchmarks.timing import describe_machine, measure_steps
from edgekit.cli.console import print_table
from edgekit.export.training.edgetrack import EdgeTrackRecipe
from edgekit.export.training.recipe import Job
from edgekit.export.training.starts import StartOptions


def create_step_function(data: Path, batch: int, plain: bool) -> Callable[[], None]:
    start = EdgeTrackRecipe.start(StartOptions("edgetrack"))
    directories = (data / "stills", data / "train_clips")
    job = Job(
        start.network.train(),
        None,
        start.settings,
        start.pixels,
        directories,
        (),
        batch,
        0,
        0,
        torch.device("cpu"),
        guess_boxes=True,
    )
    recipe: Any = EdgeTrackRecipe(job)
    if plain:
        recipe.create_autocast, recipe._get_clip = nullcontext, recipe._create_clip
    optimisers = recipe.create_optimisers()
    steps = itertools.count()

    def step() -> None:
        recipe.trained.zero_grad()
        recipe.compute_loss(next(steps), 0).backward()
        for optimiser in optimisers:
            optimiser.step()

    return step


def main(data: Path) -> None:
    rows = []
    for batch in (8, 32):
        ms = measure_steps(
            {name: create_step_function(data, batch, name == "plain") for name in ("plain", "edgekit")},
            seconds=6,
        )
        rows.append((batch, ms["plain"], ms["edgekit"], ms["plain"] / ms["edgekit"]))
    print(describe_machine())
    print_table(("Clips a step", "Plain ms", "edgekit ms", "x plain"), rows, digits=1)


if __name__ == "__main__":
    typer.run(main)
