"""Stores webhooks until their receivers accept them, and what has been announced of each experiment.

A message is added in the same transaction as the change that it reports, so a crash keeps both or neither.
"""

import secrets
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import BigInteger, delete, func, insert, literal, or_, select, update

from whicharm.history import bulk
from whicharm.history.database import Connection
from whicharm.history.tables import announcements, outbox, receivers
from whicharm.model.experiment import Experiment

# An undelivered message is dropped after this long, and so is a receiver that no node has registered.
KEPT_MS = 3 * 86_400_000
LONGEST_WAIT_MS = 3_600_000


class Message(NamedTuple):
    """A row of the table `outbox`."""

    receiver: str
    id: str
    created_at_ms: int
    due_at_ms: int
    attempts: int
    body: str


def register(connection: Connection, known: Collection[str], now_ms: int) -> None:
    """Records that the receivers in `known` (hashes of webhook URLs) are in use at `now_ms`."""
    bulk.insert_or_skip(connection, receivers, [(receiver, now_ms) for receiver in sorted(known)])
    connection.execute(update(receivers).where(receivers.c.receiver.in_(known)).values(seen_at_ms=now_ms))


def forget(connection: Connection, receiver: str) -> None:
    """Drops a receiver and its messages."""
    connection.execute(delete(receivers).filter_by(receiver=receiver))
    connection.execute(delete(outbox).filter_by(receiver=receiver))


def forget_unseen(connection: Connection, since_ms: int) -> None:
    """Drops the receivers that no node has registered since then, and their messages."""
    connection.execute(delete(receivers).where(receivers.c.seen_at_ms < since_ms))
    connection.execute(delete(outbox).where(outbox.c.receiver.not_in(select(receivers.c.receiver))))


def has_receivers(connection: Connection) -> bool:
    return connection.execute(select(receivers).limit(1)).first() is not None


def add(connection: Connection, body: str, now_ms: int) -> None:
    """Queues a copy of the message for each receiver. The copies share one message id."""
    now, message_id = literal(now_ms, BigInteger), literal(f"msg_{secrets.token_hex(16)}")
    rows = select(receivers.c.receiver, message_id, now, now, literal(0), literal(body))
    connection.execute(insert(outbox).from_select(Message._fields, rows))


def next_due(connection: Connection, receiver: str, now_ms: int) -> Message | None:
    # A time well past the longest wait was set by a clock that was ahead, so it is not waited for.
    has_waited = ~outbox.c.due_at_ms.between(now_ms + 1, now_ms + 2 * LONGEST_WAIT_MS)
    due = select(outbox).filter_by(receiver=receiver).where(or_(outbox.c.attempts == 0, has_waited))
    row = connection.execute(due.order_by(outbox.c.due_at_ms).limit(1)).first()
    return None if row is None else Message._make(row)


def claim(connection: Connection, message: Message, now_ms: int, for_ms: int) -> bool:
    """Reserves a message for one attempt to send it. Returns False if another node has reserved it first."""
    unclaimed = update(outbox).filter_by(receiver=message.receiver, id=message.id, attempts=message.attempts)
    claimed = unclaimed.values(
        attempts=message.attempts + 1,
        due_at_ms=now_ms + for_ms,
        created_at_ms=min(message.created_at_ms, now_ms),  # in case the clock was ahead then
    )
    return bool(connection.execute(claimed).rowcount)


def retry_at(connection: Connection, message: Message, at_ms: int) -> None:
    statement = update(outbox).filter_by(receiver=message.receiver, id=message.id)
    connection.execute(statement.values(due_at_ms=at_ms))


def remove(connection: Connection, message: Message) -> None:
    connection.execute(delete(outbox).filter_by(receiver=message.receiver, id=message.id))


def failing_for_ms(connection: Connection, now_ms: int) -> int:
    """Returns the age of the oldest message that has been tried but not delivered, or 0 if there is none.

    Ignores a message whose retry is a minute or more overdue.
    """
    retried = outbox.c.attempts > 0, outbox.c.due_at_ms > now_ms - 60_000
    oldest_ms = connection.scalar(select(func.min(outbox.c.created_at_ms)).where(*retried))
    return max(0, now_ms - (oldest_ms or now_ms))


def read_announced(connection: Connection, experiment: Experiment) -> str | None:
    said: str | None = connection.scalar(select(announcements.c.said).filter_by(experiment_id=experiment.id))
    return said


def write_announced(connection: Connection, experiment: Experiment, said: str) -> None:
    connection.execute(delete(announcements).filter_by(experiment_id=experiment.id))
    connection.execute(insert(announcements).values((experiment.id, said)))
