"""Adds each trial's prediction from its attributes, and the models that make them."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def _key(name: str, kind: type[sa.Integer] = sa.BigInteger) -> sa.Column[int]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def upgrade() -> None:
    op.create_table(
        "predictions",
        _key("experiment_id"),
        _key("metric", sa.SmallInteger),
        _key("decided_at_ms"),
        _key("nonce"),
        sa.Column("prediction", sa.Double, nullable=False),
        sa.Column("after_age_ms", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "predictors",
        _key("experiment_id"),
        _key("metric", sa.SmallInteger),
        *(
            sa.Column(name, sa.BigInteger, nullable=False)
            for name in ("after_ms", "after_nonce", "widened_at_ms", "trials")
        ),
        sa.Column("model", sa.LargeBinary),
    )
    op.add_column(
        "sequential_tests",
        sa.Column("has_predictions", sa.Boolean, nullable=False, server_default=sa.false()),
    )
