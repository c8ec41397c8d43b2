"""Seeded properties of the reader of delimited files."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptserve import InvalidInputError
from conceptserve.tables.delimited import DelimitedFile
from conceptserve.tables.table import Table

DELIMITERS = st.sampled_from(",;\t")
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])
PIECES = [*(bytes([one]) for one in b'",;\t\r\n\0 a1.-\x1a\xe9'), "é".encode(), b"\xef\xbb\xbf"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("delimited") / "table.csv"


@settings(max_examples=200)
@given(st.data(), DELIMITERS, LINE_ENDS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_what_the_csv_module_writes_is_read_back(path, data, delimiter, end, encoding):
    width = data.draw(st.integers(2, 5))
    cells = st.text('aé"\n ,;\t', max_size=8).map("x{}x".format)
    rows = [list("abcde"[:width])] * 20  # enough to show the delimiter
    rows += data.draw(st.lists(st.lists(cells, min_size=width, max_size=width), max_size=5))
    quoting = data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows(rows)
    path.write_bytes(text.getvalue().replace("\r\n", end).encode(encoding))
    assert [record.cells for record in DelimitedFile(path).records()] == rows


@settings(max_examples=200)
@given(st.sets(st.tuples(st.integers(3, 19), st.integers(0, 2)), max_size=6), DELIMITERS, LINE_ENDS)
def test_stray_quotes_cost_only_their_own_lines(path, strays, delimiter, end):
    rows = [[f"c{line}", "b", "c"] for line in range(21)]
    for line, column in strays:
        rows[line][column] = '"' + rows[line][column]
    path.write_bytes("".join(delimiter.join(row) + end for row in rows).encode())
    records, damaged = list(DelimitedFile(path).records()), {line for line, _ in strays}
    assert [record.line for record in records] == list(range(1, 22))
    for line, record in enumerate(records):
        assert (record.cells == rows[line]) == (line not in damaged)


def test_a_stray_quote_doesnt_make_decimal_commas_the_delimiter(path):
    path.write_text('a;b;c\n1,5;"x;2,5\n' + "1,5;x;2,5\n" * 30)
    (_, error), *rest = Table(path).rows()
    assert "a quotation mark opens a cell" in str(error)
    assert [row for _, row in rest] == [{"a": "1.5", "b": "x", "c": "2.5"}] * 30


def test_no_line_is_parsed_more_than_a_few_times(path, monkeypatch):
    path.write_text("a,b\n" + 'x","y\n' * 1000)  # each opens a cell that runs to the end
    file, reader, parsed = DelimitedFile(path), csv.reader, []

    def counting(lines, **options):
        return reader((parsed.append(line) or line for line in lines), **options)

    monkeypatch.setattr(csv, "reader", counting)
    assert len(list(file.records())) == 1001
    assert len(parsed) < 5000


@settings(max_examples=500)
@given(st.sampled_from([b"", b"a,b\n", b"a;b;c\n1;2;3\n"]), st.lists(st.sampled_from(PIECES)))
def test_any_bytes_give_whole_rows_or_a_message(path, start, pieces):
    path.write_bytes(start + b"".join(pieces))
    try:
        table = Table(path)
        rows = list(table.rows())
    except InvalidInputError as error:
        assert str(path) in str(error)  # noqa: PT017 (either outcome is right)
        return
    assert [line for line, _ in rows] == sorted({line for line, _ in rows})
    for row in (row for _, row in rows if isinstance(row, dict)):
        assert list(row) == table.columns
        assert "\0" not in "".join(row.values())


def test_commas_in_cells_of_several_lines_are_not_taken_for_the_delimiter(tmp_path):
    address = '"Smith, John\n1 Main St, Apt 2\nSpringfield, IL"'
    rows = [f"{address};{age};{'x' if age % 3 else address}" for age in range(30, 60)]
    (path := tmp_path / "addresses.csv").write_text("\n".join(["from;age;to", *rows]))
    assert [len(record.cells) for record in DelimitedFile(path).records()] == [3] * 31
