"""Reading text files, and writing files atomically."""

import os
import secrets
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from edgekit.errors import EdgekitError, create_write_error

_OWNER_ONLY_MODE = 0o600


def read_text(path: Path) -> str:
    """Return the content of the UTF-8 file `path`, without any byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise EdgekitError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except UnicodeDecodeError as error:
        raise EdgekitError(f"{path} is not UTF-8 text.", "Save it again as UTF-8.") from error


def get_temporary_path(path: Path) -> Path:
    """Return an unused hidden path in the directory of `path`, so that a rename to `path` is atomic."""
    return path.with_name(f".edgekit-{secrets.token_hex(6)}.tmp")


def require_writable(path: Path) -> None:
    """Create the directory of `path`, and raise EdgekitError if no file can be created in it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        (probe_path := get_temporary_path(path)).touch()
        probe_path.unlink()
    except OSError as error:
        raise create_write_error(path, error) from error


def create_replacement(temporary_path: Path, final_path: Path) -> None:
    """Create the empty file `temporary_path`, to be passed to `replace_file` once it is written.

    If `final_path` exists it may be private, so only the owner can read the new file until then.
    """
    temporary_path.touch(_OWNER_ONLY_MODE if final_path.exists() else 0o666, exist_ok=False)


def replace_file(temporary_path: Path, final_path: Path) -> None:
    """Rename `temporary_path` to `final_path`, keeping the permissions of any file that it replaces."""
    if final_path.exists():
        copy_permissions(final_path, temporary_path)
    temporary_path.replace(final_path)


def copy_permissions(source_path: Path, target_path: Path) -> None:
    """Give `target_path` the mode and ACL of `source_path`, and its owner and group where that is permitted."""
    source_status = source_path.stat()
    # FAT and some network file systems have no permissions to set, and refuse these calls.
    with suppress(PermissionError):
        shutil.copystat(source_path, target_path)
        os.utime(target_path)
        if os.name == "posix":
            # The group's permissions apply only once the file belongs to the same group.
            target_path.chmod(source_status.st_mode & ~stat.S_IRWXG)
            owner_id = source_status.st_uid if os.geteuid() == 0 else -1
            os.chown(target_path, owner_id, source_status.st_gid)
            target_path.chmod(source_status.st_mode)


def write_durably(path: Path, content: bytes) -> None:
    """Write `content` to `path` and call fsync, since devices lose power without notice."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`. After a failure, `path` is unchanged."""
    temporary_path = get_temporary_path(path)
    try:
        create_replacement(temporary_path, path)
        write_durably(temporary_path, content)
        replace_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
