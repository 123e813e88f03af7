"""Any table, saved in any of the ways that editors and spreadsheets save one, reads back as it was."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgekit import EdgekitError
from edgekit.datasets.tables import read_table

NUMBERS = st.one_of(st.integers(-5000, 5000), st.integers(-(10**6), 10**6).map(lambda value: value / 100))
# Boxes have four columns, and MOTChallenge's files have ten.
TABLES = st.integers(4, 10).flatmap(
    lambda width: st.lists(st.tuples(*[NUMBERS] * width), min_size=1, max_size=5)
)
# Separator and decimal mark.
DIALECTS = [(",", "."), (", ", "."), (" ", "."), ("\t", "."), (";", "."), (";", ","), ("\t", ","), (" ", ",")]


def parse_rows(table):
    return [tuple(table.parse_numbers(row)) for row in table.iterate_rows()]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "table.txt"


@pytest.mark.parametrize(("separator", "decimal_mark"), DIALECTS)
@given(
    rows=TABLES,
    has_header=st.booleans(),
    ending=st.sampled_from(["", " ", ",", " # note"]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_table_reads_back(path, separator, decimal_mark, rows, has_header, ending, newline, encoding):
    names = [f"Column{letter}" for letter in "ABCDEFGHIJ"[: len(rows[0])]] if has_header else []
    lines = [separator.join(names)]
    lines += [
        separator.join(repr(value).replace(".", decimal_mark) for value in row) + ending for row in rows
    ]
    text = newline.join(lines)
    path.write_bytes(text.encode(encoding))
    table = read_table(path)
    assert table.header == tuple(names)
    assert parse_rows(table) == rows
    assert [text.splitlines()[row.line_number - 1] for row in table.iterate_rows()] == lines[1:]


@given(rows=TABLES, word=st.sampled_from(["#N/A", "x", "1.2.3", "--"]), column=st.integers(0, 2))
def test_a_bad_cell_is_refused_with_its_line(path, rows, word, column):
    cells = [list(map(repr, row)) for row in rows]
    cells[-1][column] = word
    path.write_text("\n".join(",".join(row) for row in cells))
    with pytest.raises(EdgekitError, match=f"line {len(rows)}: .* is not a number"):
        parse_rows(read_table(path))


@given(content=st.one_of(st.binary(), st.text("0123456789.,;-e# \t\r\n\"'\0x").map(str.encode)))
def test_any_bytes_give_a_table_or_an_error(path, content):
    path.write_bytes(content)
    try:
        rows = parse_rows(read_table(path))
    except EdgekitError as error:
        assert str(path) in str(error)
    else:
        assert all(rows)


@pytest.mark.parametrize("text", ['"1,234",2,3,4', "1,234\t2\t3\t4", "1.234;2,5;3;4", "1.234;2;3;4"])
def test_a_possible_thousands_separator_is_refused(path, text):
    path.write_text(text)
    with pytest.raises(EdgekitError, match="either decimals or thousands"):
        parse_rows(read_table(path))
