"""The SQL tables. Times are Unix ms. `variant` holds a variant's id, and `segment` a stratum's number."""

from typing import Any

from sqlalchemy import Column, ForeignKeyConstraint, Index, MetaData, Table, false, text, true
from sqlalchemy.schema import SchemaItem
from sqlalchemy.types import BigInteger, Boolean, Double, Integer, LargeBinary, SmallInteger, Text, TypeEngine

metadata = MetaData()

# SQLite auto-increments only an INTEGER column.
_Serial = BigInteger().with_variant(Integer, "sqlite")


def _key(name: str, kind: type[TypeEngine[Any]] = BigInteger) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: type[TypeEngine[Any]] = BigInteger) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _count(name: str) -> Column[Any]:
    return Column(name, BigInteger, nullable=False, server_default="0")


def _sum(name: str) -> Column[Any]:
    return Column(name, Double, nullable=False, server_default="0")


def _per_experiment(name: str, *items: SchemaItem, **options: Any) -> Table:
    """Defines a table whose key starts with an experiment's id."""
    return Table(name, metadata, _key("experiment_id"), *items, **options)


def _per_metric(name: str, *items: SchemaItem, **options: Any) -> Table:
    """Defines a table whose key starts with an experiment's id and a metric's position, 0 for the main."""
    return _per_experiment(name, _key("metric", SmallInteger), *items, **options)


def _per_decision(name: str, *items: SchemaItem) -> Table:
    """Defines a table whose key starts with the three columns that identify a decision."""
    return _per_experiment(name, _key("decided_at_ms"), _key("nonce"), *items, sqlite_with_rowid=False)


installation = Table(
    "installation",
    metadata,
    _key("one", Integer),
    _required("id", Text),
    _required("secret", LargeBinary),
    Column("redis_id", Text),  # the Redis that running nodes use
    Column("beat_at_ms", BigInteger),  # the latest heartbeat of any of those nodes
    _count("keyring_version"),  # rises with each change to `named_keys`. Its row's lock guards those
)

named_keys = Table(
    "named_keys",
    metadata,
    _key("name", Text),
    _required("role", Text),
    _required("experiments", Text),  # JSON: the scope's patterns, or null
    Column("expires_at_ms", BigInteger),
    _required("digest", Text),
    _required("cookie_digest", Text),
    _required("created_at_ms"),
    Column("last_used_at_ms", BigInteger),
)

# Only the holder of a row's lock may change that shard's experiments, in SQL and in Redis.
shards = Table(
    "shards",
    metadata,
    _key("shard", Integer),
    _required("cursor", Text),  # the last event stored
    _required("revision", Text),  # changes with any of its experiments
    Column("erasure", BigInteger),  # a new token at each erasure; null once the files are scrubbed
    _count("linked_through"),  # the last link that its trials follow; in the links' shard, the last one made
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
    _count("erased_overrides"),  # how many ids erasures have taken out of `definition` or `original`
    Column("retired", LargeBinary),  # `RetiredNames`; null until a variant retires
    Column("has_one_age", Boolean, nullable=False, server_default=false()),
    Index("experiments_by_name", "name", unique=True),
    Index("experiments_by_layer", "layer"),
    Index("experiments_by_shard", "shard"),
    Index("experiments_by_review", "review_at_ms"),
    Index("experiments_for_sums", "simulated", "id", "name", "reward_range"),  # spares reading the rows
)

listings = _per_experiment(
    "listings",
    _required("name", Text),
    _required("state", Text),
    Column("rank", SmallInteger),  # that of its last recap
    _required("search_text", Text),  # see `model.searching`
)

# The log. It outlives its experiments.
changes = Table(
    "changes",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("experiment_id", BigInteger),  # null for a key or an erasure, as is `experiment`
    _required("at_ms"),
    _required("action", Text),
    _required("fields", Text),  # JSON of those that changed, as they became
    Column("key_fingerprint", Text),
    Column("reason", Text),
    Column("experiment", Text),
    Column("actor", Text),
    Column("fields_before", Text, nullable=False, server_default="{}"),
    _count("token"),  # random, for cursors
    Index("changes_by_experiment", "experiment_id", "id"),
    Index("changes_by_name", "experiment", "id"),
    Index("changes_by_token", "token"),
)

# When each field of a definition was last updated.
last_changes = _per_experiment("last_changes", _key("field", Text), _required("at_ms"))

