"""Gives the sequential tests tables of their own, in which they are kept by age.

The old sums cannot be split by age, so the writer adds them up again from the trials and rewards. What the
main metric's test has proven is carried over.
"""

from typing import Any

import numpy as np
import sqlalchemy as sa
from alembic import op
from msgspec import json, msgpack

revision = "0010"
down_revision = "0009"

_PROVEN = 7  # the place of that array in an old ledger
_PROOF = np.dtype([("winner", "<u2"), ("loser", "<u2"), ("least", "<f8")])


def upgrade() -> None:
    _create(
        "sequential_tests",
        _key("metric", sa.SmallInteger),
        sa.Column("compared_at_ms", sa.BigInteger, nullable=False),
        sa.Column("trials", sa.LargeBinary, nullable=False),
        sa.Column("proofs", sa.LargeBinary, nullable=False),
    )
    _create(
        "sequential_test_slices",
        _key("metric", sa.SmallInteger),
        _key("start"),
        sa.Column("sums", sa.LargeBinary, nullable=False),
    )
    _create(
        "stragglers",
        _key("metric", sa.SmallInteger),
        _key("decided_at_ms"),
        _key("nonce"),
        _key("is_trial", sa.Boolean),
        _key("event_id", sa.Text),
    )
    for (experiment_id,) in _run("SELECT experiment_id FROM ledgers WHERE metric = 0").all():
        _keep_proofs(experiment_id)
    op.drop_table("ledger_slices")
    op.drop_table("ledgers")
    _create(
        "ledgers",
        sa.Column("after_ms", sa.BigInteger, nullable=False),
        sa.Column("after_nonce", sa.BigInteger, nullable=False),
        sa.Column("gain", sa.Double),
        sa.Column("gain_variance", sa.Double),
        sa.Column("sums", sa.LargeBinary, nullable=False),
    )
    op.add_column("progress", sa.Column("compared_at_ms", sa.BigInteger, nullable=False, server_default="0"))
    for job in ("compare", "guard"):
        op.add_column("progress", sa.Column(f"{job}_at_ms", sa.BigInteger))
        op.create_index(f"progress_by_{job}", "progress", [f"{job}_at_ms"])
    op.add_column("progress", sa.Column("zero_reward_trial_ms", sa.Text, nullable=False, server_default="{}"))
    _run("UPDATE progress SET due_at_ms = 1, compare_at_ms = 1, guard_at_ms = 1 WHERE trials > 0")


def _keep_proofs(experiment_id: int) -> None:
    query = "SELECT definition, sums FROM experiments JOIN ledgers ON experiment_id = id"
    if (row := _run(f"{query} WHERE id = :id AND metric = 0", id=experiment_id).first()) is None:
        return  # it is being deleted
    (variants, _), numbers = msgpack.decode(row.sums)[_PROVEN]
    proven = np.zeros(variants**2)
    slices = "SELECT start, sums FROM ledger_slices WHERE experiment_id = :id AND metric = 0 AND part = :part"
    for start, piece in [(0, numbers), *_run(slices, id=experiment_id, part=_PROVEN)]:
        proven[start * variants :][: len(piece) // 8] = np.frombuffer(piece, "<f8")
    (low, high), (places,) = json.decode(row.definition)["reward_range"], np.nonzero(proven > 0)
    proofs = np.rec.fromarrays([*np.divmod(places, variants), proven[places] * (high - low)], dtype=_PROOF)
    statement = "INSERT INTO sequential_tests VALUES (:id, 0, 0, :trials, :proofs)"
    _run(statement, id=experiment_id, trials=b"", proofs=proofs.tobytes())


def _create(name: str, *columns: sa.Column[Any]) -> None:
    op.create_table(name, _key("experiment_id"), *columns)


def _key(name: str, kind: Any = sa.BigInteger) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def _run(statement: str, **parameters: Any) -> sa.CursorResult[Any]:
    return op.get_bind().execute(sa.text(statement), parameters)
