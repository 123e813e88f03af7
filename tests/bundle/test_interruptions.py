"""Writers that are killed, run out of disk space or race each other."""

import signal
import subprocess
import sys

import pytest

from edgekit import EdgekitError, cache
from edgekit.bundle.store import open_bundle

# Export, quantize and build all write through `write_durably`. This patch writes half of file number argv[2],
# and then sends the signal argv[1] to its own process.
KILL_DURING_WRITE = """
import os, signal, sys
from edgekit import files
from edgekit.bundle import store

original_write, remaining_writes = files.write_durably, int(sys.argv[2])

def write_or_kill(path, content):
    global remaining_writes
    if (remaining_writes := remaining_writes - 1) == 0:
        path.write_bytes(content[: len(content) // 2])
        os.kill(os.getpid(), int(sys.argv[1]))
    original_write(path, content)

files.write_durably = store.write_durably = write_or_kill
"""
REWRITE_BUNDLE = """
from pathlib import Path
from edgekit import cli
bundle = store.open_bundle(sys.argv[3])
contents = {name: bundle.read(name) for name in bundle.manifest.files}
cli.app = lambda prog_name: store.write_bundle(Path(sys.argv[4]), bundle.manifest, contents)
cli.main()
"""
SAVE_ENGINES = """
from edgekit import cache
for _ in range(50):
    cache.save_entry(cache.get_entry_path(".engine"), sys.argv[3].encode() * 10**6)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("file_number", [1, 5])
def test_killed_writer_leaves_no_loadable_bundle(siamfc_fp32_bundle, tmp_path, signal_number, file_number):
    result = subprocess.run(
        [
            sys.executable,
            "-c",
            KILL_DURING_WRITE + REWRITE_BUNDLE,
            str(int(signal_number)),
            str(file_number),
            siamfc_fp32_bundle,
            tmp_path / "bundle",
        ]
    )
    assert result.returncode in (-signal_number, 128 + signal_number)
    remaining_paths = list(tmp_path.iterdir())
    assert len(remaining_paths) == (signal_number == signal.SIGKILL)
    for path in (*remaining_paths, tmp_path / "bundle"):
        with pytest.raises(EdgekitError):
            open_bundle(path)


def test_engine_cache_stays_valid_with_killed_and_concurrent_writers():
    commands = [
        [sys.executable, "-c", KILL_DURING_WRITE + SAVE_ENGINES, "9", file_number, letter]
        for file_number, letter in (("0", "a"), ("0", "b"), ("20", "c"))
    ]
    assert [process.wait() for process in list(map(subprocess.Popen, commands))] == [0, 0, -9]
    assert cache.load_entry(cache.get_entry_path(".engine")) in [
        letter * 10**6 for letter in (b"a", b"b", b"c")
    ]


def test_full_disk_leaves_no_partial_cache_entry(monkeypatch):
    def raise_disk_full(path, content):
        path.write_bytes(content[:1])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("edgekit.files.write_durably", raise_disk_full)
    with pytest.raises(EdgekitError, match="No space left"):
        cache.save_entry(cache.get_entry_path(".engine"), b"engine")
    assert not list(cache.get_entry_path("").parent.iterdir())
