"""Adds named keys. The log gains experiments' names, actors and earlier values, and outlives deletion."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op
from msgspec import Raw, json

revision = "0017"
down_revision = "0016"

Fields = dict[str, Any]

# What an experiment had until a field was introduced. The log has only the number of `overrides`.
_DEFAULTS: Fields = {
    "kind": "single",
    "metric": "reward",
    "direction": "higher",
    "public": True,
    "delivery_seconds": 0,
    "metrics": [],
    "features": [],
    "attributes": [],
    "audience": [],
    "overrides": 0,
    "layer": None,
    "planned_trials": None,
    "tolerated_loss": 0.0025,
}
_ITEM_DEFAULTS: dict[str, Fields] = {
    "variants": {"weight": 1.0, "label": None, "retired": False},
    "metrics": {"delivery_seconds": 0},
}
# Raw, so that payloads keep their bytes.
_read_fields, _read_items = json.Decoder(dict[str, Raw]).decode, json.Decoder(list[dict[str, Raw]]).decode


def upgrade() -> None:
    op.add_column(
        "installation", sa.Column("keyring_version", sa.BigInteger, nullable=False, server_default="0")
    )
    op.create_table(
        "named_keys",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("experiments", sa.Text, nullable=False),
        sa.Column("expires_at_ms", sa.BigInteger),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("cookie_digest", sa.Text, nullable=False),
        sa.Column("created_at_ms", sa.BigInteger, nullable=False),
        sa.Column("last_used_at_ms", sa.BigInteger),
    )
    op.create_table(
        "last_changes",
        sa.Column("experiment_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("field", sa.Text, primary_key=True),
        sa.Column("at_ms", sa.BigInteger, nullable=False),
    )
    # These were about to be purged, and some of their rows may have been.
    _run("DELETE FROM changes WHERE experiment_id NOT IN (SELECT id FROM experiments)")
    op.drop_index("changes_by_experiment", "changes")
    _allow_no_experiment()
    op.add_column("changes", sa.Column("experiment", sa.Text))
    op.add_column("changes", sa.Column("actor", sa.Text))
    op.add_column("changes", sa.Column("fields_before", sa.Text, nullable=False, server_default="{}"))
    op.add_column("changes", sa.Column("token", sa.BigInteger, nullable=False, server_default="0"))
    op.create_index("changes_by_experiment", "changes", ["experiment_id", "id"])
    for experiment_id, name in _run("SELECT id, name FROM experiments").all():
        _replay(experiment_id, name)
    op.create_index("changes_by_name", "changes", ["experiment", "id"])
    op.create_index("changes_by_token", "changes", ["token"])


def _run(statement: str, **values: Any) -> Any:
    return op.get_bind().execute(sa.text(statement), values)


def _allow_no_experiment() -> None:
    if op.get_bind().dialect.name != "sqlite":
        op.alter_column("changes", "experiment_id", nullable=True)
        return
    # SQLite must make the table anew. Alembic's way renames a copy, which fails if a user's view names it.
    made = "SELECT sql FROM sqlite_master WHERE lower(tbl_name) = 'changes' AND sql IS NOT NULL"
    table, *others = _run(f"{made} ORDER BY type != 'table'").scalars().all()
    for statement in (
        "CREATE TABLE changes_copy AS SELECT * FROM changes",
        "DROP TABLE changes",
        table.replace("experiment_id BIGINT NOT NULL", "experiment_id BIGINT"),
        "INSERT INTO changes SELECT * FROM changes_copy",
        "DROP TABLE changes_copy",
        *others,  # a user's indexes and triggers
    ):
        op.get_bind().exec_driver_sql(statement)


def _replay(experiment_id: int, name: str) -> None:
    """Goes through an experiment's changes in order, and stores with each the values that it replaced."""
    fields = dict(_DEFAULTS)
    last_ms: dict[str, int] = {}
    items: dict[str, dict[str, Fields]] = {listed: {} for listed in _ITEM_DEFAULTS}
    ids = _run("SELECT id FROM changes WHERE experiment_id = :id ORDER BY id", id=experiment_id).scalars()
    for change_id in ids.all():
        row = _run("SELECT at_ms, action, fields FROM changes WHERE id = :id", id=change_id).one()
        after, before = _read_fields(row.fields), {}
        for field, text in after.items():
            if field in items:
                changed = {json.decode(item["name"]): item for item in _read_items(text)}
                before[field] = [item for own, item in items[field].items() if own in changed]
                items[field] |= {own: _ITEM_DEFAULTS[field] | item for own, item in changed.items()}
            elif field in fields:
                before[field] = fields[field]
        fields |= after
        if fields["public"] == Raw(b"null"):  # which let public keys in
            fields["public"] = True
        if row.action == "created":
            before = {}
            fields.setdefault("control", next(iter(items["variants"])))
        else:
            last_ms |= dict.fromkeys(after, row.at_ms)
        _run(
            "UPDATE changes SET experiment = :name, actor = 'admin key ' || key_fingerprint,"
            " fields_before = :before, token = :token WHERE id = :id",
            name=name,
            before=json.encode(before).decode(),
            token=secrets.randbits(47),
            id=change_id,
        )
    for field, at_ms in last_ms.items():
        _run(
            "INSERT INTO last_changes VALUES (:id, :field, :at_ms)",
            id=experiment_id,
            field=field,
            at_ms=at_ms,
        )
