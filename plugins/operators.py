"""The two deformable operators as immutable values: their settings, border rules and shape inference.

The kernels, graph passes, plugins and PyTorch layers all take these, so validation is written once.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from math import isfinite, prod
from typing import Any, NamedTuple, TypeVar, get_origin

import numpy as np

Shape = tuple[Any, ...]
"""Sizes of the axes. `None` is a dynamic size."""

Pair = int | Sequence[int]


class Border(NamedTuple):
    """The sampling rule near the ends of an axis of `size` pixels. Pixel centres are at integers.

    A position is valid from `start` to `size + end`, inclusive if `closed`. Any other position, including NaN,
    samples 0. Beyond the outermost centres, the edge pixel is replicated if `clamps`, and otherwise interpolated
    with zero padding.
    """

    start: np.float32
    end: np.float32
    closed: bool
    clamps: bool


ZERO_BORDER = Border(np.float32(-1), np.float32(0), closed=False, clamps=False)
LEGACY_BORDER = Border(np.float32(0), np.float32(0), closed=False, clamps=True)
MMCV_POOL_BORDER = Border(np.float32(-1), np.float32(0), closed=True, clamps=True)
AUTHORS_POOL_BORDER = Border(np.float32(-0.5), np.float32(-0.5), closed=True, clamps=True)

MIN_AUTHORS_ROI_SIZE = np.float32(0.1)

# Adaptive samples are more than half a pixel apart. After those before the image are skipped, `2 * size +
# SAMPLE_COUNT_MARGIN` samples therefore cover an axis, which bounds the work for a very large RoI.
SAMPLE_COUNT_MARGIN = 8


@dataclass(frozen=True)
class DeformConv:
    """Deformable convolution of (input, weight, offset, [bias], [mask]), as ONNX defines it.

    `pads` is (top, left, bottom, right). `legacy_border` selects the authors' 2017 rule.
    """

    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...] = (1, 1)
    pads: tuple[int, ...] = (0, 0, 0, 0)
    dilations: tuple[int, ...] = (1, 1)
    group: int = 1
    offset_group: int = 1
    legacy_border: bool = False

    RANKS = (4, 4, 4, 1, 4)
    REQUIRED_INPUTS = 3

    def __post_init__(self) -> None:
        _require_integers("kernel size", self.kernel_shape, count=2, minimum=1)
        _require_integers("stride", self.strides, count=2, minimum=1)
        _require_integers("padding", self.pads, count=4, minimum=0)
        _require_integers("dilation", self.dilations, count=2, minimum=1)
        _require_integers("groups and offset groups", (self.group, self.offset_group), count=2, minimum=1)

    @property
    def taps(self) -> int:
        return self.kernel_shape[0] * self.kernel_shape[1]

    @property
    def border(self) -> Border:
        return LEGACY_BORDER if self.legacy_border else ZERO_BORDER

    def get_columns_shape(self, input: Shape, offset: Shape, mask: Shape | None = None) -> Shape:
        """Validate the `input`, `offset` and `mask` shapes, and return that of the samples: [N, C x taps, oH,
        oW].
        """
        batch, channels, *size = require_shape("input", input, "N, C, H, W")
        _require_multiple("input channels", channels, "offset groups", self.offset_group)
        rows, columns = (self._compute_output_size(axis, size[axis]) for axis in (0, 1))
        points = self.offset_group * self.taps
        layout = "N, {}offset groups x kH x kW, output H, output W"
        batch, _, rows, columns = require_shape(
            "offset", offset, layout.format("2 x "), (batch, 2 * points, rows, columns)
        )
        if mask is not None:
            require_shape("mask", mask, layout.format(""), (batch, points, rows, columns))
        return batch, channels and channels * self.taps, rows, columns

    def get_output_shape(
        self, input: Shape, weight: Shape, offset: Shape, bias: Shape | None = None, mask: Shape | None = None
    ) -> Shape:
        """Validate the `input`, `weight`, `offset`, `bias` and `mask` shapes, and return [N, O, oH, oW]."""
        outputs, per_group, *_ = require_shape(
            "weight", weight, "O, C / groups, kH, kW", (None, None, *self.kernel_shape)
        )
        _require_multiple("output channels", outputs, "groups", self.group)
        input = require_shape("input", input, "N, C, H, W", (None, per_group and per_group * self.group))
        if bias is not None:
            require_shape("bias", bias, "O", (outputs,))
        batch, _, rows, columns = self.get_columns_shape(input, offset, mask)
        return batch, outputs, rows, columns

    def _compute_output_size(self, axis: int, size: int | None) -> int | None:
        if size is None:
            return None
        padding = self.pads[axis] + self.pads[axis + 2]
        span = self.dilations[axis] * (self.kernel_shape[axis] - 1) + 1
        minimum = max(span - padding, 1)
        if size < minimum:
            name = ("height", "width")[axis]
            raise ValueError(f"input {name}: expected at least {minimum} for this kernel, got {size}")
        return (size + padding - span) // self.strides[axis] + 1


@dataclass(frozen=True)
class DeformPool:
    """Deformable RoI pooling of (input, rois, [offset]), position-sensitive if `group_size` > 1.

    `output_size` is (rows, columns) of bins. `spatial_scale` converts RoI coordinates to input pixels, and
    `offset_scale` converts offsets to fractions of the RoI's size. `samples` is the sample count per bin and
    axis; 0 is adaptive, about one per pixel. `authors_form` differs from mmcv's form in rounding, in the sample
    positions and in excluding samples outside the image from the mean.
    """

    output_size: tuple[int, ...]
    spatial_scale: float
    offset_scale: float
    samples: int
    group_size: int = 1
    authors_form: bool = False

    RANKS = (4, 2, 4)
    REQUIRED_INPUTS = 2

    def __post_init__(self) -> None:
        _require_integers("output size", self.output_size, count=2, minimum=1)
        _require_integers("samples per bin", (self.samples,), count=1, minimum=int(self.authors_form))
        _require_integers("group size", (self.group_size,), count=1, minimum=1)
        if not (isfinite(self.spatial_scale) and self.spatial_scale > 0):
            raise ValueError(f"spatial scale: expected a positive number, got {self.spatial_scale}")
        if not isfinite(self.offset_scale):
            raise ValueError(f"offset scale: expected a finite number, got {self.offset_scale}")

    @property
    def border(self) -> Border:
        return AUTHORS_POOL_BORDER if self.authors_form else MMCV_POOL_BORDER

    @property
    def phase(self) -> float:
        """The position of a sample within its interval of the bin, as a fraction of that interval."""
        return 0.0 if self.authors_form else 0.5

    def get_cell_indices(self, axis: int, count: int) -> list[int]:
        """Return, for each bin along `axis`, the index of the cell it starts in when the RoI has `count` equal
        cells.
        """
        bins = self.output_size[axis]
        return [index * count // bins for index in range(bins)]

    def get_bin_maps(self, classes: int) -> np.ndarray:
        """Return the map that each [class, bin row, bin column] reads, of an image's `classes` x group_size^2
        maps.
        """
        maps = np.arange(classes * self.group_size**2, dtype=np.int64).reshape(classes, self.group_size, -1)
        return maps[:, self.get_cell_indices(0, self.group_size)][
            :, :, self.get_cell_indices(1, self.group_size)
        ]

    def get_output_shape(self, input: Shape, rois: Shape, offset: Shape | None = None) -> Shape:
        """Validate the `input`, `rois` and `offset` shapes, and return [R, C / group_size^2, *output_size]."""
        images, channels, *size = require_shape("input", input, "N, C, H, W")
        if 0 in (channels, *size):
            raise ValueError(f"input: expected at least one channel and pixel, got shape {input}")
        _require_multiple("input channels", channels, "group size squared", self.group_size**2)
        outputs = channels and channels // self.group_size**2
        count, _ = require_shape("rois", rois, "R, (image x1 y1 x2 y2)", (None, 5))
        if count and images == 0:
            raise ValueError(f"input: expected at least one image for {count} RoIs, got shape {input}")
        if offset is not None and self.authors_form:
            _, offset_channels, *parts = require_shape(
                "offset", offset, "R, 2 x classes, parts, parts", (count,)
            )
            if 0 in (offset_channels, *parts):
                raise ValueError(f"offset: expected at least one class and part, got shape {offset}")
            _require_multiple("offset channels", offset_channels, "x and y", 2)
            _require_multiple(
                "output channels", outputs, "classes", offset_channels // 2 if offset_channels else 1
            )
        elif offset is not None:
            require_shape("offset", offset, "R, 2, output H, output W", (count, 2, *self.output_size))
        return count, outputs, *self.output_size


Operator = DeformConv | DeformPool
AnyOperator = TypeVar("AnyOperator", DeformConv, DeformPool)


def infer_conv_operator(
    input: Shape, weight: Shape, offset: Shape, *, stride: Pair, padding: Pair, dilation: Pair, border: str
) -> DeformConv:
    """Return the operator for torchvision's `stride`, `padding` and `dilation`, and the `border` rule.

    Both group counts are inferred from the `input`, `weight` and `offset` shapes.
    """
    channels = require_shape("input", input, "N, C, H, W")[1]
    _, per_group, *kernel = require_shape("weight", weight, "O, C / groups, kH, kW")
    offset_channels = require_shape("offset", offset, "N, 2 x offset groups x kH x kW, output H, output W")[1]
    if 0 in weight:
        raise ValueError(f"weight: expected no empty axis, got shape {_format_shape(weight)}")
    _require_multiple("input channels", channels, "the weight's second axis", per_group)
    _require_multiple("offset channels", offset_channels, "2 x kH x kW", 2 * prod(kernel))
    groups = channels // per_group, offset_channels // (2 * prod(kernel))
    return DeformConv(
        tuple(kernel),
        to_pair(stride),
        to_symmetric_pads(padding),
        to_pair(dilation),
        *groups,
        is_legacy(border),
    )


def from_torchvision(kernel_shape: Sequence[int], settings: Sequence[int]) -> tuple[DeformConv, bool]:
    """Return (operator, use_mask) from `settings`, the last nine arguments of `torchvision::deform_conv2d`."""
    stride, padding, dilation = settings[0:2], settings[2:4], settings[4:6]
    groups, offset_groups, masked = settings[6:]
    op = DeformConv(
        tuple(kernel_shape),
        to_pair(stride),
        to_symmetric_pads(padding),
        to_pair(dilation),
        groups,
        offset_groups,
    )
    return op, bool(masked)


def create_mmcv_pool(
    output_size: Pair, spatial_scale: float, sampling_ratio: int, gamma: float
) -> DeformPool:
    return DeformPool(to_pair(output_size), spatial_scale, gamma, sampling_ratio)


def create_authors_pool(
    pooled_size: int, spatial_scale: float, group_size: int, sample_per_part: int, trans_std: float
) -> DeformPool:
    return DeformPool(
        to_pair(pooled_size), spatial_scale, trans_std, sample_per_part, group_size, authors_form=True
    )


def get_allowed_dtypes(name: str, feature_dtype: str) -> tuple[str, ...]:
    """Return the dtypes allowed for the input `name` when the features have `feature_dtype`.

    RoIs are always float32: float16 cannot distinguish adjacent pixels beyond 2048.
    """
    if name == "rois":
        return ("float32",)
    return (feature_dtype, "float32") if name == "offset" and feature_dtype != "float32" else (feature_dtype,)


def to_attributes(operator: Operator) -> dict[str, Any]:
    """Return the fields of `operator` as ONNX attributes or plugin fields: ints, floats and tuples of ints."""
    return {
        field.name: _convert_field(int if field.type is bool else field.type, getattr(operator, field.name))
        for field in fields(operator)
    }


def from_attributes(operator_class: type[AnyOperator], attributes: Mapping[str, Any]) -> AnyOperator:
    """Return an `operator_class` from the `attributes` of `to_attributes`. A scalar may be a one-element array."""
    missing = [field.name for field in fields(operator_class) if field.name not in attributes]
    if missing:
        raise ValueError(
            f"{operator_class.__name__}: expected attributes {missing} too, got {sorted(attributes)}"
        )
    return operator_class(
        **{field.name: _convert_field(field.type, attributes[field.name]) for field in fields(operator_class)}
    )


def to_pair(value: Pair) -> tuple[int, ...]:
    """Return (height, width) from `value`, which is such a pair or one number for both axes."""
    return tuple(value) if isinstance(value, Iterable) else (value, value)


def is_legacy(border: str) -> bool:
    if border not in ("zero", "legacy"):
        raise ValueError(f"border: expected 'zero' or 'legacy', got {border!r}")
    return border == "legacy"


def to_symmetric_pads(padding: Pair) -> tuple[int, ...]:
    """Return ONNX's (top, left, bottom, right) pads for a symmetric `padding`."""
    _require_integers("padding", to_pair(padding), count=2, minimum=0)
    return to_pair(padding) * 2