# The variants that have left their experiment's definition, numbered in the order in which they did.
retired_variants = _per_experiment(
    "retired_variants",
    _key("number", Integer),
    _required("variant", SmallInteger),
    _required("name", Text),
    _required("retired_at_ms"),
    _required("definition", Text),
    Index("retired_by_variant", "experiment_id", "variant", unique=True),
)

# The views `trial_results` and `variant_results` look names and rules up in these three.
variant_names = _per_experiment("variant_names", _key("variant", SmallInteger), _required("name", Text))
stratum_names = _per_experiment(
    "stratum_names",
    _key("segment", SmallInteger),
    Column("name", Text),  # a segment's
    Column("rival", SmallInteger),  # in a duel, a variant's id
)
metric_rules = _per_metric(
    "metric_rules",
    _required("name", Text),
    *map(_required, ("since_ms", "window_ms", "delivery_ms")),
    _required("low", Double),
    _required("high", Double),
    _required("is_mean", Boolean),
    Column("missing_reward", Double),  # null under a mean and in a duel, where such a trial has no value
)

allocations = _per_experiment(
    "allocations",
    _key("id"),
    _required("probabilities", LargeBinary),
    _count("used_at_ms"),  # no decision was drawn from it later
    Index("allocations_by_use", "experiment_id", "used_at_ms"),
)


def _of_trials(name: str) -> Table:
    """Defines a table whose rows are `Trial`s."""
    has_device, has_user = text("anonymous_id IS NOT NULL"), text("user_id IS NOT NULL")
    return _per_decision(
        name,
        _required("variant", SmallInteger),
        _required("segment", SmallInteger),
        _required("probability", Double),
        _required("allocation_id"),
        Column("user_id", Text),  # the account's, once a device's trial is linked to one
        Column("deferred", SmallInteger),  # null, or for an exposed decision: 1 without a user, 2 with one
        Column("draw", LargeBinary),  # what its decision id holds, if a restore changed the row's probability
        Column("anonymous_id", Text),  # the device that started it, once `user_id` is that device's account
        Index(f"{name}_by_device", "anonymous_id", sqlite_where=has_device, postgresql_where=has_device),
        Index(
            f"{name}_by_user",
            "user_id",
            "experiment_id",
            unique=True,
            sqlite_where=has_user,
            postgresql_where=has_user,
        ),
    )


trials = _of_trials("trials")

# The pruned trials that have a user, until their experiment is archived. All precede the rows of `trials`.
sticky_users = _of_trials("sticky_users")

links = Table(
    "links",
    metadata,
    Column("number", _Serial, primary_key=True, autoincrement=False),  # in the order of their making
    _required("user_id", Text),
    _required("anonymous_id", Text),
    _required("holds", Boolean),  # false for one from an earlier release that only erasures follow
    Index("links_by_account", "user_id"),
    Index("links_by_device", "anonymous_id"),
)

# The accounts that have had too many devices to be a person.
placeholders = Table("placeholders", metadata, _key("user_id", Text))

# One trial of each person who is known to have had two variants of its experiment.
crossings = _per_decision("crossings")

# The deferred decisions that wait to be exposed, and have a user.
draws = _per_decision(
    "draws", _key("user_id", Text), _required("draw", LargeBinary), Index("draws_by_user", "user_id")
)

# Each decision's attributes. Only with features does it have probabilities of its own, and then its row in
# `allocations` gives only the offer.
contexts = _per_decision(
    "contexts",
    Column("context", Text),  # JSON; null once its user is erased
    _required("probabilities", LargeBinary),
)

# The deferred decisions that have a context and no user. The job `sweep` finds the rest in `draws`.
unheld_contexts = _per_decision("unheld_contexts")

# The context model of each experiment with features.
models = _per_experiment(
    "models",
    _required("attempt"),  # a token that changes whenever a node starts a fit
    _required("rests_until_ms"),
    _required("fitted_at_ms"),
    _required("due_trials"),
    _required("erasures"),  # how many erasures have removed some of its contexts
    _required("inputs", Text),  # changes with whatever a fit reads
    Column("model", LargeBinary),
)

# What each trial's attributes foretold of its outcome in each metric. A trial with no row has 0.
predictions = _per_metric(
    "predictions",
    _key("decided_at_ms"),
    _key("nonce"),
    _required("prediction", Double),
    _required("after_age_ms"),  # the sequential test had passed this age of the trial without it
    sqlite_with_rowid=False,
)

# What makes each metric's predictions.
predictors = _per_metric(
    "predictors",
    _required("after_ms"),  # the trials up to here have had their turn
    _required("after_nonce"),
    _required("widened_at_ms"),  # when the experiment last gained an attribute; 0 if it never has
    _required("trials"),
    Column("model", LargeBinary),  # null after an erasure, since it may hold attributes' values
)

