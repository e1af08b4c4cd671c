"""Streams the wanted columns of a table: a CSV file in whatever dialect, or a sheet of a workbook."""

import csv
import io
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress, islice, tee
from pathlib import Path
from typing import NamedTuple

import chardet
import numpy as np
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from whicharm.offline.files import cells
from whicharm.offline.files.coded import Coded
from whicharm.offline.files.columns import Wanted
from whicharm.offline.files.names import Spellings, find_name, listed, plainly
from whicharm.policies import Bools, Floats
from whicharm.problems import Problem, bad_file

# The first chunk is long, since it settles how a column is spelled. Later ones fit the processor's cache.
CHUNK_ROWS, _LATER_CHUNK_ROWS = 50_000, 3000
_BATCH_ROWS = 250  # are turned into columns at a time
_SEPARATORS = ",;\t|"
HEAD_LINES = 100
_HEAD_BYTES = 1 << 18
_SAMPLE_CELLS = 10_000
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")

# Some rows' numbers, and their cells by column.
_Batch = tuple[Iterable[int], list[list[str]]]


@dataclass(frozen=True)
class Chunk:
    """A run of a file's rows, held as a list of text cells for each wanted column."""

    path: Path | str
    separator: str
    rows: list[int]  # Row numbers as a spreadsheet shows them, for error messages.
    columns: dict[str, list[str]]
    headers: dict[str, str]  # What the file calls each column.
    is_json: bool = False  # If so, feature cells are JSON text, so that "12" differs from 12.

    def texts(self, column: str) -> list[str]:
        texts = self.columns[column]
        if not all(texts):
            raise self.bad_cell(texts.index(""), column, "is empty")
        return texts

    def numbers(self, column: str, read: Callable[[str, str], float] = cells.number) -> Floats:
        texts, codes = Coded.of(self.texts(column))
        return self.read_each(column, texts, read)[codes]

    def read_each(self, column: str, texts: Sequence[str], read: Callable[[str, str], float]) -> Floats:
        """Parses some cells of a column. Raises a Problem that names the first row with a bad one."""
        values = []
        for text in texts:
            try:
                values.append(read(text, self.separator))
            except ValueError as error:
                raise self.bad_cell(self.columns[column].index(text), column, str(error)) from None
        return np.array(values, float)

    def names(self, column: str, spellings: Spellings | None = None) -> list[str]:
        return self.coded_names(column, spellings).cells()

    def coded_names(self, column: str, spellings: Spellings | None = None) -> Coded:
        """Returns a column's cells in one Unicode form. With `spellings`, refuses a name spelled two ways."""
        names = Coded.of(self.texts(column)).rewritten(plainly)
        for name in names.texts:
            if spellings and (complaint := spellings.complaint(name)):
                raise self.bad_cell(names.first(name), column, complaint)
        return names

    def experiments(self, default: str, spellings: Spellings | None = None) -> Coded:
        """Returns each row's experiment, which is `default` if the file has no column for it."""
        if "experiment" in self.columns:
            return self.coded_names("experiment", spellings)
        return Coded.repeated(default, len(self.rows))

    def only(self, kept: Sequence[bool] | Bools) -> "Chunk":
        if np.all(kept):
            return self
        marks = np.asarray(kept).tolist()
        columns = {name: list(compress(texts, marks)) for name, texts in self.columns.items()}
        return replace(self, rows=list(compress(self.rows, marks)), columns=columns)

    def bad_cell(self, position: int, column: str, complaint: str) -> Problem:
        text = self.columns[column][position]
        cell = repr(text[:60]) if text else "the cell"
        name = column if self.headers[column].casefold() == column else self.headers[column]
        return bad_file(self.path, f"row {self.rows[position]}, column `{name}`: {cell} {complaint}.")


class TextFile(NamedTuple):
    path: Path
    encoding: str | None = None  # None for whichever of UTF-8, UTF-16 and cp1252 fits
    sheet: str | None = None  # of a workbook; None for its only one


