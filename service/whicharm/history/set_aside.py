"""Events that SQL refused, kept where an operator can see them."""

from typing import Any

import msgspec
from sqlalchemy import Connection, Table, func, insert, select

from whicharm.history.bulk import Values
from whicharm.history.tables import set_aside


def add_row(connection: Connection, table: Table, row: Values, reason: str) -> None:
    fields = dict(zip(table.columns.keys(), row, strict=True))
    # In a column of its own, where an erasure finds it.
    user_id = fields.pop("user_id", None)
    add(connection, table.name, fields, reason, fields["experiment_id"], user_id)


def add(
    connection: Connection,
    source: str,
    event: Any,
    reason: str,
    experiment_id: int | None = None,
    user_id: str | None = None,
) -> None:
    text = msgspec.json.encode(event).decode()
    row = {
        "source": source,
        "event": text,
        "reason": reason,
        "experiment_id": experiment_id,
        "user_id": user_id,
    }
    connection.execute(insert(set_aside), row)


def count(connection: Connection) -> int:
    return connection.execute(select(func.count()).select_from(set_aside)).scalar_one()


def by_reason(connection: Connection, limit: int) -> dict[str, int]:
    query = (
        select(set_aside.c.reason, func.count()).group_by(set_aside.c.reason).order_by(func.count().desc())
    )
    return dict(connection.execute(query.limit(limit)).all())
