"""Score weights files on the full validation protocol, and optionally search for the first one's best settings.

python -m edgekit.export.training.pretraining.validate MODEL SOT_VAL WEIGHTS [OTHER_WEIGHTS ...] [--tune]
"""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from edgekit.arrays import Array
from edgekit.evaluation.confidence import compute_confidence_interval
from edgekit.export.registry import find_model
from edgekit.export.settings_resolution import resolve_settings
from edgekit.export.training.pretraining.evaluator import Evaluator, open_evaluator
from edgekit.export.training.pretraining.protocol import FULL_PROTOCOL, SHORT_PROTOCOL
from edgekit.sot.families.target import TrackerSettings

_SCALE_SEARCH_SPACE = {
    "window_influence": (0.05, 0.12, 0.2, 0.3),
    "scale_step": (1.03, 1.05, 1.08),
    "scale_penalty": (0.97, 0.99, 1.0),
    "scale_rate": (0.35, 0.6),
}
# The values that are tried for each setting, by tracker kind.
SEARCH_SPACES: dict[str, dict[str, tuple[float, ...]]] = {
    "edgetrack": {
        "lost_below": (0.35, 0.45, 0.55),
        "window_pull": (0.06, 0.12, 0.2),
        "size_rate": (0.45, 0.6, 0.8),
        "memory_rate": (0.02, 0.05, 0.12),
        "velocity_rate": (0.1, 0.25, 0.5),
    },
    "siamfc": {**_SCALE_SEARCH_SPACE, "lost_below": (0.2, 0.3, 0.4)},
    "memtrack": {**_SCALE_SEARCH_SPACE, "lost_below": (0.05, 0.2, 0.4)},
    "siamrpn": {
        "window_influence": (0.1, 0.2, 0.3, 0.42),
        "penalty": (0.05, 0.15, 0.3),
        "size_rate": (0.3, 0.5, 0.75),
        "lost_below": (0.15, 0.25, 0.35),
    },
}
# A smaller gain in success AUC is taken for noise, and changes no setting.
_MIN_GAIN = 0.002


def tune_settings(evaluate: Evaluator, weights: str | None, settings: TrackerSettings) -> TrackerSettings:
    """Return the result of one pass of coordinate search over `SEARCH_SPACES`, on the short protocol."""
    best_score = evaluate(weights, settings, SHORT_PROTOCOL).mean()
    typer.echo(f"Initial settings: {best_score:.4f}")
    for name, values in SEARCH_SPACES[settings.kind].items():
        for value in [value for value in values if value != getattr(settings, name)]:
            candidate = msgspec.structs.replace(settings, **{name: value})
            score = evaluate(weights, candidate, SHORT_PROTOCOL).mean()
            typer.echo(f"{name} = {value}: {score:.4f}")
            if score > best_score + _MIN_GAIN:
                settings, best_score = candidate, score
    return settings


def format_mean(values: Array) -> str:
    interval = compute_confidence_interval(values.tolist(), bounds=(-1, 1))
    return f"{values.mean():.4f}" + (f" (95% CI {interval[0]:.4f} to {interval[1]:.4f})" if interval else "")


def validate_weights(
    model: str,
    dataset: Path,
    weights: Annotated[list[str] | None, typer.Argument(help="[default: the included weights]")] = None,
    preset: str | None = None,
    tune: bool = False,
    workers: int = 2,
) -> None:
    """Each file after the first is also compared with the first, sequence by sequence."""
    first, others = (weights[0], weights[1:]) if weights else (None, [])
    settings: Any = resolve_settings(find_model(model), first, preset, None)[1]
    with open_evaluator(model, dataset, workers) as evaluate:
        if tune:
            settings = tune_settings(evaluate, first, settings)
        typer.echo(settings)
        first_scores = evaluate(first, settings, FULL_PROTOCOL)
        typer.echo(f"{first or model}: success AUC {format_mean(first_scores)}")
        for other in others:
            scores = evaluate(other, settings, FULL_PROTOCOL)
            typer.echo(
                f"{other}: success AUC {format_mean(scores)}; difference {format_mean(scores - first_scores)}"
            )


if __name__ == "__main__":
    typer.run(validate_weights)
