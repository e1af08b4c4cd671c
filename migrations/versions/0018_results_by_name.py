"""Adds the views `trial_results` and `variant_results`, their tables, and the text that `q` searches."""

import unicodedata
from itertools import count
from typing import Any

import sqlalchemy as sa
from alembic import op
from alembic.util import CommandError
from msgspec import Struct, json

revision = "0018"
down_revision = "0017"

# Subqueries for each row, and no grouping, so that a filter on the view reaches the trials' index.
_COUNTED_REWARDS = """
    all_rewards r
    WHERE r.experiment_id = t.experiment_id AND r.metric = m.metric
        AND r.decided_at_ms = t.decided_at_ms AND r.nonce = t.nonce
        AND r.rewarded_at_ms <= t.decided_at_ms + m.window_ms + m.delivery_ms
        AND (r.rewarded_at_ms <= t.decided_at_ms + m.window_ms
            OR r.occurred_at_ms <= t.decided_at_ms + m.window_ms)
"""
_CAPPED = "CASE WHEN {0} < m.low THEN m.low WHEN {0} > m.high THEN m.high ELSE {0} END"
_TRIAL_RESULTS = """
    CREATE VIEW trial_results AS
    SELECT e.name AS experiment, v.name AS variant, t.user_id, {decided_at} AS decided_at, t.probability,
        s.name AS segment, c.context, m.name AS metric,
        CASE WHEN m.is_mean THEN (SELECT avg({capped_event}) FROM {counted})
            ELSE coalesce((SELECT {capped_sum} FROM {counted}), m.missing_reward) END AS value,
        t.decided_at_ms <= CASE m.metric WHEN 0 THEN p.matured_through_ms ELSE coalesce({further}, 0) END
            AS matured,
        CASE WHEN m.is_mean THEN (SELECT count(*) FROM {counted}) END AS events,
        rival.name AS rival
    FROM experiments e
    JOIN progress p ON p.experiment_id = e.id
    JOIN metric_rules m ON m.experiment_id = e.id
    JOIN trials t ON t.experiment_id = e.id AND t.decided_at_ms >= m.since_ms
    LEFT JOIN variant_names v ON v.experiment_id = t.experiment_id AND v.variant = t.variant
    LEFT JOIN stratum_names s ON s.experiment_id = t.experiment_id AND s.segment = t.segment
    LEFT JOIN variant_names rival ON rival.experiment_id = t.experiment_id AND rival.variant = s.rival
        AND s.rival <> t.variant
    LEFT JOIN contexts c ON c.experiment_id = t.experiment_id AND c.decided_at_ms = t.decided_at_ms
        AND c.nonce = t.nonce
"""
# A recap that nothing has outdated holds until it is due, for as long as a writer is there to outdate it.
_AS_OF = """
    CASE WHEN NOT r.is_outdated AND i.beat_at_ms > r.due_at_ms THEN r.due_at_ms
        WHEN NOT r.is_outdated AND i.beat_at_ms > r.as_of_ms THEN i.beat_at_ms
        ELSE r.as_of_ms END
"""
_VARIANT_RESULTS = """
    CREATE VIEW variant_results AS
    SELECT e.name AS experiment, v.name AS variant, m.name AS metric, f.trials, f.rate,
        f.lift, f.lift_low, f.lift_high, r.action AS recommendation, {as_of} AS as_of, r.recommended_variant
    FROM experiments e
    JOIN recaps r ON r.experiment_id = e.id
    JOIN variant_recaps f ON f.experiment_id = e.id
    JOIN variant_names v ON v.experiment_id = f.experiment_id AND v.variant = f.variant
    JOIN metric_rules m ON m.experiment_id = f.experiment_id AND m.metric = f.metric
    CROSS JOIN installation i
"""
_TIMESTAMP = {
    "sqlite": "strftime('%Y-%m-%d %H:%M:%f', ({}) / 1000.0, 'unixepoch')",
    "postgresql": "to_timestamp(({}) / 1000.0)",
}
_FURTHER_MATURED_THROUGH = {
    "sqlite": "json_extract(p.metrics, '$[' || (m.metric - 1) || '].matured_through_ms')",
    "postgresql": "CAST(CAST(p.metrics AS json) -> (m.metric - 1) ->> 'matured_through_ms' AS bigint)",
}


class _Named(Struct):
    name: str


class _Metric(_Named):
    """With the defaults of the fields that earlier releases did not store."""

    window_seconds: int
    reward_range: tuple[float, float]
    missing_reward: float
    aggregate: str = "first"
    delivery_seconds: int = 0


class _Definition(_Metric, kw_only=True):
    variants: list[_Named]
    description: str = ""
    kind: str = "single"
    metric: str = "reward"
    metrics: list[_Metric] = []
    segments: list[str] = []


