"""Reads, locks and updates a shard's row: its cursors, its revision and its last erasure."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from sqlalchemy import select, update

from whicharm.history.database import Connection
from whicharm.history.tables import shards
from whicharm.model.experiment import LINK_SHARD, new_token


class ShardRow(NamedTuple):
    shard: int
    cursor: str  # of the last event stored
    revision: str  # changes whenever one of the shard's experiments does
    erasure: int | None  # a token of the last erasure, until its values are gone from the files
    linked_through: int  # the last link that its trials follow; in the links' shard, the last one made


Lock = Callable[[Connection, int], ShardRow | None]

_LAST_LINK = select(shards.c.linked_through).filter_by(shard=LINK_SHARD)


def read_shards(connection: Connection) -> list[ShardRow]:
    return list(map(ShardRow._make, connection.execute(select(shards).order_by(shards.c.shard))))


def lock_shard(connection: Connection, shard: int) -> ShardRow:
    """Locks the shard until the transaction ends. On SQLite, any writing transaction holds all shards."""
    return ShardRow._make(connection.execute(select(shards).filter_by(shard=shard).with_for_update()).one())


def try_shard(connection: Connection, shard: int) -> ShardRow | None:
    """Locks the shard, or returns None at once if another node has it."""
    row = connection.execute(select(shards).filter_by(shard=shard).with_for_update(skip_locked=True)).first()
    return None if row is None else ShardRow._make(row)


def move_cursor(connection: Connection, shard: int, cursor: str) -> None:
    connection.execute(update(shards).filter_by(shard=shard).values(cursor=cursor))


def last_link(connection: Connection) -> int:
    """Returns the number of the last link, even if it has been erased. 0 if there never was one."""
    number: int = connection.execute(_LAST_LINK).scalar_one()
    return number


def move_link_cursor(connection: Connection, numbers: Collection[int], through: int) -> None:
    connection.execute(update(shards).where(shards.c.shard.in_(numbers)).values(linked_through=through))


def revise_shard(connection: Connection, shard: int) -> None:
    """Tells the writer and the workers that the shard's experiments have changed."""
    connection.execute(update(shards).filter_by(shard=shard).values(revision=str(new_token())))


def note_erasure(connection: Connection, shard: int) -> None:
    connection.execute(update(shards).filter_by(shard=shard).values(erasure=new_token()))


def clear_erasure(connection: Connection, row: ShardRow) -> None:
    """Records that erased values are gone from the files, unless an erasure came after `row` was read."""
    connection.execute(update(shards).filter_by(shard=row.shard, erasure=row.erasure).values(erasure=None))
