"""Writes a setting's value exactly, for the log of changes and the list of settings."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Raw

from whicharm.model.audience import Condition
from whicharm.model.definition import Definition, MetricDraft, Variant, define
from whicharm.plain.labels import LABELS, OPTIONS, PARTS
from whicharm.plain.numbers import moment
from whicharm.web.dashboard.filters import as_json
from whicharm.web.dashboard.rule_lines import show_audience
from whicharm.web.dashboard.widgets import SHARES, show_duration, show_share

Fields = dict[str, Raw]

_CHOICES = ("direction", "goal", "kind", "aggregate")
_ALWAYS_LISTED = ("metric", "direction", "window_seconds", "policy")
_SHOWN_ELSEWHERE = (
    "name",
    "description",
    "tags",
    "state",
    "winner",
    "variants",
    "control",
    "metrics",
    "overrides",
)


def fields_in(struct: msgspec.Struct) -> Fields:
    return msgspec.json.decode(as_json(struct), type=Fields)


# What goes without saying of a variant, a metric and an experiment.
DEFAULTS = {
    "variants": fields_in(Variant("")),
    "metrics": fields_in(MetricDraft(name="", missing_reward=0.0)),
}
_DEFAULT_SETTINGS = fields_in(define({"name": "blank", "variants": ["a", "b"]}))


def label(field: str) -> str:
    return LABELS[field].text if field in LABELS else field.replace("_", " ").capitalize()


def value(field: str, text: Raw) -> str:
    # A payload is not parsed, which could round its numbers.
    return bytes(text).decode() if field == "payload" else _in_words(field, msgspec.json.decode(text))


def stated(listed: str, item: Mapping[str, Raw]) -> list[str]:
    """Returns each field of one of the `variants` or `metrics` that is not at its default, with its value."""
    return [
        f"{label(field).lower()}: {value(field, text)}"
        for field, text in item.items()
        if field not in ("name", "follows_window") and text != DEFAULTS[listed].get(field)
    ]


def settings(definition: Definition) -> Iterator[tuple[str, str]]:
    """Yields the label and value of the main settings, of any other that was changed, and of each metric."""
    fields = fields_in(definition)
    for field in LABELS:
        is_listed = field in _ALWAYS_LISTED or fields.get(field) != _DEFAULT_SETTINGS.get(field)
        if is_listed and field not in _SHOWN_ELSEWHERE:
            yield label(field), value(field, fields[field])
    for metric in definition.metrics:
        yield f"Metric “{metric.name}”", "; ".join(stated("metrics", fields_in(metric)))


def exact_moment(text: str) -> str:
    time = datetime.fromisoformat(text).astimezone(UTC)
    return f"{time.replace(tzinfo=None)} UTC" if time.second or time.microsecond else moment(time)


def _in_words(field: str, value: Any) -> str:
    if field == "audience":
        return show_audience(msgspec.convert(value, list[Condition])).replace("\n", " and ") or "everyone"
    if value in (None, "", []):
        return "none"
    if field == "policy":
        parameters = (f"{key} {own}" for key, own in value.items() if key != "name" and own is not None)
        return ", ".join([f"“{OPTIONS[value['name']]}”", *parameters])
    if field == "overrides":
        return f"{value:,} in all"
    if field == "ends_at":
        return exact_moment(value)
    if field == "reward_range":
        return " to ".join(_in_words("", each) for each in value)
    match value:
        case bool():
            return "on" if value else "off"
        case str():
            return f"“{OPTIONS[value] if field in _CHOICES else value}”"
        case list():
            return ", ".join(_in_words("", each) for each in value)
        case dict():
            return ", ".join(f"{PARTS.get(key, key)} {_in_words(key, own)}" for key, own in value.items())
    if field.endswith("_seconds"):
        return show_duration(value)
    return show_share(value) if field in SHARES else repr(value).removesuffix(".0")
