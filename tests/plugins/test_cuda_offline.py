"""Tests of the CUDA code that need no GPU."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("numba_cuda", reason="needs numba-cuda")

from edgekit.plugins.cublas import Cublas
from edgekit.plugins.cuda_launch import TensorArgument
from edgekit.plugins.ptx import PTX_DIRECTORY
from edgekit.plugins.ptx.__main__ import DIGEST_FILE, compile_kernel, compute_sources_digest, list_kernels
from tests.plugins.cases import assert_close, sample_normal

PTX_FILES = sorted(PTX_DIRECTORY.glob("*.ptx"))


@pytest.mark.slow
def test_kernels_in_the_simulator(has_gpu):
    if has_gpu:
        pytest.skip("they run on this machine's GPU")
    command = [sys.executable, "-m", "pytest", "-q", "-n0", str(Path(__file__).with_name("test_cuda.py"))]
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


def test_the_shipped_ptx_is_current():
    """If this fails: python -m edgekit.plugins.ptx"""
    assert DIGEST_FILE.read_text() == compute_sources_digest()
    assert [file.stem for file in PTX_FILES] == sorted(list_kernels())


@pytest.mark.slow
def test_the_source_compiles_to_the_shipped_parameters():
    """Other releases of the compiler write other instructions, so only what a launch relies on is compared."""
    for name, (kernel, signature) in list_kernels().items():
        texts = compile_kernel(kernel, signature), (PTX_DIRECTORY / f"{name}.ptx").read_text()
        compiled, shipped = (re.findall(r"\s\.param \.[a-z](\d+)", text) for text in texts)
        assert compiled == shipped != []


@pytest.mark.parametrize("file", PTX_FILES, ids=lambda file: file.stem)
def test_ptx_targets_jetpack_6_without_float64_or_spills(file, tmp_path):
    ptx = file.read_text()
    assert float(re.search(r"\.version (\S+)", ptx)[1]) <= 8.2  # CUDA 12.2
    assert ".f64" not in ptx and ".extern" not in ptx
    if not shutil.which("ptxas"):
        pytest.skip("assembling needs ptxas")
    command = ["ptxas", "-v", "-arch=sm_87", file, "-o", tmp_path / "kernel.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}, report


class HostCublas:
    """cublasGemmStridedBatchedEx as NVIDIA documents it, on host memory."""

    def cublasGemmStridedBatchedEx(self, handle, *arguments):
        values = [getattr(argument, "_obj", argument).value for argument in arguments]
        (transpose_a, transpose_b, m, n, k, alpha), beta, (count, compute, _) = (
            values[:6],
            values[14],
            values[19:],
        )
        assert (transpose_a, transpose_b, compute) == (0, 0, 68)
        a = view_column_major(*values[6:10], count, m, k)
        b = view_column_major(*values[10:14], count, k, n)
        c = view_column_major(*values[15:19], count, m, n)
        c[:] = alpha * a.astype("f4") @ b + beta * c
        return 0


def view_column_major(pointer, data_type, leading, stride, count, rows, columns):
    dtype = np.dtype({0: "f4", 2: "f2"}[data_type])
    size = ((count - 1) * stride + leading * columns) * dtype.itemsize
    strides = np.multiply((stride, 1, leading), dtype.itemsize)
    return np.ndarray((count, rows, columns), dtype, (ctypes.c_byte * size).from_address(pointer), 0, strides)


@pytest.mark.parametrize(
    ("groups", "dtype", "tolerance"), [(1, "f4", 1e-6), (3, "f4", 1e-6), (3, "f2", 1e-3)]
)
def test_the_cublas_call_describes_the_product(groups, dtype, tolerance):
    rng = np.random.default_rng(0)
    shapes = ((groups, 4, 5), (2, groups, 5, 7), (2, groups, 4, 7))
    weight, columns, out = arrays = [sample_normal(rng, *shape).astype(dtype) for shape in shapes]
    expected = out + weight.astype("f4") @ columns
    tensors = [TensorArgument(slot, array.shape, array.dtype) for slot, array in enumerate(arrays)]
    Cublas(HostCublas(), ctypes.c_void_p()).add_product(*tensors, [array.ctypes.data for array in arrays])
    assert_close(out, expected, tolerance)
