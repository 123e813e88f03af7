import numpy as np
import pytest

torch = pytest.importorskip("torch")

from edgekit.backends.onnxrt import load_graph  # noqa: E402
from edgekit.export.family import GraphSpec  # noqa: E402
from edgekit.export.models import memtrack  # noqa: E402
from edgekit.export.networks import load_network  # noqa: E402
from edgekit.export.registry import MODELS  # noqa: E402
from edgekit.export.tracing import trace_graph  # noqa: E402
from edgekit.graphs.half import with_half_rounding  # noqa: E402


class Recurrence(torch.nn.Module):
    def __init__(self, controller):
        super().__init__()
        self.controller = controller

    def forward(self, search, view, *state):
        _, next_state = self.controller(search, view, view, memtrack.State(*state), 1)
        return tuple(x if name == "memory" else x[:, 0] for name, x in next_state._asdict().items())


@pytest.mark.slow
@pytest.mark.parametrize("rounded", [False, True])
def test_the_state_stays_bounded_over_10000_frames(rounded, golden_checkpoint, clip):
    """The backbone has no state, so its features of 12 frames are computed once and replayed in random order."""
    spec = MODELS["memtrack"]
    network = load_network("memtrack", str(golden_checkpoint("memtrack"))).network
    init = network.create_graphs(spec.presets["default"], spec.pixels, "folded")["init"]

    def trace_and_load(graph, example):
        content = trace_graph(graph, example)
        return load_graph(with_half_rounding(content) if rounded else content)

    class BackboneFeatures(memtrack.MemTrackInitGraph):
        def forward(self, crop):
            return self.backbone(memtrack.to_nchw(crop, 255))

    crops = [frame[None, 100:355, 300:555] for frame in clip[0][::3]]
    features = trace_and_load(
        GraphSpec(BackboneFeatures(init.module.backbone, network), ("crop",), ("y",)), {"crop": crops[0]}
    )
    searches = [features({"crop": crop})["y"] for crop in crops]
    views = [search[0, :, 8:14, 8:14].reshape(1, 256, 36).transpose(0, 2, 1).copy() for search in searches]
    state = trace_and_load(init, init_inputs := {"exemplar": crops[0][:, 64:191, 64:191].copy()})(init_inputs)
    del state["template"]  # The template affects the response, but not the state.
    fields = memtrack.State._fields
    recurrence = GraphSpec(
        Recurrence(network.RNN),
        ("search", "view", *fields),
        tuple(f"next_{name}" for name in fields),
    )
    step = load_graph(trace_graph(recurrence, {"search": searches[0], "view": views[0], **state}))
    max_feature = max(np.abs(view).max() for view in views)
    for index in np.random.default_rng(0).integers(len(crops), size=10_000):
        state |= dict(
            zip(
                fields, step({"search": searches[index], "view": views[index], **state}).values(), strict=True
            )
        )
        # Each step multiplies usage by 0.99 and adds at most 2, so its sum is at most 200.
        assert (
            np.abs(state["memory"]).max() <= max_feature * 1.001
            and np.abs(state["hidden"]).max() <= 1
            and state["usage"].sum() <= 200
        )
    assert all(np.isfinite(array).all() for array in state.values())
