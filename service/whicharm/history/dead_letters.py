"""Stores dead letters, the events that could not be ingested, in the table `set_aside` for an operator."""

import msgspec
from sqlalchemy import func, insert, select

from whicharm.history.database import Connection
from whicharm.history.tables import set_aside
from whicharm.model.events import Entry
from whicharm.model.trial import Reward, Trial


def add_row(connection: Connection, row: Trial | Reward, reason: str, metric: int = 0) -> None:
    """Stores a trial or reward that SQL refused. `metric` is the position of a reward's metric."""
    fields, source = row._asdict(), "trials" if isinstance(row, Trial) else "rewards"
    if metric:
        fields, source = fields | {"metric": metric}, "metric_rewards"
    # The user id goes in a column of its own, where an erasure finds it.
    user_id = fields.pop("user_id", None)
    _add(connection, fields, source=source, reason=reason, experiment_id=row.experiment_id, user_id=user_id)


def add_unreadable(connection: Connection, entry: Entry, reason: str) -> None:
    _add(connection, entry, source="stream", reason=reason)


def _add(connection: Connection, event: object, **columns: object) -> None:
    connection.execute(insert(set_aside), columns | {"event": msgspec.json.encode(event).decode()})


def count(connection: Connection) -> int:
    return connection.execute(select(func.count()).select_from(set_aside)).scalar_one()


def by_reason(connection: Connection, limit: int) -> dict[str, int]:
    query = select(set_aside.c.reason, func.count()).group_by(set_aside.c.reason)
    return dict(connection.execute(query.order_by(func.count().desc()).limit(limit)).all())
