"""`edgekit export` for a user's own ONNX file. It needs no torch."""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgekit import plugins
from edgekit.arrays import Feeds
from edgekit.backends.functions import GraphFunction
from edgekit.backends.onnxrt import load_graph
from edgekit.bundle.manifest import PLUGIN_FORM, Manifest, Variant, Weights
from edgekit.bundle.probes import Probe, split_batches
from edgekit.bundle.settings import GraphSettings, Pixels
from edgekit.bundle.store import Bundle, check_destination
from edgekit.errors import EdgekitError
from edgekit.export.onnx_import_settings import read_graph_settings
from edgekit.export.settings_file import describe_record
from edgekit.export.writing import ExportedGraph, require_float_precision, write_export
from edgekit.graphs.analysis import infer_graph_shapes
from edgekit.graphs.backbone import mark_backbone
from edgekit.graphs.editing import (
    find_reachable_nodes,
    get_input_specs,
    parse_model,
    read_model,
    serialise_model,
)
from edgekit.graphs.opset import lower_opset, raise_opset, require_float32
from edgekit.graphs.pixels import insert_preprocessing, preprocess_frames
from edgekit.media.generated import generate_feeds
from edgekit.plugins.nodes import DOMAIN
from edgekit.validation.float_variants import FloatPrecision
from edgekit.validation.outputs import ProbeSet, validate_outputs
from edgekit.validation.synthetic_inputs import synthesize_feeds
from edgekit.validation.tolerances import measure_tolerances

_STANDARD_FORM = "standard"
_DATA_DEPENDENT_OPS = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


def export_onnx(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    settings: str | os.PathLike[str] | None = None,
    precision: FloatPrecision = "fp32",
    force: bool = False,
    log: Callable[[str], None] = lambda message: None,
) -> Bundle:
    """Write a bundle of an ONNX file, which may hold deformable nodes of ONNX, mmcv or mmdeploy."""
    path = Path(model)
    return export_graph(read_model(path), path.name, Path(output), settings, precision, force, log)


def export_graph(
    original: onnx.ModelProto,
    name: str,
    output: Path,
    settings_file: str | os.PathLike[str] | None,
    precision: FloatPrecision,
    force: bool,
    log_message: Callable[[str], None],
    reference: GraphFunction | None = None,
    examples: Sequence[Feeds] = (),
) -> Bundle:
    """Write a bundle of `original`. `reference` runs the source model, and `examples` are real inputs of it."""
    require_float_precision(precision)
    check_destination(output, force)
    content = original.SerializeToString()
    settings, pixels = read_graph_settings(
        get_input_specs(content), None if settings_file is None else Path(settings_file)
    )
    if pixels:
        log_message(
            f"`{settings.image}` takes BGR uint8 frames, [N, height, width, 3]. "
            f"Inside the graph: {describe_record(pixels)}"
        )
    else:
        log_message(
            "The inputs stay as they are. To feed frames, and to calibrate on video, state [pixels] in --settings."
        )
    forms = _convert_to_forms(content, settings, pixels)
    _check_data_dependent_sizes(forms[_STANDARD_FORM], settings, log_message)

    reference_name = "PyTorch" if reference else "the original under ONNX Runtime"
    reference = reference or _try_load_graph(content)
    inputs = _create_probe_inputs(settings, examples)
    try:
        if reference is None:
            log_message("ONNX Runtime cannot run the original, so the conversion is not compared with it.")
            reference_name = "the converted FP32 graph"
            converted = load_graph(forms[_STANDARD_FORM])
            probes = [Probe(feeds, converted(feeds)) for feeds in inputs]
        else:
            probes = [Probe(feeds, reference(_normalise_feeds(feeds, settings, pixels))) for feeds in inputs]
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise EdgekitError(
            f"{name} does not run on inputs of the typical shapes: {error}", "Check the sizes under [shapes]."
        ) from error
    weights = Weights(name, "as its author states", hashlib.sha256(content).hexdigest())
    manifest = Manifest(
        model=name, precision=precision, settings=settings, pixels=pixels, weights=weights, graphs={}
    )
    exported = ExportedGraph(
        forms, probes, settings.dims, _find_batch_dim(forms[_STANDARD_FORM], settings, probes)
    )
    return write_export(output, manifest, {"main": exported}, reference_name, {}, force)


