"""An audience and overrides as lines of text. Each reader raises a ValueError that is worded for the user."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar, get_args

import msgspec

from whicharm.model.audience import COMPARISONS, LIST_OPS, Condition, Op, misfit, spelled
from whicharm.web.dashboard.filters import as_json

T = TypeVar("T")

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_BARE_NAME = r'[^\s"<>=]+'
_OTHER_OPENINGS = tuple("'`\u2018“„«({")
_CONDITION = re.compile(rf"({_QUOTED}|{_BARE_NAME})\s*([<>]=?|(?<=\s)\w+(?=\s))\s*(.+)")
_OVERRIDE = re.compile(rf'({_QUOTED}|[^"].*?)\s=\s(.+)')


def show_audience(conditions: Sequence[Condition]) -> str:
    return "\n".join(
        f"{_name(each.attribute)} {each.op} {', '.join(map(as_json, each.values))}" for each in conditions
    )


def show_overrides(overrides: Mapping[str, str]) -> str:
    return "\n".join(f"{_name(user_id)} = {_name(variant)}" for user_id, variant in overrides.items())


def read_audience(text: str) -> list[dict[str, Any]]:
    return list(_each_line(text, _condition))


def read_overrides(text: str) -> dict[str, str]:
    pairs = list(_each_line(text, _override))
    if len(dict(pairs)) < len(pairs):
        raise ValueError("A user id is listed twice. Keep one.")
    return dict(pairs)


def _each_line(text: str, read: Callable[[str], T]) -> Iterator[T]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield read(line.strip())
        except (msgspec.DecodeError, RecursionError):
            raise ValueError(
                f"Line {number}: check its quotes. If one value has them, all need them."
            ) from None
        except ValueError as error:
            raise ValueError(f"Line {number}: {error}") from None


def _condition(line: str) -> dict[str, Any]:
    if not (match := _CONDITION.fullmatch(line)) or match[2] not in get_args(Op):
        raise ValueError(f"write an attribute, then one of {', '.join(get_args(Op))}, then a value.")
    attribute, op, rest = match.groups()
    value: Any = _list(rest) if op in LIST_OPS else _text(rest)
    if op in COMPARISONS:
        with suppress(msgspec.DecodeError):
            value = msgspec.json.decode(rest, type=int | float)
    fields = {"attribute": _text(attribute), "op": op, "value": value}
    if complaint := misfit(Condition(**fields)):
        raise ValueError(f"the value {complaint}")
    return fields


def _override(line: str) -> tuple[str, str]:
    if not (match := _OVERRIDE.fullmatch(line)):
        raise ValueError("write a user id and a variant, as in qa-1 = new.")
    return _text(match[1].strip()), _text(match[2].strip())


def _list(text: str) -> tuple[Any, ...]:
    """Reads values between commas: as JSON if any is quoted, and otherwise as bare words."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    if '"' in text:
        return tuple(msgspec.json.decode(f"[{text}]"))
    return tuple(_word(word.strip()) for word in text.split(",") if word.strip())


def _word(word: str) -> object:
    """Returns the number or boolean that a word spells, or else the word. So 2.10 stays text."""
    with suppress(msgspec.DecodeError):
        if word in (spelled(value := msgspec.json.decode(word, type=int | float | bool)), as_json(value)):
            return value
    return _text(word)


def _text(text: str) -> str:
    # As part of a value, these would quietly match nobody.
    if text.startswith(_OTHER_OPENINGS):
        raise ValueError(f'leave out the {text[0]}, or put straight double quotes (") around the value.')
    return msgspec.json.decode(text, type=str) if text.startswith('"') else text


def _name(text: str) -> str:
    return text if re.fullmatch(_BARE_NAME, text) and not text.startswith(_OTHER_OPENINGS) else as_json(text)
