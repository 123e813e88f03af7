"""Export of a user's own PyTorch module to a bundle."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import onnx
from torch import Tensor, nn

from edgekit.bundle.store import Bundle
from edgekit.export.deformable_ops import register_torchvision_symbolic
from edgekit.export.family import GraphSpec
from edgekit.export.onnx_import import export_graph
from edgekit.export.tracing import to_onnx
from edgekit.validation.float_variants import FloatPrecision


def export_module(
    module: nn.Module,
    example: Mapping[str, Tensor],
    output: str | os.PathLike[str],
    *,
    outputs: tuple[str, ...] = ("output",),
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
    settings: str | os.PathLike[str] | None = None,
    precision: FloatPrecision = "fp32",
    force: bool = False,
    log: Callable[[str], None] = lambda message: None,
) -> Bundle:
    """Export `module` to the bundle directory `output`, and return the bundle.

    `module` must be on the CPU, and may use torchvision's or edgekit's deformable layers. `example` maps the
    name of each argument of `forward`, in order, to an example tensor. `outputs` names the results. `dynamic`
    names the dynamic axes, as in {"image": {0: "batch"}}, and the TOML file `settings` gives their ranges, as
    for an ONNX file.

    `precision` is "fp32" or "fp16". `force` allows an existing bundle to be replaced. `log` is called with
    each status message.
    """
    register_torchvision_symbolic()
    spec = GraphSpec(module, tuple(example), outputs)
    feeds = {name: tensor.detach().numpy() for name, tensor in example.items()}
    training_modes = {layer: layer.training for layer in module.modules()}
    try:
        original = onnx.load_from_string(to_onnx(spec, feeds, dynamic or {}))
        return export_graph(
            original, type(module).__name__, Path(output), settings, precision, force, log, spec.run, [feeds]
        )
    finally:
        for layer, training in training_modes.items():
            layer.training = training
