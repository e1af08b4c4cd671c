"""Puts the running sums in the user's units, and adds what a mean and a delivery time need.

The sums were of rewards rescaled to [0, 1]. They are now of the excess: how much better a reward is than the
missing one.
"""

import secrets
from typing import Any

import numpy as np
import sqlalchemy as sa
from alembic import op
from msgspec import Struct, json, msgpack

revision = "0009"
down_revision = "0008"

# An update of the cohorts. `head` and `tail` are its fields that do not change.
_OLD_UPDATE = np.dtype(
    [("head", "V12"), ("first_metric", "u1"), ("tail", "V11"), ("sums", "<f8", (5,))],
)
_NEW_UPDATE = np.dtype([("old", _OLD_UPDATE), ("events", "<f8")])
# The power of the unit in each of these sums: trials, Σx, Σx², Σ1/p and Σx/p.
_POWERS = np.array([0, 1, 2, 0, 1])

# A metric's totals, from its rewards. Trials that a recount has yet to reach count by its old rules.
# PostgreSQL raises an error if a square underflows.
_TOTALS = """
    WITH earned AS (
        SELECT r.decided_at_ms, r.nonce, SUM(r.reward) AS amount,
            COALESCE(MIN(old.low), :low) AS low, COALESCE(MIN(old.high), :high) AS high
        FROM all_rewards r
        LEFT JOIN recounts old ON old.experiment_id = :id AND old.metric = :metric
            AND (r.decided_at_ms, r.nonce) > (old.after_ms, old.after_nonce)
        WHERE r.experiment_id = :id AND r.metric = :metric
            AND r.rewarded_at_ms <= r.decided_at_ms + COALESCE(old.window_ms, :window_ms)
        GROUP BY r.decided_at_ms, r.nonce
    ), capped AS (
        SELECT t.segment, t.variant, amount, CASE WHEN high - low < 1 THEN high - low ELSE 1 END AS unit,
            CASE WHEN amount < low THEN low WHEN amount > high THEN high ELSE amount END AS worth
        FROM earned e
        JOIN trials t ON t.experiment_id = :id AND t.decided_at_ms = e.decided_at_ms AND t.nonce = e.nonce
    ), excesses AS (
        SELECT segment, variant, :sign * (worth - :missing) AS x,
            CASE WHEN ABS(worth - amount) * 1e9 > unit AND ABS(worth - amount) * 1e9 > ABS(amount)
                THEN 1 ELSE 0 END AS is_capped
        FROM capped
    )
    SELECT segment, variant, SUM(x) AS total, SUM(CASE WHEN ABS(x) > 1e-150 THEN x * x ELSE 0 END) AS squares,
        MIN(x) AS lowest, MAX(x) AS highest, SUM(is_capped) AS capped
    FROM excesses GROUP BY segment, variant
"""
_SET_TOTALS = """
    UPDATE all_totals
    SET total = :total, squares = :squares, lowest = :lowest, highest = :highest, capped = :capped
    WHERE experiment_id = :id AND metric = :metric AND segment = :segment AND variant = :variant
"""


class _Metric(Struct):
    reward_range: tuple[float, float]
    missing_reward: float
    window_seconds: int
    direction: str = "higher"

    @property
    def span(self) -> float:
        return self.reward_range[1] - self.reward_range[0]

    @property
    def keeps_its_units(self) -> bool:
        return self.span == 1 and self.missing_reward == self.reward_range[self.direction == "lower"]


class _Definition(_Metric):
    kind: str = "single"
    metrics: list[_Metric] = []


def upgrade() -> None:
    _add_columns()
    for experiment_id, shard in _run("SELECT id, shard FROM experiments").all():
        text = _run("SELECT definition FROM experiments WHERE id = :id", id=experiment_id).scalar_one()
        main = json.decode(text, type=_Definition)
        if main.kind == "duel":
            main.missing_reward = 0.5  # a tie
        metrics = [main, *main.metrics]
        for position, metric in enumerate(metrics):
            _recompute_totals(experiment_id, position, metric)
            _convert_cohorts(experiment_id, position, metric.span)
        _convert_updates(experiment_id, [metric.span for metric in metrics])
        if not main.keeps_its_units:
            _drop_model(experiment_id, shard)
    # Redis's snapshots are dropped as it is upgraded, and the job `weigh` makes new ones.
    _run(
        "INSERT INTO job_requests (experiment_id, job, shard) SELECT id, 'weigh', e.shard"
        " FROM experiments e JOIN progress ON experiment_id = id WHERE trials > 0 AND state <> 'archived'"
        " ON CONFLICT DO NOTHING"
    )


