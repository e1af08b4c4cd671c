"""One metric's rollups, and what the experiment's learner and the sequential test make of them."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from whicharm import policies
from whicharm.history import contexts, ledgers, totals
from whicharm.history.database import Connection
from whicharm.history.progress import MetricProgress
from whicharm.history.totals import Totals
from whicharm.inference import verdict
from whicharm.inference.ledger import Ledger
from whicharm.inference.sequential_test import SequentialTest
from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.fitted_model import FittedModel
from whicharm.learners.context.model import Model
from whicharm.learners.learner import AllocationRequest, Estimate, Knowledge, Learner
from whicharm.learners.registry import LEARNERS
from whicharm.learners.snapshot import Reading
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.policies import Bools, Floats
from whicharm.stats.beta import Beta
from whicharm.stats.cohorts import Cohorts

_LATEST_VISITORS = 500


class MetricResults:
    """One metric's results, by slot. Each part is read or worked out when it is first needed."""

    def __init__(
        self,
        connection: Connection,
        experiment: Experiment,
        metric: Metric,
        progress: MetricProgress,
        now_ms: int,
        read_cohorts: Callable[[], Cohorts],
    ) -> None:
        self.connection = connection
        self.experiment = experiment
        self.roster = experiment.roster
        self.metric = metric
        self.progress = progress
        self.now_ms = now_ms
        self.learner_type = LEARNERS[experiment.definition.learner]
        self._read_cohorts = read_cohorts

    @cached_property
    def totals(self) -> Totals:
        return totals.read(self.connection, self.experiment, self.metric)

    @cached_property
    def ledger(self) -> Ledger:
        return ledgers.read(self.connection, self.experiment, self.metric)

    @property
    def test(self) -> SequentialTest:
        return self.ledger.test

    @cached_property
    def cohorts(self) -> Cohorts:
        return self._read_cohorts()

    @cached_property
    def fitted_model(self) -> FittedModel | None:
        return contexts.read_model(self.connection, self.experiment) if self.metric.is_main else None

    @cached_property
    def model(self) -> Model | None:
        return self.fitted_model.model_for(self.experiment) if self.fitted_model else None

    @cached_property
    def learner(self) -> Learner:
        return self._fitted(self.cohorts, self.model)

    @cached_property
    def estimate(self) -> Estimate:
        return self.learner.estimate(self.roster.enabled)

    @cached_property
    def contenders(self) -> Bools:
        return verdict.contenders(self.test, self.roster.enabled, self.experiment.is_lasting)

    @cached_property
    def leader(self) -> int:
        return self.estimate.leader(self.contenders)

    @cached_property
    def winners(self) -> verdict.Winners:
        counts = self.totals.counts
        mean_excess = counts.total.sum() / max(counts.rewarded.sum(), 1)
        late_rewards = mean_excess * self.totals.late.sum(0)
        return verdict.winners(self.test, self.roster.enabled, self.experiment.is_lasting, late_rewards)

    def matured_posterior(self) -> Beta:
        """Returns the posterior of the rates from matured trials alone, ignoring any context model."""
        if self.progress.matured >= self.totals.counts.trials.sum() and self.model is None:
            estimate = self.estimate
        else:
            learner = self._fitted(self.cohorts.earliest(self.progress.matured), model=None)
            estimate = learner.estimate(self.roster.enabled)
        return self.learner.config.declared.belief_from(estimate.scale, estimate.posterior)

    def next_allocation(self, segment: int) -> Floats:
        """Returns each variant's share of the next draws (with features, the mean over recent visitors)."""
        definition, enabled = self.experiment.definition, self.roster.enabled
        if definition.state != "running":
            return np.asarray(np.equal(self.roster.ids, self.experiment.default), float)
        latest = contexts.read_back(self.connection, self.experiment, _LATEST_VISITORS) if self.model else []
        if visitors := [tuple(map(trial.values().get, definition.features)) for trial in latest]:
            request = AllocationRequest(np.tile(enabled, (len(visitors), 1)), contexts=visitors)
        else:
            request = AllocationRequest(
                enabled, segment, policies.epoch_length(self.totals.counts.trials.sum())
            )
        return np.asarray(np.atleast_2d(np.nan_to_num(self.learner.allocate(request).shares)).mean(0))

    def _fitted(self, cohorts: Cohorts, model: Model | None) -> Learner:
        config = LearnerConfig.of(self.experiment, self.metric)
        counts, extremes = self.totals.counts, self.totals.extremes
        knowledge = Knowledge(
            counts=counts,
            extremes=extremes,
            snapshot=self.learner_type.fit(config, cohorts, counts, extremes, self.now_ms, for_report=True),
            readings=[Reading(self.now_ms, config.sums(cohorts))],
            beaten=self.test.beaten(self.roster.enabled),
            model=model,
            judged_rates=self.test.pairs.own_rates,
        )
        return self.learner_type(config, knowledge)
