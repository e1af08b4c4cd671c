"""Streams the wanted columns of a CSV file, in whatever dialect it was saved."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, compress, islice
from pathlib import Path
from typing import NamedTuple

import chardet
import numpy as np
from numpy.typing import NDArray

from whicharm.offline.files import cells
from whicharm.problems import Problem, bad_file

CHUNK_ROWS = 50_000
_SEPARATORS = ",;\t|"
_HEAD_LINES = 100
_HEAD_BYTES = 1 << 18
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


@dataclass(frozen=True)
class Wanted:
    required: Sequence[str]
    optional: Sequence[str] = ()
    # The accepted headers of each column that has others than its name.
    headers: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def named_in(self, cells: Sequence[str]) -> int:
        keys = set(map(_key, cells))
        return sum(not keys.isdisjoint(map(_key, self._headers(name))) for name in self.required)

    def places(self, header: Sequence[str]) -> dict[str, int]:
        """Returns each wanted column's position, or raises ValueError with the message to show."""
        keys = [_key(cell) for cell in header]
        places, missing = {}, []
        for name in (*self.required, *self.optional):
            accepted = [_key(alias) for alias in self._headers(name)]
            # The first accepted header wins if present; the others rank equally.
            accepted = accepted[:1] if accepted[0] in keys else accepted
            matches = [place for place, key in enumerate(keys) if key in accepted]
            if len({keys[place] for place in matches}) > 1:
                both = " and ".join(repr(header[place]) for place in matches)
                raise ValueError(f"{both} could each be the {name}. Choose with --{name}-column.")
            if len(matches) > 1:
                raise ValueError(f"more than one column is named `{keys[matches[0]]}`.")
            if matches:
                places[name] = matches[0]
            elif name in self.required:
                missing.append(name)
        if missing:
            names = " or ".join(f"`{self._headers(name)[0]}`" for name in missing)
            cells = ", ".join(repr(cell[:40]) for cell in header[:20])
            hints = "".join(f" Name it with --{name}-column." for name in missing[:1] if name in self.headers)
            raise ValueError(f"no column is named {names}. The header has {cells}.{hints}")
        if len(set(places.values())) < len(places):
            raise ValueError(f"one column cannot be two of {', '.join(places)}.")
        return places

    def _headers(self, name: str) -> Sequence[str]:
        return self.headers.get(name, [name])


def _key(name: str) -> str:
    return re.sub(r"[\s_\"\ufeff-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


@dataclass(frozen=True)
class Chunk:
    path: Path | str
    separator: str
    rows: list[int]  # Row numbers as a spreadsheet shows them, for error messages.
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


class TextFile(NamedTuple):
    path: Path
    encoding: str | None = None  # None for whichever of UTF-8, UTF-16 and cp1252 fits


def read_table(
    file: TextFile, required: Sequence[str], optional: Sequence[str] = (), chunk_rows: int = CHUNK_ROWS
) -> Iterator[Chunk]:
    with open_lines(file) as lines:
        yield from csv_chunks(file.path, lines, Wanted(required, optional), chunk_rows)


@contextmanager
def open_lines(file: TextFile) -> Iterator[Iterator[str]]:
    try:
        with io.BufferedReader(io.FileIO(file.path), _HEAD_BYTES) as raw:
            encoding = file.encoding or chardet.detect(raw.peek(), include_encodings=_ENCODINGS)["encoding"]
            if encoding is None:
                raise bad_file(file.path, "this is not a text file. Save it as CSV.")
            # ASCII at the top says nothing of later rows.
            yield io.TextIOWrapper(raw, "utf-8" if encoding == "ascii" else encoding, newline="")
    except OSError as error:
        raise bad_file(file.path, f"{error.strerror}.") from None
    except UnicodeError:
        complaint = "its text is not in one encoding. Save it as CSV in UTF-8, or give --encoding."
        raise bad_file(file.path, complaint) from None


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
                remedy = f"Quote any cell that holds {separator!r}."
                raise bad_file(path, f"row {row} has more cells than the header. {remedy}")
            chunk.rows.append(row)
            for column, place in targets:
                column.append(record[place].strip())
        if not chunk.rows:
            return
        yield chunk


def _header_position(head: list[str], wanted: Wanted) -> int:
    """Returns the index of the first line that names the most required columns; above it are titles."""
    named = [wanted.named_in(re.split(f"[{_SEPARATORS}]", line)) for line in head]
    return max(range(len(head)), key=lambda line: (named[line], bool(head[line].strip())))


def _separator(header: str, wanted: Wanted) -> str:
    """Returns the mark that sets the most required columns apart; on a tie, the commonest."""
    return max(_SEPARATORS, key=lambda mark: (wanted.named_in(header.split(mark)), header.count(mark)))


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
