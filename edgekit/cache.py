"""The on-disk cache of engines, timings and compiled kernels. A stale or corrupt entry is a cache miss."""

import hashlib
import os
from pathlib import Path

from edgekit.errors import create_write_error
from edgekit.files import write_atomically

_DIGEST_SIZE = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    """Return `edgekit` under XDG_CACHE_HOME, or under ~/.cache if that variable is unset."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "edgekit"


def get_entry_path(suffix: str, *key: object) -> Path:
    """Return the path of the entry that is identified by the `repr` of `key`."""
    return get_cache_directory() / (hashlib.sha256(repr(key).encode()).hexdigest()[:32] + suffix)


def load_entry(path: Path) -> bytes | None:
    """Return the content saved at `path`, or None if the file is missing or fails its checksum."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content, digest = stored[:-_DIGEST_SIZE], stored[-_DIGEST_SIZE:]
    return content if digest == _compute_digest(path, content) else None


def save_entry(path: Path, content: bytes) -> None:
    """Write `content` and its checksum to `path` atomically."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content + _compute_digest(path, content))
    except OSError as error:
        raise create_write_error(
            f"the engine cache {path.parent} (XDG_CACHE_HOME moves it)", error
        ) from error


def _compute_digest(path: Path, content: bytes) -> bytes:
    # The file name is hashed too, so that an entry copied over another one fails its checksum.
    return hashlib.sha256(path.name.encode() + content).digest()
