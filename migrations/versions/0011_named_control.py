"""Names each experiment's control, and says which metrics follow its window."""

import sqlalchemy as sa
from alembic import op
from msgspec import Raw, json

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    connection = op.get_bind()
    for (experiment_id,) in connection.execute(sa.text("SELECT id FROM experiments")).all():
        query = sa.text("SELECT definition, original FROM experiments WHERE id = :id")
        definition, original = map(_converted, connection.execute(query, {"id": experiment_id}).one())
        connection.execute(
            sa.text("UPDATE experiments SET definition = :definition, original = :original WHERE id = :id"),
            {"id": experiment_id, "definition": definition, "original": original},
        )


def _converted(definition: str) -> str:
    """The control was the first variant, and a window followed the experiment's while the two were equal."""
    fields = json.decode(definition, type=dict[str, Raw])  # raw, so that payloads keep their bytes
    window = json.decode(fields["window_seconds"])
    control = json.decode(fields["variants"], type=list[dict[str, Raw]])[0]["name"]
    metrics = [
        metric | {"follows_window": metric["window_seconds"] == window}
        for metric in json.decode(fields.get("metrics", b"[]"))
    ]
    return json.encode({**fields, "control": control, "metrics": metrics}).decode()
