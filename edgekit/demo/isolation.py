"""Running GPU checks in a child process. A builder can crash, and a CUDA error fails every later call."""

import logging
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from edgekit.errors import EdgekitError

ReturnValue = TypeVar("ReturnValue")


def run_in_subprocess(function: Callable[..., ReturnValue], *arguments: object) -> ReturnValue:
    """Return `function(*arguments)` from a new process. Any exception or crash there raises EdgekitError."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _configure_logging) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool as error:
            raise EdgekitError(
                "Its process crashed or ran out of memory.", "See the messages above."
            ) from error
        except EdgekitError:
            raise
        except Exception as error:  # Any exception of the vendor's libraries belongs in the report.
            raise EdgekitError(f"{type(error).__name__}: {error}", "Please report it.") from error


def _configure_logging() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("edgekit").setLevel(logging.INFO)
