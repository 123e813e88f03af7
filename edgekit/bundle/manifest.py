"""The schema of manifest.json. Released bundles must keep opening: see docs/bundles.md before changing it."""

import hashlib
import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from edgekit.bundle.migration import from_format_1
from edgekit.bundle.settings import Pixels, Settings, Task
from edgekit.records import Record

FORMAT_VERSION = 2

Precision = Literal["fp32", "fp16", "int8"]
# Symmetric int8 on each layer's inputs, or asymmetric uint8 on its inputs and outputs.
QdqScheme = Literal["symmetric", "asymmetric"]
# The form that needs edgekit's TensorRT plugins, and so runs only on TensorRT.
PLUGIN_FORM = "plugin"
FileName = Annotated[str, Meta(pattern=r"^\w[\w.-]*$")]


class Weights(Record, frozen=True):
    origin: str
    license: str
    sha256: str | None = None
    random: bool = False


class Variant(Record, frozen=True):
    """One way to run a graph, and how closely an engine built from it has to reproduce the probes."""

    file: FileName
    precision: Precision
    # Forms are the same function written differently.
    form: str
    qdq: QdqScheme | None = None
    # The layers that an INT8 variant keeps in float.
    float_layers: tuple[str, ...] = ()
    # The worst relative error in simulation, over the outputs that depend on no arg-max.
    error: float = 0.0
    # The largest relative error allowed in each output. Format 1 has none, so `build` measures them.
    tolerances: dict[str, float] = {}
    # Each probe's smallest arg-max margin, as a multiple of what this precision's noise could close.
    margins: tuple[float, ...] = ()


class Graph(Record, frozen=True):
    variants: tuple[Variant, ...]
    probes: FileName
    # Smallest, typical and largest size of each named input dimension.
    dims: dict[str, tuple[int, int, int]]
    cpu_batch: int
    # The dimension along which calls can be stacked, if there is one.
    batch_dim: str | None = None
    # The outputs that depend on an arg-max or a threshold.
    decisions: tuple[str, ...] = ()


class Measurement(Record, frozen=True):
    name: str
    value: float
    backend: str
    data: str
    # The standard error of the difference from the float model, where it is known.
    uncertainty: float | None = None


class Calibration(Record, frozen=True):
    """The parameters that reproduce a quantisation."""

    seed: int
    method: str
    max_drop: float
    # Which of each graph's layers the CPU runs in INT8, as chosen by timing.
    cpu_layers: dict[str, str] = msgspec.field(name="cpu_plans")


class Manifest(Record, frozen=True, kw_only=True):
    # The version on disk. The fields are always the current version's.
    format_version: int = FORMAT_VERSION
    model: str
    precision: Precision
    preset: str | None = None
    settings: Settings
    pixels: Pixels | None = None
    weights: Weights
    graphs: dict[str, Graph]
    measurements: tuple[Measurement, ...] = ()
    calibration: Calibration | None = None
    files: dict[FileName, str] = {}

    @property
    def task(self) -> Task:
        return self.settings.task


class NewerManifestError(ValueError):
    """The manifest is intact, but contains a field or value that this release does not know."""


def encode_manifest(manifest: Manifest) -> bytes:
    fields = {"task": manifest.task, **msgspec.to_builtins(manifest), "format_version": FORMAT_VERSION}
    return (
        json.dumps({**fields, "checksum": _compute_checksum(fields)}, indent=2, allow_nan=False).encode()
        + b"\n"
    )


def decode_manifest(fields: dict[str, Any]) -> Manifest:
    """Raise ValueError unless `fields` are as `encode_manifest` wrote them, in this release or an earlier one.

    Settings are compiled into the graphs, so an edited manifest would describe a different model.
    """
    version = fields["format_version"]
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerManifestError(
            f"it has format version {version}, and this one reads up to {FORMAT_VERSION}"
        )
    content = {name: value for name, value in fields.items() if name != "checksum"}
    if fields.get("checksum") != _compute_checksum(content):
        raise ValueError("it was changed after it was written")
    if version == 1:
        content = from_format_1(content)
    try:
        return msgspec.convert({name: value for name, value in content.items() if name != "task"}, Manifest)
    except msgspec.ValidationError as error:
        raise NewerManifestError(str(error)) from error


def _compute_checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