def _create_probe_inputs(settings: GraphSettings, examples: Sequence[Feeds]) -> list[Feeds]:
    """Return two generated inputs. They resemble `examples`, whose images must not be stored in the bundle."""
    example = synthesize_feeds(examples, seed=0) if examples else {}
    inputs: list[Feeds] = [example] if example and not settings.image else []
    for seed in range(2 - len(inputs)):
        feeds = generate_feeds(settings, seed)
        # Uniform noise is not valid as boxes or indices, so those come from an example of the same shape.
        feeds |= {
            name: array
            for name, array in example.items()
            if array.ndim != 4 and array.shape == feeds[name].shape
        }
        inputs.append(feeds)
    return inputs


def _find_batch_dim(content: bytes, settings: GraphSettings, probes: Sequence[Probe]) -> str | None:
    """Return the named first dimension of every input, if the graph treats its rows independently."""
    name, *others = {spec.shape[0] if spec.shape else 1 for spec in settings.inputs.values()}
    if others or not isinstance(name, str) or not settings.dims[name][0] == 1 < settings.dims[name][2]:
        return None
    if any(name in spec.shape[1:] for spec in settings.inputs.values()):
        return None
    if any(array.shape[:1] != (settings.dims[name][1],) for array in probes[0].outputs.values()):
        return None
    reference = ProbeSet(split_batches(probes), batch_sizes=(1, 2), may_detect=True)
    try:
        variant = measure_tolerances(Variant("", "fp32", _STANDARD_FORM), content, reference)
        return None if validate_outputs(load_graph(content), reference, variant).failure else name
    except Exception:  # ONNX Runtime's exceptions share no base class.
        return None


def _convert_to_forms(content: bytes, settings: GraphSettings, pixels: Pixels | None) -> dict[str, bytes]:
    forms = {}
    for form, convert_deformable in (
        (_STANDARD_FORM, plugins.lower_deformable),
        (PLUGIN_FORM, plugins.route_to_plugins),
    ):
        model = ir.from_proto(onnx.load_from_string(content))
        try:
            passes.InlinePass()(model)
            plugins.normalize_deformable(model)
            model = raise_opset(model)
            passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
            lower_opset(model, (DOMAIN,))
            require_float32(model.graph)
            deformable_count = convert_deformable(model)
            if settings.image and pixels:
                image = next(value for value in model.graph.inputs if value.name == settings.image)
                insert_preprocessing(model.graph, image, pixels, settings.image)
            passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
            passes.IdentityEliminationPass()(model)
            model = parse_model(serialise_model(model))
        except (ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise EdgekitError(
                f"The graph cannot be converted: {error}", "Correct that node and export again."
            ) from error
        mark_backbone(model.graph)
        forms[form] = serialise_model(model)
        if not deformable_count:
            break
    return forms


def _check_data_dependent_sizes(content: bytes, settings: GraphSettings, log: Callable[[str], None]) -> None:
    shapes = {name: settings.get_typical_shape(name) for name in settings.inputs}
    graph = infer_graph_shapes(onnx.load_from_string(content), shapes)
    nodes = [node for node in graph if node.op_type in _DATA_DEPENDENT_OPS]
    if not nodes:
        return
    cause = f"{nodes[0].op_type} gives a tensor whose size depends on the data"
    remedy = "Export the network without non-maximum suppression (in Ultralytics, nms=False); edgekit applies its own."
    descendants = find_reachable_nodes(nodes, ir.Node.successors)
    for output in graph.outputs:
        if output.producer() in descendants and not (output.shape is not None and output.shape.is_static()):
            raise EdgekitError(
                f"{cause}, and so does the output `{output.name}`. An engine needs fixed sizes.", remedy
            )
    log(f"Warning: {cause}. TensorRT may refuse that, and cannot replay it as a CUDA graph. {remedy}")


def _normalise_feeds(feeds: Feeds, settings: GraphSettings, pixels: Pixels | None) -> Feeds:
    if not (settings.image and pixels):
        return feeds
    return {**feeds, settings.image: preprocess_frames(feeds[settings.image], pixels)}


def _try_load_graph(content: bytes) -> GraphFunction | None:
    try:
        return load_graph(content)
    except Exception:  # mmcv's nodes, most often.
        return None
