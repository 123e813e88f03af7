"""`edgekit train`: choose the start and the recipe, run it, write the weights."""

import hashlib
import os
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from edgekit.errors import EdgekitError
from edgekit.export.registry import find_model
from edgekit.export.settings_resolution import create_settings_metadata
from edgekit.export.training.distributed import process_group
from edgekit.export.training.loop import Schedule, Trainer
from edgekit.export.training.recipe import Job, Recipe
from edgekit.export.training.snapshots import Evaluation, convert_weights, serialise_tensors
from edgekit.export.training.starts import IMAGENET, StartOptions
from edgekit.files import require_writable, write_atomically
from edgekit.progress import Progress, ignore_progress

Location = str | os.PathLike[str]

_EVALUATIONS, _MIN_STEPS_BETWEEN_EVALUATIONS = 5, 100


@dataclass(frozen=True)
class Trained:
    """`checks` start with the evaluation at step 0. `kept` is None unless this process wrote the weights.

    `norms` states where each block of a searched OSNet has instance normalisation.
    """

    metric: str
    checks: list[Evaluation]
    kept: Evaluation | None = None
    norms: list[str] | None = None


def train_model(
    model: str,
    data: Location | Sequence[Location],
    output: Location,
    *,
    validation: Location | Sequence[Location] = (),
    replay: Location | Sequence[Location] = (),
    weights: Location | None = None,
    preset: str | None = None,
    settings: Location | None = None,
    steps: int | None = None,
    batch: int | None = None,
    rate: float = 1.0,
    seed: int = 0,
    keep: Literal["best", "last"] = "best",
    deformable: bool = False,
    search_norm: bool = False,
    guess_boxes: bool = False,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    force: bool = False,
    log: Callable[[str], None] = lambda message: None,
    progress: Progress = ignore_progress,
    stopped: Callable[[], Any] = lambda: False,
) -> Trained:
    """Fit a registry model. Once `stopped()` is true, it saves a snapshot and returns. See docs/train.md."""
    spec = find_model(model)
    target = Path(output)
    recipe_type: type[Recipe] = pkgutil.resolve_name(spec.recipe)
    steps = recipe_type.default_steps if steps is None else steps
    batch = recipe_type.default_batch if batch is None else batch
    if not (steps > 0 and batch > 1 and rate > 0 and seed >= 0):
        raise EdgekitError(
            "Training requires --steps >= 1, --batch >= 2, --rate > 0 and --seed >= 0.",
            "Change --steps, --batch, --rate or --seed.",
        )
    for option, given, users in (
        ("--search-norm", search_norm, "the OSNet models"),
        ("--deformable", deformable, "edgetrack"),
        ("--replay", bool(replay), "edgetrack"),
        (f"--weights {IMAGENET}", weights == IMAGENET, "edgetrack"),
    ):
        if given and option not in recipe_type.extra_options:
            raise EdgekitError(f"{option} is for {users}, not {model}.", "Leave it out.")
    _check_destination(target, force)
    location = None if weights is None else os.fspath(weights)
    start = recipe_type.start(StartOptions(model, location, preset, settings, seed, deformable))
    interval = max(steps // _EVALUATIONS, _MIN_STEPS_BETWEEN_EVALUATIONS)
    schedule = Schedule(steps, rate, interval, keep == "last")
    snapshot = target.with_name(target.name + ".resume")

    with process_group(device) as group:
        if not group.is_main:
            log, progress = lambda message: None, ignore_progress
        job = Job(
            start.network.to(group.device),
            start.untrained,
            start.settings,
            start.pixels,
            _to_paths(data),
            _to_paths(validation),
            batch,
            seed,
            group.rank,
            group.device,
            search_norm,
            guess_boxes,
            _to_paths(replay),
        )
        recipe = recipe_type(job)
        log(f"{recipe.summary}.")
        log(f"Starting from {start.origin}, on {group.size} x {group.device.type}.")
        names = b" ".join(os.fsencode(path.name) for path in recipe.files)
        options = {
            **asdict(schedule),
            "model": model,
            "weights": start.sha256 or start.origin,
            "settings": _compute_digest(msgspec.json.encode([start.settings, start.pixels])),
            "data": f"{len(recipe.files)} images ({_compute_digest(names)})",
            "validation": [path.name for path in job.validation],
            "replay": [path.name for path in job.replay],
            "batch": batch,
            "seed": seed,
            "processes": group.size,
            "deformable": deformable,
            "search_norm": search_norm,
            "guess_boxes": guess_boxes,
        }
        trainer = Trainer(recipe, schedule, group, snapshot, options)
        if trainer.resume(force):
            log(f"Resuming at step {trainer.state.step} of {steps}.")
        else:
            recipe.prepare()
        finished = trainer.fit(log, progress, stopped)
    if not finished:
        log(f"Stopped after step {trainer.state.step}. Run the same command to resume.")
    if not (finished and group.is_main):
        return Trained(recipe.metric, trainer.state.checks)
    tensors = convert_weights(trainer.best, recipe.stored_as)
    write_atomically(
        target, serialise_tensors(tensors, create_settings_metadata(spec, start.settings, start.pixels))
    )
    snapshot.unlink()
    norms = start.network.infer_arguments(tensors)["searched"] if search_norm else None
    return Trained(recipe.metric, trainer.state.checks, trainer.selected, norms)


def _to_paths(locations: Location | Sequence[Location]) -> tuple[Path, ...]:
    return (Path(locations),) if isinstance(locations, str | os.PathLike) else tuple(map(Path, locations))


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def _check_destination(path: Path, force: bool) -> None:
    if path.suffix.lower() != ".safetensors" or path.is_dir():
        raise EdgekitError(
            f"-o {path} does not name a weights file.", "Give a file that ends in .safetensors."
        )
    if path.exists() and not force:
        raise EdgekitError(f"{path} already exists.", "Give -o a new path, or add --force.")
    require_writable(path)
