"""A detector's unmodified ONNX file as an in-memory bundle, which both backends accept."""

import hashlib
from pathlib import Path

import numpy as np

from edgekit.arrays import Feeds
from edgekit.bundle.manifest import Graph, Manifest, Variant, Weights
from edgekit.bundle.probes import Probe, pack_probes
from edgekit.bundle.settings import GraphSettings
from edgekit.bundle.store import Bundle
from edgekit.errors import EdgekitError
from edgekit.graphs.editing import get_input_specs, read_model
from edgekit.media.generated import generate_feeds, generate_image
from edgekit.validation.comparison import SCORES_SUFFIX
from edgekit.validation.reference import load_reference

# The file may be in FP16.
_TOLERANCE = 2e-2


def create_bundle_from_onnx(path: Path) -> Bundle:
    content = read_model(path).SerializeToString()
    inputs = get_input_specs(content)
    if any(isinstance(size, str) for spec in inputs.values() for size in spec.shape[1:]):
        raise EdgekitError(
            f"{path} does not fix its image size.",
            f"State the size under [shapes] in a settings file, then use the bundle from: "
            f"edgekit export {path} --settings F.toml -o BUNDLE",
        )
    dims = {size: (1, 1, 1) for spec in inputs.values() for size in spec.shape if isinstance(size, str)}
    settings = GraphSettings(inputs, dims)
    try:
        run = load_reference(content)
        calls = [(feeds, run(feeds)) for feeds in _generate_probe_inputs(settings)]
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise EdgekitError(
            f"{path} does not run as it is: {error}", f"Try: edgekit export {path} -o BUNDLE"
        ) from error
    # Only the first output is read. Pixels in the wrong range may overflow it.
    name = next(iter(calls[0][1]))
    probes = [Probe(feeds, {name: outputs[name]}) for feeds, outputs in calls]
    probes = [probe for probe in probes if np.isfinite(probe.outputs[name]).all()] or probes
    files = {"main.onnx": content, "probes.npz": pack_probes(probes)}
    tolerances = dict.fromkeys((name, name + SCORES_SUFFIX), _TOLERANCE)
    variants = (Variant("main.onnx", "fp32", "standard", tolerances=tolerances),)
    manifest = Manifest(
        model=path.name,
        precision="fp32",
        settings=settings,
        weights=Weights(path.name, "as its author states"),
        graphs={"main": Graph(variants, "probes.npz", dims, 1)},
        files={name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
    )
    return Bundle(path, manifest, files)


def _generate_probe_inputs(settings: GraphSettings) -> list[Feeds]:
    """Return two inputs, with pixels up to 1 and up to 255, because the file does not state its range."""
    calls: list[Feeds] = []
    for seed, white in enumerate((1, 255)):
        feeds = generate_feeds(settings, seed)
        for array in feeds.values():
            if array.ndim == 4 and array.shape[1] == 3:
                image = generate_image(seed, width=array.shape[3], height=array.shape[2])
                array[:] = image.transpose(2, 0, 1) * (white / 255)
        calls.append(feeds)
    return calls
