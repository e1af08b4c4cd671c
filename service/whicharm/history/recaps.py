"""Stores each experiment's recap: the parts of its report that lists and the view `variant_results` show.

Whatever changes a report's inputs must call `outdate`. A change of the definition discards the recap.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, delete, insert, select, update

from whicharm.history import bulk
from whicharm.history.database import Connection
from whicharm.history.tables import recaps, variant_recaps
from whicharm.model.experiment import Experiment

# A recap is renewed no sooner than this, which leaves the writer the rest of a minute to get to it.
PAUSE_MS = 45_000
_LEEWAY_MS = 60_000 - PAUSE_MS

# Every batch of events runs this, and building a query takes longer than running it.
_OUTDATE = update(recaps).where(recaps.c.experiment_id.in_(bindparam("ids")), ~recaps.c.is_outdated)
_OUTDATE = _OUTDATE.values(is_outdated=True, due_at_ms=recaps.c.as_of_ms + PAUSE_MS)


class VariantRecap(NamedTuple):
    """A row of the table `variant_recaps`, without its experiment."""

    metric: int
    variant: int
    trials: int
    rate: float | None
    lift: float | None
    lift_low: float | None
    lift_high: float | None


class StoredRecap(NamedTuple):
    recap: str  # JSON
    is_outdated: bool


def start(connection: Connection, experiment: Experiment) -> None:
    connection.execute(insert(recaps), {"experiment_id": experiment.id, "shard": experiment.shard})


def outdate(connection: Connection, *experiment_ids: int) -> None:
    """Notes that these experiments' results have changed, which makes each recap due after its pause."""
    if experiment_ids:
        connection.execute(_OUTDATE, {"ids": experiment_ids})


def discard(connection: Connection, experiment_id: int) -> None:
    """Keeps the experiment's recap from being listed again, and makes a new one due at once."""
    discarded = {"recap": None, "is_outdated": True, "due_at_ms": 0}
    connection.execute(update(recaps).filter_by(experiment_id=experiment_id), discarded)


def write(
    connection: Connection, experiment: Experiment, variants: Sequence[VariantRecap], **columns: object
) -> None:
    connection.execute(
        update(recaps).filter_by(experiment_id=experiment.id), columns | {"is_outdated": False}
    )
    connection.execute(delete(variant_recaps).filter_by(experiment_id=experiment.id))
    bulk.insert_or_skip(connection, variant_recaps, [(experiment.id, *each) for each in variants])


def read(connection: Connection, ids: Collection[int], now_ms: int) -> dict[int, StoredRecap]:
    """Returns recaps by experiment id, except those that are discarded or that the writer is late for."""
    is_in_time = recaps.c.due_at_ms.is_(None) | (recaps.c.due_at_ms >= now_ms - _LEEWAY_MS)
    query = select(*recaps.c["experiment_id", "recap", "is_outdated"])
    query = query.where(recaps.c.recap.is_not(None), is_in_time)
    rows = bulk.with_any(connection, query, recaps.c.experiment_id, ids)
    return {experiment_id: StoredRecap(*rest) for experiment_id, *rest in rows}
