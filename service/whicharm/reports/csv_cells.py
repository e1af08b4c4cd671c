"""Writes CSV a column at a time. The result is what the module `csv` gives, which is slow for each cell."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import TypeVar

import msgspec

from whicharm.model.requests import Value

Key = TypeVar("Key")

_SIGNS = r"=+\-@＝＋－＠"
_SEPARATORS = ";\t\r\n"
# A cell can start at the text's start or, in a spreadsheet that splits on other separators, after one.
_FORMULA = re.compile(rf"""(^|[{_SEPARATORS}])(?=[\s"']*[{_SIGNS}])""")
_QUOTED = re.compile('[,"\r\n]')
# In texts that each follow a NUL, the start of one that may be a formula.
_DOUBTFUL_START = re.compile(rf"\0[\s'{_SIGNS}]")


def guard(text: str) -> str:
    """Prevents CSV injection: puts an apostrophe wherever a spreadsheet would start a formula."""
    return _FORMULA.sub(r"\1'", text)


def lines(columns: Sequence[Sequence[str]]) -> bytes:
    """Joins columns of cells, as the other functions here give them."""
    return "\r\n".join([*map(",".join, zip(*columns, strict=True)), ""]).encode()


def texts(column: Sequence[str | None]) -> list[str]:
    cells = [text or "" for text in column]
    joined = "\0" + "\0".join(cells)
    if any(mark in joined for mark in _SEPARATORS + ',"') or _DOUBTFUL_START.search(joined):
        return labels(cells, str)
    return cells


def labels(keys: Sequence[Key], text_of: Callable[[Key], str | None]) -> list[str]:
    """Returns the cells of the keys' texts. Each text is looked up and written once."""
    return list(map({key: _text(text_of(key) or "") for key in set(keys)}.__getitem__, keys))


def numbers(column: Sequence[float | None]) -> list[str]:
    """Returns the cells of numbers of one type."""
    cells = {number: "" if number is None else repr(number) for number in set(column)}
    if 0 in cells:  # which stands for -0.0 too
        return [repr(number) if number == 0 else cells[number] for number in column]
    return list(map(cells.__getitem__, column))


def times(column: Sequence[datetime | None]) -> list[str]:
    return [text or "" for text in msgspec.to_builtins(column)]


def truths(column: Sequence[bool]) -> list[str]:
    return ["true" if truth else "false" for truth in column]


def values(column: Sequence[Value]) -> list[str]:
    """Returns the cells of a column that may mix text, numbers and booleans."""
    cells = texts([value if isinstance(value, str) else "" for value in column])
    pairs = zip(cells, column, strict=True)
    return [cell if value is None or isinstance(value, str) else repr(value).lower() for cell, value in pairs]


def _text(text: str) -> str:
    text = guard(text)
    return '"' + text.replace('"', '""') + '"' if _QUOTED.search(text) else text
