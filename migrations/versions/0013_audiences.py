"""What the audience's check counts, how many overrides were erased, and the contexts that nobody holds."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.add_column("progress", sa.Column("turnout", sa.Text(), nullable=False, server_default="{}"))
    op.add_column(
        "experiments", sa.Column("erased_overrides", sa.BigInteger(), nullable=False, server_default="0")
    )
    key = ("experiment_id", "decided_at_ms", "nonce")
    columns = (sa.Column(name, sa.BigInteger(), primary_key=True, autoincrement=False) for name in key)
    op.create_table("unheld_contexts", *columns, sqlite_with_rowid=False)
