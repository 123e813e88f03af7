"""The relative error of each of a graph's outputs against a probe's."""

import math
from collections.abc import Sequence

import numpy as np

from edgekit.arrays import Array, Feeds
from edgekit.backends.protocol import NEXT_STATE_PREFIX
from edgekit.bundle.manifest import Precision
from edgekit.bundle.probes import Probe
from edgekit.validation import detections

# Suffixes of additional errors: a detector's scores alone, and the magnitude of a recurrent state's change.
SCORES_SUFFIX = ":scores"
CHANGE_SUFFIX = ":change"
# The denominator of a recurrent state's error is at least this fraction of the state's norm.
_MIN_CHANGE_FRACTION = 0.01


class OutputComparator:
    """Compares outputs with those of `probes`.

    FP32 uses the maximum norm. FP16 and INT8 use the root mean square, because a large output always has a few
    outliers at those precisions. With `may_detect`, outputs that look like detections are compared as such.
    """

    def __init__(self, probes: Sequence[Probe], precision: Precision, may_detect: bool) -> None:
        self._probes = probes
        self._precision = precision
        names = list(probes[0].outputs)
        # The lower bound of each denominator, for outputs such as a shift that are near zero on some probes.
        self._median_magnitudes = {
            name: float(np.median([self._compute_magnitude(probe, name) for probe in probes]))
            for name in names
        }
        stacks = {name: [probe.outputs[name] for probe in probes] for name in names if may_detect}
        self._box_lists = {name for name, arrays in stacks.items() if detections.is_box_list(arrays)}
        self._score_masks = {name: detections.find_score_mask(arrays) for name, arrays in stacks.items()}

    def compute_errors(self, index: int, outputs: Feeds) -> dict[str, float]:
        """Return the errors against probe `index`: infinity for a missing, non-finite or misshapen output."""
        probe = self._probes[index]
        errors = {}
        for name, stored in probe.outputs.items():
            if (
                name not in outputs
                or outputs[name].shape != stored.shape
                or not np.isfinite(outputs[name]).all()
            ):
                errors[name] = math.inf
                continue
            actual = outputs[name].astype(np.float64)
            expected = stored.astype(np.float64)
            if name in self._box_lists:
                errors[name] = self._compute_norm(detections.compute_match_distances(actual, expected))
                scores = detections.sort_scores(actual)
                errors[name + SCORES_SUFFIX] = self._compute_relative_error(scores, expected[..., 4])
                continue
            magnitude = max(self._compute_magnitude(probe, name), self._median_magnitudes[name])
            errors[name] = _compute_ratio(self._compute_norm(actual - expected), magnitude)
            if (previous := _get_previous_state(probe, name)) is not None:
                # This detects a frozen state even where INT8's noise is as large as the change.
                difference = self._compute_norm(actual - previous) - self._compute_norm(expected - previous)
                errors[name + CHANGE_SUFFIX] = _compute_ratio(abs(difference), magnitude)
            if (mask := self._score_masks.get(name)) is not None:
                errors[name + SCORES_SUFFIX] = self._compute_relative_error(actual * mask, expected * mask)
        return errors

    def _compute_magnitude(self, probe: Probe, name: str) -> float:
        """Return the output's norm. For recurrent state, return its change's norm, so that a frozen state fails."""
        output = probe.outputs[name].astype(np.float64)
        previous = _get_previous_state(probe, name)
        if previous is None:
            return self._compute_norm(output)
        return max(self._compute_norm(output - previous), _MIN_CHANGE_FRACTION * self._compute_norm(output))

    def _compute_relative_error(self, actual: Array, expected: Array) -> float:
        return _compute_ratio(self._compute_norm(actual - expected), self._compute_norm(expected))

    def _compute_norm(self, values: Array) -> float:
        if values.size == 0:
            return 0.0
        if self._precision == "fp32":
            return float(np.abs(values).max())
        return float(np.sqrt(np.mean(np.square(values))))


def _get_previous_state(probe: Probe, output_name: str) -> Array | None:
    """Return the input that the output `output_name` replaces, if that output is recurrent state."""
    if not output_name.startswith(NEXT_STATE_PREFIX):
        return None
    previous = probe.inputs.get(output_name.removeprefix(NEXT_STATE_PREFIX))
    return previous if previous is not None and previous.shape == probe.outputs[output_name].shape else None


def _compute_ratio(error: float, magnitude: float) -> float:
    return error / max(magnitude, 1e-30)
