"""Delimited text files, as benchmarks, editors and spreadsheets save them. See docs/detection-files.md."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from edgekit.datasets.columns import count_known_names
from edgekit.errors import EdgekitError
from edgekit.files import read_text

# A delimiter is tried only if those before it fail, because a comma may also be the decimal mark.
_DELIMITERS = "\t;|, "
_BOX_COLUMN_COUNT = 4
_MIN_KNOWN_NAMES = 3
_NUMBER = re.compile(r"[-+]?((\d+([.,]\d+|\.)?|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
# A space follows the #, so that a spreadsheet's #N/A is not a comment.
_COMMENT = re.compile(r'^\s*#+\s.*|(^|\s)#+(\s[^"]*)?$')
# A cell whose comma cannot be a thousands separator.
_DECIMAL_COMMA = re.compile(r'(?<![^\s;"])-?(\d+,(\d\d?|\d{4,})|(0|\d{4,}),\d+)(e[-+]?\d+)?(?=,?([\s;"]|$))')
_DECIMAL_POINT = re.compile(r"\.(\d\d?|\d{4,})\b|\b(0|\d{4,})\.\d")
_THOUSANDS_POINT = re.compile(r"\b[1-9]\d{0,2}\.\d{3}\b")


@dataclass(frozen=True)
class Row:
    """A row's `cells`, and its `line_number` in the file, counted from 1."""

    line_number: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """A file's text, its `header` (empty if it has none), and the 0-based index of its first data line."""

    path: Path
    text: str
    delimiter: str
    header: tuple[str, ...]
    first_data_index: int

    def iterate_rows(self) -> Iterator[Row]:
        """Yield the data rows, without trailing empty cells. Under a header, each has one cell for each name."""
        lines = islice(_iterate_lines(self.text), self.first_data_index, None)
        uncommented_lines = (_COMMENT.sub("", line) if "#" in line else line for line in lines)
        for line_number, cells in enumerate(
            _split_lines(self.path, uncommented_lines, self.delimiter), self.first_data_index + 1
        ):
            row = Row(line_number, _trim_cells(cells))
            if not row.cells:
                continue
            if self.header and not len(row.cells) <= len(self.header) <= len(cells):
                problem = f"the header has {len(self.header)} names for rows of {len(row.cells)} values"
                raise self.create_error(line_number, problem, "Give each column one name in the header.")
            yield Row(line_number, cells[: len(self.header)]) if self.header else row

    def parse_numbers(self, row: Row, indices: Sequence[int] | None = None) -> list[float]:
        """Return the cells of `row` at `indices`, or all of them, as numbers. An empty cell is NaN."""
        cells = row.cells if indices is None else [row.cells[index] for index in indices]
        try:
            return [float(cell) if cell else math.nan for cell in cells]
        except ValueError:
            return self._parse_decimal_commas(cells, row.line_number)

    def create_error(self, line_number: int, problem: str, remedy: str) -> EdgekitError:
        """Return an error that gives the path and `line_number` before `problem`."""
        return EdgekitError(f"{self.path}, line {line_number}: {problem}.", remedy)

    def _parse_decimal_commas(self, cells: list[str], line_number: int) -> list[float]:
        for cell in filter(None, cells):
            if not _NUMBER.fullmatch(cell):
                problem = f"{cell[:40]!r} is not a number"
                raise self.create_error(line_number, problem, "Correct or remove that line.")
        for cell in cells:
            if "." in cell or ("," in cell and not self._has_decimal_commas):
                problem = f"the separator in {cell!r} may mark either decimals or thousands"
                raise self.create_error(
                    line_number, problem, "Use decimal points and no thousands separators."
                )
        return [float(cell.replace(",", ".") or math.nan) for cell in cells]

    @cached_property
    def _has_decimal_commas(self) -> bool:
        return _DECIMAL_COMMA.search(self.text) is not None


def read_table(path: Path) -> Table:
    """Read `path`, whose first data row sets the delimiter. Titles and comments above that row are skipped."""
    text = read_text(path)
    preamble: list[str] = []
    delimiter = ","
    column_count = 0
    for line in _iterate_lines(text):
        if row_delimiter := _find_row_delimiter(path, _COMMENT.sub("", line)):
            delimiter = row_delimiter
            column_count = len(_split_line(path, line, delimiter))
            break
        preamble.append(line)
    # Semicolons come from locales where a point separates thousands.
    if delimiter == ";" and (match := _THOUSANDS_POINT.search(text)) and not _DECIMAL_POINT.search(text):
        raise EdgekitError(
            f"In {path}, the separator in {match[0]!r} may mark either decimals or thousands.",
            "Save it with commas between cells, and no thousands separators.",
        )
    headers = [_parse_header(path, line, delimiter, column_count) for line in preamble]
    header_indices = [index for index, names in enumerate(headers) if names]
    if not header_indices:
        return Table(path, text, delimiter, (), len(preamble))
    header_index = max(reversed(header_indices), key=lambda index: count_known_names(headers[index]))
    # Below the header, a line of several cells is data, even if it has no numbers.
    first_data_index = next((index for index in header_indices if index > header_index), len(preamble))
    return Table(path, text, delimiter, tuple(_trim_cells(headers[header_index])), first_data_index)


def _find_row_delimiter(path: Path, line: str) -> str | None:
    """Return the delimiter that splits `line` into a box or into mostly numbers, or None if it is text."""
    candidates = []
    for delimiter in _DELIMITERS:
        cells = [cell for cell in _split_line(path, line, delimiter) if cell]
        number_count = sum(_NUMBER.fullmatch(cell) is not None for cell in cells)
        if number_count >= _BOX_COLUMN_COUNT:
            return delimiter
        if 2 * number_count > len(cells):
            candidates.append(delimiter)
    return max(candidates, key=line.count, default=None)


def _parse_header(path: Path, line: str, delimiter: str, column_count: int) -> list[str]:
    """Return the names in `line`, or none if it is a title or a comment. Unknown names are refused by the caller."""
    # NumPy writes the header as a comment, with any delimiter.
    splits = {other: _split_line(path, line.lstrip("# "), other) for other in delimiter + _DELIMITERS}
    for names in splits.values():
        if count_known_names(names) >= _MIN_KNOWN_NAMES:
            return names
    is_comment = _COMMENT.match(line)
    if is_comment or delimiter != " ":
        del splits[" "]
    names = max(splits.values(), key=len)
    is_header = sum(map(bool, names)) >= _BOX_COLUMN_COUNT and (not is_comment or len(names) == column_count)
    return names if is_header else []


def _iterate_lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r"(?m)^.*", text))


def _split_line(path: Path, line: str, delimiter: str) -> list[str]:
    return next(_split_lines(path, [line], delimiter))


def _split_lines(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = (line.expandtabs(1).strip() for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row_count, cells in enumerate(reader, 1):
            # An unclosed quote would silently consume the rows after it.
            if reader.line_num != row_count:
                raise csv.Error(f"a quote in data row {row_count} is not closed on that line")
            yield [cell.strip(" \t',") for cell in cells]
    except csv.Error as error:
        raise EdgekitError(f"{path} is not delimited text: {error}.", "Save it as CSV.") from error


def _trim_cells(cells: list[str]) -> list[str]:
    if cells and cells[-1]:
        return cells
    return cells[: next((count for count in range(len(cells), 0, -1) if cells[count - 1]), 0)]
