"""A user's own network, which maps named input arrays to named output arrays."""

from collections.abc import Mapping

import numpy as np

from edgekit.arrays import Array
from edgekit.backends.model import Model
from edgekit.backends.protocol import Backend
from edgekit.bundle.settings import GraphSettings
from edgekit.crops import Crop, CropBatch, Inputs, create_letterbox_crop, create_whole_frame_crop
from edgekit.errors import EdgekitError
from edgekit.frame import FrameLike


class GraphModel(Model):
    """A model with the single graph `main`. It is thread-safe."""

    __slots__ = ("_settings",)

    def __init__(self, backend: Backend, settings: GraphSettings) -> None:
        super().__init__(backend)
        self._settings = settings

    @property
    def settings(self) -> GraphSettings:
        return self._settings

    def warm_up(self) -> None:
        self.run(
            {
                name: np.zeros(self.settings.get_typical_shape(name), spec.dtype)
                for name, spec in self.settings.inputs.items()
            }
        )

    def run(self, feeds: Inputs) -> dict[str, Array]:
        """Return the outputs by name. `feeds` maps each input's name to an array of its type and shape."""
        validate_graph_inputs(feeds, self._settings)
        self._batcher.stage_timer.start()
        return self._batcher.run("main", feeds)


def validate_graph_inputs(feeds: Inputs, settings: GraphSettings) -> None:
    """Raise an `EdgekitError` unless `feeds` has the names, types and shapes that `settings` declares."""
    inputs: Inputs = {}
    if isinstance(feeds, Mapping):
        inputs = {
            name: value if isinstance(value, CropBatch) else np.asarray(value)
            for name, value in feeds.items()
        }
    if inputs.keys() == settings.inputs.keys() and _matches_specs(inputs, settings):
        return
    actual = "; ".join(f"{name}: {array.dtype} {list(array.shape)}" for name, array in inputs.items())
    expected = [
        f"{name}: {spec.dtype} [{', '.join(map(str, spec.shape))}]" for name, spec in settings.inputs.items()
    ]
    ranges = [f"{name} from {low} to {high}" for name, (low, _, high) in settings.dims.items()]
    raise EdgekitError(
        f"The model was given {actual or 'no dict of named arrays'}.",
        f"It takes {'; '.join(expected + ranges)}.",
    )


def _matches_specs(inputs: Inputs, settings: GraphSettings) -> bool:
    axis_sizes: dict[str, int] = {}
    for name, spec in settings.inputs.items():
        if inputs[name].dtype != spec.dtype or len(inputs[name].shape) != len(spec.shape):
            return False
        for size, expected_size in zip(inputs[name].shape, spec.shape, strict=True):
            if size != (
                axis_sizes.setdefault(expected_size, size)
                if isinstance(expected_size, str)
                else expected_size
            ):
                return False
    return all(settings.dims[name][0] <= size <= settings.dims[name][2] for name, size in axis_sizes.items())


def create_image_crops(frame: FrameLike, settings: GraphSettings) -> dict[str, CropBatch]:
    """Return `frame` as a crop request for a model whose only input is an image, at its typical shape."""
    (name,) = settings.inputs
    shape = settings.get_typical_shape(name)
    batch_size, height, width, _ = shape
    create_crop = create_letterbox_crop if settings.letterbox else create_whole_frame_crop
    crop: Crop = create_crop(frame, (width, height))
    return {name: CropBatch([crop] * batch_size, shape)}


def create_image_inputs(frame: FrameLike, settings: GraphSettings) -> dict[str, Array]:
    """Return the result of `create_image_crops` as arrays on the host."""
    return {name: crops.extract() for name, crops in create_image_crops(frame, settings).items()}
