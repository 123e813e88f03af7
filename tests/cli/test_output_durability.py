"""Output files after a signal, a terminal hangup or a full disk."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
import pytest

from tests.support import EDGEKIT, run_cli_expecting_error, write_images, write_video

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses POSIX signals, terminals and limits")

FRAME_COUNT = 1500
BOX_ARGUMENTS = ["--box", "20,20,24,24"]


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    noise = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    return write_video(
        tmp_path_factory.mktemp("long") / "long.mp4", (np.roll(noise, n % 5, 0) for n in range(FRAME_COUNT))
    )


@pytest.fixture
def track_command(long_video, tmp_path):
    return [
        *EDGEKIT,
        "track",
        long_video,
        *BOX_ARGUMENTS,
        "--out",
        tmp_path / "a.csv",
        "--video",
        tmp_path / "a.mp4",
    ]


def count_rows(path):
    return path.read_text().count("\n") - 1 if path.exists() else 0


def count_frames(path):
    """Return the number of frames in the video at `path`. A packet that does not decode raises an error."""
    with av.open(str(path)) as container:
        return sum(1 for _ in container.decode(video=0))


def wait_for_rows(process, path, count):
    while count_rows(path) < count:
        assert process.poll() is None
        time.sleep(0.02)


def test_sigkill_loses_at_most_one_second_of_video(track_command, tmp_path):
    with subprocess.Popen(track_command) as process:
        wait_for_rows(process, tmp_path / "a.partial.csv", 70)
        process.kill()
    assert count_frames(tmp_path / "a.partial.mp4") >= count_rows(tmp_path / "a.partial.csv") - 30


def test_sigterm_keeps_both_the_existing_output_and_the_new_rows(track_command, tmp_path):
    (tmp_path / "a.csv").write_text("complete")
    with subprocess.Popen([*track_command, "--json"], stdout=subprocess.PIPE) as process:
        wait_for_rows(process, tmp_path / "a.partial.csv", 3)
        process.terminate()
        summary = json.load(process.stdout)
    assert process.returncode == 128 + signal.SIGTERM
    assert (tmp_path / "a.csv").read_text() == "complete"
    assert summary["frames"] == count_rows(Path(summary["out"])) == count_frames(summary["video"])


def test_video_is_decodable_after_the_disk_fills(track_command, tmp_path):
    result = subprocess.run(["prlimit", "--fsize=30000", *track_command], capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "Cannot write" in result.stderr and "a.partial.mp4" in result.stderr
    assert count_frames(tmp_path / "a.partial.mp4") >= max(count_rows(tmp_path / "a.partial.csv") - 30, 15)


def test_terminal_hangup_ends_the_run_with_complete_files(track_command, tmp_path):
    master, terminal = os.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", *track_command], stdin=terminal, stdout=terminal, stderr=terminal
    ) as process:
        os.close(terminal)
        wait_for_rows(process, tmp_path / "a.partial.csv", 10)
        os.close(master)
        process.send_signal(signal.SIGHUP)  # A shell also forwards SIGHUP to its jobs.
    assert process.returncode == 128 + signal.SIGHUP
    assert 10 <= count_frames(tmp_path / "a.mp4") == count_rows(tmp_path / "a.csv") < FRAME_COUNT


@pytest.mark.slow
def test_sighup_is_ignored_under_nohup(track_command, tmp_path):
    with subprocess.Popen(["nohup", *track_command], stdout=subprocess.DEVNULL) as process:
        wait_for_rows(process, tmp_path / "a.partial.csv", 5)
        process.send_signal(signal.SIGHUP)
        wait_for_rows(process, tmp_path / "a.partial.csv", count_rows(tmp_path / "a.partial.csv") + 20)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM


def test_a_file_that_standard_output_appends_to_is_not_truncated(long_video, tmp_path):
    log = tmp_path / "log"
    log.write_text("existing\n")
    with log.open("a") as output:
        command = [*EDGEKIT, "track", long_video, *BOX_ARGUMENTS, "--frames", "2", "--out", "/dev/stdout"]
        subprocess.run(command, stdout=output, check=True)
    assert [line.split(",")[0] for line in log.read_text().splitlines()] == ["existing", "frame", "0", "1"]
    assert list(tmp_path.iterdir()) == [log]


def test_no_output_replaces_an_input_frame(tmp_path):
    directory = write_images(tmp_path / "clip" / "img", [np.zeros((64, 64, 3), np.uint8)] * 2)
    assert "an input frame" in run_cli_expecting_error(
        "track", directory.parent, *BOX_ARGUMENTS, "--out", directory / "2.png"
    )
