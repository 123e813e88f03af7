"""Selecting a tensor's INT8 range from its histogram."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from edgekit.arrays import Array
from edgekit.calib.statistics import Histogram

_PERCENTILE = 99.99
_ENTROPY_BINS = 2048
_ENTROPY_LEVELS = 128


class Range(NamedTuple):
    low: float
    high: float


def select_range(histogram: Histogram, method: str) -> Range:
    if histogram.keeps_full_range or histogram.low == histogram.high:
        return _get_full_range(histogram)
    return METHODS[method](histogram)


def _get_full_range(histogram: Histogram) -> Range:
    return Range(histogram.low, histogram.high)


def _compute_percentile_range(histogram: Histogram) -> Range:
    values, counts = _get_nonzero_bins(histogram)
    if not len(values):
        return _get_full_range(histogram)
    fractions = np.cumsum(counts) / counts.sum()
    low, high = values[np.searchsorted(fractions, (1 - _PERCENTILE / 100, _PERCENTILE / 100))]
    return Range(float(np.clip(low, histogram.low, 0)), float(np.clip(high, 0, histogram.high)))


def _compute_mse_range(histogram: Histogram) -> Range:
    """Return the range with the least squared error, from both rounding and clipping."""
    values, counts = _get_nonzero_bins(histogram)
    fractions = np.linspace(1, 0.1, 46)
    lows, highs = fractions * histogram.low, fractions * histogram.high
    low_errors = (np.minimum(values - lows[:, None], 0) ** 2) @ counts
    high_errors = (np.maximum(values - highs[:, None], 0) ** 2) @ counts
    errors = low_errors[:, None] + high_errors + counts.sum() * ((highs - lows[:, None]) / 255) ** 2 / 12
    row, column = np.unravel_index(errors.argmin(), errors.shape)
    return Range(float(lows[row]), float(highs[column]))


def _compute_entropy_range(histogram: Histogram) -> Range:
    """Return the range that minimises the KL divergence of the quantised distribution, as in TensorRT."""
    values, counts = _get_nonzero_bins(histogram)
    if not len(values):
        return _get_full_range(histogram)
    max_magnitude = max(histogram.high, -histogram.low)
    order = np.argsort(np.abs(values))
    # Interpolating the cumulative counts spreads each wide, logarithmic bin over the uniform bins that it covers.
    cumulative_counts = np.interp(
        np.linspace(0, max_magnitude, _ENTROPY_BINS + 1),
        np.abs(values)[order],
        np.cumsum(counts[order]),
        left=0,
    )
    density = np.diff(cumulative_counts) + 1e-9

    def compute_divergence(bin_count: int) -> float:
        fine = np.append(density[: bin_count - 1], density[bin_count - 1 :].sum())
        coarse = density[:bin_count].reshape(_ENTROPY_LEVELS, -1).mean(1).repeat(bin_count // _ENTROPY_LEVELS)
        fine, coarse = fine / fine.sum(), coarse / coarse.sum()
        return float(fine @ np.log(fine / coarse))

    limit = (
        max_magnitude
        * min(range(_ENTROPY_BINS, _ENTROPY_LEVELS, -_ENTROPY_LEVELS), key=compute_divergence)
        / _ENTROPY_BINS
    )
    return Range(max(histogram.low, -limit), min(histogram.high, limit))


def _get_nonzero_bins(histogram: Histogram) -> tuple[Array, Array]:
    """Return the occupied bins without exact zeros, which every range represents exactly."""
    values, counts = histogram.get_occupied_bins()
    return values[np.abs(values) > 1e-30], counts[np.abs(values) > 1e-30]


METHODS: dict[str, Callable[[Histogram], Range]] = {
    "mse": _compute_mse_range,
    "minmax": _get_full_range,
    "percentile": _compute_percentile_range,
    "entropy": _compute_entropy_range,
}
