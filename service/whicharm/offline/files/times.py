"""Parses dates and times as warehouses and spreadsheets write them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta, tzinfo

from whicharm.offline.files.table import Chunk

# Formats for strptime. Punctuation is replaced by spaces before parsing.
_DAYS = [
    "%Y %m %d",
    *(
        f"{day} {year}"
        for year in ("%Y", "%y")
        for day in ("%d %m", "%m %d", "%d %b", "%b %d", "%d %B", "%B %d")
    ),
]
_TIMES = ("", " %H %M", " %H %M %S", " %I %M %p", " %I %M %S %p")
_SPELLINGS = [day + of_day for day in _DAYS for of_day in _TIMES]
# These may date a period, but are too loose for an event: the first would read 46053.5 as a day.
_PERIODS = [*("%Y%m%d" + of_day for of_day in _TIMES), "%Y %m", "%b %Y", "%B %Y"]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNIX_TIME = re.compile(r"\d{10}(\.\d+|\d{3}|\d{6})?", re.ASCII)
_ZONE = re.compile(r"(?<=:\d\d)((?:\.\d+)?) ?(?:UTC|GMT|([+-]\d\d(?::?\d\d)?))$")
_NO_TIME = "is not a time, or is not spelled like those above. Write it as 2026-01-31 14:05:00"


def readings(
    texts: Sequence[str], spellings: Sequence[str] = (*_SPELLINGS, *_PERIODS)
) -> dict[str, list[datetime]]:
    """Parses the texts by each of the `spellings` that fits them all."""
    words, found = [" ".join(re.findall(r"\w+", text)) for text in texts], {}
    for spelling in spellings:
        with suppress(ValueError):
            found[spelling] = [datetime.strptime(each, spelling) for each in words]
    return found


class TimeReader:
    """Parses a column of times chunk by chunk. `zone` is that of the times that name none."""

    def __init__(self, zone: tzinfo | None) -> None:
        self._zone, self._spellings = zone, _SPELLINGS
        self._holds_days = True  # every time so far is a midnight, as databases and spreadsheets write dates

    def read(self, chunk: Chunk, column: str) -> list[datetime]:
        """Returns the times in UTC. One that stops at the day or the minute stands for its last second."""
        texts = chunk.texts(column)
        times = {text: _standard(text) for text in texts}
        if others := [text for text, found in times.items() if found is None]:
            times |= zip(others, self._spelled(chunk, column, others), strict=True)
        self._holds_days &= all(found and found.time() == time() for found in times.values())
        placed = {}
        for text, found in times.items():
            assert found is not None
            if not (found.tzinfo or self._zone):
                complaint = "names no time zone. Give one with --timezone, such as UTC or Europe/Berlin"
                raise chunk.bad_cell(texts.index(text), column, complaint)
            if not found.second and not found.microsecond:
                found = _to_its_end(found, text, self._holds_days)
            try:
                placed[text] = (found if found.tzinfo else found.replace(tzinfo=self._zone)).astimezone(UTC)
            except OverflowError:
                raise chunk.bad_cell(texts.index(text), column, "is out of range") from None
        return list(map(placed.__getitem__, texts))

    def _spelled(self, chunk: Chunk, column: str, texts: list[str]) -> list[datetime]:
        """Parses times such as 31/1/26 14:05, by the one spelling that fits all of them so far."""

        def refusal(text: str, complaint: str) -> Exception:
            return chunk.bad_cell(chunk.columns[column].index(text), column, complaint)

        by_text = []
        for text in texts:
            # An offset would pass for the seconds.
            if _ZONE.search(text) or not (found := readings([text], self._spellings)):
                raise refusal(text, _NO_TIME)
            self._spellings = list(found)
            by_text.append(found)
        for text, found in zip(texts, by_text, strict=True):
            if len({found[spelling][0] for spelling in self._spellings}) > 1:
                raise refusal(text, "could be day first or month first. Write it as 2026-01-31")
        return [found[self._spellings[0]][0] for found in by_text]


def _standard(text: str) -> datetime | None:
    """Parses ISO 8601, also with a space before the zone, or Unix time in seconds, ms or µs."""
    if match := _UNIX_TIME.fullmatch(text):
        fraction = (match[1] or "").lstrip(".")
        return _EPOCH + timedelta(seconds=int(text[:10]), microseconds=int(fraction[:6].ljust(6, "0")))
    try:
        return datetime.fromisoformat(_ZONE.sub(lambda zone: zone[1] + (zone[2] or "Z"), text))
    except ValueError:
        return None


def _to_its_end(start: datetime, text: str, is_day: bool) -> datetime:
    """Moves a time that was cut short to its last second, or a reward could seem to precede its decision."""
    if is_day and start.tzinfo is None:
        return start.replace(hour=23, minute=59, second=59)
    return start.replace(second=59) if re.search(r"[ T]\d\d?:\d\d(?![:\d])", text) else start
