"""Recording probes: the unmodified network's inputs and outputs on generated scenes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import cv2
import numpy as np

from edgekit.arrays import Array, BgrImage
from edgekit.backends.functions import GraphFunction
from edgekit.backends.recording import create_recording_backend
from edgekit.bundle import probes
from edgekit.bundle.probes import Probe
from edgekit.bundle.settings import Settings
from edgekit.evaluation.one_pass import track_target
from edgekit.loading import create_model
from edgekit.media.generated import generate_clip

# For each frame of each clip: the target's shift in x and y, in box sizes, and its width and height factors.
# An engine that ignores motion or scale must have a large error on some probe.
_TARGET_MOTIONS = (
    ((0.35, -0.2, 1.15, 1.15), (-0.1, 0.3, 1.15, 1.15), (0.3, 0.1, 1.0, 1.0)),
    ((-0.3, -0.3, 0.85, 0.85), (0.15, -0.05, 0.88, 0.88), (-0.25, 0.35, 1.3, 0.9)),
    ((-0.4, 0.15, 0.8, 1.2), (0.05, -0.3, 1.2, 1.1)),
)
_PERSON_BOXES = ((60, 60, 70, 160), (300, 100, 140, 300), (500, 300, 30, 80))


def record_probes(
    functions: Mapping[str, GraphFunction], settings: Settings, batch: int = 4
) -> dict[str, list[Probe]]:
    """Return each graph's probes, of one batch row each."""
    calls: dict[str, list[Probe]] = defaultdict(list)
    backend = create_recording_backend(functions, lambda graph, call: calls[graph].append(call), batch)
    with create_model(backend, settings) as model:
        for seed, motions in enumerate(_TARGET_MOTIONS):
            source, (box,) = generate_clip(1, seed)
            first_frame = next(iter(source))
            if settings.task == "reid":
                model.embed(first_frame, [box, *_PERSON_BOXES])
            else:
                list(track_target(model, _generate_moving_frames(first_frame, box, motions), box))
    return {
        name: probes.select_evenly(probes.split_batches(graph_calls), probes.MAX_EXPORTED_PROBES)
        for name, graph_calls in calls.items()
    }


def _generate_moving_frames(
    first_frame: BgrImage, box: Array, motions: tuple[tuple[float, ...], ...]
) -> Iterator[BgrImage]:
    yield first_frame
    origin = box[:2] + box[2:] / 2
    centre = origin
    scale = np.ones(2)
    for motion in motions:
        centre = centre + box[2:] * scale * motion[:2]
        scale = scale * motion[2:]
        matrix = np.column_stack([np.diag(scale), centre - scale * origin])
        yield cv2.warpAffine(first_frame, matrix, first_frame.shape[1::-1], borderMode=cv2.BORDER_REFLECT)
