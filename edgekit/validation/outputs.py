"""The one rule by which the outputs of a graph or an engine are validated against its probes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from edgekit.arrays import Feeds
from edgekit.backends.functions import GraphFunction
from edgekit.bundle import probes
from edgekit.bundle.manifest import Graph, Variant
from edgekit.bundle.probes import Probe
from edgekit.bundle.settings import Task
from edgekit.bundle.store import Bundle
from edgekit.errors import EdgekitError
from edgekit.validation.comparison import CHANGE_SUFFIX, OutputComparator

# With a margin of at least this, the precision's noise cannot flip a probe's arg-max.
MIN_SAFE_MARGIN = 1.0


@dataclass(frozen=True)
class ProbeSet:
    """A graph's probes, and how to compare outputs with them.

    Attributes:
        probes: If any of `batch_sizes` exceeds 1, each probe is one batch row.
        decisions: The names of the outputs that depend on an arg-max or a threshold.
        batch_sizes: The batch sizes at which the probes are run.
        may_detect: Whether an output may be interpreted as detections.
    """

    probes: Sequence[Probe]
    decisions: tuple[str, ...] = ()
    batch_sizes: tuple[int, ...] = (1,)
    may_detect: bool = False

    @classmethod
    def from_bundle(cls, bundle: Bundle, graph_name: str) -> "ProbeSet":
        graph = bundle.manifest.graphs[graph_name]
        return cls.from_probes(probes.unpack_probes(bundle.read(graph.probes)), graph, bundle.manifest.task)

    @classmethod
    def from_probes(cls, stored: Sequence[Probe], graph: Graph, task: Task) -> "ProbeSet":
        may_detect = task == "graph"
        if graph.batch_dim is None:
            return cls(stored, graph.decisions, (1,), may_detect)
        max_batch_size = graph.dims[graph.batch_dim][2]
        batch_sizes = tuple(sorted({1, min(2, max_batch_size), max_batch_size}))
        return cls(probes.split_batches(stored), graph.decisions, batch_sizes, may_detect)

    def is_decision(self, name: str) -> bool:
        return name.removesuffix(CHANGE_SUFFIX) in self.decisions


@dataclass(frozen=True)
class ValidationResult:
    """`error` is the maximum relative error of the outputs that depend on no arg-max. `failure` is None for a pass."""

    error: float
    failure: str | None = None


@dataclass(frozen=True)
class VariantResult:
    """One variant on this machine: its probe error and latency, or the `failure` for which it was dropped."""

    variant: Variant
    probe_error: float | None = None
    milliseconds: float | None = None
    failure: str | None = None


def create_no_valid_variant_error(
    graph_name: str, machine: str, results: Sequence[VariantResult], remedy: str
) -> EdgekitError:
    failures = "".join(
        f"\n  {result.variant.precision}, {result.variant.form}: {result.failure}" for result in results
    )
    return EdgekitError(f"No variant of the `{graph_name}` graph works with {machine}.{failures}", remedy)


def validate_outputs(run: GraphFunction, probe_set: ProbeSet, variant: Variant) -> ValidationResult:
    """Compare every output of every batch row with `variant.tolerances`, at each of `probe_set.batch_sizes`.

    An output that depends on an arg-max may exceed its tolerance on probes whose margin is under
    MIN_SAFE_MARGIN, but on no more than half of the probes.
    """
    comparator = OutputComparator(probe_set.probes, variant.precision, probe_set.may_detect)
    max_error = 0.0
    for batch_size in probe_set.batch_sizes:
        indexed_outputs = list(_run_probes(run, probe_set.probes, batch_size))
        mismatch_counts: Counter[str] = Counter()
        for index, outputs in indexed_outputs:
            location = f"on probe {index} at batch {batch_size}"
            for name, error in comparator.compute_errors(index, outputs).items():
                if math.isinf(error):
                    return ValidationResult(
                        error, f"`{name}` is not finite or has the wrong shape {location}"
                    )
                tolerance = variant.tolerances[name]
                if error <= tolerance:
                    if name in outputs and not probe_set.is_decision(name):
                        max_error = max(max_error, error)
                    continue
                mismatch_counts[name] += 1
                is_near_tie = probe_set.is_decision(name) and variant.margins[index] < MIN_SAFE_MARGIN
                # If every margin is 0, the ties are exact and may be broken either way on every probe.
                is_too_frequent = 2 * mismatch_counts[name] > len(indexed_outputs) and any(variant.margins)
                if not is_near_tie or is_too_frequent:
                    failure = (
                        f"`{name}` has a relative error of {error:.2g} {location} (limit {tolerance:.2g})"
                    )
                    return ValidationResult(error, failure)
    return ValidationResult(max_error)


def _run_probes(run: GraphFunction, rows: Sequence[Probe], batch_size: int) -> Iterator[tuple[int, Feeds]]:
    """Yield each probe's index and outputs. The last batch wraps around to the first probes."""
    if batch_size == 1:
        yield from enumerate(run(probe.inputs) for probe in rows)
        return
    for start in range(0, len(rows), batch_size):
        indices = [(start + offset) % len(rows) for offset in range(batch_size)]
        outputs = run(probes.concatenate_rows([rows[index].inputs for index in indices]))
        batched = {name: array for name, array in outputs.items() if array.shape[:1] == (batch_size,)}
        for row, index in enumerate(indices):
            yield index, {name: array[row : row + 1] for name, array in batched.items()}
