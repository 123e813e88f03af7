"""The probes of a quantised graph. They are generated, unless the user asks to store calibration samples."""

from collections.abc import Mapping, Sequence

import numpy as np

from edgekit.arrays import Array
from edgekit.backends.functions import GraphFunction
from edgekit.backends.recording import create_recording_backend
from edgekit.bundle import probes
from edgekit.bundle.probes import Probe
from edgekit.bundle.settings import Task
from edgekit.bundle.store import Bundle
from edgekit.calib.search import measure_output_noise
from edgekit.errors import EdgekitError
from edgekit.evaluation.one_pass import track_target
from edgekit.loading import create_model
from edgekit.media.generated import generate_clip
from edgekit.validation.synthetic_inputs import synthesize_feeds

# For a tracker, these are in addition to its exported probes.
_PROBE_COUNTS = {"tracking": 4, "reid": 8, "graph": 3}
_CANDIDATES_PER_PROBE = 4
_BAND_COUNT = 3
# The standard deviation of the bands' brightness, as a multiple of the crop's own.
_BAND_CONTRAST = 2.0


def select_samples(calls: Sequence[Probe], task: Task) -> list[Probe]:
    """Return evenly spaced calibration `calls`. Except for the `graph` task, each result is one batch row."""
    return probes.select_evenly(
        calls if task == "graph" else probes.split_batches(calls), _PROBE_COUNTS[task]
    )


def get_tracker_probes(bundle: Bundle, float_functions: Mapping[str, GraphFunction]) -> list[Probe]:
    """Return the `step` probes of `bundle` that come from generated scenes, without any stored samples."""
    manifest = bundle.manifest
    graph = manifest.graphs["step"]
    if manifest.format_version > 1 or manifest.calibration is None:
        return probes.split_batches(probes.unpack_probes(bundle.read(graph.probes)))[
            : probes.MAX_EXPORTED_PROBES
        ]
    # In a quantised bundle of format 1, every probe is a calibration sample.
    calls: list[tuple[str, Probe]] = []
    backend = create_recording_backend(
        float_functions, lambda name, call: calls.append((name, call)), graph.cpu_batch
    )
    frames, boxes = generate_clip(4 * probes.MAX_EXPORTED_PROBES)
    with create_model(backend, manifest.settings) as tracker:
        list(track_target(tracker, list(frames)[::4], boxes[0]))
    return probes.select_evenly(
        probes.split_batches([call for name, call in calls if name == "step"]), probes.MAX_EXPORTED_PROBES
    )


def synthesize_probes(
    calls: Sequence[Probe], task: Task, run_float: GraphFunction, run_int8: GraphFunction | None
) -> list[Probe]:
    """Return generated probes with the value distribution of the calibration `calls`.

    An engine's tolerance is proportional to the simulated INT8 error on the probes, so the candidates on which
    `run_int8` has the lowest error are selected.
    """
    count = _PROBE_COUNTS[task]
    samples = [call.inputs for call in select_samples(calls, task)]
    candidates = []
    for seed in range(count * _CANDIDATES_PER_PROBE):
        offset = seed % len(samples)
        feeds = synthesize_feeds(samples[offset:] + samples[:offset], seed)
        if task == "reid":
            feeds = {name: _add_colour_bands(crops, seed) for name, crops in feeds.items()}
        outputs = run_float(feeds)
        if all(np.isfinite(array).all() for array in outputs.values()):
            candidates.append(Probe(feeds, outputs))
    if not candidates:
        raise EdgekitError(
            "The float model's outputs are not finite on generated inputs, so no probes can be generated.",
            "Pass --store-samples to store a few calibration inputs in the bundle as its probes.",
        )
    if run_int8 is not None:
        candidates.sort(key=lambda probe: measure_output_noise(run_int8, [probe], ()))
    return candidates[:count]


def _add_colour_bands(crops: Array, seed: int) -> Array:
    """Tint horizontal bands of the uint8 `crops`, [N, height, width, 3], as clothes do.

    Crops with equal colour statistics have similar embeddings, which would hide an engine's frozen output.
    """
    random = np.random.default_rng(seed)
    tints = random.normal(size=(_BAND_COUNT, 1, 1)) + 0.5 * random.normal(size=(_BAND_COUNT, 1, 3))
    height = crops.shape[1]
    row_tints = tints[np.arange(height) * _BAND_COUNT // height]
    mean = crops.mean((0, 1, 2))
    deviations = crops - mean + _BAND_CONTRAST * crops.std((0, 1, 2)) * row_tints
    return np.clip(mean + deviations / np.hypot(1, _BAND_CONTRAST), 0, 255).astype(np.uint8)
