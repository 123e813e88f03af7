"""The base class of loaded models, which owns a backend and its batcher."""

from typing import TYPE_CHECKING

from edgekit.backends.batcher import Batcher
from edgekit.backends.protocol import Backend

if TYPE_CHECKING:
    from typing_extensions import Self


class Model:
    # With slots, assigning an unknown or misspelt attribute raises AttributeError.
    __slots__ = ("__weakref__", "_batcher")

    def __init__(self, backend: Backend) -> None:
        self._batcher = Batcher(backend)

    @property
    def backend(self) -> Backend:
        return self._batcher.backend

    @property
    def stage_seconds(self) -> dict[str, float]:
        """The duration in seconds of each stage of this thread's latest call."""
        return self._batcher.stage_timer.seconds

    def warm_up(self) -> None:
        """Allocate buffers and capture CUDA graphs now, so that the first call is not slow."""

    def close(self) -> None:
        """Release the runners and the backend. Later calls of the model raise `EdgekitError`."""
        self._batcher.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
