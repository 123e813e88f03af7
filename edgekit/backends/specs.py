"""One `BackendSpec` for each backend: the bundle variants that it supports, and their order of preference."""

from collections.abc import Mapping
from dataclasses import dataclass

from edgekit.bundle.manifest import Graph, Precision, QdqScheme, Variant
from edgekit.bundle.store import Bundle

_ASCENDING_PRECISIONS: tuple[Precision, ...] = ("int8", "fp16", "fp32")


@dataclass(frozen=True)
class BackendSpec:
    name: str
    precisions: tuple[Precision, ...]
    qdq: QdqScheme
    on_gpu: bool
    # Whether `build` times the graph forms against each other, and INT8 against float, on the device. If False, the
    # backend uses the first form, which has the fewest operations, and `quantize` times its INT8 graph.
    tunes_on_device: bool

    def get_supported_variants(self, graph: Graph) -> list[Variant]:
        """Return the variants of `graph` whose precision, Q/DQ scheme and form this backend supports."""
        first_form = graph.variants[0].form
        return [
            variant
            for variant in graph.variants
            if variant.precision in self.precisions
            and variant.qdq in (None, self.qdq)
            and (self.tunes_on_device or variant.form == first_form)
        ]

    def get_fallback_order(self, bundle: Bundle, graph: str) -> list[list[Variant]]:
        """Return the supported variants of `graph` in tiers, from the precision of `bundle` up to FP32.

        A tier is used only if every variant in the earlier tiers fails.
        """
        variants = self.get_supported_variants(bundle.manifest.graphs[graph])
        allowed = _ASCENDING_PRECISIONS[_ASCENDING_PRECISIONS.index(bundle.manifest.precision) :]
        tiers = [tier for precision in allowed if (tier := [v for v in variants if v.precision == precision])]
        if self.tunes_on_device and tiers[0][0].precision == "int8" and not bundle.pinned:
            # INT8 is not always faster, so the next precision is timed in the same tier.
            return [tiers[0] + tiers[1], *tiers[2:]]
        return tiers

    def get_candidates(self, bundle: Bundle, graph: str) -> list[Variant]:
        """Return the first tier of `get_fallback_order(bundle, graph)`."""
        return self.get_fallback_order(bundle, graph)[0]


def describe_variants(variants: Mapping[str, Variant]) -> str:
    """Format `variants`, keyed by graph name, as text such as "init fp32, step int8"."""
    return ", ".join(f"{graph} {variant.precision}" for graph, variant in variants.items())


ONNX_RUNTIME = BackendSpec("onnxruntime", ("int8", "fp32"), "asymmetric", on_gpu=False, tunes_on_device=False)
TENSORRT = BackendSpec("tensorrt", ("int8", "fp16", "fp32"), "symmetric", on_gpu=True, tunes_on_device=True)
BACKENDS = {spec.name: spec for spec in (ONNX_RUNTIME, TENSORRT)}
