"""Stores the writer's progress with each experiment, and with recounts after a metric is changed."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, field, json
from msgspec.structs import asdict
from sqlalchemy import bindparam, delete, insert, select

from whicharm.history import bulk, ledgers, tables, totals
from whicharm.history.database import Connection
from whicharm.history.tables import recounts
from whicharm.inference.health import ExpectedTrials
from whicharm.inference.turnout import Turnout
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.trial import Position
from whicharm.problems import unknown_experiment


class Catch(Struct):
    """How a variant stood when a guardrail caught it."""

    trials: int  # the catch is reviewed once so many of its trials are final
    harm: float  # past the tolerance


class MetricProgress(Struct):
    """How far the writer has come with one metric of an experiment."""

    matured: int = 0  # how many trials have matured
    matured_through_ms: int = 0  # the trials decided up to this time have matured
    # By variant id: when the latest trial was decided that had a counted reward equal to the missing reward.
    # Such a reward adds nothing to the cohorts, but shows that rewards are being sent.
    zero_reward_trial_ms: dict[int, int] = {}
    # The other fields are stored for further metrics only. The main metric has no use for them, since it
    # cannot be a guardrail, and no trial is exposed after its window.
    harmed: list[int] = []  # the ids of the variants that this guardrail has caught
    # The caught variants that it has disabled. It disables each only once, so that a person can overrule it.
    stopped: list[int] = []
    catches: dict[int, Catch] = {}  # by id, those that may yet be retracted
    retracted: list[int] = []  # the variants whose catch was not borne out

    def keep(self, ids: Collection[int]) -> None:
        """Forgets every variant but those."""
        self.zero_reward_trial_ms = {key: ms for key, ms in self.zero_reward_trial_ms.items() if key in ids}
        self.catches = {key: catch for key, catch in self.catches.items() if key in ids}
        for listed in (self.harmed, self.stopped, self.retracted):
            listed[:] = [key for key in listed if key in ids]


_CHOICES_REMEMBERED = 1000
_COLUMNS = tables.progress.columns.keys()
_OF_EXPERIMENTS = select(tables.progress).where(tables.progress.c.experiment_id.in_(bindparam("ids")))
_decode_metrics = json.Decoder(list[MetricProgress]).decode


class Progress(Struct):
    """An experiment's counters, and when its jobs are due: a row of the table `progress`."""

    experiment_id: int
    shard: int
    trials: int = 0
    duplicates: int = 0  # repeated rewards in the main metric, by the id of a decision that has no user
    expected: bytes = b""  # see `expected_trials`
    due_at_ms: int | None = None  # when the job `judge` is due: the next trial matures then, for some metric
    weigh_after_ms: int = 0  # when the pause after the last run of the job `weigh` ends
    weigh_at_ms: int | None = None  # when that job is due; None while nothing is new
    recent_bytes: int = 0  # the size of the updates that have yet to be folded into the cohorts
    limited: int = 0  # visitors past the public rate limit
    offers: str = ""  # see `Offers`
    placeholders: int = 0  # visitors whose user id was a placeholder
    exposures: int = 0
    exposures_by_reward: int = 0
    exposures_after_reward: int = 0  # those that came just after a reward by user, which was lost
    crossed_users: int = 0  # people who are known to have had two variants
    sweep_at_ms: int | None = None  # when to look for expired deferred decisions; None while none waits
    reward_statuses: dict[str, int] = {}  # how many rewards were answered with each status
    metrics: list[MetricProgress] = field(default_factory=lambda: [MetricProgress()])  # read them with `of`
    compared_at_ms: int = 0  # the latest time that any metric's sequential test has been brought up to
    compare_at_ms: int | None = None  # when the job `compare` is due; None while all its trials are final
    guard_at_ms: int | None = None  # likewise for the job `guard`
    turnout: Turnout = field(default_factory=Turnout)
    choices_lately: float = 0.0  # see `add_choices`
    unavailable_lately: float = 0.0
    prune_at_ms: int | None = 0  # when the job `prune` is due; None once it can never have work again
    pruned_through_ms: int = 0  # when the last pruned trial was decided, or 0
    first_pruned_ms: int | None = None  # and the first

    @property
    def stored_since_ms(self) -> int:
        """The time from which trials are stored, or 0 if none has been pruned."""
        return self.pruned_through_ms and self.pruned_through_ms + 1

    def has_pruned(self, metric: Metric) -> bool:
        """Returns whether some trial that the metric covers has been pruned."""
        return self.stored_since_ms > metric.since_ms

    def add_choices(self, choices: int, unavailable: int) -> None:
        """Counts choices, and those of them that were `unavailable`. Earlier ones fade as more come."""
        left = (1 - 1 / _CHOICES_REMEMBERED) ** choices
        self.choices_lately = left * self.choices_lately + choices
        self.unavailable_lately = left * self.unavailable_lately + unavailable

    def of(self, metric: Metric) -> MetricProgress:
        while len(self.metrics) <= metric.position:
            self.metrics.append(MetricProgress())
        return self.metrics[metric.position]

    def schedule_judging(self, at_ms: int) -> None:
        """Makes the job `judge` due at that time, unless it is due earlier."""
        self.due_at_ms = at_ms if self.due_at_ms is None else min(self.due_at_ms, at_ms)

    def schedule_weighing(self) -> None:
        """Makes the job `weigh` due once the pause that follows its last run has ended."""
        self.weigh_at_ms = self.weigh_after_ms

    def add_crossed_users(self, count: int) -> None:
        self.crossed_users += count
        self.schedule_weighing()  # so that a failed check is announced

    def schedule_sweep(self, at_ms: int) -> None:
        """Makes the job `sweep` due at that time, unless it is due earlier."""
        self.sweep_at_ms = min(at_ms, self.sweep_at_ms or at_ms)

    def expected_trials(self, slots: int) -> ExpectedTrials:
        """Returns the mean and variance of each slot's number of trials, given the logged probabilities."""
        sums, stored = np.zeros(2 * slots), np.frombuffer(self.expected, "<f8")
        sums[: len(stored)] = stored
        return ExpectedTrials(*sums.reshape(slots, 2).T)

    def set_expected_trials(self, expected: ExpectedTrials) -> None:
        self.expected = np.array(expected, "<f8").T.tobytes()


