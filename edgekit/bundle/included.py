"""The bundle that ships in the package, so that a device can track without an export or torch."""

import io
import lzma
import tarfile
from collections.abc import Iterable
from pathlib import Path

INCLUDED_MODEL = "edgetrack"
ARCHIVE_PATH = Path(__file__).with_name(f"{INCLUDED_MODEL}.tar.xz")


class IncludedArchive(dict[str, bytes]):
    """The archive's files by name. Decompression is lazy, and stops after the last requested member."""

    def __init__(self) -> None:
        self._tar = tarfile.open(fileobj=io.BytesIO(ARCHIVE_PATH.read_bytes()), mode="r:xz")  # noqa: SIM115

    def __missing__(self, name: str) -> bytes:
        while name not in self:
            member = self._tar.next()
            file = self._tar.extractfile(member) if member else None
            if member is None or file is None:
                raise KeyError(name)
            self[member.name] = file.read()
        return self[name]


def pack_archive(files: Iterable[Path]) -> bytes:
    """Return a tar.xz archive of `files`.

    The archive is one compressed stream, because the graphs share most of their weights. It stores no owner
    or modification time, so it is reproducible.
    """
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path in files:
            content = path.read_bytes()
            member = tarfile.TarInfo(path.name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    # The content is mostly float32, so the LZMA position parameters are set for 4-byte alignment.
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 7, "lc": 2, "lp": 2, "pb": 2}]
    return lzma.compress(buffer.getvalue(), filters=filters)
