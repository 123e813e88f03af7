"""Rounding weights to minimise the error of the layer's output, not of each weight.

Each weight's error is propagated to the unrounded weights whose inputs correlate with its own (the
method of GPTQ, Frantar et al. 2023), and the remaining mean error is added to the bias. First layers
need this: their filters cancel large, slowly varying inputs, and nearest rounding breaks the cancellation.
"""

import numpy as np

from edgekit.arrays import Array
from edgekit.calib.statistics import PatchMoments

# Added to the covariance's diagonal as a fraction of its mean, against overfitting the calibration data.
_DAMPING = 0.01


def round_weights(weight: Array, scales: Array, max_level: int, moments: PatchMoments) -> tuple[Array, Array]:
    """Return integers within ±`max_level` that approximate `weight / scales`, and the correction to add to the bias."""
    covariance = moments.covariance
    group_count, size, _ = covariance.shape
    unrounded = (weight.reshape(len(weight), -1) / scales[:, None].astype(np.float64)).reshape(
        group_count, -1, size
    )
    variances = np.diagonal(covariance, axis1=1, axis2=2)
    ridge = _DAMPING * np.abs(variances).mean(1) + 1e-10 * (moments.mean**2).max(1) + 1e-20
    # The inputs with the highest variance are rounded first, while the others can still compensate.
    order = np.argsort(-variances.sum(0), kind="stable")[::-1]
    factor = np.linalg.cholesky(covariance[:, order][:, :, order] + ridge[:, None, None] * np.eye(size))
    feedback = (factor / np.diagonal(factor, axis1=1, axis2=2)[:, None]).transpose(0, 2, 1).copy()
    targets = unrounded[:, :, order].transpose(0, 2, 1)
    errors = np.zeros(targets.shape)
    for index in reversed(range(size)):
        adjusted = targets[:, index] + (feedback[:, index, None, index + 1 :] @ errors[:, index + 1 :])[:, 0]
        errors[:, index] = targets[:, index] - np.clip(np.round(adjusted), -max_level, max_level)
    errors = errors.transpose(0, 2, 1)[:, :, np.argsort(order)]
    correction = (errors @ moments.mean[:, :, None]).reshape(-1) * scales
    return np.round(unrounded - errors).reshape(weight.shape), correction
