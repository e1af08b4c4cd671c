"""Allows a narrower range or window only if every counted reward still fits."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from whicharm.history import rewards
from whicharm.history.database import Connection
from whicharm.history.shards import lock_shard
from whicharm.live.loading import Limits, set_limits
from whicharm.live.shards import Shard
from whicharm.live.store import Store
from whicharm.model.definition import Definition, metric_path
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.problems import Problem
from whicharm.writer.ingest import Intake

# How long rewards that would not fit are put off, if this process dies in the middle of a change.
_LAPSE_MS = 60_000


@contextmanager
def keeping_misfits_out(store: Store, old: Experiment, new: Definition, now_ms: int) -> Iterator[None]:
    """Puts off the rewards that would not fit `new`, until it is published or the block fails.

    Otherwise one could be answered `counted` after the check, and then be late or capped.
    """
    limits = {
        before.position: Limits(
            low=after.low if after.low > before.low else -math.inf,
            high=after.high if after.high < before.high else math.inf,
            window_ms=after.window_ms,
            delivery_ms=after.delivery_ms,
            until_ms=now_ms + _LAPSE_MS,
        )
        for _, before, after in _narrowed(old, new)
    }
    if limits:
        set_limits(store, old, limits)
    try:
        yield
    except Exception:
        if limits:
            set_limits(store, old, {})
        raise


def check_narrowing(connection: Connection, shard: Shard, old: Experiment, new: Definition) -> None:
    """Raises a 409 if a reward that has been counted, even if only in Redis, would not fit `new`."""
    if not (narrowed := list(_narrowed(old, new))):
        return
    cursor = lock_shard(connection, shard.number).cursor
    with connection.begin_nested() as look:
        Intake(connection, shard, cursor).catch_up_to(old)
        for field, before, after in narrowed:
            if cause := rewards.misfit(connection, old, before, after):
                path = metric_path(before.position) + field
                raise Problem(409, "has_trials", f"`{path}` cannot be narrowed so far: {cause}.", path)
        look.rollback()  # the writer stores those events for good, since it also moves the cursor


def _narrowed(old: Experiment, new: Definition) -> Iterator[tuple[str, Metric, Metric]]:
    """Yields the name of each narrowed field, with its metric before and after.

    A window comes first, and with the old range, so that a refusal names the field that caused it.
    """
    for metric, fields in zip(old.metrics, new.all_metrics, strict=False):
        window_ms, delivery_ms = 1000 * fields.window_seconds, 1000 * fields.delivery_seconds
        in_new_window = replace(metric, window_ms=window_ms, delivery_ms=delivery_ms)
        if window_ms < metric.window_ms:
            yield "window_seconds", metric, in_new_window
        low, high = fields.reward_range
        if low > metric.low or high < metric.high:
            yield "reward_range", metric, replace(in_new_window, low=low, high=high)
