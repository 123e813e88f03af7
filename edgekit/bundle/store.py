"""Reading and writing bundle directories."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from edgekit.bundle import included
from edgekit.bundle import manifest as schema
from edgekit.bundle.manifest import Manifest, Precision
from edgekit.bundle.settings import Task
from edgekit.errors import EdgekitError, create_write_error
from edgekit.files import copy_permissions, get_temporary_path, require_writable, write_durably

MANIFEST_NAME = "manifest.json"


@dataclass(frozen=True)
class Bundle:
    """A bundle's location and parsed manifest."""

    path: Path
    manifest: Manifest
    # The files by name, for a bundle that is not a directory.
    in_memory: Mapping[str, bytes] | None = None
    # Set by `with_precision`. A higher precision is then only a fallback, even where it is faster.
    pinned: bool = False

    @property
    def paths(self) -> list[Path]:
        return [self.path / name for name in (MANIFEST_NAME, *self.manifest.files)]

    def read(self, name: str) -> bytes:
        """Return the content of the file `name`, verified against its hash in the manifest."""
        if self.in_memory is not None:
            return self.in_memory[name]
        try:
            content = (self.path / name).read_bytes()
        except OSError as error:
            raise _create_damaged_error(self.path, f"{name} cannot be read ({error.strerror})") from error
        if _compute_sha256(content) != self.manifest.files.get(name):
            # Git's autocrlf rewrites the line endings of text files.
            content = content.replace(b"\r\n", b"\n")
            if _compute_sha256(content) != self.manifest.files.get(name):
                raise _create_damaged_error(self.path, f"{name} does not match its recorded hash")
        return content

    def with_precision(self, precision: Precision) -> "Bundle":
        """Return this bundle pinned to `precision`, or to the next higher precision that the backend supports."""
        return Bundle(self.path, replace(self.manifest, precision=precision), self.in_memory, pinned=True)

    def require_task(self, task: Task, purpose: str) -> "Bundle":
        """Return this bundle. Raise EdgekitError, naming `purpose`, unless it has trained weights for `task`."""
        if self.manifest.task != task:
            raise EdgekitError(
                f"{self.path} holds {self.manifest.model}, which cannot serve as {purpose}.",
                "`edgekit models` lists each model's task.",
            )
        self.require_trained()
        return self

    def require_trained(self) -> None:
        """Raise EdgekitError if the bundle has random weights."""
        if self.manifest.weights.random:
            raise EdgekitError(
                f"{self.path} has random weights, which are suitable for profiling only.",
                f"Export it with trained weights: edgekit export {self.manifest.model} [--weights FILE] -o BUNDLE",
            )


def open_bundle(location: str | os.PathLike[str]) -> Bundle:
    """Open the bundle directory `location`, and verify the hash of every file.

    "edgetrack" selects the included bundle, unless the working directory contains a bundle of that name.
    """
    path = Path(location)
    if os.fspath(location) == included.INCLUDED_MODEL and not (path / MANIFEST_NAME).exists():
        return open_included_bundle()
    try:
        bundle = Bundle(path, schema.decode_manifest(_read_manifest_fields(path)))
    except schema.NewerManifestError as error:
        raise EdgekitError(
            f"{path} was written by a newer edgekit: {error}.",
            "Upgrade edgekit on this machine, or export the bundle with this release.",
        ) from error
    except ValueError as error:
        raise EdgekitError(
            f"The bundle {path} is damaged: {MANIFEST_NAME} is not valid, as {error}.",
            "Copy the bundle again. To change a setting, export with --settings.",
        ) from error
    for name in bundle.manifest.files:
        bundle.read(name)
    return bundle


def open_included_bundle() -> Bundle:
    """Open the edgetrack bundle that ships in the package."""
    logging.getLogger("edgekit").info("Model: the included %s", included.INCLUDED_MODEL)
    files = included.IncludedArchive()
    return Bundle(
        Path(included.INCLUDED_MODEL), schema.decode_manifest(json.loads(files[MANIFEST_NAME])), files
    )


