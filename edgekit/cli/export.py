from enum import Enum
from typing import Annotated

import typer

from edgekit.cli import options
from edgekit.cli.console import print_json, print_status
from edgekit.errors import EdgekitError


class PrecisionChoice(str, Enum):
    fp32 = "fp32"
    fp16 = "fp16"


class TargetChoice(str, Enum):
    deepstream = "deepstream"


def export(
    model: Annotated[str, typer.Argument(help="A name from `edgekit models`, or your own .onnx file.")],
    output: options.Output,
    weights: Annotated[
        list[str] | None,
        typer.Option(
            help="A checkpoint, hf://OWNER/REPO/FILE, or `random` for profiling. Repeat it for a tracker in "
            "several ONNX files. [default: starter weights]"
        ),
    ] = None,
    preset: options.Preset = None,
    settings: options.Settings = None,
    precision: Annotated[PrecisionChoice, typer.Option(case_sensitive=False)] = PrecisionChoice.fp32,
    target: Annotated[
        TargetChoice | None,
        typer.Option("--for", case_sensitive=False, help="Also write this framework's files."),
    ] = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Turn a checkpoint or an ONNX file into a bundle, checked against the original."""
    import msgspec

    from edgekit.export.onnx_presets import ONNX_TRACKERS

    if model.lower().endswith(".onnx"):
        from edgekit.export.onnx_import import export_onnx

        if weights or preset or target:
            raise EdgekitError("An ONNX file takes no --weights, --preset or --for.", "Leave them out.")
        bundle = export_onnx(
            model, output, settings=settings, precision=precision.value, force=force, log=print_status
        )
    elif model in ONNX_TRACKERS:
        from edgekit.export.onnx_trackers import export_tracker

        if target:
            raise EdgekitError(
                f"{model} cannot be exported for DeepStream.", "--for deepstream is for the OSNet models."
            )
        bundle = export_tracker(
            model,
            weights or (),
            output,
            preset=preset,
            settings=settings,
            precision=precision.value,
            force=force,
            log=print_status,
        )
    else:
        from edgekit.export.pipeline import export_model

        if weights and len(weights) > 1:
            raise EdgekitError(f"{model} takes one checkpoint, not {len(weights)}.", "Give --weights once.")
        bundle = export_model(
            model,
            output,
            weights=weights[0] if weights else None,
            preset=preset,
            settings=settings,
            precision=precision.value,
            deepstream=target is not None,
            force=force,
            log=print_status,
        )
    manifest = bundle.manifest
    error = manifest.measurements[0].value
    if json:
        return print_json({"bundle": str(output), "export_error": error, **msgspec.to_builtins(manifest)})
    print(f"Wrote {output}: {manifest.model}, {manifest.precision}.")
    print(f"Relative error: {error:.1e} ({manifest.measurements[0].data}).")
    for measurement in manifest.measurements[1:]:
        print(f"In FP16: {measurement.value:.0%} of {measurement.data}.")
