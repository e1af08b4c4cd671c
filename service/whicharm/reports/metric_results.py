"""One metric's rollups, and what the experiment's learner and the sequential test make of them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from whicharm import policies
from whicharm.history import contexts, ledgers, sequential_tests, totals
from whicharm.history.database import Connection
from whicharm.history.progress import MetricProgress
from whicharm.history.totals import Totals
from whicharm.inference import verdict
from whicharm.inference.ledger import Ledger
from whicharm.inference.lift import Lifts, lifts_over
from whicharm.inference.sequential_test import SequentialTest
from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.fitted_model import FittedModel
from whicharm.learners.context.model import Model
from whicharm.learners.learner import ALL_STRATA, AllocationRequest, Estimate, Knowledge, Learner, belief_of
from whicharm.learners.registry import LEARNERS
from whicharm.learners.snapshot import Reading
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.policies import Bools, Floats
from whicharm.reports.frozen_test import FrozenTest
from whicharm.reports.traffic import Traffic
from whicharm.stats.cohorts import Cohorts

LATEST_VISITORS = 500
# With less of the variance removed, adjusting moves a rate by too little to matter beside its interval.
_NOTABLY_REMOVED = 0.1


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
        self.traffic = Traffic(connection, experiment, now_ms, read_cohorts)
        self._read_cohorts = read_cohorts
        self._lifts: dict[tuple[int, int | None], Lifts] = {}

    @cached_property
    def totals(self) -> Totals:
        return totals.read(self.connection, self.experiment, self.metric)

    @cached_property
    def ledger(self) -> Ledger:
        """The main metric's ledger."""
        return ledgers.read(self.connection, self.experiment)[0]

    @cached_property
    def test(self) -> SequentialTest:
        stored = sequential_tests.read(self.connection, self.experiment, self.metric, self.totals.extremes)
        return FrozenTest(stored)

    @cached_property
    def ages_ms(self) -> list[int]:
        return sequential_tests.ages_of(self.experiment, self.metric)

    @property
    def horizon_ms(self) -> int:
        """The age up to which every comparison of the control with an enabled variant reaches, or 0."""
        horizons = self.test.against_all(self.roster.control).horizon
        is_compared = (horizons >= 0) & (np.arange(len(horizons)) != self.roster.control)
        # Once the rivals are all disabled, their comparisons are all that there is.
        among = (
            is_compared & self.roster.enabled if (is_compared & self.roster.enabled).any() else is_compared
        )
        return self.ages_ms[horizons[among].min()] if among.any() else 0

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
        config = LearnerConfig.of(self.experiment, self.metric)
        counts, extremes = self.totals.counts, self.totals.extremes
        knowledge = Knowledge(
            counts=counts,
            extremes=extremes,
            snapshot=self.learner_type.fit(
                config, self.cohorts, counts, extremes, self.now_ms, for_report=True
            ),
            readings=[Reading(self.now_ms, config.sums(self.cohorts))],
            beaten=self.test.beaten(self.roster.enabled),
            model=self.model,
            judged_rates=self.test.own_rates,
        )
        return self.learner_type(config, knowledge)

    @cached_property
    def estimate(self) -> Estimate:
        return self.estimate_in(None)

    def estimate_in(self, segment: int | None) -> Estimate:
        """Returns the rates in one segment, or over all.

        Learners take all variants' rewards to be equally quick. While that would mislead, the rates are the
        sequential test's, which assumes nothing of delays. They are also the test's where attributes have
        made those the more precise, so that a lift stays in the middle of its narrower interval.
        """
        estimate = self.learner.estimate(self.roster.enabled, segment)
        if self.experiment.is_duel or not self.experiment.is_lasting:
            return estimate
        if not self.test.has_head_start():
            is_adjusted = (self.test.variance_removed(segment) or 0) >= _NOTABLY_REMOVED
            return estimate.sharpened(*self.test.own_rates(segment)) if is_adjusted else estimate
        rates, variances = self.test.own_rates(segment)
        posterior = belief_of(estimate.scale, rates, variances)
        return replace(estimate, posterior=posterior, has_rate=~np.isnan(rates), cautious=None)

    @cached_property
    def contenders(self) -> Bools:
        return verdict.contenders(self.test, self.roster.enabled, self.experiment.is_lasting)

    @cached_property
    def leader(self) -> int:
        return self.estimate.leader(self.contenders)

    @property
    def has_leader(self) -> bool:
        """Whether `leader` is more than the first of the variants that nothing tells apart."""
        return self.estimate.has_leader or bool(self.winners.named.any())

    @cached_property
    def winners(self) -> verdict.Winners:
        counts = self.totals.counts
        mean_excess = counts.total.sum() / max(counts.rewarded.sum(), 1)
        late_rewards = mean_excess * self.totals.late.sum(0) * (not self.metric.is_mean)
        return verdict.winners(self.test, self.roster.enabled, self.experiment.is_lasting, late_rewards)

    def is_only_quicker(self, slot: int) -> bool:
        """Returns whether the variant leads, but perhaps only since the window cuts off others' rewards."""
        if self.winners.withheld[slot]:
            return True
        return verdict.leads_by_being_quicker(self.test, self.roster.enabled, slot) and slot == self.leader

    def lifts_over(self, versus: int, segment: int | None = None) -> Lifts:
        """Compares each variant with the one in the slot `versus`, in one segment or over all."""
        if (versus, segment) not in self._lifts:
            estimate = self.estimate if segment is None else self.estimate_in(segment)
            rates = None if self.experiment.is_duel else np.where(estimate.has_rate, estimate.rates, np.nan)
            observed = self.learner.observed_rates(
                ALL_STRATA if segment is None else slice(segment, segment + 1)
            )
            self._lifts[versus, segment] = lifts_over(
                versus, self.test, self.metric, rates, segment, observed
            )
        return self._lifts[versus, segment]

    def apart_from(self, slot: int) -> Bools:
        """Marks the variants that have had trials, like the one in `slot`, but never on offer beside it."""
        weights, has_trials = self.test.pairs.sums[0, 0, 0], self.test.trials > 0
        return np.asarray(has_trials & has_trials[slot] & ~(weights[:, slot] + weights[:, :, slot]).any(0))

    def next_allocation(self, segment: int) -> Floats:
        """Returns each variant's share of the next draws (with features, the mean over recent visitors)."""
        definition, enabled = self.experiment.definition, self.roster.enabled
        if definition.state != "running":
            return np.asarray(np.equal(self.roster.ids, self.experiment.default), float)
        latest = contexts.read_back(self.connection, self.experiment, LATEST_VISITORS) if self.model else []
        if visitors := [tuple(map(trial.values().get, definition.features)) for trial in latest]:
            request = AllocationRequest(np.tile(enabled, (len(visitors), 1)), contexts=visitors)
        else:
            request = AllocationRequest(
                enabled, segment, policies.epoch_length(self.totals.counts.trials.sum())
            )
        return np.asarray(np.atleast_2d(np.nan_to_num(self.learner.allocate(request).shares)).mean(0))
