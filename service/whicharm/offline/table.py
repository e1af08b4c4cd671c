"""Streams the wanted columns of a CSV file, in whatever dialect it was saved."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import chardet
import clevercsv
import numpy as np
from numpy.typing import NDArray

from whicharm.offline import cells
from whicharm.problems import Problem

CHUNK_ROWS = 50_000
_SEPARATORS = ",;\t|"
_HEAD_LINES = 100
_HEAD_BYTES = 1 << 18


def bad_file(path: Path, complaint: str) -> Problem:
    return Problem(422, "invalid_file", f"{path}: {complaint}")


@dataclass(frozen=True)
class Chunk:
    path: Path
    separator: str
    rows: list[int]  # As a spreadsheet numbers them, so that a message can be followed.
    columns: dict[str, list[str]]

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

    def bad_cell(self, position: int, column: str, complaint: str) -> Problem:
        text = self.columns[column][position]
        cell = repr(text[:60]) if text else "the cell"
        return bad_file(self.path, f"row {self.rows[position]}, column `{column}`: {cell} {complaint}.")


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), chunk_rows: int = CHUNK_ROWS
) -> Iterator[Chunk]:
    try:
        with path.open("rb", buffering=_HEAD_BYTES) as file:
            assert isinstance(file, io.BufferedReader)
            encoding = chardet.detect(file.peek())["encoding"]
            if encoding is None:
                raise bad_file(path, "this is not a text file. Save it as CSV.")
            # ASCII at the top says nothing of later rows.
            with io.TextIOWrapper(file, "utf-8" if encoding == "ascii" else encoding, newline="") as lines:
                yield from _chunks(path, lines, required, optional, chunk_rows)
    except OSError as error:
        raise bad_file(path, f"{error.strerror}.") from None
    except UnicodeError:
        raise bad_file(path, "its text is not in one encoding. Save it as CSV in UTF-8.") from None


def _chunks(
    path: Path, lines: Iterator[str], required: Sequence[str], optional: Sequence[str], chunk_rows: int
) -> Iterator[Chunk]:
    head = list(islice(lines, _HEAD_LINES))
    if not any(map(str.strip, head)):
        raise bad_file(path, "the file is empty.")
    above = _header_position(head, required)
    dialect = clevercsv.Sniffer().sniff(head[above], delimiters=list(_SEPARATORS))
    separator = (dialect and dialect.delimiter) or ","
    records = _records(path, chain(head[above:], lines), separator, above)
    _, header = next(records, (0, []))
    places = _places(path, header, required, optional)
    width = len(header)
    while True:
        chunk = Chunk(path, separator, [], {name: [] for name in places})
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


def _header_position(head: list[str], required: Sequence[str]) -> int:
    """The first line that names the most required columns; anything above it is a title."""
    wanted = set(map(_key, required))
    named = [len(wanted.intersection(map(_key, re.split(f"[{_SEPARATORS}]", line)))) for line in head]
    return max(range(len(head)), key=lambda line: (named[line], bool(head[line].strip())))


def _records(path: Path, lines: Iterator[str], separator: str, row: int) -> Iterator[tuple[int, list[str]]]:
    try:
        for record in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            row += 1
            if any(map(str.strip, record)):
                yield row, record
    except csv.Error as error:
        raise bad_file(path, f"row {row + 1} cannot be read ({error}). Check its quotes.") from None


def _places(
    path: Path, header: list[str], required: Sequence[str], optional: Sequence[str]
) -> dict[str, int]:
    keys = [_key(cell) for cell in header]
    for name in (*required, *optional):
        if keys.count(_key(name)) > 1:
            raise bad_file(path, f"more than one column is named `{name}`.")
    if missing := [f"`{name}`" for name in required if _key(name) not in keys]:
        found = ", ".join(repr(cell[:40]) for cell in header[:20])
        raise bad_file(path, f"no column is named {' or '.join(missing)}. The header has {found}.")
    return {name: keys.index(_key(name)) for name in (*required, *optional) if _key(name) in keys}


def _key(name: str) -> str:
    return re.sub(r"[\s_\"\ufeff-]+", " ", name).strip().casefold()