def check_destination(path: Path, force: bool) -> None:
    """Raise EdgekitError if `write_bundle` would reject `path` and `force`, so that a command can fail early."""
    try:
        _require_replaceable(path, force)
    except OSError as error:
        raise create_write_error(path, error) from error
    require_writable(path.resolve())


def write_bundle(path: Path, manifest: Manifest, files: Mapping[str, bytes], force: bool = False) -> Bundle:
    """Write `manifest` and `files` (contents by name) to the directory `path`, and return the bundle.

    The directory is written under a temporary name and then renamed, so `path` never contains a partial
    bundle. `force` allows an existing bundle to be replaced, and the new bundle keeps its permissions.
    """
    check_destination(path, force)
    hashes = {name: _compute_sha256(content) for name, content in sorted(files.items())}
    manifest = replace(manifest, files=hashes, format_version=schema.FORMAT_VERSION)
    final_path = path.resolve()
    temporary_path = get_temporary_path(final_path)
    backup_path = get_temporary_path(final_path)
    try:
        # An existing bundle may be private, so only the owner has access until its permissions are copied.
        temporary_path.mkdir(0o700 if final_path.exists() else 0o777)
        for name, content in {**files, MANIFEST_NAME: schema.encode_manifest(manifest)}.items():
            write_durably(temporary_path / name, content)
        if final_path.exists():
            _copy_bundle_permissions(final_path, temporary_path)
            final_path.rename(backup_path)
        temporary_path.rename(final_path)
    except OSError as error:
        raise create_write_error(path, error) from error
    finally:
        if backup_path.exists() and not final_path.exists():
            backup_path.rename(final_path)
        shutil.rmtree(temporary_path, ignore_errors=True)
        shutil.rmtree(backup_path, ignore_errors=True)
    return Bundle(path, manifest)


def _copy_bundle_permissions(old_directory: Path, new_directory: Path) -> None:
    """Copy the permissions of `old_directory` and its files. A new file name gets those of the old manifest."""
    for new_path in new_directory.iterdir():
        old_path = old_directory / new_path.name
        if not old_path.exists():
            old_path = old_directory / MANIFEST_NAME
        if old_path.exists():
            copy_permissions(old_path, new_path)
    copy_permissions(old_directory, new_directory)


def _require_replaceable(path: Path, force: bool) -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir()) and not path.samefile(".")):
        return
    try:
        bundle_names = {MANIFEST_NAME, *_read_manifest_fields(path).get("files", ())}
    except EdgekitError as error:
        raise EdgekitError(
            f"{path} exists and is not a bundle, so it is not replaced.", "Give -o a new path."
        ) from error
    if not force:
        raise EdgekitError(f"The bundle {path} already exists.", "Give -o a new path, or add --force.")
    if extra_names := sorted({entry.name for entry in path.iterdir()} - bundle_names):
        raise EdgekitError(
            f"{path} also contains {', '.join(extra_names[:5])}, which replacing the bundle would delete.",
            "Move those files out of the bundle, or give -o a new path.",
        )


def _read_manifest_fields(path: Path) -> dict[str, Any]:
    remedy = "Name a directory written by `edgekit export` or `edgekit quantize`."
    try:
        fields = json.loads((path / MANIFEST_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        reason = f"is not a bundle: it has no {MANIFEST_NAME}" if path.exists() else "does not exist"
        raise EdgekitError(f"{path} {reason}.", remedy) from error
    except (OSError, ValueError) as error:
        raise _create_damaged_error(path, f"{MANIFEST_NAME} cannot be read ({error})") from error
    if not (
        isinstance(fields, dict) and "format_version" in fields and fields.keys() & {"files", "checksum"}
    ):
        raise EdgekitError(f"{path} is not a bundle: its {MANIFEST_NAME} is not edgekit's.", remedy)
    return fields


def _create_damaged_error(path: Path, detail: str) -> EdgekitError:
    return EdgekitError(f"The bundle {path} is damaged: {detail}.", "Copy or export the bundle again.")


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