def require_shape(name: str, shape: Shape, axes: str, expected: Shape = ()) -> Shape:
    """Validate `shape`, of the input `name`, and return it with dynamic sizes filled in from `expected`.

    `axes` is a comma-separated list of axis names, which gives the rank. `expected` holds the leading sizes.
    """
    rank = axes.count(",") + 1
    expected = (*expected, *[None] * (rank - len(expected)))
    sizes = list(zip(shape, expected, strict=False))
    if len(shape) != rank or any(None not in pair and pair[0] != pair[1] for pair in sizes):
        raise ValueError(
            f"{name}: expected shape [{axes}] = {_format_shape(expected)}, got {_format_shape(shape)}"
        )
    return tuple(expected_size if size is None else size for size, expected_size in sizes)


def _format_shape(shape: Shape) -> str:
    return f"[{', '.join('any' if size is None else str(size) for size in shape)}]"


def _convert_field(field_type: Any, value: Any) -> Any:
    if get_origin(field_type) is tuple:
        return tuple(np.ravel(value).tolist())
    return field_type(np.asarray(value).item())


def _require_integers(name: str, values: Sequence[Any], count: int, minimum: int) -> None:
    if len(values) != count or not all(
        isinstance(value, int | np.integer) and value >= minimum for value in values
    ):
        expected = "an integer" if count == 1 else f"{count} integers"
        actual = values[0] if count == 1 else values
        raise ValueError(f"{name}: expected {expected} of at least {minimum}, got {actual}")


def _require_multiple(name: str, value: int | None, divisor_name: str, divisor: int) -> None:
    if value is not None and value % divisor:
        raise ValueError(f"{name}: expected a multiple of {divisor} ({divisor_name}), got {value}")
