"""Reading the manifests of earlier format versions. The files on disk are never changed."""

from typing import Any

_FORMAT_1_SCHEMES = {"onnxruntime": "asymmetric", "tensorrt": "symmetric"}


def from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the JSON `fields` of a format 1 manifest to the current format.

    Format 1 listed a file once per backend, and had one loose tolerance for all outputs.
    """
    graphs = {}
    for name, graph in fields["graphs"].items():
        variants = {variant["file"]: _convert_format_1_variant(variant) for variant in graph["variants"]}
        graphs[name] = {
            **graph,
            "variants": list(variants.values()),
            "batch_dim": None if fields["task"] == "graph" else "batch",
            "decisions": list(graph["decisions"]),
        }
    settings = fields["settings"]
    if settings["kind"] == "edgetrack":
        settings = {**settings, "verifier": False}
    return {**fields, "settings": settings, "graphs": graphs}


def _convert_format_1_variant(stored: dict[str, Any]) -> dict[str, Any]:
    variant = {key: stored[key] for key in ("file", "precision", "form", "float_layers", "error")}
    if stored["precision"] == "int8":
        variant["qdq"] = _FORMAT_1_SCHEMES[stored["backend"]]
    return variant
