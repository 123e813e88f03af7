"""The `Backend` and `Runner` interfaces, which every backend implements."""

from typing import Any, Protocol

from edgekit.arrays import Array, Feeds
from edgekit.crops import Inputs
from edgekit.frame import DeviceImage

NEXT_STATE_PREFIX = "next_"


class Runner(Protocol):
    """Runs one graph, and stores its state between calls. Use it from one thread at a time."""

    # Host time in the latest `run`: extracting crops, and copying arrays to and from the I/O buffers.
    crop_seconds: float
    copy_seconds: float

    def set_state(self, feeds: Feeds) -> None:
        """Store `feeds`, arrays by input name, on the device as inputs to every later `run`.

        If `name` is a state input, the output `next_<name>` replaces it after each run and is not returned.
        """

    def get_state(self) -> dict[str, Array]:
        """Return a copy of each state array, by input name."""

    def run(self, feeds: Inputs) -> dict[str, Array]:
        """Run the graph on `feeds`, arrays or crop batches by input name, and block until it completes.

        Return the outputs by name. The caller owns the returned arrays.
        """

    def get_padded_batch_size(self, rows: int) -> int:
        """Return the batch size to pad `rows` rows to, for callers whose row count varies between calls."""

    def close(self) -> None: ...


class Backend(Protocol):
    """A bundle's graphs, loaded once and shared by any number of runners."""

    name: str
    description: str
    on_gpu: bool

    def create_runner(self, graph: str) -> Runner:
        """Return a new runner, with no state, for the graph named `graph`."""

    def wrap_device_array(self, array: Any) -> DeviceImage:
        """Wrap `array` (uint8 BGR [height, width, 3], with `__cuda_array_interface__`) without copying it."""

    def profile_layers(self, graph: str, feeds: Feeds) -> dict[str, float]:
        """Run `graph` on `feeds` under the backend's profiler, and return the milliseconds by layer name."""

    def get_max_batch_size(self, graph: str) -> int:
        """Return the maximum number of rows to pass to one `run` of `graph`."""

    def close(self) -> None: ...
