"""Links belong to the installation, and no longer to a trial or a deferred decision."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

_LINK_SHARD, _MAX_DEVICES = 16, 100

_PAIRS = """
    CREATE TEMPORARY TABLE pairs AS
    SELECT user_id, anonymous_id, row_number() OVER (ORDER BY min(at_ms), user_id, anonymous_id) AS number
    FROM (
        SELECT trials.user_id, links.anonymous_id, trials.decided_at_ms AS at_ms
        FROM links JOIN trials USING (experiment_id, decided_at_ms, nonce)
        UNION ALL
        SELECT account.user_id, device.user_id, account.decided_at_ms
        FROM draws device JOIN draws account USING (experiment_id, decided_at_ms, nonce)
        WHERE device.is_device AND NOT account.is_device
    ) AS in_each_experiment
    WHERE user_id <> anonymous_id
    GROUP BY user_id, anonymous_id
"""
# A device could have another account in each experiment, or be an account itself. It keeps its first account
# that is no placeholder. Erasures still follow the links that do not hold.
_LINKS = """
    INSERT INTO links
    SELECT number, pairs.user_id, anonymous_id, accounts.user_id IS NULL
        AND 1 = row_number() OVER (
            PARTITION BY anonymous_id ORDER BY placeholders.user_id IS NOT NULL, number
        )
    FROM pairs
    LEFT JOIN placeholders ON placeholders.user_id = pairs.user_id
    LEFT JOIN (SELECT DISTINCT user_id FROM pairs) AS accounts ON accounts.user_id = anonymous_id
"""


def upgrade() -> None:
    op.execute(_PAIRS)
    op.drop_table("links")
    op.create_table(
        "links",
        sa.Column(
            "number",
            sa.BigInteger().with_variant(sa.Integer(), "sqlite"),
            primary_key=True,
            autoincrement=False,
        ),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("anonymous_id", sa.Text(), nullable=False),
        sa.Column("holds", sa.Boolean(), nullable=False),
    )
    op.create_table("placeholders", sa.Column("user_id", sa.Text(), primary_key=True))
    op.execute(
        f"INSERT INTO placeholders SELECT user_id FROM pairs GROUP BY 1 HAVING count(*) > {_MAX_DEVICES}"
    )
    op.execute(_LINKS)
    op.execute("DROP TABLE pairs")
    op.create_index("links_by_account", "links", ["user_id"])
    op.create_index("links_by_device", "links", ["anonymous_id"])

    op.execute("DELETE FROM draws WHERE is_device")
    op.execute("ALTER TABLE draws DROP COLUMN is_device")
    op.add_column("trials", sa.Column("anonymous_id", sa.Text()))
    is_set = sa.text("anonymous_id IS NOT NULL")
    op.create_index(
        "trials_by_device", "trials", ["anonymous_id"], sqlite_where=is_set, postgresql_where=is_set
    )
    key = ("experiment_id", "decided_at_ms", "nonce")
    op.create_table(
        "crossings",
        *(sa.Column(name, sa.BigInteger(), primary_key=True, autoincrement=False) for name in key),
        sqlite_with_rowid=False,
    )
    counts = (
        ("progress", "crossed_users"),
        ("progress", "exposures_after_reward"),
        ("shards", "linked_through"),
    )
    for table, name in counts:
        op.add_column(table, sa.Column(name, sa.BigInteger(), nullable=False, server_default="0"))
    op.execute(
        "INSERT INTO shards (shard, cursor, revision, linked_through)"
        f" SELECT {_LINK_SHARD}, 'start', 'start', (SELECT count(*) FROM links) FROM installation"
    )
