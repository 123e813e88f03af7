import numpy as np
import pytest

pytest.importorskip("numba")

import numba

from edgekit.plugins import operators, sampling
from tests.plugins.cases import EXTREME_VALUES


@numba.njit
def compute_corners(y, x, height, width, border):
    return sampling.compute_corners(y, x, height, width, border, np.float32(1))


@pytest.mark.parametrize(
    "border", [value for value in vars(operators).values() if type(value) is operators.Border]
)
@pytest.mark.parametrize("size", [(1, 1), (2, 5)])
def test_no_position_reads_outside_the_image(border, size):
    """Every kernel uses these indices without a bounds check."""
    edges = np.arange(-2, 6.5, 0.5, dtype=np.float32)
    positions = np.concatenate(
        [EXTREME_VALUES, edges, np.nextafter(edges, np.float32(9)), np.nextafter(edges, np.float32(-9))]
    )
    for y in positions:
        for x in positions:
            indices, weights = compute_corners(y, x, *size, border)
            assert min(indices) >= 0 and max(indices) < size[0] * size[1]
            assert min(weights) >= 0 and sum(weights) <= 1 + 1e-6
