"""Stores how far the writer has come with each experiment, and with any recount of it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, json
from msgspec.structs import astuple
from sqlalchemy import delete, insert, select, update

from whicharm.history import bulk, sequential_tests, tables, totals
from whicharm.history.database import Connection
from whicharm.history.tables import recounts
from whicharm.inference.health import ExpectedTrials
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.trial import Position
from whicharm.problems import unknown_experiment

# An `advise_at_ms` that puts the job `weigh` ahead of its routine runs.
SOON = 0


class MetricProgress(Struct):
    """How far a further metric has come. The main one's first two fields are columns of `progress`."""

    matured: int = 0
    matured_through_ms: int = 0
    # Matured trials that the test will not see, since they were exposed after it had passed their time.
    passed_over: int = 0
    harmed: list[int] = []  # the variants that it has caught, as a guardrail
    stopped: list[
        int
    ] = []  # those of them that it has disabled. It does so once, so a person can overrule it
    # By variant: when the latest trial was decided that had a counted reward equal to the missing one.
    # Such a reward adds nothing to the cohorts, but shows that the call works.
    zero_reward_trial_ms: dict[int, int] = {}


class Progress(Struct):
    """A row of the table `progress`."""

    experiment_id: int
    shard: int
    trials: int = 0
    duplicates: int = 0
    expected: bytes = b""  # see `expected_trials`
    matured: int = 0
    matured_through_ms: int = 0  # the trials decided up to this time have matured
    due_at_ms: int | None = None  # when the next one will, for any metric
    advise_after_ms: int = 1  # the earliest time at which to weigh the evidence again
    advise_at_ms: int | None = None  # when to do so; None while nothing is new
    recent_bytes: int = 0  # of the updates that have yet to be folded into the cohorts
    limited: int = 0
    offers: str = ""
    refine_from_ms: int | None = None
    placeholders: int = 0
    exposures: int = 0
    exposures_by_reward: int = 0
    sweep_at_ms: int | None = None  # when to look for expired deferred decisions; None while none waits
    reward_statuses: dict[str, int] = {}
    metrics: list[MetricProgress] = []

    def of(self, metric: Metric) -> "Progress | MetricProgress":
        return self.further(metric) if metric.position else self

    def judgeable(self, metric: Metric) -> int:
        """Returns how many trials the metric's sequential test can have taken in by now."""
        return self.of(metric).matured - (self.further(metric).passed_over if metric.position else 0)

    def further(self, metric: Metric) -> MetricProgress:
        self.metrics += [MetricProgress() for _ in range(metric.position - len(self.metrics))]
        return self.metrics[metric.position - 1]

    def expected_trials(self, variants: int) -> ExpectedTrials:
        sums, stored = np.zeros(2 * variants), np.frombuffer(self.expected, "<f8")
        sums[: len(stored)] = stored
        return ExpectedTrials(*sums.reshape(variants, 2).T)

    def set_expected_trials(self, expected: ExpectedTrials) -> None:
        self.expected = np.array(expected, "<f8").T.tobytes()


class Recount(NamedTuple):
    """A widening under way. The rollups still count trials past `after` by the `old` metric."""

    old: Metric
    after: Position


def start(connection: Connection, experiment: Experiment) -> None:
    bulk.insert_or_skip(connection, tables.progress, [_row(Progress(experiment.id, experiment.shard))])


def read(connection: Connection, experiment: Experiment) -> Progress:
    if not (by_id := read_all(connection, [experiment.id])):
        raise unknown_experiment(experiment.name)
    return by_id[experiment.id]


def read_all(connection: Connection, ids: Collection[int]) -> dict[int, Progress]:
    rows = connection.execute(select(tables.progress).where(tables.progress.c.experiment_id.in_(ids)))
    return {row.experiment_id: _from_row(*row) for row in rows.all()}


def write(connection: Connection, *changed: Progress) -> None:
    bulk.update_all(connection, tables.progress, list(map(_row, changed)))


def _row(progress: Progress) -> bulk.Values:
    *columns, statuses, metrics = astuple(progress)
    return *columns, json.encode(statuses).decode(), json.encode(metrics).decode()


def _from_row(*row: Any) -> Progress:
    columns: tuple[Any, ...] = (
        *row[:-2],
        json.decode(row[-2]),
        json.decode(row[-1], type=list[MetricProgress]),
    )
    return Progress(*columns)


def weigh_soon(connection: Connection, experiment: Experiment) -> None:
    statement = update(tables.progress).filter_by(experiment_id=experiment.id)
    connection.execute(statement.values(advise_at_ms=SOON))


def rewind(connection: Connection, progress: Progress, metric: Metric) -> None:
    """Resets a metric's maturing and sequential test to the first trial. The caller stores `progress`."""
    totals.clear_expired(connection, progress.experiment_id, metric)
    sequential_tests.clear(connection, progress.experiment_id, metric)
    own = progress.of(metric)
    own.matured, own.matured_through_ms, progress.due_at_ms = 0, 0, 1
    if metric.position:
        progress.further(metric).passed_over = 0


def read_recounts(connection: Connection, *experiments: Experiment) -> dict[tuple[int, int], Recount]:
    """Returns the recounts that are under way, by experiment id and the metric's position."""
    metrics = {experiment.id: experiment.metrics for experiment in experiments}
    return {
        (row.experiment_id, row.metric): Recount(
            replace(
                metrics[row.experiment_id][row.metric], low=row.low, high=row.high, window_ms=row.window_ms
            ),
            (row.after_ms, row.after_nonce),
        )
        for row in connection.execute(select(recounts).where(recounts.c.experiment_id.in_(metrics)))
    }


def write_recount(
    connection: Connection, experiment: Experiment, old: Metric, after: Position | None
) -> None:
    """Stores the position of a metric's recount, or ends the recount if given None."""
    connection.execute(delete(recounts).filter_by(experiment_id=experiment.id, metric=old.position))
    if after:
        row = experiment.id, old.position, experiment.shard, old.window_ms, old.low, old.high, *after
        connection.execute(insert(recounts).values(row))
