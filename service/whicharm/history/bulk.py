"""Writes many rows at once, as plain tuples in a table's column order."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Table
from sqlalchemy.exc import IntegrityError

Values = tuple[Any, ...]


def insert_new(connection: Connection, table: Table, rows: Sequence[Values]) -> Sequence[Values]:
    """Gives back the rows that went in. Of rows that share a key, the first stands."""
    if not rows:
        return rows
    # A conflict is rare, so all rows go in at full speed, and halving finds the one that does not.
    try:
        with connection.begin_nested():
            connection.exec_driver_sql(_insert(table), list(rows))
    except IntegrityError:
        if len(rows) == 1:
            return []
        middle = len(rows) // 2
        return [*insert_new(connection, table, rows[:middle]), *insert_new(connection, table, rows[middle:])]
    return rows


def insert_or_skip(connection: Connection, table: Table, rows: Sequence[Values]) -> None:
    if rows:
        connection.exec_driver_sql(f"{_insert(table)} ON CONFLICT DO NOTHING", list(rows))


def insert_or_add(connection: Connection, table: Table, rows: Sequence[Values]) -> None:
    """Where a row's key exists, its other columns are added to that row's."""
    key = ", ".join(table.primary_key.columns.keys())
    others = [column.name for column in table.columns if not column.primary_key]
    sums = ", ".join(f"{name} = {table.name}.{name} + excluded.{name}" for name in others)
    if rows:
        connection.exec_driver_sql(f"{_insert(table)} ON CONFLICT ({key}) DO UPDATE SET {sums}", list(rows))


def _insert(table: Table) -> str:
    names = table.columns.keys()
    return f"INSERT INTO {table.name} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
