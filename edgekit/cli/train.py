from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from edgekit.cli import options
from edgekit.cli.console import defer_stop_signals, print_json, print_status, show_progress


class KeepChoice(str, Enum):
    best = "best"
    last = "last"


class DeviceChoice(str, Enum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


def train(
    model: Annotated[str, typer.Argument(help="A name from `edgekit models`.")],
    data: Annotated[
        list[Path],
        typer.Option(
            metavar="PATH",
            help="Labelled clips or images; for OSNet, Market-style directories. Repeat for more.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="F.safetensors", help="The weights to write.")
    ],
    val: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Data to validate on. [default: a fifth of --data]"),
    ] = None,
    replay: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="edgetrack: images or clips on which to keep the starting weights' behaviour. [default: procedural]",
        ),
    ] = None,
    weights: Annotated[
        str | None,
        typer.Option(
            help="Start from a checkpoint, `random`, or for edgetrack `imagenet`. [default: the model's own]"
        ),
    ] = None,
    preset: options.Preset = None,
    settings: options.Settings = None,
    steps: Annotated[int | None, typer.Option(help="[default: 1000; SiamFC 500]")] = None,
    batch: Annotated[
        int | None, typer.Option(help="For each process. [default: 8; MemTrack 4; OSNet 32]")
    ] = None,
    rate: Annotated[float, typer.Option(help="Multiplies the recipe's learning rates.")] = 1.0,
    seed: int = 0,
    keep: Annotated[
        KeepChoice,
        typer.Option(case_sensitive=False, help="The weights to write: the best on validation, or the last."),
    ] = KeepChoice.best,
    deformable: Annotated[
        bool, typer.Option("--deformable", help="edgetrack: a deformable layer in the head.")
    ] = False,
    search_norm: Annotated[
        bool, typer.Option("--search-norm", help="OSNet: search where each block has instance normalisation.")
    ] = False,
    guess_boxes: Annotated[
        bool,
        typer.Option("--guess-boxes", help="Take an image with no box to have one object, in its middle."),
    ] = False,
    device: Annotated[DeviceChoice, typer.Option(case_sensitive=False)] = DeviceChoice.auto,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the output, and an unfinished run with other options.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Fit a model to your own data. After Ctrl-C or a crash, the same command resumes."""
    from edgekit.export.training.pipeline import train_model

    with defer_stop_signals() as stopped, show_progress() as progress:
        trained = train_model(
            model,
            data,
            output,
            validation=val or (),
            replay=replay or (),
            weights=weights,
            preset=preset,
            settings=settings,
            steps=steps,
            batch=batch,
            rate=rate,
            seed=seed,
            keep=keep.value,
            deformable=deformable,
            search_norm=search_norm,
            guess_boxes=guess_boxes,
            device=device.value,
            force=force,
            log=print_status,
            progress=progress,
            stopped=stopped,
        )
    if trained.kept is None:
        raise typer.Exit(stopped() and 128 + stopped())
    start, kept = trained.checks[0], trained.kept
    metric = trained.metric
    improved = kept.score > start.score
    if kept.step == 0:
        print_status(
            f"Warning: training only lowered {metric}, so {output} holds the starting weights. Add data or steps."
        )
    elif not improved:
        print_status(
            "Warning: these weights validate no better than the starting ones. Keep those, or add data or steps."
        )
    if json:
        rows = {
            c.step: {"step": c.step, "loss": c.loss, metric: c.score, "held_out_loss": c.held_out_loss}
            for c in trained.checks
        }
        report = {
            "weights": str(output),
            "model": model,
            **rows[kept.step],
            "start": rows[0],
            "improved": improved,
        }
        return print_json({**report, "norms": trained.norms, "checks": list(rows.values())})
    print(f"Wrote {output}, from step {kept.step}.")
    print(
        f"Loss: {start.loss:.3f} -> {kept.loss:.3f}. Held-out {metric}: {start.score:.3f} -> {kept.score:.3f}."
    )
    if trained.norms:
        print(f"Instance normalisation, block by block: {', '.join(trained.norms)}.")
    if improved:
        print(f"Next: edgekit export {model} --weights {output} -o BUNDLE")
