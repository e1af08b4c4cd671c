"""Turns an experiment's change log into sentences."""

from datetime import datetime
from typing import Any

import msgspec

from whicharm.history.experiments import Change
from whicharm.model.audience import Condition
from whicharm.model.clock import in_words
from whicharm.model.definition import Variant
from whicharm.web.dashboard.labels import OPTIONS
from whicharm.web.dashboard.rule_lines import show_audience
from whicharm.web.dashboard.words import as_json, moment

_STATES = {"running": "Set running", "paused": "Paused", "concluded": "Concluded", "archived": "Archived"}


def latest_first(changes: list[Change]) -> list[tuple[Change, str]]:
    """Returns each change with a sentence that describes it, the newest first."""
    before: dict[str, Variant] = {}
    described, is_whole = [], changes[0].action == "created"
    for change in changes:
        variants = msgspec.json.decode(change.fields.get("variants", b"[]"), type=list[Variant])
        described.append((change, _sentence(change, variants, before, is_whole)))
        before |= {variant.name: variant for variant in variants}
    return described[::-1]


def _sentence(change: Change, variants: list[Variant], before: dict[str, Variant], is_whole: bool) -> str:
    """`before` has the variants that earlier changes named: all of them, if the log `is_whole`."""
    if change.action == "created":
        return f"Created with {len(variants):,} variants"
    fields = {name: msgspec.json.decode(text) for name, text in change.fields.items() if name != "variants"}
    state, winner = _STATES.get(fields.pop("state", "")), fields.pop("winner", None)
    parts = [f"{state or 'Concluded'} on “{winner}”"] if winner else [state] if state else []
    parts += [
        f"{_done_to(variant, before.get(variant.name), is_whole)} “{variant.name}”" for variant in variants
    ]
    return "; ".join(parts + [_setting(field, value) for field, value in fields.items()])


def _done_to(variant: Variant, before: Variant | None, is_whole: bool) -> str:
    if variant.retired:
        return "Retired"
    if before is None:
        return "Added" if is_whole else "Added or changed" if variant.enabled else "Disabled or changed"
    if variant.enabled != before.enabled:
        return "Enabled" if variant.enabled else "Disabled"
    return "Edited"


def _metric_setting(metric: dict[str, Any]) -> str:
    parts = [f"Set the {'guardrail' if metric['guardrail'] else 'metric'} {metric['name']}"]
    if metric["aggregate"] == "mean":
        parts.append("a mean for each event")
    if delivery := metric.get("delivery_seconds"):
        parts.append(f"with {in_words(delivery)} for delivery")
    return ", ".join(parts if metric["guardrail"] else [*parts, "with no guardrail"])


def _setting(field: str, value: Any) -> str:
    if field == "metrics":
        return "; ".join(map(_metric_setting, value))
    name = field.removesuffix("_seconds").replace("_", " ").capitalize()
    if field == "policy":
        parameters = (f"{key} {own}" for key, own in value.items() if key != "name")
        return ", ".join([f"Policy set to “{OPTIONS.get(value['name'], value['name'])}”", *parameters])
    if field == "control":
        return f"Control set to “{value}”"
    if field == "tags":
        return "Tags set to " + (", ".join(f"“{tag}”" for tag in value) or "none")
    if field == "overrides":
        return f"Overrides changed, to {value:,} in all"
    if field == "audience":
        conditions = show_audience(msgspec.convert(value, list[Condition])).replace("\n", " and ")
        return f"Audience set to {conditions or 'everyone'}"
    if value is None:
        return f"{name} cleared"
    if isinstance(value, bool):
        return f"{name} turned {'on' if value else 'off'}"
    if field.endswith("_seconds"):
        return f"{name} set to {in_words(value)}"
    if field in ("traffic", "min_share", "tolerated_loss"):
        return f"{name} set to {100 * value:g}%"
    if field == "ends_at":
        return f"End set to {moment(datetime.fromisoformat(value))}"
    return f"{name} set to {as_json(value)}"
