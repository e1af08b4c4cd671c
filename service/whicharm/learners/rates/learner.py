"""The rates learner: turns running sums into the posterior or the plain counts that a policy allocates by."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from whicharm import policies
from whicharm.learners.config import LearnerConfig
from whicharm.learners.learner import AllocationRequest, Estimate, Learner
from whicharm.learners.rates import posterior
from whicharm.learners.rates.advantages import standardised
from whicharm.learners.rates.base_rate import at_base_rate_of, base_rate_doubt, widened
from whicharm.learners.rates.regret import Beliefs
from whicharm.learners.scarcity import allow_for_scarcity
from whicharm.learners.snapshot import Snapshot
from whicharm.policies import Bools, Evidence, Floats, Proposal
from whicharm.stats.beta import Beta
from whicharm.stats.cohorts import Cohorts
from whicharm.stats.sums import Counts, Extremes

# The learned prior is fitted mostly to the variants that were served most, and says less than it claims of
# the rest. So it pulls a reported rate in full, but adds only this share of its weight to the certainty.
_PRIOR_TRUST = 0.4
_FLAT = Beta(np.ones(1), np.ones(1))


class RatesLearner(Learner):
    """Learns a rate for each variant in each segment. Its arrays are (..., segments, K), on `scale`."""

    @classmethod
    def fit(
        cls,
        config: LearnerConfig,
        cohorts: Cohorts,
        counts: Counts,
        extremes: Extremes,
        now_ms: int,
        for_report: bool = False,
    ) -> Snapshot:
        with_filter = for_report or config.policy.kind.reads_posterior
        return Snapshot.of(config, cohorts, counts, config.scale(extremes), now_ms, with_filter)

    def estimate(self, enabled: Bools, segment: int | None = None) -> Estimate:
        trials, scale, constant = self.timeline.trials, self.scale.with_axes(1), self._constant()
        if segment is None or trials.shape[-2] == 1:
            return Estimate(self._overall, scale, trials.sum(-2) > 0, enabled, constant)
        own, cautious = (each.take(segment, -2) for each in self._by_segment)
        return Estimate(own, scale, trials[..., segment, :] > 0, enabled, constant, cautious=cautious)

    def indices(self, strata: slice, enabled: Bools) -> Floats | None:
        indices = policies.indices(self.config.policy, self.evidence(strata, enabled))
        return None if indices is None else self.scale.with_axes(2).excess(indices)

    def _propose(self, request: AllocationRequest) -> Proposal:
        evidence = self.evidence(request.segment, request.offered)
        proposal = policies.propose(self.config.policy, evidence, request.decisions)
        weights, floors = np.zeros((2, *proposal.weights.shape[:-1], len(request.offered)))
        weights[..., request.offered] = proposal.weights
        floors[..., request.offered] = proposal.floors
        return allow_for_scarcity(
            Proposal(weights, floors), self.config, self.knowledge.counts, request.offered
        )

    def evidence(self, segment: int | slice, offered: Bools) -> Evidence:
        """Returns what the policy is handed about the variants on offer, in one segment or in several."""
        parts = self._evidence_parts[..., segment, :][..., offered]
        successes, trials, alpha, beta, total, dispersion, advantages = parts
        priors = np.stack([alpha, beta], -1)
        weights = np.broadcast_to(self.config.weights, offered.shape)[offered]
        wants_verdict = self.config.goal == "decide"
        evidence = Evidence(successes, trials, priors, total, dispersion, weights, wants_verdict, advantages)
        if not (turnover := self.knowledge.snapshot.turnover):
            return evidence
        seniority = turnover.seniority(offered)
        if isinstance(segment, slice):
            seniority = seniority[..., None, :]
        return replace(evidence, live_share=turnover.live_share, seniority=seniority)

    @cached_property
    def worth(self) -> Floats:
        """How many 0-or-1 trials one trial of each variant is worth: above 1 if its rewards vary less."""
        return self.config.worth(self.timeline.sums, self.knowledge.counts, self.scale)

    @cached_property
    def observed(self) -> Beta:
        """The successes and failures, weighted by delay, age and `worth`, but not adjusted for base rate."""
        return self._counts.times(self.worth)

    @cached_property
    def prior(self) -> Beta:
        return self._own_priors_or(self._learned_prior)

    @property
    def posterior(self) -> Beta:
        """The posterior of each variant's rate on all of a segment's trials, with what it borrows."""
        return self._with_doubt(self._borrowed).plus(self.prior)

    def beliefs(self) -> Beliefs:
        """Returns the posteriors from which regret is estimated."""
        weak = self._own_priors_or(self._learned_prior.times(np.minimum(1 / self._learned_prior.rarer, 1)))
        return Beliefs(self.posterior, self._with_doubt(self._borrowed).plus(weak), self._as_observed)

    @cached_property
    def _overall(self) -> Beta:
        """The posterior of each variant's rate over all segments, (..., K)."""
        borrowed, own = self._with_doubt(self._borrowed), self._with_doubt(self._effects)
        overall = posterior.over_segments(borrowed, own, self.prior, self.timeline.trials.sum(-1))
        trusted = self._own_priors_or(self._learned_prior.times(_PRIOR_TRUST))
        return overall.times(np.minimum((own.trials.sum(-2) + trusted.trials.mean(-2)) / overall.trials, 1))

    @cached_property
    def _by_segment(self) -> tuple[Beta, Beta]:
        """Each segment's posterior from its own trials, and a cautious one that borrows nothing at all.

        A small segment cannot show that it differs, so it borrows only one rarer outcome from `posterior`.
        """
        own, pooled = self._with_doubt(self._effects), self.posterior
        beliefs = own.plus(self._own_priors_or(pooled.times(1 / pooled.rarer)))
        cautious = own.plus(self._own_priors_or(_FLAT))
        return posterior.by_segment(beliefs, self._overall, self.timeline.trials.sum(-1)), cautious

    @cached_property
    def _counts(self) -> Beta:
        trials, total, _ = self.timeline.sums
        return self.scale.with_axes(2).outcomes(trials, total).clipped()

    @cached_property
    def _effects(self) -> Beta:
        state = self.timeline.filtered(self.scale, self.worth)
        if not (earlier := self.timeline.earlier_phases(self.scale, self.worth)):
            return posterior.effects(state, self.observed)
        counts = posterior.over_phases(earlier, posterior.effects(state), self.config.policy.kind)
        return at_base_rate_of(counts, self.observed)

    @cached_property
    def _borrowed(self) -> Beta:
        return posterior.borrow(self._effects)

    @cached_property
    def _learned_prior(self) -> Beta:
        return self._borrowed.learned_prior()

    @cached_property
    def _as_observed(self) -> Beta:
        return self.observed.plus(self.prior)

    @cached_property
    def _doubt(self) -> Floats:
        return base_rate_doubt(self._effects.plus(self.prior), self._as_observed, self.observed.trials)

    def _with_doubt(self, counts: Beta) -> Beta:
        """Widens counts for the mean base rate's uncertainty. Policies skip this: all variants share it."""
        return widened(counts, self.prior, self._doubt)

    def _own_priors_or(self, default: Beta) -> Beta:
        """Returns the prior that the definition gives each variant, and `default` where it gives none."""
        if self.config.priors is None:
            return default.times(np.ones(self.timeline.trials.shape[-1]))
        own = self.scale.with_axes(2).belief_from(self.config.declared, Beta(*self.config.priors.T))
        return Beta(*(np.where(np.isnan(mine), each, mine) for mine, each in zip(own, default, strict=True)))

    @cached_property
    def _evidence_parts(self) -> Floats:
        """The arrays of `Evidence`, stacked as (7, ..., segments, K), so they can be indexed together."""
        kind = self.config.policy.kind
        if kind.reads_posterior:
            counts, prior = self._borrowed, self.prior
        else:
            counts = posterior.borrow(self.observed if kind.matches_variance else self._counts)
            prior = self._own_priors_or(_FLAT)
        total = self._counts.trials.sum((-2, -1), keepdims=True)
        stacked = np.empty((7, *self.timeline.trials.shape))
        advantages = (
            standardised(self.timeline.advantages(), self.scale.with_axes(2).span)
            if kind.reads_advantages
            else 0
        )
        parts = counts.successes, counts.trials, *prior, total, 1 / self.worth, advantages
        for place, part in enumerate(parts):
            stacked[place] = part
        return stacked
