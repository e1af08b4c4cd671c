"""Streams the wanted columns of a CSV file, in whatever dialect it was saved."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, compress, islice
from pathlib import Path

import chardet
import clevercsv
import numpy as np
from numpy.typing import NDArray

from whicharm.offline import cells
from whicharm.offline.columns import Wanted
from whicharm.problems import Problem

CHUNK_ROWS = 50_000
_SEPARATORS = ",;\t|"
_HEAD_LINES = 100
_HEAD_BYTES = 1 << 18


def bad_file(path: Path | str, complaint: str) -> Problem:
    return Problem(422, "invalid_file", f"{path}: {complaint}")


@dataclass(frozen=True)
class Chunk:
    path: Path | str
    separator: str
    rows: list[int]  # As a spreadsheet numbers them, so that a message can be followed.
    columns: dict[str, list[str]]
    headers: dict[str, str]  # What the file calls each column.

    def texts(self, column: str) -> list[str]:
        texts = self.columns[column]
        if "" in texts:
            raise self.bad_cell(texts.index(""), column, "is empty")
        return texts

    def numbers(self, column: str, read: Callable[[str, str], float] = cells.number) -> NDArray[np.float64]:
        texts = self.texts(column)
        # Logs repeat a few values, so each is read once.
        values = dict.fromkeys(texts, 0.0)
        for text in values:
            try:
                values[text] = read(text, self.separator)
            except ValueError as error:
                raise self.bad_cell(texts.index(text), column, str(error)) from None
        return np.array([values[text] for text in texts])

    def only(self, kept: Sequence[bool]) -> "Chunk":
        columns = {name: list(compress(texts, kept)) for name, texts in self.columns.items()}
        return replace(self, rows=list(compress(self.rows, kept)), columns=columns)

    def bad_cell(self, position: int, column: str, complaint: str) -> Problem:
        text = self.columns[column][position]
        cell = repr(text[:60]) if text else "the cell"
        name = column if self.headers[column].casefold() == column else self.headers[column]
        return bad_file(self.path, f"row {self.rows[position]}, column `{name}`: {cell} {complaint}.")


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), chunk_rows: int = CHUNK_ROWS
) -> Iterator[Chunk]:
    with open_lines(path) as lines:
        yield from csv_chunks(path, lines, Wanted(required, optional), chunk_rows)


@contextmanager
def open_lines(path: Path) -> Iterator[Iterator[str]]:
    try:
        with path.open("rb", buffering=_HEAD_BYTES) as file:
            assert isinstance(file, io.BufferedReader)
            encoding = chardet.detect(file.peek())["encoding"]
            if encoding is None:
                raise bad_file(path, "this is not a text file. Save it as CSV.")
            # ASCII at the top says nothing of later rows.
            with io.TextIOWrapper(file, "utf-8" if encoding == "ascii" else encoding, newline="") as lines:
                yield lines
    except OSError as error:
        raise bad_file(path, f"{error.strerror}.") from None
    except UnicodeError:
        raise bad_file(path, "its text is not in one encoding. Save it as CSV in UTF-8.") from None


def csv_chunks(
    path: Path, lines: Iterator[str], wanted: Wanted, chunk_rows: int = CHUNK_ROWS
) -> Iterator[Chunk]:
    head = list(islice(lines, _HEAD_LINES))
    if not any(map(str.strip, head)):
        raise bad_file(path, "the file is empty.")
    above = _header_position(head, wanted)
    separator = _separator(head[above], wanted)
    records = _records(path, chain(head[above:], lines), separator, above)
    _, header = next(records, (0, []))
    places = find_columns(path, header, wanted)
    headers = {name: header[place].strip() for name, place in places.items()}
    width = len(header)
    while True:
        chunk = Chunk(path, separator, [], {name: [] for name in places}, headers)
        targets = [(chunk.columns[name], place) for name, place in places.items()]
        for row, record in islice(records, chunk_rows):
            if len(record) < width:
                record += [""] * (width - len(record))
            elif len(record) > width and "".join(record[width:]).strip():
                raise bad_file(
                    path,
                    f"row {row} has more cells than the header. Quote any cell that holds {separator!r}.",
                )
            chunk.rows.append(row)
            for column, place in targets:
                column.append(record[place].strip())
        if not chunk.rows:
            return
        yield chunk


def _header_position(head: list[str], wanted: Wanted) -> int:
    """The first line that names the most required columns; anything above it is a title."""
    named = [wanted.named_in(re.split(f"[{_SEPARATORS}]", line)) for line in head]
    return max(range(len(head)), key=lambda line: (named[line], bool(head[line].strip())))


def _separator(header: str, wanted: Wanted) -> str:
    """The one that sets the required columns apart, though other headers may hold more of another."""
    named = {mark: wanted.named_in(header.split(mark)) for mark in _SEPARATORS}
    best = [mark for mark, count in named.items() if count == max(named.values())]
    dialect = clevercsv.Sniffer().sniff(header, delimiters=best)
    return (dialect and dialect.delimiter) or best[0]


def _records(path: Path, lines: Iterator[str], separator: str, row: int) -> Iterator[tuple[int, list[str]]]:
    try:
        for record in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            row += 1
            if any(map(str.strip, record)):
                yield row, record
    except csv.Error as error:
        raise bad_file(path, f"row {row + 1} cannot be read ({error}). Check its quotes.") from None


def find_columns(path: Path | str, header: Sequence[str], wanted: Wanted) -> dict[str, int]:
    try:
        return wanted.places(header)
    except ValueError as error:
        raise bad_file(path, str(error)) from None
