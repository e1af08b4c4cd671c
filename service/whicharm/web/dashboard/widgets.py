"""How each kind of value is shown as text in a form, and read back as people write it."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from msgspec import Raw, inspect

from whicharm.model import payloads, validation
from whicharm.plain.labels import OPTIONS
from whicharm.problems import Problem
from whicharm.web.dashboard import rule_lines

SHARES = ("traffic", "min_share", "tolerated_loss", "tolerance", "from", "to", "rate", "lift")
_UNITS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_THOUSANDS_OR_DECIMALS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_LONG_TEXT = 1000
# A phone's keyboard types these in place of ".
_CURLY_QUOTES = re.compile("[“”„«»]")


class Widget(NamedTuple):
    """How a value is shown as text and parsed back. `read` raises a ValueError, worded for the user."""

    read: Callable[[str], Any]
    show: Callable[[Any], str] = str
    kind: Literal["text", "lines", "select", "datetime-local"] = "text"
    options: Mapping[str, str] = MappingProxyType({})


class Share(float):
    """A weight that was written as a percentage of the traffic, from 0 to 1."""


def widget_for(name: str, kind: inspect.Type, stored: Any = None) -> Widget:
    match kind:
        case inspect.BoolType():
            return choice({"no": False, "yes": True})
        case inspect.LiteralType():
            return choice({str(value): value for value in kind.values})
        case inspect.IntType() | inspect.FloatType() if name.endswith("_seconds"):
            return _bounded(kind, _seconds, show_duration)
        case inspect.IntType() | inspect.FloatType() if name in SHARES:
            return _bounded(kind, _share, show_share)
        case inspect.FloatType() if name == "weight":
            return Widget(partial(_weight, _bounded(kind, _number, _digits)), _digits)
        case inspect.IntType() | inspect.FloatType():
            return _bounded(kind, _number, _digits)
        case inspect.StrType():
            is_long = (kind.max_length or 0) > _LONG_TEXT
            return Widget(partial(_text, kind), kind="lines" if is_long else "text")
        case inspect.VarTupleType(item_type=inspect.StrType() as item):
            return Widget(partial(_lines, kind, item, stored or ()), "\n".join, "lines")
        case inspect.VarTupleType() if name == "audience":
            return Widget(rule_lines.read_audience, rule_lines.show_audience, "lines")
        case inspect.DictType() if name == "overrides":
            return Widget(rule_lines.read_overrides, rule_lines.show_overrides, "lines")
        case inspect.DateTimeType():
            return Widget(_moment, lambda moment: f"{moment:%Y-%m-%dT%H:%M}", "datetime-local")
        case inspect.RawType():
            return Widget(_payload, lambda raw: "" if raw == payloads.NULL else bytes(raw).decode())
    raise TypeError(f"No widget for {name}: {kind}")


def choice(values: dict[str, Any]) -> Widget:
    def read(text: str) -> Any:
        if text not in values:
            raise ValueError("Pick one from the list.")
        return values[text]

    def show(value: Any) -> str:
        return next(text for text, own in values.items() if own == value)

    return Widget(read, show, "select", {text: OPTIONS.get(text, text.capitalize()) for text in values})


def _number(text: str) -> Decimal:
    text = "".join(text.split()).replace("−", "-")
    if _THOUSANDS_OR_DECIMALS.fullmatch(text):
        whole, decimals = re.sub("[.,]", "", text), text.replace(",", ".")
        raise ValueError(f"Do you mean {whole} or {float(decimals):g}? Write {whole} or {decimals}0.")
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    if not re.fullmatch(r"-?(\d{1,30}([.,]\d{0,30})?|[.,]\d{1,30})", text):
        raise ValueError("Give a number, such as 500 or 99.5.")
    return Decimal(text.replace(",", "."))


def _digits(number: float | Decimal) -> str:
    text = f"{Decimal(str(number)).normalize():f}"
    return f"{text}0" if _THOUSANDS_OR_DECIMALS.fullmatch(text) else text


def _share(text: str) -> Decimal:
    number = _number(text.removesuffix("%"))
    if 0 < number <= 1 and not text.endswith("%"):
        raise ValueError(f"Do you mean {_digits(100 * number)}% or {_digits(number)}%? Add the % sign.")
    return number / 100


def _weight(plain: Widget, text: str) -> float:
    if not text.endswith("%"):
        return float(plain.read(text))
    if not 0 < (share := _share(text)) < 1:
        raise ValueError("It must be above 0% and below 100%. For no traffic, disable the variant.")
    return Share(share)


def show_share(share: float) -> str:
    return f"{_digits(100 * Decimal(str(share)))}%"


def _seconds(text: str) -> Decimal:
    if match := re.fullmatch(rf"([\d.,\s]{{1,30}})({'|'.join(_UNITS)})s?", text.lower()):
        return _number(match[1]) * _UNITS[match[2]]
    raise ValueError("Give a number and a unit, such as 30 seconds, 10 minutes, 2 hours or 7 days.")


def show_duration(seconds: float) -> str:
    """Writes it exactly, in the largest unit that takes at most one decimal."""
    fitting = (
        unit
        for unit, size in _UNITS.items()
        if unit != "week" and seconds >= size and 10 * seconds % size == 0
    )
    unit = next(fitting, "second")
    return f"{_digits(seconds / _UNITS[unit])} {unit}{'s' * (seconds != _UNITS[unit])}"


def _bounded(
    kind: inspect.IntType | inspect.FloatType, parse: Callable[[str], Decimal], show: Callable[[float], str]
) -> Widget:
    def read(text: str) -> float:
        number = float(parse(text))
        if kind.ge is not None and kind.le is not None and not kind.ge <= number <= kind.le:
            raise ValueError(f"It must be from {show(kind.ge)} to {show(kind.le)}.")
        if isinstance(kind, inspect.IntType) and not number.is_integer():
            raise ValueError("Leave out the fraction.")
        return int(number) if isinstance(kind, inspect.IntType) else number

    return Widget(read, show)


def _text(kind: inspect.StrType, text: str) -> str:
    if kind.max_length and len(text) > kind.max_length:
        raise ValueError(f"Keep it to {kind.max_length:,} characters.")
    if kind.pattern and not re.search(kind.pattern, text):
        raise ValueError(f"Use {validation.PATTERN_IN_WORDS[kind.pattern]}.")
    return text


def _lines(kind: inspect.VarTupleType, item: inspect.StrType, stored: Sequence[str], text: str) -> list[str]:
    lines = [_text(item, line.strip()) for line in text.split("\n") if line.strip()]
    if kind.max_length and len(lines) > kind.max_length:
        raise ValueError(f"Keep it to {kind.max_length} lines.")
    # A stored name keeps any spaces at its ends, which a form cannot show.
    spellings = {name.strip(): name for name in stored}
    return [spellings.get(line, line) for line in lines]


def _moment(text: str) -> str:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("Give a date and a time, such as 2030-01-31 18:00.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).isoformat()


def _payload(text: str) -> Raw:
    if not text:
        return payloads.NULL
    if not _is_json(text) and not _is_json(text := _CURLY_QUOTES.sub('"', text)):
        raise ValueError("This is not JSON. Put text in double quotes.")
    try:
        return payloads.checked(text.encode(), "payload")
    except Problem as problem:
        raise ValueError(problem.detail.replace("`payload`", "It")) from None


def _is_json(text: str) -> bool:
    try:
        validation.parse(text.encode())
    except Problem:
        return False
    return True
