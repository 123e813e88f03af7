"""Standard output stays parseable when native libraries write to file descriptor 1.

TensorRT's logger, Argus and NVIDIA's V4L2 layer all do that.
"""

import csv
import json
import os
import subprocess

import pytest

from tests.support import EDGEKIT, format_box, run_cli, write_tree

# A fake native library. It writes to C's buffered stdout and directly to the descriptor, on imports and at exit.
NOISY_LIBRARY = """
import atexit, ctypes, os, sys

def print_native_messages():
    ctypes.CDLL(None).puts(b"GST_ARGUS: Creating output stream")
    os.write(1, b"Opening in BLOCKING MODE")

def on_event(event, arguments):
    if event == "import" and arguments[0].startswith(("edgekit.jetson.", "edgekit.media.", "edgekit.bundle.")):
        print_native_messages()

sys.addaudithook(on_event)
atexit.register(print_native_messages)
"""

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it calls the C library by its POSIX handle")


@pytest.fixture
def run_with_native_output(tmp_path):
    write_tree(tmp_path, {"sitecustomize.py": NOISY_LIBRARY})
    paths = [str(tmp_path), os.environ.get("PYTHONPATH", "")]

    def run(*arguments):
        result = run_cli(*arguments, env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)})
        assert result.returncode == 0, result.stderr
        assert "GST_ARGUS" in result.stderr and "BLOCKING MODE" in result.stderr
        return result.stdout

    return run


@pytest.fixture
def track_arguments(video, clip):
    return ["track", video, "--box", format_box(clip[1][0]), "--frames", "3"]


def test_json_lines_stay_valid(run_with_native_output, track_arguments):
    lines = run_with_native_output(*track_arguments, "--jsonl").splitlines()
    assert [json.loads(line)["frame"] for line in lines] == [0, 1, 2]


@pytest.mark.parametrize("output_arguments", [[], ["--out", "/dev/stdout"]])
def test_csv_stays_valid(run_with_native_output, track_arguments, output_arguments):
    lines = run_with_native_output(*track_arguments, *output_arguments).splitlines()
    assert [row["frame"] for row in csv.DictReader(lines)] == ["0", "1", "2"]


def test_a_report_stays_valid(run_with_native_output):
    assert json.loads(run_with_native_output("inspect", "edgetrack", "--json"))


def test_closed_standard_streams_are_not_an_error():
    assert subprocess.check_output(["sh", "-c", '"$@" 2>&-', "sh", *EDGEKIT, "--help"]).startswith(b"Usage")
    subprocess.run(["sh", "-c", '"$@" >&-', "sh", *EDGEKIT, "--help"], check=True)
