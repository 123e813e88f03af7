"""Detecting builds that killed their process, so that a restarted service does not repeat them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgekit import cache
from edgekit.errors import EdgekitError
from edgekit.jetson import board

_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")
# One unfinished attempt before a reboot may be a power cut, and is tried again.
_MAX_UNFINISHED_ATTEMPTS = 2


@contextmanager
def detect_crashes(marker_path: Path, force: bool) -> Iterator[None]:
    """Keep a marker on disk while the block runs. Only a segmentation fault, SIGKILL or power cut leaves it behind.

    The marker lists the boot id of each unfinished attempt. The caller has to hold the build lock.

    Args:
        marker_path: The cache entry of the attempt.
        force: Ignore earlier attempts.

    Raises:
        EdgekitError: An attempt crashed since this boot, or _MAX_UNFINISHED_ATTEMPTS did not finish.
    """
    boot_id = (board.read_system_file(_BOOT_ID_PATH) or "unknown").encode()
    unfinished = [] if force else (cache.load_entry(marker_path) or b"").split()
    if boot_id in unfinished or len(unfinished) >= _MAX_UNFINISHED_ATTEMPTS:
        raise EdgekitError(
            "An earlier attempt to build it crashed or was killed.",
            "If memory ran out, close other programs.",
        )
    cache.save_entry(marker_path, b" ".join([*unfinished, boot_id]))
    try:
        yield
    finally:
        marker_path.unlink(missing_ok=True)