def upgrade() -> None:
    connection = op.get_bind()
    inspector = sa.inspect(connection)
    if taken := [name for name in ("trial_results", "variant_results") if inspector.has_table(name)]:
        raise CommandError(f"This upgrade adds the view {taken[0]}, and that name is taken. Rename yours.")
    op.create_index("experiments_for_sums", "experiments", ["simulated", "id", "name", "reward_range"])
    _per_experiment(
        "listings",
        _required("name", sa.Text),
        _required("state", sa.Text),
        sa.Column("rank", sa.SmallInteger),
        _required("search_text", sa.Text),
    )
    lookups = _create_lookups()
    for (experiment_id,) in connection.execute(sa.text("SELECT id FROM experiments")).all():
        _convert(connection, experiment_id, lookups)
    _create_recaps()
    timestamp = _TIMESTAMP[connection.dialect.name].format
    trial_results = _TRIAL_RESULTS.format(
        decided_at=timestamp("t.decided_at_ms"),
        counted=_COUNTED_REWARDS,
        capped_event=_CAPPED.format("r.reward"),
        capped_sum=_CAPPED.format("sum(r.reward)"),
        further=_FURTHER_MATURED_THROUGH[connection.dialect.name],
    )
    for statement in (trial_results, _VARIANT_RESULTS.format(as_of=timestamp(_AS_OF))):
        connection.exec_driver_sql(statement)


def _create_lookups() -> list[sa.Table]:
    return [
        _per_experiment("variant_names", _key("variant"), _required("name", sa.Text)),
        _per_experiment(
            "stratum_names", _key("segment"), sa.Column("name", sa.Text), sa.Column("rival", sa.SmallInteger)
        ),
        _per_experiment(
            "metric_rules",
            _key("metric"),
            _required("name", sa.Text),
            *(_required(name, sa.BigInteger) for name in ("since_ms", "window_ms", "delivery_ms")),
            *(_required(name, sa.Double) for name in ("low", "high")),
            _required("is_mean", sa.Boolean),
            sa.Column("missing_reward", sa.Double),
        ),
    ]


def _create_recaps() -> None:
    _per_experiment(
        "recaps",
        _required("shard", sa.Integer),
        sa.Column("as_of_ms", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("due_at_ms", sa.BigInteger, server_default="0"),
        sa.Column("is_outdated", sa.Boolean, nullable=False, server_default=sa.true()),
        sa.Column("action", sa.Text),
        sa.Column("recommended_variant", sa.Text),
        sa.Column("recap", sa.Text),
    )
    op.create_index("recaps_by_due", "recaps", ["due_at_ms"])
    op.create_index("recaps_by_time", "recaps", ["as_of_ms"])
    _per_experiment(
        "variant_recaps",
        _key("metric"),
        _key("variant"),
        _required("trials", sa.BigInteger),
        *(sa.Column(name, sa.Double) for name in ("rate", "lift", "lift_low", "lift_high")),
    )
    op.execute("INSERT INTO recaps (experiment_id, shard) SELECT id, shard FROM experiments")


def _convert(connection: sa.Connection, experiment_id: int, lookups: list[sa.Table]) -> None:
    """Fills in one experiment's rows in `listings` and the look-up tables."""

    def run(statement: str, **values: str) -> Any:
        return connection.execute(sa.text(statement), {"id": experiment_id, **values})

    stored, since_ms = run("SELECT definition, metrics_since_ms FROM experiments WHERE id = :id").one()
    definition = json.decode(stored, type=_Definition)
    text = "\n".join(map(_folded, (definition.name, definition.description)))
    run("INSERT INTO listings SELECT id, name, state, NULL, :text FROM experiments WHERE id = :id", text=text)

    names = dict(run("SELECT variant, name FROM retired_variants WHERE experiment_id = :id").all())
    other_ids = (number for number in count() if number not in names)
    names |= dict(zip(other_ids, (variant.name for variant in definition.variants), strict=False))
    is_duel = definition.kind == "duel"
    rivals = [(variant + 1, None, variant) for variant in names if is_duel]
    segments = [(number, name, None) for number, name in enumerate(definition.segments, 1)]
    starts_ms = [0, *json.decode(since_ms)]
    metrics = [
        (
            *(position, metric.name if position else definition.metric, starts_ms[position]),
            *(1000 * metric.window_seconds, 1000 * metric.delivery_seconds, *metric.reward_range),
            metric.aggregate == "mean",
            None if metric.aggregate == "mean" or is_duel else metric.missing_reward,
        )
        for position, metric in enumerate((definition, *definition.metrics))
    ]
    by_table: list[Any] = [names.items(), rivals + segments, metrics]
    for table, rows in zip(lookups, by_table, strict=True):
        op.bulk_insert(table, [dict(zip(table.c.keys(), (experiment_id, *row), strict=True)) for row in rows])


def _folded(text: str) -> str:
    caseless = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(caseless.replace("i\u0307", "i").split())


def _per_experiment(name: str, *columns: sa.Column[Any]) -> sa.Table:
    return op.create_table(name, _key("experiment_id", sa.BigInteger), *columns)


def _key(name: str, kind: Any = sa.SmallInteger) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)
