"""Which variants of a graph TensorRT is given, and in which order."""

from edgekit.backends.specs import TENSORRT
from edgekit.backends.trt.builder import TensorRTBuilder
from edgekit.bundle.manifest import PLUGIN_FORM, Variant
from edgekit.bundle.store import Bundle


def can_build_plugins(builder: TensorRTBuilder) -> bool:
    return builder.supports_plugins


def get_buildable_tiers(bundle: Bundle, graph_name: str, builder: TensorRTBuilder) -> list[list[Variant]]:
    """Return the tiers of variants that `builder` supports, and register the plugins if a variant needs them."""
    if bundle.manifest.precision == "int8" and not builder.supports_int8:
        bundle = bundle.with_precision("fp16")
    tiers = TENSORRT.get_fallback_order(bundle, graph_name)
    if any(variant.form == PLUGIN_FORM for variant in tiers[0]):
        if not can_build_plugins(builder):
            return [[variant for variant in tier if variant.form != PLUGIN_FORM] for tier in tiers]
        builder.register_plugins()
    return tiers


def get_scale_options(bundle: Bundle, graph_name: str, variant: Variant) -> tuple[bool, ...]:
    """Return the values of `half_scales` to try for `variant`, with the faster first.

    FP16 scales keep the layers around the INT8 ones in FP16. The stored graph has FP32 scales.
    """
    has_fp16 = any(other.precision == "fp16" for other in bundle.manifest.graphs[graph_name].variants)
    return (True, False) if variant.qdq and has_fp16 else (False,)


def read_engine_source(bundle: Bundle, graph_name: str, variant: Variant, half_scales: bool = True) -> bytes:
    """Return the ONNX graph to build for `variant`. `half_scales` applies where `get_scale_options` allows it."""
    stored = bundle.read(variant.file)
    if half_scales and True in get_scale_options(bundle, graph_name, variant):
        from edgekit.graphs.half import with_half_scales

        return with_half_scales(stored)
    return stored
