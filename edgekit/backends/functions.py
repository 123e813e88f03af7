"""A backend made of Python functions: the base of the CPU backend, also used to record graph inputs."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from edgekit.arrays import Array, Feeds
from edgekit.backends.protocol import NEXT_STATE_PREFIX
from edgekit.crops import CropBatch, Inputs
from edgekit.errors import EdgekitError
from edgekit.frame import DeviceImage

GraphFunction = Callable[[Feeds], dict[str, Array]]


class FunctionRunner:
    """A `Runner` that calls the function `run`, and stores its state in host memory."""

    crop_seconds = copy_seconds = 0.0

    def __init__(self, run: GraphFunction) -> None:
        self._run = run
        self._state: dict[str, Array] = {}

    def set_state(self, feeds: Feeds) -> None:
        self._state.update({name: array.copy() for name, array in feeds.items()})

    def get_state(self) -> dict[str, Array]:
        return {name: array.copy() for name, array in self._state.items()}

    def run(self, feeds: Inputs) -> dict[str, Array]:
        arrays = dict(self._state)
        self.crop_seconds = 0.0
        for name, value in feeds.items():
            if isinstance(value, CropBatch):
                start_time = perf_counter()
                value = value.extract()
                self.crop_seconds += perf_counter() - start_time
            arrays[name] = value
        outputs = dict(self._run(arrays))
        self._state.update(
            {
                name: outputs.pop(NEXT_STATE_PREFIX + name)
                for name in self._state
                if NEXT_STATE_PREFIX + name in outputs
            }
        )
        return outputs

    def get_padded_batch_size(self, rows: int) -> int:
        return rows

    def close(self) -> None:
        self._state.clear()


class FunctionBackend:
    """A `Backend` whose `graphs` are functions, by graph name. `batch` is the maximum batch size in rows."""

    name = description = "functions"
    on_gpu = False

    def __init__(self, graphs: Mapping[str, GraphFunction], batch: int = 1) -> None:
        self._graphs = dict(graphs)
        self._max_batch_size = batch

    def create_runner(self, graph: str) -> FunctionRunner:
        return FunctionRunner(self._graphs[graph])

    def wrap_device_array(self, array: Any) -> DeviceImage:
        raise EdgekitError(
            "This frame is on a GPU, and the model runs on the CPU.",
            'Load the model with backend="tensorrt", or pass a NumPy array.',
        )

    def profile_layers(self, graph: str, feeds: Feeds) -> dict[str, float]:
        return {}

    def get_max_batch_size(self, graph: str) -> int:
        return self._max_batch_size

    def close(self) -> None:
        self._graphs.clear()
