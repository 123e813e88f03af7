from typing import TYPE_CHECKING, Annotated, Any

import typer

from edgekit.cli import options
from edgekit.cli.console import print_json, print_table

if TYPE_CHECKING:
    from edgekit.validation.building import VariantReport
    from edgekit.validation.crop_kernel import CropRouteResult


def build(
    bundle: options.BundleArgument,
    backend: Annotated[
        options.BackendChoice,
        typer.Option(case_sensitive=False, help="onnxruntime checks the CPU's graphs; auto is TensorRT."),
    ] = options.BackendChoice.auto,
    force: Annotated[bool, typer.Option("--force", help="Build again even if engines are cached.")] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Only see that the graphs build. TensorRT for RTX needs no GPU for it."
        ),
    ] = False,
    json: options.Json = False,
) -> None:
    """Build TensorRT engines for this machine, check them, and keep the fastest."""
    from edgekit.validation import building

    report = building.build(bundle, backend.value, force=force, dry_run=dry_run)
    engine_rows = [_format_engine_row(engine) for engine in report.engines]
    crop_rows = [_format_crop_row(crop) for crop in report.crops]
    if json:
        return print_json(
            {
                "checked": not dry_run,
                "backend": report.backend,
                "engines": engine_rows,
                "crops": crop_rows,
                "crop_fault": report.crop_fault,
            }
        )
    print(f"Backend: {report.backend}")
    for rows in filter(None, (engine_rows, crop_rows)):
        header = [name.replace("_", " ").capitalize() for name in rows[0]]
        print_table(header, (list(row.values()) for row in rows))


def _format_engine_row(engine: "VariantReport") -> dict[str, Any]:
    row = {"graph": engine.graph, "precision": engine.precision, "form": engine.form}
    if engine.status == "unchecked":
        return {**row, "bytes": engine.engine_bytes}
    return {**row, "probe_error": engine.probe_error, "ms": engine.milliseconds, "status": engine.status}


def _format_crop_row(crop: "CropRouteResult") -> dict[str, Any]:
    latencies = {f"{route}_ms": milliseconds for route, milliseconds in crop.milliseconds.items()}
    return {"crop": crop.kind, "grey_error": crop.error, **latencies, "route": crop.route}
