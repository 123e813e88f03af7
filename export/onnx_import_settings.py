"""The settings of a user's ONNX graph that its file does not record: pixel conventions and dimension ranges."""

from pathlib import Path
from typing import Any

from edgekit.bundle.settings import GraphSettings, Pixels, TensorSpec
from edgekit.errors import EdgekitError
from edgekit.export.settings_file import apply_overrides, read_tables

_PIXELS_EXAMPLE = (
    'For example: [pixels] order = "rgb", white = 1, mean = [0, 0, 0], std = [1, 1, 1], a line each.'
)


def read_graph_settings(
    inputs: dict[str, TensorSpec], path: Path | None
) -> tuple[GraphSettings, Pixels | None]:
    tables = read_tables(path, ("pixels", "shapes")) if path else {}
    dims = _parse_dimension_ranges(inputs, tables.get("shapes", {}))
    if path is None or "pixels" not in tables:
        return GraphSettings(inputs, dims), None
    table = {name.lower(): value for name, value in tables["pixels"].items()}
    image_names = [
        name
        for name, spec in inputs.items()
        if spec.dtype == "float32" and len(spec.shape) == 4 and spec.shape[1] == 3
    ]
    image = table.pop("input", image_names[0] if len(image_names) == 1 else None)
    letterbox = table.pop("letterbox", False)
    if image not in image_names:
        raise EdgekitError(
            f"[pixels] needs one float32 input of shape [N, 3, height, width]; the graph has {image_names or 'none'}.",
            'Name it under [pixels] as input = "NAME", or remove [pixels].',
        )
    if missing := [name for name in ("order", "white") if name not in table]:
        raise EdgekitError(f"[pixels] in {path} does not state {' or '.join(missing)}.", _PIXELS_EXAMPLE)
    if not isinstance(letterbox, bool):
        raise EdgekitError(f"letterbox in {path} is {letterbox!r}.", "Write true or false, without quotes.")
    batch, _, height, width = inputs[image].shape
    frame_inputs = {**inputs, image: TensorSpec("uint8", (batch, height, width, 3))}
    return GraphSettings(frame_inputs, dims, image, letterbox), apply_overrides(
        Pixels(), {"pixels": table}, "pixels", path
    )


def _describe_input(name: str, spec: TensorSpec) -> str:
    axes = [f"{size} is axis {axis}" for axis, size in enumerate(spec.shape) if isinstance(size, str)]
    shape = f"`{name}` [{', '.join(map(str, spec.shape))}]"
    return f"{shape}, where {' and '.join(axes)}" if axes else shape


def _parse_dimension_ranges(
    inputs: dict[str, TensorSpec], table: dict[str, Any]
) -> dict[str, tuple[int, int, int]]:
    names = list(
        dict.fromkeys(size for spec in inputs.values() for size in spec.shape if isinstance(size, str))
    )
    lines = "; ".join(f'"{name}" = [smallest, typical, largest]' for name in names)
    remedy = (
        f"In the file given to --settings, write under [shapes]: {lines}." if names else "Remove [shapes]."
    )
    if unknown := [name for name in table if name not in names]:
        raise EdgekitError(f"No input has a size named {unknown[0]!r}.", remedy)
    if missing := [name for name in names if name not in table]:
        raise EdgekitError(
            f"The graph leaves these sizes open, and TensorRT needs their ranges: {', '.join(missing)}. "
            f"They lie in {'; '.join(_describe_input(name, spec) for name, spec in inputs.items())}.",
            remedy,
        )
    dims = {}
    for name, value in table.items():
        sizes = value if isinstance(value, list) else [value] * 3
        if (
            len(sizes) != 3
            or any(type(size) is not int for size in sizes)
            or not 1 <= sizes[0] <= sizes[1] <= sizes[2]
        ):
            raise EdgekitError(f"{name} = {value} is not one size, or three rising sizes from 1 up.", remedy)
        dims[name] = (sizes[0], sizes[1], sizes[2])
    return dims
