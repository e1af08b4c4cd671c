"""Lists retired variants with their counts, which still grow as rewards arrive."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Raw, Struct

from whicharm.history import retired, totals
from whicharm.history.database import Connection
from whicharm.history.totals import Increment
from whicharm.model.clock import to_datetime
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.roster import MAX_IDS
from whicharm.model.validation import means


class RetiredMetric(Struct):
    name: str
    trials: Annotated[int, means("Those that the metric covers.")]
    rewarded: Annotated[int, means("The trials with a counted reward.")]
    observed_rate: Annotated[
        float | None, means("The mean reward of its own trials, in your units. Null in a duel.")
    ]


class RetiredVariant(Struct):
    name: str
    label: str | None
    payload: Raw
    retired_at: datetime
    trials: int
    rewarded: Annotated[int, means("The trials with a counted reward.")]
    observed_rate: Annotated[
        float | None, means("The mean reward of its own trials, in your units. Null in a duel.")
    ]
    metrics: Annotated[list[RetiredMetric], means("The further metrics.")]


class RetiredQuery(Struct, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=1000), means("The most variants on a page.")] = 100
    cursor: Annotated[int, Meta(ge=0, le=MAX_IDS), means("The `next` of the page before.")] = MAX_IDS


class RetiredPage(Struct):
    variants: Annotated[list[RetiredVariant], means("The last to retire comes first.")]
    next: Annotated[int | None, means("The `cursor` for the next page; null on the last.")]


class RetiredSummary(Struct):
    variants: int
    trials: Annotated[int, means("They are part of the report's `trials`.")]
    rewarded: int


def describe_retired(connection: Connection, experiment: Experiment, query: RetiredQuery) -> RetiredPage:
    if not (before := min(query.cursor, len(experiment.retired_names))):
        return RetiredPage([], None)
    page = retired.latest(connection, experiment, before, query.limit)
    ids = [each.id for each in page]
    sums = [totals.of_variants(connection, experiment, metric, ids) for metric in experiment.metrics]
    variants = []
    for _, variant_id, at_ms, variant in page:
        main, *further = (
            _describe(experiment, metric, own[variant_id])
            for metric, own in zip(experiment.metrics, sums, strict=True)
        )
        figures = main.trials, main.rewarded, main.observed_rate, further
        variants.append(
            RetiredVariant(variant.name, variant.label, variant.payload, to_datetime(at_ms), *figures)
        )
    return RetiredPage(variants, page[-1].number or None)


def _describe(experiment: Experiment, metric: Metric, sums: Increment) -> RetiredMetric:
    count = sums.counted_rewards if metric.is_mean else sums.trials
    rate = float(metric.from_excess(sums.total / count)) if count and not experiment.is_duel else None
    return RetiredMetric(metric.name, sums.trials, sums.rewarded, rate)
