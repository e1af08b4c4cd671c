"""The tables. Times are in ms since 1970, UTC; a variant or segment is its place in the definition."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    Table,
    Text,
    text,
)
from sqlalchemy.types import TypeEngine

metadata = MetaData()

# SQLite numbers rows by itself only in an INTEGER column.
_Serial = BigInteger().with_variant(Integer, "sqlite")


def _key(name: str, kind: type[TypeEngine[Any]] = BigInteger) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: type[TypeEngine[Any]] = BigInteger) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _count(name: str) -> Column[Any]:
    return Column(name, BigInteger, nullable=False, server_default="0")


def _metric_key() -> Column[Any]:
    """Returns the key column for a metric's position: 0 for the main metric, and from 1 for the others."""
    return _key("metric", SmallInteger)


installation = Table(
    "installation",
    metadata,
    _key("one", Integer),
    _required("id", Text),
    _required("secret", LargeBinary),
    Column("redis_id", Text),  # the Redis that running nodes use
    Column("beat_at_ms", BigInteger),  # when one of them last said so
)

# A row's lock is the right to change that shard's experiments, in SQL and in Redis.
shards = Table(
    "shards",
    metadata,
    _key("shard", Integer),
    _required("cursor", Text),  # the last event stored
    _required("revision", Text),  # changes with any of its experiments
    Column("erasure", BigInteger),  # a new token at each erasure; null once the files are scrubbed
)

experiments = Table(
    "experiments",
    metadata,
    _key("id"),
    _required("name", Text),
    _required("shard", Integer),
    _required("generation"),
    _required("version"),
    _required("state", Text),
    _required("state_since_ms"),
    Column("review_at_ms", BigInteger),  # when it may be due to conclude or be archived
    _required("simulated", Boolean),
    _required("reward_range", Text),
    _required("definition", Text),
    _required("original", Text),
    Column("metrics_since_ms", Text, nullable=False, server_default="[]"),
    Column("layer", Text),  # its name, while the experiment holds a range in it
    Index("experiments_by_name", "name", unique=True),
    Index("experiments_by_layer", "layer"),
    Index("experiments_by_shard", "shard"),
    Index("experiments_by_review", "review_at_ms"),
)

changes = Table(
    "changes",
    metadata,
    Column("id", _Serial, primary_key=True),
    _required("experiment_id"),
    _required("at_ms"),
    _required("action", Text),
    _required("fields", Text),
    Column("key_fingerprint", Text),
    Column("reason", Text),
    Index("changes_by_experiment", "experiment_id"),
)

allocations = Table(
    "allocations", metadata, _key("experiment_id"), _key("id"), _required("probabilities", LargeBinary)
)

trials = Table(
    "trials",
    metadata,
    _key("experiment_id"),
    _key("decided_at_ms"),
    _key("nonce"),
    _required("variant", SmallInteger),
    _required("segment", SmallInteger),
    _required("probability", Double),
    _required("allocation_id"),
    Column("user_id", Text),  # the account's, once a device's trial is linked to one
    Column(
        "deferred", SmallInteger
    ),  # null, or 1 for an exposed draw that had no user and 2 for one that had
    Column("draw", LargeBinary),  # what its id holds, if a loss changed its probability and allocation
    Index(
        "trials_by_user",
        "user_id",
        "experiment_id",
        unique=True,
        sqlite_where=text("user_id IS NOT NULL"),
        postgresql_where=text("user_id IS NOT NULL"),
    ),
    sqlite_with_rowid=False,
)

# The devices that are linked to a trial's user. One that has a trial of its own keeps that.
links = Table(
    "links",
    metadata,
    _key("experiment_id"),
    _key("decided_at_ms"),
    _key("nonce"),
    _key("anonymous_id", Text),
    Index("links_by_device", "anonymous_id", "experiment_id", unique=True),
    sqlite_with_rowid=False,
)

# Who holds each deferred decision that waits to be exposed.
draws = Table(
    "draws",
    metadata,
    _key("experiment_id"),
    _key("decided_at_ms"),
    _key("nonce"),
    _key("user_id", Text),
    _required("is_device", Boolean),
    _required("draw", LargeBinary),
    Index("draws_by_user", "user_id"),
    sqlite_with_rowid=False,
)

# With features: what each trial or draw was decided on. Its row in `allocations` then only tells the offer.
contexts = Table(
    "contexts",
    metadata,
    _key("experiment_id"),
    _key("decided_at_ms"),
    _key("nonce"),
    Column("context", Text),  # JSON; null once its user is erased
    _required("probabilities", LargeBinary),
    sqlite_with_rowid=False,
)

# The context model of each experiment with features.
models = Table(
    "models",
    metadata,
    _key("experiment_id"),
    _required("attempt"),  # a token that changes whenever a node starts a fit
    _required("rests_until_ms"),
    _required("fitted_at_ms"),
    _required("due_trials"),
    _required("erasures"),  # of its contexts, so far
    _required("inputs", Text),  # changes with whatever a fit reads
    Column("model", LargeBinary),
)

# The linked ids of each erasure under way, so that a retry finds them after their links are gone.
erasures = Table("erasures", metadata, _key("requested", Text), _key("user_id", Text))


# Late rewards are kept too: whether a reward counts follows from its time and the window.
# Users read the views `rewards` (metric 0) and `metric_rewards` (the others).
rewards = Table(
    "all_rewards",
    metadata,
    _key("experiment_id"),
    _metric_key(),
    _key("decided_at_ms"),
    _key("nonce"),
    _key("event_id", Text),  # empty unless rewards add up
    _required("rewarded_at_ms"),
    _required("reward", Double),
    ForeignKeyConstraint(
        ["experiment_id", "decided_at_ms", "nonce"], list(trials.primary_key), name="all_rewards_of_trials"
    ),
    sqlite_with_rowid=False,
)

