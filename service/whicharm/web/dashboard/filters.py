"""The filters that templates use to write figures, names and messages."""

import re

import msgspec
from markupsafe import Markup, escape

from whicharm.model.clock import in_words
from whicharm.model.names import shortened
from whicharm.plain import numbers
from whicharm.plain.labels import QUOTED, STATES, reworded


def ticks(text: str, most: int = 300) -> Markup:
    """Renders text as HTML: `backticked` words become code, and “quoted” ones go through `name`."""

    def marked(match: re.Match[str]) -> str:
        return f"<code>{match[1]}</code>" if match[1] else f"“{name(Markup(match[2]).unescape(), most)}”"

    return Markup(re.sub(rf"`([\w:\[\]. -]+)`|{QUOTED}", marked, str(escape(text))))


def message(text: str, most: int = 300) -> Markup:
    """Renders one of the API's messages as HTML, in the forms' words."""
    return ticks(reworded(text), most)


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def name(text: str, most: int = 300) -> Markup:
    """Renders a user-chosen name as HTML, in at most `most` characters."""
    return Markup("<bdi>{}</bdi>").format(shortened(text, most))


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


_OWN_NAMES = (
    ticks,
    message,
    sentence,
    name,
    numbers.amount,
    numbers.moment,
    numbers.percent,
    numbers.several,
)
FILTERS = {each.__name__: each for each in _OWN_NAMES} | {
    "duration": in_words,
    "json": as_json,
    "state": STATES.get,
}
