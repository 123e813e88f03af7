"""The weights that a run starts from."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from edgekit.bundle.settings import Pixels, Settings
from edgekit.export.networks import create_network, load_network
from edgekit.export.registry import RANDOM, find_model
from edgekit.export.settings_resolution import resolve_settings

IMAGENET = "imagenet"

Untrained = Literal["head", "all"] | None


@dataclass(frozen=True)
class StartOptions:
    """The options of `edgekit train` that decide the starting network."""

    model: str
    weights: str | None = None
    preset: str | None = None
    settings: str | os.PathLike[str] | None = None
    seed: int = 0
    deformable: bool = False


@dataclass(frozen=True)
class Start:
    """`untrained` says which weights are random. `sha256` is of the checkpoint, if they all come from one."""

    network: Any
    settings: Settings
    pixels: Pixels
    untrained: Untrained
    origin: str
    sha256: str | None = None


def create_default_start(options: StartOptions) -> Start:
    """The given weights, or else the model's own, or else random ones."""
    spec = find_model(options.model)
    _, settings, pixels = resolve_settings(spec, options.weights, options.preset, options.settings)
    if options.weights == RANDOM or not (options.weights or spec.starter or spec.download):
        return Start(create_network(spec, {}, options.seed), settings, pixels, "all", "random weights")
    loaded = load_network(options.model, options.weights)
    settings = loaded.network.adapt_settings(settings)
    return Start(loaded.network, settings, pixels, None, loaded.weights.origin, loaded.weights.sha256)