class Recount(NamedTuple):
    """A recount under way: the rollups of trials past `after` still use `old`'s times and reward range."""

    old: Metric
    after: Position


def start(connection: Connection, experiment: Experiment) -> None:
    bulk.insert_or_skip(connection, tables.progress, [_row(Progress(experiment.id, experiment.shard))])


def read(connection: Connection, experiment: Experiment) -> Progress:
    if not (by_id := read_all(connection, [experiment.id])):
        raise unknown_experiment(experiment.name)
    return by_id[experiment.id]


def read_all(connection: Connection, ids: Collection[int]) -> dict[int, Progress]:
    rows = connection.execute(_OF_EXPERIMENTS, {"ids": list(ids)})
    return {row.experiment_id: _from_row(row) for row in rows.all()}


def write(connection: Connection, *changed: Progress) -> None:
    bulk.update_all(connection, tables.progress, list(map(_row, changed)))


def keep_slots(connection: Connection, experiment: Experiment, kept: list[int]) -> None:
    progress = read(connection, experiment)
    mean, variance = progress.expected_trials(len(experiment.roster))
    progress.set_expected_trials(ExpectedTrials(mean[kept], variance[kept]))
    for own in progress.metrics:
        own.keep({experiment.roster.ids[slot] for slot in kept})
    write(connection, progress)


def _row(progress: Progress) -> bulk.Values:
    main, *further = progress.metrics
    columns = asdict(progress) | {
        "reward_statuses": json.encode(progress.reward_statuses).decode(),
        "matured": main.matured,
        "matured_through_ms": main.matured_through_ms,
        "zero_reward_trial_ms": json.encode(main.zero_reward_trial_ms).decode(),
        "metrics": json.encode(further).decode(),
        "turnout": json.encode(progress.turnout).decode(),
    }
    return tuple(columns[name] for name in _COLUMNS)


def _from_row(row: Sequence[Any]) -> Progress:
    columns = dict(zip(_COLUMNS, row, strict=True))
    zeros = json.decode(columns.pop("zero_reward_trial_ms"), type=dict[int, int])
    main = MetricProgress(columns.pop("matured"), columns.pop("matured_through_ms"), zeros)
    columns["metrics"] = [main, *_decode_metrics(columns["metrics"])]
    columns["reward_statuses"] = json.decode(columns["reward_statuses"])
    columns["turnout"] = json.decode(columns["turnout"], type=Turnout)
    return Progress(**columns)


def rewind(connection: Connection, progress: Progress, metric: Metric) -> None:
    """Makes `judge` go through a metric's stored trials again. The caller stores `progress`."""
    totals.rewind_expired(connection, progress.experiment_id, metric)
    if metric.is_main:
        ledgers.clear(connection, progress.experiment_id)
    own = progress.of(metric)
    own.matured = totals.count_pruned(connection, progress.experiment_id, metric)
    own.matured_through_ms = progress.pruned_through_ms
    progress.schedule_judging(metric.since_ms + metric.maturing_ms)  # the earliest that a trial can mature


def read_recounts(connection: Connection, *experiments: Experiment) -> dict[tuple[int, int], Recount]:
    """Returns the recounts that are under way, by experiment id and the metric's position."""
    metrics = {experiment.id: experiment.metrics for experiment in experiments}
    under_way = {}
    for row in connection.execute(select(recounts).where(recounts.c.experiment_id.in_(metrics))):
        metric = metrics[row.experiment_id][row.metric]
        old = replace(
            metric, low=row.low, high=row.high, window_ms=row.window_ms, delivery_ms=row.delivery_ms
        )
        under_way[row.experiment_id, row.metric] = Recount(old, (row.after_ms, row.after_nonce))
    return under_way


def write_recount(
    connection: Connection, experiment: Experiment, old: Metric, after: Position | None
) -> None:
    """Stores `after`, the last trial recounted; None ends the recount. `old` is the metric as it was."""
    connection.execute(delete(recounts).filter_by(experiment_id=experiment.id, metric=old.position))
    if after:
        rules = old.window_ms, old.delivery_ms, old.low, old.high
        row = experiment.id, old.position, experiment.shard, *rules, *after
        connection.execute(insert(recounts).values(row))
