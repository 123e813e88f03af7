"""`edgekit export` for a tracker that is published as ONNX files. It does not need torch."""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
import onnx
import onnx_ir as ir

from edgekit.backends.onnxrt import load_graph
from edgekit.bundle.manifest import Manifest, Weights
from edgekit.bundle.settings import Pixels
from edgekit.bundle.store import Bundle, check_destination
from edgekit.errors import EdgekitError
from edgekit.export.onnx_decoders import decode_maps
from edgekit.export.onnx_joining import GraphNames, join_graphs, split_graph
from edgekit.export.onnx_presets import ONNX_TRACKERS, OnnxTracker, Tables
from edgekit.export.probing import record_probes
from edgekit.export.settings_file import describe_record, read_tables
from edgekit.export.writing import ExportedGraph, require_float_precision, write_export
from edgekit.graphs.backbone import mark_backbone
from edgekit.graphs.editing import parse_model, read_model, serialise_model
from edgekit.graphs.pixels import insert_preprocessing
from edgekit.plugins.builder import NodeBuilder
from edgekit.records import Record
from edgekit.sot.families.imported import ImportedSettings
from edgekit.validation.float_variants import FloatPrecision

RecordT = TypeVar("RecordT", bound=Record)
_SETTINGS_REMEDY = "docs/imported.md lists the settings, with an example."


def export_tracker(
    model: str,
    weights: Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    *,
    preset: str | None = None,
    settings: str | os.PathLike[str] | None = None,
    precision: FloatPrecision = "fp32",
    force: bool = False,
    log: Callable[[str], None] = lambda message: None,
) -> Bundle:
    """Export the ONNX files `weights` to the bundle directory `output`, and return the bundle.

    `model` is "nanotrack", "vittrack" or "onnx_tracker". `preset` names one of its presets, and is inferred
    from the files by default. `settings` is a TOML file that overrides the preset. `precision` is "fp32" or
    "fp16". `force` allows an existing bundle to be replaced. `log` is called with each status message.
    """
    spec = ONNX_TRACKERS[model]
    require_float_precision(precision)
    if not weights:
        source = f" They are published at {spec.published_at}." if spec.published_at else ""
        raise EdgekitError(f"{model} needs its ONNX files.", f"Give each with its own --weights.{source}")
    check_destination(Path(output), force)
    files = [read_model(Path(path)) for path in weights]
    preset = _choose_preset(model, spec, preset, files)
    tables = {name: dict(table) for name, table in spec.presets.get(preset or "", {}).items()}
    if settings is not None:
        for name, table in read_tables(Path(settings), ("graph", "pixels", "tracker")).items():
            for key, value in table.items():
                is_case_insensitive = isinstance(value, str) and name != "graph"
                tables.setdefault(name, {})[key.lower()] = value.lower() if is_case_insensitive else value
    names, pixels, tracker_settings = _parse_tables(tables)
    log(f"ONNX files do not record the following, so it is assumed{f' (preset {preset})' if preset else ''}.")
    log(f"  [pixels] {describe_record(pixels)}")
    log(f"  [tracker] {describe_record(tracker_settings)}")

    try:
        original = _build_graphs(files, names, pixels, tracker_settings, fold=False)
        graphs = _build_graphs(files, names, pixels, tracker_settings, fold=True)
    except (ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise EdgekitError(f"The files cannot be joined into a tracker: {error}", _SETTINGS_REMEDY) from error
    probes = record_probes(
        {name: load_graph(content) for name, content in original.items()}, tracker_settings, batch=1
    )
    exported = {
        name: ExportedGraph({"standard": content}, probes[name], {"batch": (1, 1, 1)}, "batch")
        for name, content in graphs.items()
    }
    digest = hashlib.sha256(b"".join(file.SerializeToString() for file in files)).hexdigest()
    weights_record = Weights(", ".join(Path(path).name for path in weights), "as its author states", digest)
    manifest = Manifest(
        model=model,
        precision=precision,
        preset=preset,
        settings=tracker_settings,
        pixels=pixels,
        weights=weights_record,
        graphs={},
    )
    return write_export(
        Path(output), manifest, exported, "the original networks under ONNX Runtime", {}, force
    )


def _choose_preset(
    model: str, spec: OnnxTracker, requested_preset: str | None, files: Sequence[onnx.ModelProto]
) -> str | None:
    remedy = f"Choose a --preset: {', '.join(spec.presets)}." if spec.presets else "Leave out --preset."
    if requested_preset is not None:
        if requested_preset.lower() not in spec.presets:
            raise EdgekitError(f"{model} has no preset {requested_preset!r}.", remedy)
        return requested_preset.lower()
    if not spec.presets_by_channel_count:
        return next(iter(spec.presets), None)
    inputs = [value.type.tensor_type.shape.dim for file in files for value in file.graph.input]
    matching_presets = [
        spec.presets_by_channel_count.get(dims[1].dim_value) for dims in inputs if len(dims) > 1
    ]
    if not any(matching_presets):
        raise EdgekitError(
            f"None of these files is the head of a published {model}.",
            f"Give the backbone and the head, each with its own --weights. For other widths: {remedy}",
        )
    return next(filter(None, matching_presets))


def _parse_tables(tables: Tables) -> tuple[GraphNames, Pixels, ImportedSettings]:
    if missing := [name for name in ("order", "white") if name not in tables.get("pixels", {})]:
        raise EdgekitError(f"[pixels] in --settings does not state {' or '.join(missing)}.", _SETTINGS_REMEDY)
    names = _parse_table(tables, "graph", GraphNames)
    settings = _parse_table(tables, "tracker", ImportedSettings)
    if (settings.decoder == "centre_size") != (names.offset is not None):
        raise EdgekitError(
            "The decoder 'centre_size', and no other, reads an `offset` under [graph].", _SETTINGS_REMEDY
        )
    return names, _parse_table(tables, "pixels", Pixels), settings


def _parse_table(tables: Tables, name: str, record_type: type[RecordT]) -> RecordT:
    try:
        return msgspec.convert(tables.get(name, {}), record_type)
    except msgspec.ValidationError as error:
        raise EdgekitError(f"Under [{name}] in --settings: {error}.", _SETTINGS_REMEDY) from error


def _build_graphs(
    files: Sequence[onnx.ModelProto],
    names: GraphNames,
    pixels: Pixels,
    settings: ImportedSettings,
    fold: bool,
) -> dict[str, bytes]:
    model = join_graphs(files, names, (settings.template_size, settings.search_size))
    for image, name in zip(list(model.graph.inputs), ("exemplar", "search"), strict=True):
        insert_preprocessing(model.graph, image, pixels, name, fold)
    model = parse_model(serialise_model(model))
    graph = model.graph
    mark_backbone(graph)
    shape = ir.val("shape", ir.DataType.FLOAT, [1, 2]) if settings.penalty else None
    graph.inputs.extend([shape] if shape else [])
    builder = NodeBuilder("/decode")
    outputs = decode_maps(builder, dict(zip(names.outputs, graph.outputs, strict=True)), shape, settings)
    graph.extend(builder.nodes)
    graph.outputs.clear()
    for name, (tensor, sizes) in outputs.items():
        tensor.value.name = name
        tensor.value.type = ir.TensorType(ir.DataType.FLOAT)
        tensor.value.shape = ir.Shape(sizes)
        graph.outputs.append(tensor.value)
    return split_graph(serialise_model(model))
