"""Reads from the history what the statistics need: the evidence snapshot, and each metric's posterior."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from whicharm import policies
from whicharm.history import progress, sequential_tests, totals
from whicharm.history.cohorts import read_cohorts
from whicharm.history.database import Connection
from whicharm.history.totals import Totals
from whicharm.inference import health
from whicharm.inference.sequential_test import SequentialTest
from whicharm.inference.verdict import contenders, leader
from whicharm.learners.rates.evidence import Allocator
from whicharm.learners.rates.posterior import chance_above
from whicharm.learners.rates.snapshot import EvidenceSnapshot, Reading, Settings, Timeline
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.policies import Bools, Floats
from whicharm.stats.beta import Beta
from whicharm.stats.cohorts import Cohorts


def snapshot_of(
    connection: Connection, experiment: Experiment, now_ms: int, cohorts: Cohorts | None = None
) -> EvidenceSnapshot:
    """Returns what an allocation needs from the history. Pass the cohorts if they are read already."""
    if cohorts is None:
        (cohorts,) = read_cohorts(connection, experiment, progress.read(connection, experiment), now_ms, 1)
    beaten = []
    if experiment.definition.goal == "decide":
        test = sequential_tests.read(connection, experiment, experiment.metric)
        beaten = np.flatnonzero(test.beaten(experiment.roster.enabled)).tolist()
    if experiment.is_duel or experiment.definition.features:
        return EvidenceSnapshot(beaten)  # they allocate from the plain counts, or from a model of their own
    return EvidenceSnapshot.of(cohorts, Settings.of(experiment), now_ms, beaten)


class MetricEvidence:
    """One metric's rollups and its posterior. Each part is read or fitted when it is first needed."""

    def __init__(
        self,
        connection: Connection,
        experiment: Experiment,
        metric: Metric,
        now_ms: int,
        read_cohorts: Callable[[], Cohorts],
    ) -> None:
        self._connection, self._read_cohorts = connection, read_cohorts
        self.experiment, self.metric, self.now_ms = experiment, metric, now_ms

    @cached_property
    def totals(self) -> Totals:
        return totals.read(self._connection, self.experiment, self.metric)

    @cached_property
    def test(self) -> SequentialTest:
        return sequential_tests.read(self._connection, self.experiment, self.metric)

    @cached_property
    def cohorts(self) -> Cohorts:
        return self._read_cohorts()

    @cached_property
    def reward_checks(self) -> list[health.Check]:
        """The health checks for rewards that are late or capped."""
        names, stored = self.experiment.roster.names, self.totals
        checks = [health.late_rewards(names, stored.late_rewards.sum(0), stored.counted_rewards.sum(0))]
        if self.metric.clips or self.metric.aggregate == "sum" or stored.capped.any():
            checks.append(health.capped_rewards(names, stored.capped.sum(0), stored.counts.rewarded.sum(0)))
        return checks

    @cached_property
    def allocator(self) -> Allocator:
        return self._fitted(self.cohorts)

    @cached_property
    def posterior(self) -> Beta:
        """Over all segments."""
        return self.allocator.overall(self.totals.counts.trials.sum(-1))

    @property
    def has_rate(self) -> Bools:
        return np.asarray(self.totals.counts.trials.sum(0) > 0)

    @property
    def has_rewards(self) -> bool:
        return bool(self.allocator.sums.total.any())

    def outcomes(self, segments: slice) -> Beta:
        """Returns each variant's successes and failures, over the trials that have an outcome."""
        _, rewarded, earned, _ = (array[segments].sum(0) for array in self.totals.counts)
        expired = self.totals.expired[segments].sum(0)
        successes = earned + self.metric.missing * expired
        return Beta(successes, np.maximum(rewarded + expired - successes, 0))

    def observed_rates(self, segments: slice) -> Floats:
        trials, rewarded, earned, _ = (array[segments].sum(0) for array in self.totals.counts)
        return np.asarray((earned + self.metric.missing * (trials - rewarded)) / np.maximum(trials, 1))

    def probability_best(self, posterior: Beta) -> Floats:
        """Returns each enabled variant's, by the overall posterior or a segment's."""
        return policies.probability_best(*(each[self.experiment.roster.enabled] for each in posterior))

    def next_allocation(self, segment: int) -> Floats:
        decisions = policies.epoch_length(self.totals.counts.trials.sum())
        return np.nan_to_num(self.allocator.allocate(segment, self.experiment.roster.enabled, decisions))

    @cached_property
    def leader(self) -> int:
        among = contenders(self.test, self.experiment.roster.enabled, self.experiment.is_lasting)
        return leader(self.posterior, self.has_rate, among)

    def chance_of_beating(self, other: int) -> float:
        """Returns the chance that the leader is better than another variant."""
        return chance_above(self.posterior, self.leader, other)

    def posterior_of_first(self, trials: int) -> Beta:
        """Returns the posterior from the first cohorts, which hold no more than so many trials."""
        if trials >= self.totals.counts.trials.sum():
            return self.posterior
        cohorts = self.cohorts.earliest(trials)
        return self._fitted(cohorts).overall(cohorts.totals().trials.sum(-1))

    def _fitted(self, cohorts: Cohorts) -> Allocator:
        settings, beaten = (
            Settings.of(self.experiment, self.metric),
            self.test.beaten(self.experiment.roster.enabled),
        )
        snapshot = EvidenceSnapshot.of(cohorts, settings, self.now_ms, fit=True)
        return Allocator(Timeline(snapshot, settings, [Reading(self.now_ms, cohorts.totals())]), beaten)
