"""Reads JSON Lines as the chunks of a table."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from whicharm.offline.files import names
from whicharm.offline.files.columns import FEATURE, Wanted
from whicharm.offline.files.table import Chunk, is_comment
from whicharm.problems import bad_file

# Lines are chunked by size and not by rows, since a line can list a thousand variants.
_CHUNK_CHARACTERS = 1 << 22
_DECODER = msgspec.json.Decoder(dict[str, Any])


def json_chunks(
    source: Path | str, lines: Iterable[str | bytes], wanted: Wanted, features: Sequence[str] = ()
) -> Iterator[Chunk]:
    headers: dict[str, str] = {}
    keys: list[str] = []
    for batch in _batches(source, lines):
        keys = list(dict.fromkeys(chain(keys, *batch.values())))
        found = {name: keys[place] for name, place in wanted.places(source, keys).items()}
        # The rows above were read without it, perhaps as something else.
        if headers and (late := [key for name, key in found.items() if headers.get(name) != key]):
            row = next(row for row, record in batch.items() if not record.keys().isdisjoint(late))
            raise bad_file(source, f"row {row} is the first with {names.listed(late)}. Give it in every row.")
        headers = found
        texts = {name: [_text(row.get(key)) for row in batch.values()] for name, key in headers.items()}
        for name in features:
            texts[FEATURE + name] = [
                msgspec.json.encode(_feature(row, name)).decode() for row in batch.values()
            ]
        named = headers | {FEATURE + name: name for name in features}
        yield Chunk(source, ",", list(batch), texts, named, is_json=True)


def _feature(record: dict[str, Any], name: str) -> object:
    """Returns a feature from the record's `context`, or from its top level if there is no `context`."""
    context = record.get("context", record)
    value = context.get(name) if isinstance(context, dict) else None
    return None if isinstance(value, list | dict) else value


def _batches(source: Path | str, lines: Iterable[str | bytes]) -> Iterator[dict[int, dict[str, Any]]]:
    batch, size = {}, 0
    for row, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            batch[row] = _DECODER.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            if isinstance(line, str) and is_comment(line):
                continue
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
