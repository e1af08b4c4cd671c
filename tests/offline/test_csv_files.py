import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whicharm.offline.files import cells
from whicharm.offline.files.columns import Wanted
from whicharm.offline.files.table import CHUNK_ROWS, Table, TextFile, open_lines
from whicharm.problems import Problem


def read_table(file, required, optional=(), chunk_rows=CHUNK_ROWS):
    with open_lines(file) as lines:
        table = Table(file.path, lines, wanted := Wanted(required, optional))
        return list(table.chunks(wanted.places(file.path, table.header), chunk_rows))


@pytest.mark.parametrize(
    ("text", "separator", "value"),
    [
        ("0,125", ";", 0.125),
        ("1.125", ",", 1.125),
        ("1.234,5", ";", 1234.5),
        ("1,234.5", ",", 1234.5),
        ("1,234,567", "\t", 1234567),
        ("12,34,567", ",", 1234567),
        ("1\u202f234,5", ";", 1234.5),
        ("1'234", ";", 1234),
        ("-1,5E-03", ";", -0.0015),
        ("TRUE", ",", 1),
        ("false", ",", 0),
        ("Yes", ",", 1),
        ("no", ",", 0),
        ("$1,234", ",", 1234),
        ("$1,234.50", "\t", 1234.5),
        ("1.234,50\xa0€", ";", 1234.5),
        ("CHF 1'234.50", ";", 1234.5),
        ("-$5.25", ",", -5.25),
        ("($5.25)", ",", -5.25),
        ("$ -", ",", 0),
        ("−5", ",", -5),
        ("1.2-", ",", -1.2),
        ("1.234,50- €", ";", -1234.5),
        ("oui", ",", 1),
        ("Nein", ";", 0),
        ("12,5 %", ";", 0.125),
    ],
)
def test_numbers_are_read_as_spreadsheets_write_them(text, separator, value):
    assert cells.number(text, separator) == value


@pytest.mark.parametrize(
    "text", ["nan", "inf", "1e999", "1_000", "1.2.3", "1,234,5", "#N/A", "1,234", "1.234", "-1-", "1-2"]
)
def test_what_is_not_plainly_one_number_is_refused(text):
    with pytest.raises(ValueError, match=r"not a number|too large|ambiguous"):
        cells.number(text, "\t")


def test_a_later_chunk_keeps_row_numbers_and_only_the_wanted_columns(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text('A log\nnote,click\n"two\nlines",1\n\nb,0\nc,oops\n')
    first, second = read_table(TextFile(path), ["click"], optional=["absent"], chunk_rows=2)
    assert first.columns == {"click": ["1", "0"]}
    with pytest.raises(Problem, match="row 6, column `click`: 'oops' is not a number"):
        second.numbers("click")


_CELLS = st.sampled_from(["", " ", "a", " b ", "1", '"c,d"', '"e\nf"', 'g"h'])


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    records=st.lists(st.lists(_CELLS, min_size=3, max_size=3) | st.lists(_CELLS, max_size=4), max_size=8),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    chunk_rows=st.integers(1, 4),
    is_sampled=st.booleans(),
)
def test_chunks_hold_what_the_csv_module_reads(records, end, chunk_rows, is_sampled):
    text = "".join(",".join(record) + end for record in [["x", "y", "z"], *records])
    _, *parsed = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True)
    filled = {row: [cell.strip() for cell in record] + [""] * 4 for row, record in enumerate(parsed, 2)}
    table = Table("log.csv", io.StringIO(text, newline=""), Wanted(["x", "z"]))
    assert not is_sampled or table.sample[0] == [record[0] for record in filled.values() if any(record)]
    chunks = table.chunks({"x": 0, "z": 2}, chunk_rows)
    if too_long := [row for row, record in filled.items() if record[3]]:
        with pytest.raises(Problem, match=f"row {too_long[0]} has more cells"):
            list(chunks)
    else:
        read = [row for each in chunks for row in zip(each.rows, *each.columns.values(), strict=True)]
        assert read == [(row, record[0], record[2]) for row, record in filled.items() if any(record)]


def test_a_short_row_does_not_make_up_for_a_long_one():
    table = Table("log.csv", iter(["x,y\n", "1\n", "2,3,4\n"]), Wanted(["x", "y"]))
    with pytest.raises(Problem, match="row 3 has more cells"):
        list(table.chunks({"x": 0}))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    text=st.text("0123.,-+e", min_size=1, max_size=6) | st.sampled_from(["1.234", "1,234", "1e999"]),
    separator=st.sampled_from(",;\t"),
    mark=st.sampled_from([None, ".", ","]),
)
def test_numbers_read_at_once_are_those_read_one_by_one(text, separator, mark):
    values = cells.plain_numbers([text], separator, mark)
    assert values is None or values.tolist() == [cells.number(text, separator, mark)]
    assert values is not None or not text.isdigit()


def test_utf8_far_below_an_ascii_top_is_read(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("variant,click\n" + f"{'a' * 99},1\n" * 4000 + "Grün,1\n", encoding="utf-8")
    (chunk,) = read_table(TextFile(path), ["variant"])
    assert chunk.texts("variant")[-1] == "Grün"


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    names=st.lists(
        st.text("ab ,;\t|'\"\\\n", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5
    ),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_text_survives_any_dialect(tmp_path_factory, names, separator, quoting):
    path = tmp_path_factory.mktemp("table") / "log.csv"
    with path.open("w", newline="") as file:
        rows = [("variant", "click"), *((name, 1) for name in names)]
        csv.writer(file, delimiter=separator, quoting=quoting).writerows(rows)
    (chunk,) = read_table(TextFile(path), ["variant", "click"])
    assert chunk.texts("variant") == names
