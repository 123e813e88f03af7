"""Checking a float graph against its probes before it goes into a bundle."""

import math
from collections.abc import Mapping
from dataclasses import replace as with_fields
from typing import Literal

from msgspec.structs import replace

from edgekit.backends.onnxrt import load_graph
from edgekit.bundle.manifest import PLUGIN_FORM, Variant
from edgekit.errors import EdgekitError
from edgekit.graphs.half import with_half_backbone
from edgekit.validation.outputs import ProbeSet, validate_outputs
from edgekit.validation.tolerances import measure_tolerances

FloatPrecision = Literal["fp32", "fp16"]

_MAX_FP16_ERROR = 3e-2


def check_graph(name: str, content: bytes, variant: Variant, reference: ProbeSet) -> Variant:
    """Return `variant` with its tolerances. Raise unless the FP32 graph `content` matches `reference`."""
    variant = measure_tolerances(variant, content, reference)
    remedy = "Check that the weights and the pixel conventions belong together."
    if variant.precision == "fp32":
        # Only engines need the largest batch: a graph's own batching errors appear at batch 2.
        error_message = validate_outputs(
            load_graph(content), with_fields(reference, batch_sizes=reference.batch_sizes[:2][-1:]), variant
        ).failure
    else:
        remedy = "These weights need more range or digits than FP16 has: use --precision fp32."
        error_message = None
        if math.isinf(variant.error):
            error_message = "its outputs overflow"
        elif variant.error > _MAX_FP16_ERROR:
            error_message = f"its relative error is {variant.error:.2g} (limit {_MAX_FP16_ERROR})"
    if error_message:
        raise EdgekitError(
            f"The {variant.precision} `{name}` graph does not match the original: {error_message}. "
            "Nothing was written.",
            remedy,
        )
    return variant


def create_float_variants(
    name: str, forms: Mapping[str, bytes], precision: FloatPrecision, reference: ProbeSet
) -> tuple[list[Variant], dict[str, bytes]]:
    """Return the variants of one graph at one precision, and their files, from its FP32 graph in each form."""
    variants: list[Variant] = []
    files = {}
    for form, content in forms.items():
        file = f"{name}.{form}.{precision}.onnx" if len(forms) > 1 else f"{name}.{precision}.onnx"
        if form == PLUGIN_FORM:
            # Only TensorRT can run a plugin, so `build` checks it with the tolerances of the first form.
            variants.append(replace(variants[0], file=file, form=form))
        else:
            variants.append(check_graph(name, content, Variant(file, precision, form), reference))
        files[file] = with_half_backbone(content) if precision == "fp16" else content
    return variants, files