# Dead letters.
set_aside = Table(
    "set_aside",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("experiment_id", BigInteger),
    _required("source", Text),  # the table that refused it, or "stream" if it could not be read
    _required("reason", Text),
    _required("event", Text),
    Column("user_id", Text),
)

# The tables from here to `looks` are rollups, which are derived from the trials and rewards.

# Users read the views `totals` (metric 0) and `metric_totals` (the others).
totals = Table(
    "all_totals",
    metadata,
    _key("experiment_id"),
    _metric_key(),
    _key("segment", SmallInteger),
    _key("variant", SmallInteger),
    _required("trials"),
    _required("rewarded"),
    _required("successes", Double),
    _required("squares", Double),
    _required("late"),  # trials with only late rewards
    _required("expired"),  # matured with no reward
    _count("counted_rewards"),
    _count("late_rewards"),
    _count("capped"),  # trials whose reward lies outside the range
)

# `history.progress.Progress` explains the columns.
progress = Table(
    "progress",
    metadata,
    _key("experiment_id"),
    _required("shard", Integer),
    _required("trials"),
    _required("duplicates"),
    _required("expected", LargeBinary),
    Column("due_at_ms", BigInteger),
    _required("weigh_after_ms"),
    Column("weigh_at_ms", BigInteger),
    _required("recent_bytes"),
    _count("limited"),  # visitors past the public rate limit
    Column("offers", Text, nullable=False, server_default=""),  # see `Offers`
    _count("placeholders"),  # visitors whose user id was a placeholder
    _count("exposures"),
    _count("exposures_by_reward"),
    Column("sweep_at_ms", BigInteger),  # when the job `sweep` is due
    Column("reward_statuses", Text, nullable=False, server_default="{}"),
    _required("matured"),  # of the main metric, as is the next column
    _required("matured_through_ms"),
    Column("metrics", Text, nullable=False, server_default="[]"),  # each further metric's `MetricProgress`
    Index("progress_by_due", "due_at_ms"),
    Index("progress_by_sweep", "sweep_at_ms"),
    Index("progress_by_weighing", "weigh_at_ms"),
)

curve = Table(
    "curve",
    metadata,
    _key("experiment_id"),
    _key("trials"),
    _required("at_ms"),
    _required("served", LargeBinary),
)

# Cohort updates, appended until they are folded in: one growing value would be rewritten in each round.
recent = Table("recent", metadata, _key("experiment_id"), _key("start"), _required("notes", LargeBinary))

cohorts = Table("cohorts", metadata, _key("experiment_id"), _metric_key(), _required("sums", LargeBinary))

# Each metric's sequential test.
ledgers = Table(
    "ledgers",
    metadata,
    _key("experiment_id"),
    _metric_key(),
    _required("checkpoint"),  # how many matured trials the next judgement needs
    _required("after_ms"),  # the last trial judged
    _required("after_nonce"),
    Column("gain", Double),  # in the user's units, where the log supports one
    Column("gain_variance", Double),
    _required("sums", LargeBinary),
)

# The arrays of a wide experiment's sequential test, in pieces, so that none needs a second copy in memory.
ledger_slices = Table(
    "ledger_slices",
    metadata,
    _key("experiment_id"),
    _metric_key(),
    _key("part", Integer),
    _key("start"),
    _required("sums", LargeBinary),
)

# Which variant beat which at the planned look. It outlives the test, which a widening starts again.
looks = Table("looks", metadata, _key("experiment_id"), _required("beats", LargeBinary))

# Widenings under way. Trials past `after_ms` and `after_nonce` still count by this old window and range.
recounts = Table(
    "recounts",
    metadata,
    _key("experiment_id"),
    _metric_key(),
    _required("shard", Integer),
    _required("window_ms"),
    _required("low", Double),
    _required("high", Double),
    _required("after_ms"),
    _required("after_nonce"),
)

# Deleted experiments whose rows are still being purged.
deletions = Table("deletions", metadata, _key("experiment_id"), _required("shard", Integer))

# Jobs that something has made due.
job_requests = Table(
    "job_requests", metadata, _key("experiment_id"), _key("job", Text), _required("shard", Integer)
)

job_failures = Table(
    "job_failures",
    metadata,
    _key("experiment_id"),
    _key("job", Text),
    _required("retry_at_ms"),
    _required("error", Text),
)

# The webhook URLs that running nodes have, each by a hash, since a URL can hold a secret.
receivers = Table("receivers", metadata, _key("receiver", Text), _required("seen_at_ms"))

# Webhooks that a receiver has yet to accept.
outbox = Table(
    "outbox",
    metadata,
    _key("receiver", Text),
    _key("id", Text),
    _required("created_at_ms"),
    _required("due_at_ms"),
    _required("attempts"),
    _required("body", Text),
    Index("outbox_by_due", "receiver", "due_at_ms"),
)

# What webhooks have said of each experiment.
announcements = Table("announcements", metadata, _key("experiment_id"), _required("said", Text))

# An experiment's rows in these tables are deleted with it, since they would trigger jobs on it:
DELETED_AT_ONCE = (progress, models, recounts, job_requests, job_failures)
# Its other rows are purged afterwards, in an order that the foreign keys allow:
PURGED = (
    rewards,
    contexts,
    links,
    draws,
    trials,
    allocations,
    curve,
    totals,
    recent,
    cohorts,
    ledgers,
    ledger_slices,
    looks,
    announcements,
    set_aside,
    changes,
)