# The ids linked to each user who is being erased, so that a retry finds them after the links are gone.
erasures = Table("erasures", metadata, _key("requested", Text), _key("user_id", Text))

# Late rewards are kept too: whether a reward counts follows from its times and its metric.
# Users read the views `rewards` (metric 0) and `metric_rewards` (the others).
rewards = _per_metric(
    "all_rewards",
    _key("decided_at_ms"),
    _key("nonce"),
    _key("event_id", Text),  # empty under `first`, and for a mean's event that came with none
    _required("rewarded_at_ms"),
    _required("reward", Double),
    Column("occurred_at_ms", BigInteger),
    ForeignKeyConstraint(
        ["experiment_id", "decided_at_ms", "nonce"], list(trials.primary_key), name="all_rewards_of_trials"
    ),
    # Without it, deleting one trial makes the foreign key read all of the experiment's rewards.
    Index("all_rewards_by_trial", "experiment_id", "decided_at_ms", "nonce"),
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

# Users read the views `totals` (metric 0) and `metric_totals` (the others). `Counts` explains the sums.
totals = _per_metric(
    "all_totals",
    _key("segment", SmallInteger),
    _key("variant", SmallInteger),
    _required("trials"),
    _required("rewarded"),
    _sum("total"),
    _required("squares", Double),
    _sum("products"),
    _count("event_squares"),
    _required("successes", Double),  # only users read it: the sum of the rewards, rescaled to [0, 1]
    _required("late"),  # trials with only late rewards
    _required("expired"),  # matured with no reward
    _count("counted_rewards"),
    _count("late_rewards"),
    _count("capped"),  # trials whose reward lies outside the range
    Column("lowest", Double),  # this excess and the next are null until a reward counts
    Column("highest", Double),
)

# Some of those totals again, over all the retired variants, so that no report need read their rows.
retired_totals = _per_metric(
    "retired_totals",
    *map(_required, ("trials", "rewarded", "late", "counted_rewards", "late_rewards")),
    Column("lowest", Double),
    Column("highest", Double),
)

# `history.progress.Progress` explains the columns.
progress = _per_experiment(
    "progress",
    _required("shard", Integer),
    _required("trials"),
    _required("duplicates"),
    _required("expected", LargeBinary),
    Column("due_at_ms", BigInteger),
    _required("weigh_after_ms"),
    Column("weigh_at_ms", BigInteger),
    _required("recent_bytes"),
    _count("limited"),
    Column("offers", Text, nullable=False, server_default=""),
    _count("placeholders"),
    _count("exposures"),
    _count("exposures_by_reward"),
    Column("sweep_at_ms", BigInteger),
    Column("reward_statuses", Text, nullable=False, server_default="{}"),
    _required("matured"),  # of the main metric, as is the next column
    _required("matured_through_ms"),
    Column("metrics", Text, nullable=False, server_default="[]"),  # each further metric's `MetricProgress`
    _count("compared_at_ms"),
    Column("compare_at_ms", BigInteger),
    Column("guard_at_ms", BigInteger),
    Column("zero_reward_trial_ms", Text, nullable=False, server_default="{}"),  # of the main metric
    _count("crossed_users"),
    _count("exposures_after_reward"),
    Column("turnout", Text, nullable=False, server_default="{}"),
    _sum("choices_lately"),
    _sum("unavailable_lately"),
    Column("prune_at_ms", BigInteger, server_default="0"),
    _count("pruned_through_ms"),
    Column("first_pruned_ms", BigInteger),
    Index("progress_by_prune", "prune_at_ms"),
    Index("progress_by_compare", "compare_at_ms"),
    Index("progress_by_guard", "guard_at_ms"),
    Index("progress_by_due", "due_at_ms"),
    Index("progress_by_sweep", "sweep_at_ms"),
    Index("progress_by_weighing", "weigh_at_ms"),
)

curve = _per_experiment("curve", _key("trials"), _required("at_ms"), _required("served", LargeBinary))

# Cohort updates that wait to be folded in. `start` is the number of bytes in the experiment's earlier rows.
recent = _per_experiment("recent", _key("start"), _required("notes", LargeBinary))

cohorts = _per_metric("cohorts", _required("sums", LargeBinary))

# The main metric's sums of matured trials, for the gain.
ledgers = _per_experiment(
    "ledgers",
    _required("after_ms"),  # the last trial in them
    _required("after_nonce"),
    Column("gain", Double),  # in the user's units; null if it cannot be estimated
    Column("gain_variance", Double),
    _required("sums", LargeBinary),
)

# `history.sequential_tests.Standing` explains the columns.
sequential_tests = _per_metric(
    "sequential_tests",
    _required("compared_at_ms"),
    _required("trials", LargeBinary),
    _required("proofs", LargeBinary),
    Column("has_predictions", Boolean, nullable=False, server_default=false()),
)

# A sequential test's sums, in pieces.
sequential_test_slices = _per_metric("sequential_test_slices", _key("start"), _required("sums", LargeBinary))

# Trials and rewards that were stored after a sequential test had passed them. A trial's `event_id` is empty.
stragglers = _per_metric(
    "stragglers", _key("decided_at_ms"), _key("nonce"), _key("is_trial", Boolean), _key("event_id", Text)
)

# Each attribute's groups and their sums. `history.breakdowns` explains the blobs.
breakdowns = _per_experiment(
    "breakdowns",
    _required("erasures"),  # how many contexts have been erased since the sums were started
    _required(
        "most_erasures"
    ),  # with more, the row is deleted, and made again from the contexts that are left
    _required("figures", LargeBinary),
    _required("work", LargeBinary),
)

# As `stragglers`, for breakdowns.
breakdown_stragglers = _per_experiment(
    "breakdown_stragglers",
    _key("is_trial", Boolean),
    _key("decided_at_ms"),
    _key("nonce"),
    _key("event_id", Text),
)

# Which variant beat which at the planned look. This is kept when a widening restarts the sequential test.
looks = _per_experiment("looks", _required("beats", LargeBinary))

# What each experiment's report last said, for lists and the view `variant_results`.
recaps = _per_experiment(
    "recaps",
    _required("shard", Integer),
    _count("as_of_ms"),
    Column("due_at_ms", BigInteger, server_default="0"),  # null while time alone cannot change it
    Column("is_outdated", Boolean, nullable=False, server_default=true()),  # its inputs have changed since
    Column("action", Text),  # this and the next repeat parts of `recap`, for SQL to read
    Column("recommended_variant", Text),
    Column("recap", Text),  # JSON of a `reports.recap.Recap`; null if it must not be listed
    Index("recaps_by_due", "due_at_ms"),
    Index("recaps_by_time", "as_of_ms"),
)

variant_recaps = _per_metric(
    "variant_recaps",
    _key("variant", SmallInteger),
    _required("trials"),
    *(Column(name, Double) for name in ("rate", "lift", "lift_low", "lift_high")),
)

# The job `judge` goes on from these two when it starts over: the pruned trials' totals, and their ledger.
pruned_totals = _per_metric(
    "pruned_totals",
    _key("segment", SmallInteger),
    _key("variant", SmallInteger),
    *map(_required, ("trials", "expired")),
)
pruned_ledgers = _per_experiment("pruned_ledgers", _required("sums", LargeBinary))

# `history.latest` explains the blob.
pruned_latest = _per_experiment("pruned_latest", _required("outline", LargeBinary))

# Recounts under way. Trials past `after_ms` and `after_nonce` still count by these old times and range.
recounts = _per_metric(
    "recounts",
    _required("shard", Integer),
    _required("window_ms"),
    _count("delivery_ms"),
    _required("low", Double),
    _required("high", Double),
    _required("after_ms"),
    _required("after_nonce"),
)

# Deleted experiments whose rows are still being purged.
deletions = _per_experiment("deletions", _required("shard", Integer))

# Jobs that are due because they were requested, and not at a set time.
job_requests = _per_experiment("job_requests", _key("job", Text), _required("shard", Integer))

job_failures = _per_experiment(
    "job_failures", _key("job", Text), _required("retry_at_ms"), _required("error", Text)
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
announcements = _per_experiment("announcements", _required("said", Text))

# An experiment's rows in these tables are deleted with it, since they would trigger jobs on it:
DELETED_AT_ONCE = (
    listings,
    progress,
    models,
    predictors,
    breakdowns,
    recaps,
    recounts,
    job_requests,
    job_failures,
)
# Its other rows are purged afterwards. Those that a foreign key or an erasure finds by their trial go first.
_PURGED_FIRST = (rewards, contexts, draws, trials, sticky_users)
PURGED = _PURGED_FIRST + tuple(
    table
    for table in metadata.tables.values()
    if "experiment_id" in table.c and table not in (*_PURGED_FIRST, *DELETED_AT_ONCE, deletions, changes)
)
