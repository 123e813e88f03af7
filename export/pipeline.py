"""`edgekit export` for a registry model: load, rewrite, trace, compare with PyTorch, write."""

import os
from collections.abc import Callable
from pathlib import Path

from edgekit.bundle.manifest import Manifest
from edgekit.bundle.settings import ReidSettings
from edgekit.bundle.store import Bundle, check_destination
from edgekit.errors import EdgekitError
from edgekit.export.deepstream import create_deepstream_files
from edgekit.export.family import REFERENCE
from edgekit.export.networks import load_network
from edgekit.export.probing import record_probes
from edgekit.export.registry import find_model
from edgekit.export.settings_file import describe_record, get_table_name
from edgekit.export.settings_resolution import TRAINED, resolve_settings
from edgekit.export.tracing import trace_graph
from edgekit.export.writing import ExportedGraph, require_float_precision, write_export
from edgekit.validation.float_variants import FloatPrecision


def export_model(
    model: str,
    output: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    settings: str | os.PathLike[str] | None = None,
    precision: FloatPrecision = "fp32",
    deepstream: bool = False,
    force: bool = False,
    log: Callable[[str], None] = lambda message: None,
) -> Bundle:
    """Export the registry model named `model` to the bundle directory `output`, and return the bundle.

    `weights` is a checkpoint path, hf://OWNER/REPO/FILE or "random"; None selects the model's default
    weights. `preset` names one of the model's presets, and `settings` is a TOML file that overrides it.
    `precision` is "fp32" or "fp16". `deepstream` adds the DeepStream files of a re-ID model. `force` allows
    an existing bundle to be replaced. `log` is called with each status message, including the assumed
    settings.
    """
    spec = find_model(model)
    require_float_precision(precision)
    if deepstream and spec.task != "reid":
        raise EdgekitError(
            f"{model} cannot be exported for DeepStream.", "--for deepstream is for the OSNet models."
        )
    location = None if weights is None else os.fspath(weights)
    preset, model_settings, pixels = resolve_settings(spec, location, preset, settings)
    check_destination(Path(output), force)
    loaded = load_network(model, location)
    model_settings = loaded.network.adapt_settings(model_settings)
    log(f"Weights: {loaded.weights.origin}")
    if loaded.unused_keys:
        log(f"Not used ({len(loaded.unused_keys)}): {', '.join(loaded.unused_keys[:8])}")
    settings_origin = (
        "The weights were trained with the following"
        if preset == TRAINED
        else "Weights do not record the following, so it is assumed"
    )
    log(f"{settings_origin}. Change it with --preset or --settings.")
    log(f"  [pixels] {describe_record(pixels)}")
    log(f"  [{get_table_name(model_settings)}] (preset {preset}) {describe_record(model_settings)}")

    network = loaded.network
    reference_graphs = network.create_graphs(model_settings, pixels, REFERENCE)
    probes = record_probes({name: graph.run for name, graph in reference_graphs.items()}, model_settings)
    graphs_by_form = {form: network.create_graphs(model_settings, pixels, form) for form in network.FORMS}
    default_graphs = next(iter(graphs_by_form.values()))
    exported = {}
    for name, graph in default_graphs.items():
        forms = {
            form: trace_graph(graphs_by_form[form][name], probes[name][0].inputs) for form in graphs_by_form
        }
        exported[name] = ExportedGraph(
            forms, probes[name], {"batch": graph.gpu_batches}, "batch", graph.cpu_batch
        )
    extra_files = {}
    if deepstream and isinstance(model_settings, ReidSettings):
        extra_files = create_deepstream_files(
            default_graphs["embed"], probes["embed"], model_settings, half=precision == "fp16"
        )
    manifest = Manifest(
        model=model,
        precision=precision,
        preset=preset,
        settings=model_settings,
        pixels=pixels,
        weights=loaded.weights,
        graphs={},
    )
    return write_export(Path(output), manifest, exported, "PyTorch", extra_files, force)
