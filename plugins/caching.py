"""Invalidation of Numba's on-disk cache of compiled kernels."""

import hashlib
from collections.abc import Callable
from pathlib import Path

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:12]


def add_source_digest(kernel: Callable) -> Callable:
    """Append a digest of this package's source to the name under which `kernel` is cached.

    Numba checks only the kernel's own file, so it would reuse stale helpers and constants after an upgrade.
    """
    kernel.__qualname__ += f"_{_DIGEST}"
    return kernel
