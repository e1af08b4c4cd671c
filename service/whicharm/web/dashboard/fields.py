"""Derives a form's fields and widgets from a msgspec Struct, so that forms keep up with the API's models."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct, inspect

from whicharm.model import payloads, validation
from whicharm.policies import KINDS, Policy
from whicharm.problems import Problem
from whicharm.web.dashboard import rule_lines
from whicharm.web.dashboard.labels import LABELS, OPTIONS, PARTS, Caption

SHARES = ("traffic", "min_share", "tolerated_loss", "tolerance", "from", "to", "rate", "lift")
_UNITS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_THOUSANDS_OR_DECIMALS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_LONG_TEXT = 1000


class Widget(NamedTuple):
    """How a value is shown as text and parsed back. `read` raises a ValueError, worded for the user."""

    read: Callable[[str], Any]
    show: Callable[[Any], str] = str
    kind: Literal["text", "lines", "select", "datetime-local"] = "text"
    options: Mapping[str, str] = MappingProxyType({})


@dataclass
class Input:
    id: str  # also its name in the request
    part: str  # empty if it is its field's only input
    widget: Widget
    initial: str
    text: str
    error: str = ""


@dataclass
class Field:
    id: str
    name: str
    label: Caption
    inputs: list[Input]
    is_optional: bool
    is_required: bool
    is_fixed: bool = False

    @property
    def is_changed(self) -> bool:
        return not self.is_fixed and any(each.text != each.initial for each in self.inputs)

    @property
    def has_error(self) -> bool:
        return any(each.error for each in self.inputs)

    def label_of(self, own: Input) -> str:
        if len(self.inputs) == 1:
            return self.label.text
        return f"{self.label.text}: {PARTS.get(own.part, own.part)}"

    def read(self) -> Any:
        """Parses the inputs into the field's value for the API. An invalid input gets its `error` set."""
        if self.is_optional and not any(each.text for each in self.inputs):
            return None
        values = {}
        for each in self.inputs:
            try:
                if not each.text and (self.is_required or each.part):
                    raise ValueError("Fill this in.")
                values[each.part] = each.widget.read(each.text)
            except ValueError as error:
                each.error = str(error)
        if values.keys() == {"0", "1"}:
            if values["0"] >= values["1"]:
                self.inputs[1].error = "It must be above the lowest."
            return list(values.values())
        return values.get("", values)


def fields_of(
    struct: type[Struct],
    current: Struct | None,
    sent: Mapping[str, str],
    prefix: str = "",
    without: Collection[str] = (),
    labels: Mapping[str, Caption] = LABELS,
) -> list[Field]:
    """Returns a form field for each field of `struct` not in `without`, with `prefix` before its HTML id.

    Its value comes from the posted form data `sent`, else from `current`, else from its default.
    """
    info, fields = inspect.type_info(struct), []
    assert isinstance(info, inspect.StructType)
    for each in info.fields:
        if each.name in without:
            continue
        default = None if each.default is msgspec.NODEFAULT else each.default
        value = getattr(current, each.name, default)
        kind, is_optional, meaning = _unwrapped(each.type)
        inputs = []
        for part, widget, own in _parts(each.name, kind, value):
            name = ".".join(filter(None, (prefix + each.name, part)))
            initial = next(iter(widget.options), "") if own is None else _tidy(widget.show(own))
            inputs.append(Input(name, part, widget, initial, _tidy(sent.get(name, initial))))
        label = labels.get(each.name) or Caption(each.name.replace("_", " ").capitalize(), meaning)
        fields.append(Field(prefix + each.name, each.name, label, inputs, is_optional, each.required))
    order = {name: place for place, name in enumerate(labels)}
    return sorted(fields, key=lambda field: order.get(field.name, len(order)))


def errors_in(fields: list[Field], place: str = "") -> list[tuple[str, str]]:
    """Returns (input's HTML id, message) per error. `place`, such as "Variant 2, ", starts each message."""
    return [
        (each.id, f"{place}{field.label_of(each)}: {each.error}")
        for field in fields
        for each in field.inputs
        if each.error
    ]


def _unwrapped(kind: inspect.Type) -> tuple[inspect.Type, bool, str]:
    """Unwraps an annotated or optional type into (plain type, whether None is allowed, description)."""
    if isinstance(kind, inspect.Metadata):
        return *_unwrapped(kind.type)[:2], (kind.extra_json_schema or {}).get("description", "")
    if isinstance(kind, inspect.UnionType):
        members = [_unwrapped(each)[0] for each in kind.types if not isinstance(each, inspect.NoneType)]
        # Prefer the Struct: a union's other members are shorthands for it.
        return max(members, key=lambda each: isinstance(each, inspect.StructType)), kind.includes_none, ""
    return kind, False, ""


def _parts(name: str, kind: inspect.Type, value: Any) -> list[tuple[str, Widget, Any]]:
    """Splits a field into its inputs, as (name of the part, widget, value). A range has two, for example."""
    if isinstance(kind, inspect.StructType) and kind.cls is Policy:
        # The form cannot set parameters, so it offers a policy that has some only if already in use.
        held = getattr(value, "name", value)
        offered = {key: key for key, own in KINDS.items() if not own.parameters or key == held}
        return [("", _choice(offered), held)]
    if isinstance(kind, inspect.StructType):
        parts = []
        for each in kind.fields:
            widget = _widget_for(each.encode_name, _unwrapped(each.type)[0])
            parts.append((each.encode_name, widget, getattr(value, each.name, None)))
        return parts
    if isinstance(kind, inspect.TupleType):
        return [(str(at), _widget_for(name, item), value[at]) for at, item in enumerate(kind.item_types)]
    return [("", _widget_for(name, kind, value), value)]


def _tidy(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def _widget_for(name: str, kind: inspect.Type, stored: Any = None) -> Widget:
    match kind:
        case inspect.BoolType():
            return _choice({"no": False, "yes": True})
        case inspect.LiteralType():
            return _choice({str(value): value for value in kind.values})
        case inspect.IntType() | inspect.FloatType() if name.endswith("_seconds"):
            return _bounded(kind, _seconds, show_duration)
        case inspect.IntType() | inspect.FloatType() if name in SHARES:
            return _bounded(kind, _share, show_share)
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


def _choice(values: dict[str, Any]) -> Widget:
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


def show_share(share: float) -> str:
    return f"{_digits(100 * Decimal(str(share)))}%"


def _seconds(text: str) -> Decimal:
    if match := re.fullmatch(rf"([\d.,\s]{{1,30}})({'|'.join(_UNITS)})s?", text.lower()):
        return _number(match[1]) * _UNITS[match[2]]
    raise ValueError("Give a number and a unit, such as 30 seconds, 10 minutes, 2 hours or 7 days.")


def show_duration(seconds: float) -> str:
    whole = (unit for unit, size in _UNITS.items() if unit != "week" and seconds and seconds % size == 0)
    unit = next(whole, "second")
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
    try:
        validation.parse(text.encode())
    except Problem:
        raise ValueError("This is not JSON. Put text in double quotes.") from None
    try:
        return payloads.checked(text.encode(), "payload")
    except Problem as problem:
        raise ValueError(problem.detail.replace("`payload`", "It")) from None
