from typing import Any

from edgekit.cli import options
from edgekit.cli.console import print_json, print_table


def models(json: options.Json = False) -> None:
    """List the models that export knows."""
    from edgekit.export.onnx_presets import ONNX_TRACKERS
    from edgekit.export.registry import MODELS

    rows = [
        _create_row(
            name, spec.task, spec.summary, list(spec.presets), spec.published_at, spec.starter is not None
        )
        for name, spec in MODELS.items()
    ]
    rows += [
        _create_row(name, "tracking", spec.summary, list(spec.presets), spec.published_at, starter=False)
        for name, spec in ONNX_TRACKERS.items()
    ]
    if json:
        return print_json({"models": rows})
    weights = {name: "downloaded" for name, spec in MODELS.items() if spec.download}
    weights |= {name: "included" for name, spec in MODELS.items() if spec.starter}
    print_table(
        ("Model", "Task", "What it is", "Weights", "Presets"),
        (
            (
                row["name"],
                row["task"],
                row["summary"],
                weights.get(row["name"], "yours"),
                ", ".join(row["presets"]),
            )
            for row in rows
        ),
    )


def _create_row(
    name: str, task: str, summary: str, presets: list[str], published_at: str | None, starter: bool
) -> dict[str, Any]:
    return {
        "name": name,
        "task": task,
        "summary": summary,
        "starter_weights": starter,
        "presets": presets,
        "published_at": published_at,
    }
