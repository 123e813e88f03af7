"""Progress callbacks for long-running work."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# Called with the stage's name, the number of completed steps, and the total number of steps if it is known.
Progress = Callable[[str, int, int | None], None]


def ignore_progress(stage: str, completed: int, total: int | None) -> None:
    """Ignore progress. This is the default callback."""


def iterate_with_progress(
    items: Iterable[T], stage: str, total: int | None, progress: Progress
) -> Iterator[T]:
    """Yield `items`, and call `progress` before the first and after each one."""
    progress(stage, 0, total)
    for completed, item in enumerate(items, 1):
        yield item
        progress(stage, completed, total)
