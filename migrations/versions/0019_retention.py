"""Adds what outlasts pruned trials, and the indexes and times by which rows are pruned."""

import time
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0019"
down_revision = "0018"


def upgrade() -> None:
    op.add_column(
        "experiments", sa.Column("has_one_age", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("progress", sa.Column("prune_at_ms", sa.BigInteger, server_default="0"))
    op.add_column("progress", _count("pruned_through_ms"))
    op.add_column("progress", sa.Column("first_pruned_ms", sa.BigInteger))
    op.create_index("progress_by_prune", "progress", ["prune_at_ms"])
    op.create_index("all_rewards_by_trial", "all_rewards", ["experiment_id", "decided_at_ms", "nonce"])
    _date_allocations()
    _create_sticky_users()
    op.create_table(
        "pruned_totals",
        _key("experiment_id"),
        *(_key(name, sa.SmallInteger) for name in ("metric", "segment", "variant")),
        *map(_required, ("trials", "expired")),
    )
    op.create_table("pruned_ledgers", _key("experiment_id"), _required("sums", sa.LargeBinary))
    op.create_table("pruned_latest", _key("experiment_id"), _required("outline", sa.LargeBinary))


def _date_allocations() -> None:
    """Takes each allocation to be in use now, or at the last trial if a clock put that later."""
    op.add_column("allocations", _count("used_at_ms"))
    last = "(SELECT max(decided_at_ms) FROM trials WHERE experiment_id = experiments.id)"
    last_ms = op.get_bind().scalar(sa.text(f"SELECT max({last}) FROM experiments")) or 0
    op.execute(f"UPDATE allocations SET used_at_ms = {max(last_ms, time.time_ns() // 1_000_000)}")
    op.create_index("allocations_by_use", "allocations", ["experiment_id", "used_at_ms"])


def _create_sticky_users() -> None:
    op.create_table(
        "sticky_users",
        *map(_key, ("experiment_id", "decided_at_ms", "nonce")),
        _required("variant", sa.SmallInteger),
        _required("segment", sa.SmallInteger),
        _required("probability", sa.Double),
        _required("allocation_id"),
        sa.Column("user_id", sa.Text),
        sa.Column("deferred", sa.SmallInteger),
        sa.Column("draw", sa.LargeBinary),
        sa.Column("anonymous_id", sa.Text),
        sqlite_with_rowid=False,
    )
    for name, columns in (("device", ["anonymous_id"]), ("user", ["user_id", "experiment_id"])):
        has_id = sa.text(f"{columns[0]} IS NOT NULL")
        op.create_index(
            f"sticky_users_by_{name}",
            "sticky_users",
            columns,
            unique=name == "user",
            sqlite_where=has_id,
            postgresql_where=has_id,
        )


def _key(name: str, kind: Any = sa.BigInteger) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any = sa.BigInteger) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _count(name: str) -> sa.Column[Any]:
    return sa.Column(name, sa.BigInteger, nullable=False, server_default="0")
