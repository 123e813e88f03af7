"""Helpers that write test videos and datasets, and run the CLI in a subprocess."""

import json
import subprocess
import sys
from contextlib import closing

import cv2
import numpy as np
import pytest

from edgekit.media.video import VideoWriter

EDGEKIT = [sys.executable, "-m", "edgekit"]


def mark_exhaustive(values, *, except_for):
    """Return `values` as test parameters, of which CI runs only those in `except_for`."""
    return [
        pytest.param(value, marks=() if value in except_for else pytest.mark.exhaustive) for value in values
    ]


def write_video(path, frames):
    with closing(VideoWriter(path, 30)) as writer:
        for frame in frames:
            writer.write(frame)
    return path


def write_images(directory, frames):
    directory.mkdir(parents=True)
    for number, frame in enumerate(frames, 1):
        cv2.imwrite(str(directory / f"{number}.png"), frame)
    return directory


def write_sequence(directory, frames, boxes):
    write_images(directory / "img", frames)
    np.savetxt(directory / "groundtruth_rect.txt", boxes + np.array([1, 1, 0, 0]), "%g", ",")
    return directory


def format_box(box):
    return ",".join(f"{value:g}" for value in box)


def run_cli(*arguments, **options):
    return subprocess.run([*EDGEKIT, *map(str, arguments)], capture_output=True, text=True, **options)


def run_cli_json(*arguments, **options):
    result = run_cli(*arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def run_cli_expecting_error(*arguments):
    """Run the CLI with `arguments`, assert that it fails without a traceback, and return its stderr."""
    result = run_cli(*arguments)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


def assert_close(actual, expected, fraction=1e-4):
    """Assert that the maximum error of `actual` is at most `fraction` of the largest magnitude in `expected`.

    The default is the tolerance of the golden vectors.
    """
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= fraction * np.abs(expected).max()


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root
