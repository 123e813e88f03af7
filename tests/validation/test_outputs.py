"""`validate_outputs` and `compute_margins`, on hand-written probes."""

import numpy as np
import pytest

from edgekit.bundle.manifest import Variant
from edgekit.bundle.probes import Probe
from edgekit.validation.margins import compute_margins
from edgekit.validation.outputs import ProbeSet, validate_outputs

PROBES = [
    Probe({"x": np.array([n])}, {"map": np.array([[10.0, 1.0]]), "peak": np.array([n])}) for n in range(6)
]
PROBE_SET = ProbeSet(PROBES, ("peak",), (1, 2, 8))
VARIANT = Variant(
    "f", "fp32", "plain", tolerances={"map": 0.01, "peak": 0.01}, margins=(5, 5, 0.5, 0.5, 0.5, 0.5)
)


@pytest.mark.parametrize(
    ("compute_second_value", "compute_peak", "expected_failure"),
    [
        (lambda x: 1.05, lambda x: x, None),
        (lambda x: 1, lambda x: x + (x == 2), None),
        (lambda x: 1, lambda x: x + (x == 1), "`peak` has a relative error of 0.4 on probe 1 at batch 1"),
        (lambda x: 1, lambda x: x + (x > 1), "`peak` has a relative error"),
        (lambda x: 1 + (x == 2), lambda x: x, "`map` has a relative error of 0.1 on probe 2"),
        (
            lambda x: 1 + (np.arange(len(x)) == 7),
            lambda x: x,
            "`map` has a relative error of 0.1 on probe 1 at batch 8",
        ),
        (lambda x: np.nan, lambda x: x, "`map` is not finite"),
        (lambda x: 1, lambda x: x[:1], "`peak` is not finite or has the wrong shape on probe 0 at batch 2"),
    ],
)
def test_only_a_few_mismatches_at_near_ties_are_tolerated(
    compute_second_value, compute_peak, expected_failure
):
    def run_graph(feeds):
        x = feeds["x"]
        return {"map": np.stack([10 + 0 * x, compute_second_value(x) + 0 * x], 1), "peak": compute_peak(x)}

    failure = validate_outputs(run_graph, PROBE_SET, VARIANT).failure
    assert failure is None if expected_failure is None else failure.startswith(expected_failure)


def test_a_margin_is_the_peak_gap_relative_to_the_noise():
    exact = np.array([[9, 1, 0], [5, 5.1, 0], [5, 5.001, 0], [2, 2, 0]])[:, None]
    simulated = exact + np.array([0.02, 0, 0])
    assert compute_margins(exact, simulated) == pytest.approx([50, 0.625, 0, 0])
