"""Bundles and weights that earlier releases wrote. Never regenerate these files."""

import tarfile
from pathlib import Path

import numpy as np

import edgekit

FORMAT_1 = Path(__file__).parent / "format_1"
FORMAT_2 = Path(__file__).parent / "format_2"


def extract_edgetrack(format_directory, output_directory):
    """Extract the FP32 edgetrack bundle of `format_directory` into `output_directory`, and return its path."""
    bundle_path = output_directory / f"edgetrack.{format_directory.name}"
    bundle_path.mkdir()
    with tarfile.open(format_directory / "edgetrack.tar.xz") as archive:
        for member in archive:
            (bundle_path / member.name).write_bytes(archive.extractfile(member).read())
    return bundle_path


def extract_format_1_edgetrack(output_directory):
    """Extract the FP32 bundle that the package included when it wrote format 1, and return its path."""
    return extract_edgetrack(FORMAT_1, output_directory)


def generate_reference_frame(index):
    """Return frame `index` of the clip behind format_2/edgetrack_track.csv: a square that accelerates."""
    # RandomState, unlike default_rng, guarantees the same numbers in every NumPy release.
    random = np.random.RandomState(0)
    frame = random.randint(90, 150, (15, 20, 3)).repeat(16, 0).repeat(16, 1).astype(np.uint8)
    x = 100 + index * (index + 5) // 2
    y = 90 + 2 * index
    frame[y : y + 48, x : x + 48] = random.randint(0, 256, (6, 6, 3)).repeat(8, 0).repeat(8, 1)
    return frame


def track_reference_clip(bundle_path):
    """Return a [9, 5] array of x, y, w, h and score for the frames after the first."""
    with edgekit.load(bundle_path, "onnxruntime") as tracker:
        tracker.init(generate_reference_frame(0), (100, 90, 48, 48))
        results = [tracker.update(generate_reference_frame(index)) for index in range(1, 10)]
    return np.array([(*result.box, result.score) for result in results])
