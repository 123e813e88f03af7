"""The order of numbered files, and whether their names form one sequence."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

from edgekit.errors import EdgekitError

_INTEGER = re.compile(r"(\d+)")
# A run with two dots or more, such as the date 2024.1.9, is a list of integers.
_DECIMAL_OR_INTEGER = re.compile(r"((?<![\d.])\d+\.\d+(?!\.?\d)|\d+)")
_ROBOFLOW_HASH = re.compile(r"\.rf\.[0-9a-f]{32}$")
_CAMERA_NUMBER = re.compile(r"(?i)cam(era)?\d(?!\d)")


def split_numbers(name: str, number_pattern: re.Pattern[str] = _INTEGER) -> tuple[Decimal | str, ...]:
    """Return `name` as alternating lower-case text and numbers, which is a sort key that puts 2 before 10."""
    parts = number_pattern.split(name.lower())
    return tuple(Decimal(part) if index % 2 else part for index, part in enumerate(parts))


def get_name_pattern(path: Path) -> str:
    """Return the stem of `path` in lower case, with each number replaced by #."""
    return _DECIMAL_OR_INTEGER.sub("#", _ROBOFLOW_HASH.sub("", path.stem.lower()))


def sort_numbered_files(paths: Sequence[Path]) -> list[Path]:
    """Return `paths` in numeric order.

    A dot between digits is a decimal point in `0.25.png`, and precedes a counter in `cam1.10.png`. Raises
    EdgekitError if the order depends on that difference and the names do not determine it.
    """
    counter_order = sorted(paths, key=lambda path: (split_numbers(path.stem), path.name))
    if len({get_name_pattern(path) for path in paths}) > 1:
        return counter_order
    decimal_order = sorted(counter_order, key=lambda path: split_numbers(path.stem, _DECIMAL_OR_INTEGER))
    if counter_order == decimal_order:
        return counter_order
    # The orders differ, so the digits after the dot have no fixed width.
    fields = [field for path in paths for field in re.findall(r"(?<=\d\.)\d+", path.stem)]
    min_width = min(map(len, fields))
    longer_fields = [field for field in fields if len(field) > min_width]
    # A counter is not padded beyond its minimum width, and a fraction does not end in a redundant zero.
    is_decimal = any(field.startswith("0") for field in longer_fields)
    is_counter = any(field.endswith("0") for field in longer_fields)
    if not (is_decimal or is_counter):
        is_decimal = _has_constant_step(decimal_order, _DECIMAL_OR_INTEGER)
        is_counter = _has_constant_step(counter_order, _INTEGER)
    if is_decimal != is_counter:
        return decimal_order if is_decimal else counter_order
    first, second = next(
        pair for pair in zip(counter_order, decimal_order, strict=True) if pair[0] != pair[1]
    )
    raise EdgekitError(
        f"The order of the files in {first.parent} is ambiguous: {first.name} precedes {second.name} if the digits "
        "after the dot are a counter, and follows it if they are a fraction.",
        "Rename the files so that the digits after the dot have a fixed width.",
    )


def _has_constant_step(paths: Sequence[Path], number_pattern: re.Pattern[str]) -> bool:
    """Return whether the numbers in `paths` are evenly spaced, to within 5% for rounded timestamps."""
    values = [sum(map(Decimal, number_pattern.findall(path.stem))) for path in paths]
    steps = [float(later - earlier) for earlier, later in pairwise(values)]
    return len(steps) > 1 and 0 < max(steps) <= 1.05 * min(steps)


def require_single_sequence(paths: Sequence[Path]) -> None:
    """Raise EdgekitError if two of `paths` have one frame number, or if they are numbered in several patterns."""
    remedy = "Keep the frames of one sequence in a directory of their own, with names that differ only in a number."
    path_by_numbers: dict[tuple[Decimal | str, ...], Path] = {}
    for path in paths:
        stem = _ROBOFLOW_HASH.sub("", path.stem)
        other = path_by_numbers.setdefault(split_numbers(_CAMERA_NUMBER.sub("", stem))[1::2] or (stem,), path)
        if other != path:
            raise EdgekitError(f"{other} and {path.name} have the same frame number.", remedy)
    path_by_pattern = {get_name_pattern(path): path for path in paths}
    if len(path_by_pattern) > 1 and any(_INTEGER.search(path.stem) for path in paths):
        first, second, *_ = path_by_pattern.values()
        raise EdgekitError(f"{first} and {second.name} are not named as one sequence.", remedy)


def parse_frame_numbers(paths: Sequence[Path]) -> list[int] | None:
    """Return the number in each stem of `paths`, or None unless the stems differ only in their last integer."""
    matches = [re.fullmatch(r"(.*?)(\d+)(\D*)", path.stem) for path in paths]
    if len({match and match.group(1, 3) for match in matches}) != 1:
        return None
    return [int(match[2]) for match in matches if match] or None
