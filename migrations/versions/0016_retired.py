"""Adds retired variants, their pooled totals, and the counts for the health check `unavailable`."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    op.add_column("experiments", sa.Column("retired", sa.LargeBinary))
    for name in ("choices_lately", "unavailable_lately"):
        op.add_column("progress", sa.Column(name, sa.Double, nullable=False, server_default="0"))
    op.create_table(
        "retired_variants",
        _key("experiment_id", sa.BigInteger),
        _key("number", sa.Integer),
        sa.Column("variant", sa.SmallInteger, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("retired_at_ms", sa.BigInteger, nullable=False),
        sa.Column("definition", sa.Text, nullable=False),
    )
    op.create_index("retired_by_variant", "retired_variants", ["experiment_id", "variant"], unique=True)
    counts = "trials", "rewarded", "late", "counted_rewards", "late_rewards"
    op.create_table(
        "retired_totals",
        _key("experiment_id", sa.BigInteger),
        _key("metric", sa.SmallInteger),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in counts),
        sa.Column("lowest", sa.Double),
        sa.Column("highest", sa.Double),
    )


def _key(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)
