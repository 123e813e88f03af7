"""The interface between quantisation and a task's data, and the sampling that all tasks share."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from edgekit.arrays import Array
from edgekit.bundle.probes import Probe
from edgekit.errors import EdgekitError

log = logging.getLogger("edgekit")
T = TypeVar("T")

MIN_SAMPLE_COUNT = 8
# An image whose standard deviation is below this many grey levels is blank.
_MAX_BLANK_DEVIATION = 2.0


class CalibrationSet(Protocol):
    """The user's data, split into `calls` of `graph` that set the ranges, and held-out trials for validation."""

    graph: str
    calls: list[Probe]
    metric: str
    summary: str

    def require_enough_trials(self, max_drop: float) -> None:
        """Raise unless there are enough trials to distinguish a drop of `max_drop` from noise."""

    def score_trials(self, model: Any, stage: str) -> Array:
        """Return the metric of the loaded `model` on each held-out trial. `stage` labels the progress bar."""


def parse_data_paths(data: Any) -> list[Path] | None:
    """Return the distinct paths in `data` if it is a path or a sequence of paths, and otherwise None."""
    items = data if isinstance(data, list | tuple) else [data]
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        return None
    return list({Path(item).resolve(): Path(item) for item in items}.values())


def require_existing_path(path: Path) -> None:
    if not path.exists():
        raise EdgekitError(f"{path} does not exist.", "Check the path.")


def sample_items(items: Iterable[T], count: int, random: np.random.Generator) -> list[T]:
    """Return a uniform sample of up to `count` of `items`, in random order, by reservoir sampling."""
    reservoir: list[T] = []
    for seen_count, item in enumerate(items):
        if seen_count < count:
            reservoir.append(item)
        elif (index := random.integers(seen_count + 1)) < count:
            reservoir[index] = item
    return [reservoir[index] for index in random.permutation(len(reservoir))]


def interleave_sources(sources: Sequence[Sequence[T]], count: int) -> list[T]:
    """Return up to `count` items, taken from `sources` in turn, so that a large source cannot exclude a small one."""
    require_source_count(len(sources), count)
    return [item for items in zip_longest(*sources) for item in items if item is not None][:count]


def require_source_count(source_count: int, max_count: int) -> None:
    if source_count > max_count:
        raise EdgekitError(
            f"--data is given {source_count} times, and at most {max_count} can be used for this model.",
            "Give fewer paths, or a directory that contains them, which is then sampled.",
        )


def is_blank(array: Array) -> bool:
    if array.dtype == np.uint8 and array.shape[-1] == 3:
        return bool(array.reshape(-1, 3)[::7].std(0).max() < _MAX_BLANK_DEVIATION)
    return bool(array.size == 0 or array.min() == array.max())


def remove_blank_samples(samples: Sequence[T], is_blank_sample: Callable[[T], bool]) -> list[T]:
    """Return the `samples` that are not blank. Raise if most are blank."""
    remaining = [sample for sample in samples if not is_blank_sample(sample)]
    blank_count = len(samples) - len(remaining)
    if blank_count > len(remaining):
        raise create_blank_data_error(blank_count, len(samples))
    if blank_count:
        log.warning("%d blank samples were excluded.", blank_count)
    return remaining


def create_blank_data_error(blank_count: int, sample_count: int) -> EdgekitError:
    return EdgekitError(
        f"{blank_count} of {sample_count} samples are blank (all one value), so they cannot set ranges.",
        "Calibrate on data like the model's deployment inputs.",
    )


def create_too_few_samples_error(actual: str, required: str) -> EdgekitError:
    return EdgekitError(
        f"There are too few samples for calibration and validation: {actual}.",
        f"Give at least {required}; a few hundred, from several scenes, are better.",
    )
