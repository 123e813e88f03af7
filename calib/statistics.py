"""Activation statistics from one pass over the calibration data. Their size does not depend on the amount of data."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np
import onnx_ir as ir

from edgekit.arrays import Array, Feeds
from edgekit.bundle.manifest import QdqScheme
from edgekit.calib.activations import create_activation_reader
from edgekit.calib.placement import find_quantisable_layers, place_qdq_pairs
from edgekit.calib.weights import get_weight
from edgekit.errors import EdgekitError
from edgekit.graphs.editing import parse_model

# A bin is the top 16 bits of a float32. That is under 1% wide at any magnitude, so no range is needed first.
_BIN_COUNT = 2**16
_VALUES_PER_SAMPLE = 2**15
_PATCHES_PER_SAMPLE = 256


@dataclass
class Histogram:
    """With `keeps_full_range`, the tensor's range is `[low, high]` for every range method."""

    counts: Array = field(default_factory=lambda: np.zeros(_BIN_COUNT, np.int64))
    low: float = 0.0
    high: float = 0.0
    keeps_full_range: bool = False

    def add_values(self, values: Array, random: np.random.Generator) -> None:
        self.extend_range(values)
        flat = values.reshape(-1)
        if flat.size > _VALUES_PER_SAMPLE:
            flat = flat[random.integers(flat.size, size=_VALUES_PER_SAMPLE)]
        self.counts += np.bincount(flat.view(np.uint32) >> 16, minlength=_BIN_COUNT)

    def extend_range(self, values: Array) -> None:
        self.low, self.high = float(values.min(initial=self.low)), float(values.max(initial=self.high))

    def get_occupied_bins(self) -> tuple[Array, Array]:
        """Return the centre of each non-empty bin, in ascending order, and its count."""
        bins = np.flatnonzero(self.counts)
        centres = ((bins.astype(np.uint32) << 16) | 0x8000).view(np.float32).astype(np.float64)
        order = np.argsort(centres)
        return centres[order], self.counts[bins][order]


class PatchMoments:
    """Mean and covariance of the patches that a layer reads, for each of its groups. A linear layer's are rows."""

    def __init__(self, layer: ir.Node) -> None:
        _, channels, *self._kernel = get_weight(layer).shape
        self._groups = layer.attributes.get_int("group", 1)
        self._dilations = layer.attributes.get_ints("dilations", [1] * len(self._kernel))
        self._pads = layer.attributes.get_ints("pads", [0] * 2 * len(self._kernel))
        size = channels * int(np.prod(self._kernel))
        self._count = 0
        self._offset = np.zeros((self._groups, size), np.float32)
        self._sum = np.zeros((self._groups, size))
        self._products = np.zeros((self._groups, size, size), np.float32)

    def add_values(self, values: Array, random: np.random.Generator) -> None:
        rank = len(self._kernel)
        if not rank:
            values = values.reshape(-1, values.shape[-1])
        spans = [(taps - 1) * step + 1 for taps, step in zip(self._kernel, self._dilations, strict=True)]
        pads = [
            (before, max(after, span - before - size))
            for before, after, span, size in zip(
                self._pads[:rank], self._pads[rank:], spans, values.shape[2:], strict=True
            )
        ]
        padded = np.pad(values, [(0, 0), (0, 0), *pads]) if np.any(pads) else values
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, 2 + rank)))
        taps: list[Any] = [..., *(slice(None, None, step) for step in self._dilations)]
        windows = np.moveaxis(windows[tuple(taps)], 1, 1 + rank)
        indices = tuple(random.integers(size, size=_PATCHES_PER_SAMPLE) for size in windows.shape[: 1 + rank])
        patches = windows[indices].reshape(_PATCHES_PER_SAMPLE, self._groups, -1).transpose(1, 0, 2).copy()
        # Sums are taken relative to the first mean, because a large offset would cancel the covariance's digits.
        if not self._count:
            self._offset = patches.mean(1)
        patches -= self._offset[:, None]
        self._count += _PATCHES_PER_SAMPLE
        self._sum += patches.sum(1)
        self._products += patches.transpose(0, 2, 1) @ patches

    @property
    def mean(self) -> Array:
        return self._offset + self._sum / self._count

    @property
    def covariance(self) -> Array:
        centred_mean = self._sum / self._count
        return self._products / self._count - centred_mean[:, :, None] * centred_mean[:, None, :]


@dataclass(frozen=True)
class ActivationStatistics:
    histograms: dict[str, Histogram]
    moments: dict[str, PatchMoments]


def gather_statistics(content: bytes, samples: Iterable[Feeds], seed: int = 0) -> ActivationStatistics:
    """Return a histogram for every tensor that either scheme may quantise, and moments for every layer."""
    graph = parse_model(content).graph
    # Leaving layers in float can expose the parts of a concatenation, so they get histograms too.
    sources = [value for scheme in get_args(QdqScheme) for value in place_qdq_pairs(graph, scheme).tensors]
    histograms = {str(value.name): Histogram(keeps_full_range=_is_pixel_tensor(value)) for value in sources}
    layers = {str(node.name): node for node in find_quantisable_layers(graph)}
    input_names = {
        name: str(node.inputs[0].name) for name, node in layers.items() if node.inputs[0] is not None
    }
    if not layers:
        raise EdgekitError(
            "This graph has no convolution or linear layer with fixed weights, so nothing can be INT8.",
            "Deploy it as it is.",
        )
    moments = {name: PatchMoments(node) for name, node in layers.items()}
    run = create_activation_reader(content, [*histograms, *input_names.values()])
    random = np.random.default_rng(seed)
    for feeds in samples:
        tensors = run(feeds)
        for name, histogram in histograms.items():
            histogram.add_values(tensors[name], random)
        for name, moment in moments.items():
            moment.add_values(tensors[input_names[name]], random)
    # Pixels keep their full range, so that calibrating on dark images does not clip bright ones.
    if pixel_names := [name for name, histogram in histograms.items() if histogram.keeps_full_range]:
        for level in (0, 255):
            tensors = run(
                {name: np.full_like(x, level) if x.dtype == np.uint8 else x for name, x in feeds.items()}
            )
            for name in pixel_names:
                histograms[name].extend_range(tensors[name])
    return ActivationStatistics(histograms, moments)


def _is_pixel_tensor(value: ir.Value) -> bool:
    """Return whether `value` is a uint8 input that has only been moved, resampled and normalised."""
    while (node := value.producer()) is not None:
        source = node.inputs[0] if node.inputs else None
        if source is None or node.op_type in ("Conv", "MatMul", "Gemm"):
            return False
        value = source
    return value.dtype == ir.DataType.UINT8
