from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from edgekit.cli import options
from edgekit.cli.console import print_json, print_table
from edgekit.errors import EdgekitError

if TYPE_CHECKING:
    import onnx


def inspect(
    path: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle, or any ONNX file.")],
    size: Annotated[
        int | None,
        typer.Option(
            min=1, max=8192, help="For an ONNX file: the template's side. [default: the file's, or 127]"
        ),
    ] = None,
    json: options.Json = False,
) -> None:
    """Show what a bundle holds, what it costs, and its backbone's stride, receptive field and padding."""
    import msgspec
    import onnx

    from edgekit.backends.specs import BACKENDS
    from edgekit.bundle.store import open_bundle
    from edgekit.graphs.editing import read_model

    if path.is_file():
        report: dict[str, Any] = {"graphs": {path.name: _analyse_graph(read_model(path), {}, size)}}
    elif size:
        raise EdgekitError("A bundle's sizes are fixed.", "Leave out --size, or name an ONNX file.")
    else:
        bundle = open_bundle(path)
        report = {"task": bundle.manifest.task, **msgspec.to_builtins(bundle.manifest)}
        for name, graph in bundle.manifest.graphs.items():
            fp32_variant = next(variant for variant in graph.variants if variant.precision == "fp32")
            dims = {dim: sizes[0 if dim == "batch" else 1] for dim, sizes in graph.dims.items()}
            report["graphs"][name] |= _analyse_graph(
                onnx.load_from_string(bundle.read(fp32_variant.file)), dims, None
            )
            files_by_backend = {
                spec.name: [variant.file for variant in spec.get_supported_variants(graph)]
                for spec in BACKENDS.values()
            }
            for variant in report["graphs"][name]["variants"]:
                variant["megabytes"] = len(bundle.read(variant["file"])) / 1e6
                backend_names = (
                    spec.name for spec in BACKENDS.values() if variant["file"] in files_by_backend[spec.name]
                )
                variant["backend"] = ", ".join(backend_names)
    if json:
        print_json(report)
    else:
        _print_report(report)


def _analyse_graph(model: "onnx.ModelProto", dims: dict[str, int], size: int | None) -> dict[str, Any]:
    from collections import Counter
    from dataclasses import asdict

    from edgekit.graphs import analysis
    from edgekit.graphs.editing import get_input_specs

    inputs = get_input_specs(model.SerializeToString())
    shapes = {}
    for name, spec in inputs.items():
        defaults = [127 if axis > 1 else 1 for axis in range(len(spec.shape))]
        shape = [
            dim if isinstance(dim, int) else dims.get(dim, default)
            for dim, default in zip(spec.shape, defaults, strict=True)
        ]
        shapes[name] = [*shape[:2], size, size] if size and len(shape) == 4 else shape
    graph = analysis.infer_graph_shapes(model, shapes)
    geometry = analysis.compute_backbone_geometry(graph)
    return {
        "inputs": {name: f"{spec.dtype} {shapes[name]}" for name, spec in inputs.items()},
        "outputs": [value.name for value in graph.outputs],
        "parameters": analysis.count_parameters(graph),
        "multiply_adds": analysis.count_multiply_adds(graph),
        "operators": dict(Counter(node.op_type for node in graph).most_common()),
        "backbone": geometry and asdict(geometry),
    }


def _print_report(report: dict[str, Any]) -> None:
    def format_fields(fields: dict[str, Any]) -> str:
        return ", ".join(f"{name} = {value}" for name, value in fields.items())

    if "model" in report:
        print(
            f"{report['model']}: {report['task']}, {report['precision']}, format {report['format_version']}"
        )
        for name in filter(report.get, ("weights", "settings", "pixels", "calibration")):
            print(f"{name.capitalize()}: {format_fields(report[name])}")
        print_table(
            ("Measured", "Value", "Backend", "Data", "Uncertainty"),
            (list(row.values()) for row in report["measurements"]),
        )
    for name, graph in report["graphs"].items():
        print(
            f"\n{name}: {graph['parameters']:,} parameters, {graph['multiply_adds'] / 1e9:.3f} G multiply-adds"
        )
        print(
            f"In: {format_fields(graph['inputs'])}\nOut: {', '.join(graph['outputs'])}\n"
            f"Operators: {format_fields(graph['operators'])}"
        )
        if "variants" in graph:
            columns = ("backend", "precision", "form", "error", "megabytes", "file")
            print_table(
                [column.capitalize() for column in columns],
                ([row[column] for column in columns] for row in graph["variants"]),
            )
        if backbone := graph["backbone"]:
            input_size, output_size, stride, receptive_field = (
                "x".join(map(str, backbone[key]))
                for key in ("input_size", "output_size", "stride", "receptive_field")
            )
            height_fraction = backbone["receptive_field"][0] / backbone["input_size"][0]
            print(
                f"Backbone: {input_size} to {output_size} cells, stride {stride}, receptive field {receptive_field} "
                f"({height_fraction:.0%} of the input's height)"
            )
            if not backbone["padded_cells"]:
                print("Padding reaches 0 cells")
            else:
                print(f"Padding reaches {backbone['padded_cells']} cells (#):")
                print("\n".join(row[:100] for row in backbone["padding_map"][:40]))
