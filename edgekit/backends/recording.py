"""Recording a model's graph inputs and outputs, which become probes and calibration data."""

from collections.abc import Callable, Mapping

from edgekit.arrays import Array, Feeds
from edgekit.backends.functions import FunctionBackend, GraphFunction
from edgekit.bundle.probes import Probe


def create_recording_backend(
    graphs: Mapping[str, GraphFunction], on_call: Callable[[str, Probe], None], batch: int = 1
) -> FunctionBackend:
    """Return a backend that reports every graph call.

    Args:
        graphs: The functions to run, by graph name.
        on_call: Called after each run with the graph's name and a `Probe` of its inputs and outputs.
        batch: The maximum batch size, in rows.
    """

    def wrap_graph(graph: str, run: GraphFunction) -> GraphFunction:
        def run_and_record(feeds: Feeds) -> dict[str, Array]:
            outputs = run(feeds)
            on_call(graph, Probe(feeds, outputs))
            return outputs

        return run_and_record

    return FunctionBackend({graph: wrap_graph(graph, run) for graph, run in graphs.items()}, batch)
