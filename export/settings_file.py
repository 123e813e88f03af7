"""Parsing of a TOML settings file. ONNX export also uses it, so it may import only base dependencies."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from edgekit.bundle.settings import Settings
from edgekit.errors import EdgekitError
from edgekit.files import read_text
from edgekit.records import Record

RecordT = TypeVar("RecordT", bound=Record)


def get_table_name(settings: Settings) -> str:
    """Return the name of the TOML table that overrides `settings`."""
    return "crops" if settings.task == "reid" else "tracker"


def read_tables(path: Path, allowed: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    """Return the tables of the TOML file `path` by lower-case name. Each name must be in `allowed`."""
    remedy = f"Settings go under {' or '.join(f'[{name}]' for name in allowed)}, as name = value."
    try:
        tables = msgspec.toml.decode(read_text(path))
    except msgspec.DecodeError as error:
        raise EdgekitError(f"{path} is not valid TOML: {error}.", remedy) from error
    tables = {name.lower(): table for name, table in tables.items()}
    for name, table in tables.items():
        if name not in allowed or not isinstance(table, dict):
            raise EdgekitError(f"{path} has `{name}` at its top level.", remedy)
    return tables


def apply_overrides(base: RecordT, tables: dict[str, dict[str, Any]], table: str, path: Path) -> RecordT:
    """Return `base` with the values of `tables[table]` applied and validated. Errors name the file `path`."""
    overrides = {
        name.lower(): value.lower() if isinstance(value, str) else value
        for name, value in tables.get(table, {}).items()
    }
    try:
        return msgspec.convert({**msgspec.to_builtins(base), **overrides}, type(base))
    except msgspec.ValidationError as error:
        raise EdgekitError(
            f"{path}, under [{table}]: {error}.",
            f"The valid settings and their defaults are: {describe_record(base)}",
        ) from error


def describe_record(record: Record) -> str:
    """Return the fields of `record` as comma-separated `name = value` pairs."""
    fields = msgspec.structs.asdict(record)
    return ", ".join(f"{name} = {msgspec.json.encode(value).decode()}" for name, value in fields.items())
