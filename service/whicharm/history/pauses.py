"""Tells whether a stored pause in background work is over."""

from sqlalchemy import ColumnElement

# No pause exceeds this. So a pause that ends far later was set while a clock was ahead, and is ignored.
LONGEST_PAUSE_MS = 300_000


def has_ended(until_ms: ColumnElement[int], now_ms: ColumnElement[int] | int) -> ColumnElement[bool]:
    return (until_ms <= now_ms) | (until_ms > now_ms + 2 * LONGEST_PAUSE_MS)
