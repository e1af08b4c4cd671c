"""What has happened since an experiment's cohorts were last stored. Noting is cheap; folding is not."""

import struct
from collections.abc import Iterable

import numpy as np
from sqlalchemy import Connection, delete, select

from whicharm.analysis import delay
from whicharm.analysis.cohorts import EXCESS, SQUARES, TRIALS, Cohorts
from whicharm.history import bulk
from whicharm.history.progress import Progress
from whicharm.history.tables import recent

# When the trial was decided, its segment and variant; trials, excess and squares; a reward's delay; its kind.
NOTE = struct.Struct("<8d")
# A silent reward says nothing about delays. A reopened one was late until the window was widened.
OF_TRIALS, COUNTED, LATE, SILENT, REOPENED = -1, 0, 1, 2, 3
# Every report folds the notes, so past this the writer does it without waiting.
_LONG_BYTES = 500_000


def append(connection: Connection, added: Iterable[tuple[Progress, bytes]]) -> None:
    """The caller stores each progress, as after `clear`."""
    rows = []
    for done, notes in added:
        rows.append((done.experiment_id, done.recent_bytes, notes))
        done.recent_bytes += len(notes)
        done.advise_at_ms = 1 if done.recent_bytes > _LONG_BYTES else done.advise_after_ms
    bulk.insert_or_skip(connection, recent, rows)


def read(connection: Connection, done: Progress) -> bytes:
    own = select(recent.c.notes).where(recent.c.experiment_id == done.experiment_id)
    return b"".join(connection.scalars(own.order_by(recent.c.start))) if done.recent_bytes else b""


def clear(connection: Connection, done: Progress) -> None:
    connection.execute(delete(recent).where(recent.c.experiment_id == done.experiment_id))
    done.recent_bytes = 0


def fold(cohorts: Cohorts, notes: bytes, now_ms: int) -> None:
    if not notes:
        return
    times_ms, segments, variants, trials, excess, squares, delays_ms, kinds = (
        np.frombuffer(notes, "<f8").reshape(-1, 8).T
    )
    cohorts.open(times_ms[kinds == OF_TRIALS], now_ms)
    if len(cohorts.starts_ms):
        places = cohorts.index_of(times_ms)
        for row, amounts in ((TRIALS, trials), (EXCESS, excess), (SQUARES, squares)):
            np.add.at(cohorts.sums[:, row], (places, segments.astype(int), variants.astype(int)), amounts)
    telling = (kinds == COUNTED) | (kinds == LATE)
    np.add.at(cohorts.delays, (kinds[telling].astype(int), delay.bucket_of(delays_ms[telling])), 1)
    reopened = np.bincount(delay.bucket_of(delays_ms[kinds == REOPENED]), minlength=delay.BUCKETS)
    cohorts.delays[COUNTED] += reopened
    cohorts.delays[LATE] -= reopened
    cohorts.merge(now_ms)
