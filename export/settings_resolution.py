"""Resolution of export settings: a preset or the weights file's metadata, overridden by a TOML file."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from edgekit.bundle.settings import Pixels, Settings
from edgekit.errors import EdgekitError
from edgekit.export.checkpoints import resolve_checkpoint
from edgekit.export.registry import RANDOM, ModelSpec
from edgekit.export.settings_file import apply_overrides, describe_record, get_table_name, read_tables

# The name of the preset that `edgekit train` records in the metadata of a weights file.
TRAINED = "trained"
_METADATA_KEY = "edgekit"


def resolve_settings(
    spec: ModelSpec, weights: str | None, preset: str | None, overrides: str | os.PathLike[str] | None
) -> tuple[str, Settings, Pixels]:
    """Return the preset name, settings and pixel format with which to export the model `spec`.

    `weights` is the checkpoint's location, or None for the default weights. If `preset` is None, the settings
    recorded in the weights take precedence over the model's default. `overrides` is an optional TOML file.
    """
    default_preset = spec.starter.preset if spec.starter and weights in (None, RANDOM) else "default"
    is_safetensors = weights and weights.lower().endswith(".safetensors")
    if is_safetensors and (record := _read_recorded_settings(spec, resolve_checkpoint(str(weights)))):
        spec = replace(spec, presets={**spec.presets, TRAINED: record[0]}, pixels=record[1])
        default_preset = TRAINED
    preset = (preset or default_preset).lower()
    settings, pixels = resolve_preset(spec, preset, None if overrides is None else Path(overrides))
    if weights is None and pixels != spec.pixels:
        raise EdgekitError(
            f"The default weights support only one pixel format: {describe_record(spec.pixels)}.",
            f"Remove [pixels] from {overrides}, or pass the --weights that it describes.",
        )
    return preset, settings, pixels


def create_settings_metadata(spec: ModelSpec, settings: Settings, pixels: Pixels) -> dict[str, str]:
    """Return safetensors metadata for `settings` and `pixels`, or {} if they are the defaults of `spec`."""
    if (settings, pixels) == (spec.presets["default"], spec.pixels):
        return {}
    return {_METADATA_KEY: msgspec.json.encode([settings, pixels]).decode()}


def _read_recorded_settings(spec: ModelSpec, path: Path) -> tuple[Settings, Pixels] | None:
    # A corrupt file or another model's settings are ignored here: loading the tensors gives a clearer error.
    with suppress(SafetensorError), safe_open(path, "pt") as file:
        if text := (file.metadata() or {}).get(_METADATA_KEY):
            try:
                settings, pixels = msgspec.json.decode(text, type=tuple[Settings, Pixels])
            except msgspec.DecodeError as error:
                raise EdgekitError(
                    f"{path} records settings that this edgekit does not support: {error}.",
                    "Upgrade edgekit.",
                ) from error
            return (settings, pixels) if type(settings) is type(spec.presets["default"]) else None
    return None


def resolve_preset(spec: ModelSpec, preset: str, overrides: Path | None) -> tuple[Settings, Pixels]:
    """Return the settings and pixel format of `preset` in `spec`, with the TOML file `overrides` applied."""
    if preset not in spec.presets:
        raise EdgekitError(
            f"This model has no preset {preset!r}.", f"Choose one of: {', '.join(spec.presets)}."
        )
    base = spec.presets[preset]
    if overrides is None:
        return base, spec.pixels
    tables = read_tables(overrides, ("pixels", get_table_name(base)))
    settings = apply_overrides(base, tables, get_table_name(base), overrides)
    return settings, apply_overrides(spec.pixels, tables, "pixels", overrides)
