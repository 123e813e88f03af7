"""Export and quantize the bundles that a benchmark times."""

from pathlib import Path
from typing import Any

from edgekit.backends.trt.builder import load_builder
from edgekit.calib.pipeline import quantize
from edgekit.export.pipeline import export_model


def create_bundles(
    model: str, stem: Path, backend: str, quantize_options: dict[str, Any], **export_options: Any
) -> dict[str, Path]:
    """Return bundle paths by precision: the float precision of `backend`, then INT8 if it supports that.

    Each path is `stem` with the precision as a suffix. An existing bundle is reused.
    """
    float_precision = "fp16" if backend == "tensorrt" else "fp32"
    float_path, int8_path = (
        stem.with_name(f"{stem.name}.{precision}") for precision in (float_precision, "int8")
    )
    if not float_path.exists():
        export_model(model, float_path, precision=float_precision, **export_options)
    if backend == "tensorrt" and not load_builder().supports_int8:
        return {float_precision: float_path}
    if not int8_path.exists():
        quantize(float_path, output=int8_path, **quantize_options)
    return {float_precision: float_path, "int8": int8_path}
