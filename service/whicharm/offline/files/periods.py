"""Puts the periods of a file in order of time, however its dates are spelled."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from whicharm.offline.files.names import loosely

# Date formats for strptime. Punctuation is replaced by spaces before parsing.
_DAYS = [
    *("%Y %m %d", "%Y%m%d", "%Y %m"),
    *(
        f"{day} {year}"
        for year in ("%Y", "%y")
        for day in ("%d %m", "%m %d", "%d %b", "%b %d", "%d %B", "%B %d")
    ),
    *("%b %Y", "%B %Y"),
]
_TIMES = ("", " %H %M", " %H %M %S", " %I %M %p", " %I %M %S %p")


def in_order(labels: Sequence[str], are_dates: bool) -> list[str]:
    """Sorts the labels of periods by time, or raises a ValueError that is worded for the user.

    Dates, and numbered labels such as `week 3`, are sorted by value. Other labels keep the file's order.
    """
    numbered = [re.fullmatch(r"(\D*)(\d+)", loosely(label)) for label in labels]
    if all(match and numbered[0] and match[1] == numbered[0][1] for match in numbered):
        return sorted(labels, key=lambda label: int(re.sub(r"\D", "", label)))
    orders = {
        tuple(label for _, label in sorted(zip(times, labels, strict=True))) for times in _readings(labels)
    }
    if len(orders) > 1:
        raise ValueError("the dates could be day first or month first. Write the dates as 2026-01-31")
    if not orders and are_dates:
        odd = next((label for label in labels if not _readings([label])), None)
        cause = f"{odd[:60]!r} is not a date" if odd else "the dates are not all spelled alike"
        raise ValueError(f"{cause}. Write the dates as 2026-01-31, or name the column `period`")
    return list(orders.pop() if orders else labels)


def _readings(labels: Sequence[str]) -> list[list[float]]:
    """Parses the labels as times, and returns one list of seconds for each date format that fits them all."""
    with suppress(ValueError):
        return [[datetime.fromisoformat(label).timestamp() for label in labels]]
    words = [" ".join(re.findall(r"\w+", label)) for label in labels]
    readings = []
    for spelling in (day + time for day in _DAYS for time in _TIMES):
        with suppress(ValueError):
            times = [datetime.strptime(each, spelling) - datetime.min for each in words]
            readings.append([each.total_seconds() for each in times])
    return readings
