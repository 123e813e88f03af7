"""The crop kernel's Numba source in the CUDA simulator, which must be enabled before Numba is imported."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edgekit.backends.trt.crop_jobs import create_crop_jobs, get_output_layout
from edgekit.media.generated import generate_clip
from edgekit.plugins.crop_job import JOB_STRUCT
from tests.backends.crop_cases import assert_matches_opencv, create_batch, create_requests


@pytest.mark.slow
def test_every_request_kind_matches_opencv_in_the_simulator():
    pytest.importorskip("numba")
    command = [sys.executable, "-m", "tests.backends.test_crop_kernel_simulated"]
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    result = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.stdout == "20 batches match\n", result.stderr


def extract_in_simulator(crops):
    from edgekit.plugins.crop_kernel import cut_crops

    packed = b""
    for job in create_crop_jobs(crops):
        height, width, _ = job.frame.shape
        source = job.frame.pixels.ctypes.data, 0, *job.frame.pixels.strides, 0, 0, width, height
        packed += JOB_STRUCT.pack(*source, *job.get_fields())
    jobs = np.frombuffer(packed, np.uint8)
    out = np.empty(crops.shape, crops.dtype)
    width, height = crops.requests[0].size
    launch = cut_crops[(1, height, len(out)), (width + 1, 1, 1)]
    launch(jobs.ctypes.data, out.ctypes.data, width, height, get_output_layout(crops))
    return out


if __name__ == "__main__":
    small_frame = next(iter(generate_clip(1)[0]))
    match_count = 0
    for frame in (small_frame, np.tile(small_frame, (5, 6, 1))[:2160]):
        for name, requests in create_requests(frame, 12).items():
            if name == "person":
                # A simulated thread would take minutes to average the larger crops down to this size.
                requests = requests[:1]
            assert_matches_opencv(extract_in_simulator(create_batch(requests)), requests, name)
            match_count += 1
    print(f"{match_count} batches match")