@contextmanager
def open_lines(file: TextFile) -> Iterator[Iterator[str]]:
    """Yields the lines of a text file, or a workbook's sheet as CSV."""
    with _read_errors(file.path):
        if file.path.suffix.lower() in _WORKBOOK_SUFFIXES:
            yield _sheet_lines(file.path, file.sheet)
            return
        if file.sheet is not None:
            raise bad_file(file.path, "it is not a workbook, so it has no sheet for --sheet to name.")
        with io.BufferedReader(io.FileIO(file.path), _HEAD_BYTES) as raw:
            encoding = file.encoding or chardet.detect(raw.peek(), include_encodings=_ENCODINGS)["encoding"]
            if encoding is None:
                raise bad_file(file.path, "this is not a text file. Save it as CSV.")
            # ASCII at the top says nothing of later rows.
            yield io.TextIOWrapper(raw, "utf-8" if encoding == "ascii" else encoding, newline="")


@contextmanager
def _read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise bad_file(path, f"{error.strerror}.") from None
    except UnicodeError:
        complaint = "its text is not in one encoding. Save it as CSV in UTF-8, or give --encoding."
        raise bad_file(path, complaint) from None


class Table:
    """A CSV file whose header has been found, and whose rows are yet to be read."""

    def __init__(self, path: Path, lines: Iterator[str], wanted: Wanted) -> None:
        head = list(islice(lines, HEAD_LINES))
        if not any(map(str.strip, head)):
            raise bad_file(path, "the file is empty.")
        if is_json(head):
            raise bad_file(path, "it is JSON, and this needs a table. Save or export it as CSV.")
        above = _header_position(head, wanted)
        self.path, self.separator = path, _separator(head[above], wanted)
        self._lines: Iterator[str] = chain(head[above:], lines)
        self._row, self.header = next(self._filled_records(self._lines, above), (above, []))

    @cached_property
    def sample(self) -> list[list[str]]:
        """Returns the first cells of each column, without consuming them: `chunks` still yields them."""
        self._lines, ahead = tee(self._lines)
        width = max(len(self.header), 1)
        top = list(islice(self._filled_records(ahead, self._row), max(_SAMPLE_CELLS // width, 20)))
        return [[record[at].strip() if at < len(record) else "" for _, record in top] for at in range(width)]

    def chunks(self, places: Mapping[str, int], chunk_rows: int = CHUNK_ROWS) -> Iterator[Chunk]:
        """Yields the rows in chunks. `places` maps the name of each wanted column to its index in a row."""
        headers = {name: self.header[place].strip() for name, place in places.items()}
        while True:
            rows: list[int] = []
            columns: dict[int, list[str]] = {place: [] for place in places.values()}
            while lines := self._next_lines(min(_BATCH_ROWS, chunk_rows - len(rows))):
                numbers, new = self._split(lines, list(columns)) or self._parsed(lines, list(columns))
                self._row += len(lines)
                rows += numbers
                for column, texts in zip(columns.values(), new, strict=True):
                    column += texts
            if not rows:
                return
            named = {name: columns[place] for name, place in places.items()}
            yield Chunk(self.path, self.separator, rows, named, headers)
            chunk_rows = min(chunk_rows, _LATER_CHUNK_ROWS)

    def _next_lines(self, count: int) -> list[str]:
        # Several files may be open, so catch read errors here, where the path is known.
        with _read_errors(self.path):
            return list(islice(self._lines, count))

    def _split(self, lines: list[str], places: list[int]) -> _Batch | None:
        """Returns what `_parsed` would, in half the time, or None unless the lines are plain and regular."""
        if '"' in (text := self.separator.join(lines)):
            return None
        width, texts = len(self.header), text.split(self.separator)
        if len(texts) != width * len(lines) or "".join(texts[width - 1 :: width]).count("\n") != len(lines):
            return None
        columns = [list(map(str.strip, texts[place::width])) for place in places]
        has_no_blank_row = any(map(all, columns))
        return (range(self._row + 1, self._row + 1 + len(lines)), columns) if has_no_blank_row else None

    def _parsed(self, lines: list[str], places: list[int]) -> _Batch:
        """Reads as many records as there are `lines`, going on past them if a cell holds a line break."""
        records = self._records(chain(lines, self._lines), self._row, len(lines))
        rows = range(self._row + 1, self._row + 1 + len(records))
        if set(map(len, records)) != {len(self.header)}:
            records = list(map(self._fitted, rows, records))
        columns = [list(map(str.strip, map(operator.itemgetter(place), records))) for place in places]
        if any(map(all, columns)):
            return rows, columns
        is_filled = list(map(_is_filled, records))
        return compress(rows, is_filled), [list(compress(texts, is_filled)) for texts in columns]

    def _fitted(self, row: int, record: list[str]) -> list[str]:
        """Pads a short record to the header's width, and refuses one with more cells that hold anything."""
        width = len(self.header)
        if len(record) > width and _is_filled(record[width:]):
            remedy = f"Quote any cell that holds {self.separator!r}."
            raise bad_file(self.path, f"row {row} has more cells than the header. {remedy}")
        return record + [""] * (width - len(record))

    def _filled_records(self, lines: Iterator[str], row: int) -> Iterator[tuple[int, list[str]]]:
        """Yields each record that is not blank, with its number. `row` is that of the one before."""
        while records := self._records(lines, row, 1):
            row += 1
            if _is_filled(records[0]):
                yield row, records[0]

    def _records(self, lines: Iterator[str], row: int, count: int) -> list[list[str]]:
        """Reads up to `count` records after the one numbered `row`, and takes no line beyond them."""
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        records: list[list[str]] = []
        try:
            with _read_errors(self.path):
                records.extend(islice(reader, count))
        except csv.Error as error:
            complaint = f"row {row + len(records) + 1} cannot be read ({error}). Check its quotes."
            raise bad_file(self.path, complaint) from None
        return records


def _is_filled(record: list[str]) -> bool:
    return bool("".join(record).strip())


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", "//"))


def is_json(head: Sequence[str]) -> bool:
    """Returns whether a file's first lines, after any comments, open a JSON object."""
    return bool(re.match(r'[\s\[]*\{\s*["\'}]', "".join(line for line in head if not is_comment(line))))


def _header_position(head: list[str], wanted: Wanted) -> int:
    """Returns the index of the header among a file's first lines, which may start with titles.

    Prefers the line that names the most required columns, then text just above numbers, then the most cells.
    """
    split = {at: re.split(f"[{_SEPARATORS}]", line) for at, line in enumerate(head)}
    filled = {at: [cell for cell in row if cell.strip().strip("-")] for at, row in split.items()}
    lines = {at: row for at, row in filled.items() if row}
    numeric = [any(cells.is_number(cell.strip('" \r\n')) for cell in row) for row in lines.values()]
    over_numbers = dict(zip(lines, map(operator.lt, numeric, [*numeric[1:], False]), strict=False))

    def likeness(at: int) -> tuple[int, bool, int]:
        named = wanted.named_in(lines[at])
        # A title may well hold one column's name.
        return named if named >= min(2, len(wanted.required)) else 0, over_numbers[at], len(lines[at])

    return max(lines, key=likeness, default=0)


def _separator(header: str, wanted: Wanted) -> str:
    """Returns the delimiter that finds the most required columns. A tie goes to the commonest in `header`."""
    return max(_SEPARATORS, key=lambda mark: (wanted.named_in(header.split(mark)), header.count(mark)))


def _sheet_lines(path: Path, sheet: str | None) -> Iterator[str]:
    """Returns a workbook's named sheet, or its only visible one that holds data, as lines of CSV."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            name = _pick_sheet(path, book, sheet)
            rows = _sheet(book, name).to_python(skip_empty_area=False)
    except CalamineError as error:
        complaint = f"it cannot be read as a workbook ({error}). Save it again, or as CSV."
        raise bad_file(path, complaint) from None
    text = io.StringIO(newline="")
    csv.writer(text).writerows(map(_text, row) for row in rows)
    text.seek(0)
    return text


def _pick_sheet(path: Path, book: CalamineWorkbook, typed: str | None) -> str:
    sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    if typed is not None:
        if (name := find_name(typed, [each.name for each in sheets])) is None:
            raise bad_file(path, f"it has no sheet {typed!r}, only {listed(book.sheet_names)}.")
        return name
    shown = [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
    filled = shown if len(shown) == 1 else [name for name in shown if _sheet(book, name).height]
    if len(filled) > 1:
        # A sheet of notes has no numbers.
        filled = [name for name in filled if _has_numbers(_sheet(book, name))] or filled
    if len(filled) > 1:
        raise bad_file(path, f"it has the sheets {listed(filled)}. Name one with --sheet.")
    if not filled:
        raise bad_file(path, "the file is empty.")
    return filled[0]


def _sheet(book: CalamineWorkbook, name: str) -> CalamineSheet:
    return book.get_sheet_by_name(name, load_merged_cells=False)


def _has_numbers(sheet: CalamineSheet) -> bool:
    return any(isinstance(cell, int | float) for row in sheet.iter_rows() for cell in row)


def _text(cell: object) -> str:
    # A workbook stores the id or variant 7 as 7.0.
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
