"""Adds the tables of breakdowns, and has those of the experiments with features made."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.create_table(
        "breakdowns",
        _key("experiment_id"),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("erasures", "most_erasures")),
        *(sa.Column(name, sa.LargeBinary, nullable=False) for name in ("figures", "work")),
    )
    op.create_table(
        "breakdown_stragglers",
        _key("experiment_id"),
        _key("is_trial", sa.Boolean),
        _key("decided_at_ms"),
        _key("nonce"),
        _key("event_id", sa.Text),
    )
    op.execute(
        "INSERT INTO job_requests (experiment_id, job, shard)"
        " SELECT id, 'break_down', shard FROM experiments WHERE id IN (SELECT experiment_id FROM models)"
    )


def _key(name: str, kind: Any = sa.BigInteger) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)
