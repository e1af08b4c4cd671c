"""Figures and changes, as people read them."""

import math
import re
from collections.abc import Callable
from typing import Any

import msgspec
from markupsafe import Markup, escape

from whicharm.history.experiments import Change
from whicharm.model.clock import in_words
from whicharm.model.definition import Definition

NOTHING = "–"
_STATES = {"running": "Set running", "paused": "Paused", "concluded": "Concluded", "archived": "Archived"}


class Units:
    """Rewards from 0 to 1 read as percentages, and others as they are."""

    def __init__(self, definition: Definition) -> None:
        self.is_share = definition.reward_range == (0, 1)
        self.rate_name = "Rate" if self.is_share else "Mean reward"
        self._decimals = max(2, 3 - int(math.log10(definition.reward_range[1] - definition.reward_range[0])))

    def rate(self, value: float | None) -> str:
        return (
            NOTHING if value is None else f"{value:.2%}" if self.is_share else f"{value:,.{self._decimals}f}"
        )

    def between(self, interval: tuple[float, float] | None) -> str:
        return NOTHING if interval is None else " to ".join(map(self.rate, interval))

    def difference(self, value: float) -> str:
        text = f"{100 * value:+.2f} pt" if self.is_share else f"{value:+,.{self._decimals}f}"
        return text.replace("-", "−")


def amount(value: float, signed: bool = False) -> str:
    return f"{value:{'+' * signed},.{0 if abs(value) >= 100 else 1}f}".removesuffix(".0").replace("-", "−")


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def chance(share: float | None) -> str:
    """Never 100%, which would read as a verdict."""
    return NOTHING if share is None else ">99%" if share > 0.99 else "<1%" if share < 0.01 else f"{share:.0%}"


def ticks(text: str) -> Markup:
    """The API's messages put the names of fields in backticks."""
    return Markup(re.sub(r"`([\w:\[\]. ]+)`", r"<code>\1</code>", str(escape(text))))


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def change_in_words(change: Change) -> str:
    fields = dict(change.fields)
    if change.action == "created":
        return f"Created with {len(fields['variants']):,} variants"
    state, winner = _STATES.get(fields.pop("state", "")), fields.pop("winner", None)
    parts = [f"{state or 'Concluded'} on “{winner}”"] if winner else [state] if state else []
    parts += [
        f"“{each['name']}” is {'enabled' if each['enabled'] else 'disabled'}"
        for each in fields.pop("variants", ())
    ]
    return "; ".join(parts + [f"{field} set to {as_json(value)}" for field, value in fields.items()])


FILTERS: dict[str, Callable[..., Any]] = {
    "amount": amount,
    "chance": chance,
    "change_in_words": change_in_words,
    "duration": in_words,
    "json": as_json,
    "percent": percent,
    "ticks": ticks,
}