def _run(statement: str, **values: Any) -> Any:
    return op.get_bind().execute(sa.text(statement), values)


def _add_columns() -> None:
    for table, name, kind in (
        ("all_totals", "total", sa.Double),
        ("all_totals", "products", sa.Double),
        ("all_totals", "event_squares", sa.BigInteger),
        ("recounts", "delivery_ms", sa.BigInteger),
    ):
        op.add_column(table, sa.Column(name, kind, nullable=False, server_default="0"))
    for name in ("lowest", "highest"):
        op.add_column("all_totals", sa.Column(name, sa.Double))
    op.add_column("all_rewards", sa.Column("occurred_at_ms", sa.BigInteger))
    for view, rows in (("rewards", "metric = 0"), ("metric_rewards", "metric > 0")):
        columns = ", ".join(_run(f"SELECT * FROM {view} WHERE 1 = 0").keys())
        definition = f"VIEW {view} AS SELECT {columns}, occurred_at_ms FROM all_rewards WHERE {rows}"
        if op.get_bind().dialect.name == "sqlite":
            op.execute(f"DROP VIEW {view}")
            op.execute(f"CREATE {definition}")
        else:  # which keeps its rights, and the views that users have built on it
            op.execute(f"CREATE OR REPLACE {definition}")


def _recompute_totals(experiment_id: int, position: int, metric: _Metric) -> None:
    """Sums the rewards again, since sums that were rescaled to a wide range have lost digits."""
    key, (low, high) = {"id": experiment_id, "metric": position}, metric.reward_range
    rules = {"low": low, "high": high, "missing": metric.missing_reward}
    sign = 1.0 if metric.direction == "higher" else -1.0
    rows = _run(_TOTALS, **key, **rules, sign=sign, window_ms=1000 * metric.window_seconds).mappings().all()
    if rows:
        op.get_bind().execute(sa.text(_SET_TOTALS), [{**key, **row} for row in rows])


def _convert_cohorts(experiment_id: int, position: int, span: float) -> None:
    """Converts a metric's cohorts. They were of the excess already, but divided by the range's span."""
    is_row = f"experiment_id = {experiment_id} AND metric = {position}"
    if span != 1 and (blob := _run(f"SELECT sums FROM cohorts WHERE {is_row}").scalar()):
        starts, means, (shape, data), delays = msgpack.decode(blob)
        sums = np.frombuffer(data, "<f8").reshape(shape) * span ** _POWERS[: shape[1], None, None, None]
        converted = msgpack.encode([starts, means, [shape, sums.astype("<f8").tobytes()], delays])
        _run(f"UPDATE cohorts SET sums = :sums WHERE {is_row}", sums=converted)


def _convert_updates(experiment_id: int, spans: list[float]) -> None:
    """Converts the waiting updates as the cohorts are, and gives each the field `events`."""
    own, factors = f"experiment_id = {experiment_id}", np.array(spans)[:, None] ** _POWERS
    old_size, new_size = _OLD_UPDATE.itemsize, _NEW_UPDATE.itemsize
    # From the last row back, since each row's key grows.
    for start in _run(f"SELECT start FROM recent WHERE {own} ORDER BY start DESC").scalars().all():
        blob = _run(f"SELECT notes FROM recent WHERE {own} AND start = {start}").scalar_one()
        updates = np.zeros(len(blob) // old_size, _NEW_UPDATE)
        updates["old"] = np.frombuffer(blob, _OLD_UPDATE)
        # An update of trials alone may name a first metric that does not exist.
        updates["old"]["sums"] *= factors.take(updates["old"]["first_metric"], axis=0, mode="clip")
        moved = f"start = {start // old_size * new_size}, notes = :notes"
        _run(f"UPDATE recent SET {moved} WHERE {own} AND start = {start}", notes=updates.tobytes())
    _run(f"UPDATE progress SET recent_bytes = recent_bytes / {old_size} * {new_size} WHERE {own}")


def _drop_model(experiment_id: int, shard: int) -> None:
    """Drops any context model, and makes a new fit due."""
    own = f"experiment_id = {experiment_id}"
    _run(f"UPDATE models SET model = NULL, inputs = '', due_trials = 0, rests_until_ms = 0 WHERE {own}")
    if _run(f"SELECT erasures FROM models WHERE {own}").scalar():
        # It may have known of an erased user, so the files are scrubbed as after a refit.
        _run(
            "UPDATE shards SET erasure = :token WHERE shard = :shard", token=secrets.randbits(47), shard=shard
        )
