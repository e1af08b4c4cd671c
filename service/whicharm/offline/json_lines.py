"""Streams the wanted fields of JSON Lines, as the same chunks of text that a CSV file gives."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from whicharm.offline.columns import Wanted
from whicharm.offline.table import Chunk, bad_file, find_columns

# By size and not by rows, since a line can list a thousand variants.
_CHUNK_CHARACTERS = 1 << 22
_DECODER = msgspec.json.Decoder(dict[str, Any])


def json_chunks(source: Path | str, lines: Iterable[str | bytes], wanted: Wanted) -> Iterator[Chunk]:
    headers: dict[str, str] = {}
    for batch in _batches(source, lines):
        if not headers:
            keys = list({key: None for record in batch.values() for key in record})
            headers = {name: keys[place] for name, place in find_columns(source, keys, wanted).items()}
        columns = {
            name: [_text(record.get(key)) for record in batch.values()] for name, key in headers.items()
        }
        yield Chunk(source, ",", list(batch), columns, headers)


def _batches(source: Path | str, lines: Iterable[str | bytes]) -> Iterator[dict[int, dict[str, Any]]]:
    batch, size = {}, 0
    for row, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            batch[row] = _DECODER.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise bad_file(source, f"row {row} is not one JSON object on one line ({error}).") from None
        size += len(line)
        if size >= _CHUNK_CHARACTERS:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
