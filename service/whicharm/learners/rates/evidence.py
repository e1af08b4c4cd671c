"""The one pipeline from sums to the posterior and an allocation. Arrays are (..., segments, K)."""

from functools import cached_property

import numpy as np

from whicharm import policies
from whicharm.learners.rates import posterior
from whicharm.learners.rates.advantages import standardised
from whicharm.learners.rates.base_rate import base_rate_doubt, widened
from whicharm.learners.rates.regret import Beliefs
from whicharm.learners.rates.snapshot import Timeline
from whicharm.policies import Bools, Evidence, Floats
from whicharm.stats.beta import Beta, outcomes, trial_worth

ALL_SEGMENTS = slice(None)


class Allocator:
    """Turns one moment's timeline into evidence, and that into an allocation for any segment and offer."""

    def __init__(self, timeline: Timeline, beaten: Bools | None = None) -> None:
        self._timeline, self._settings, self.sums = timeline, timeline.settings, timeline.sums
        if beaten is None:
            beaten = np.zeros(self.sums.trials.shape[-1], bool)
            beaten[timeline.snapshot.beaten] = True
        self._beaten = beaten
        self.worth = trial_worth(self.sums, self._settings.missing)
        self._counts = outcomes(self.sums, self._settings.missing).clipped()
        # The counts as they were made, at whatever base rate each variant met.
        self.observed = self._counts.times(self.worth)

    @cached_property
    def _effects(self) -> Beta:
        return posterior.effects(self._timeline.filtered(self.worth), self.observed)

    @cached_property
    def _borrowed(self) -> Beta:
        return posterior.borrow(self._effects)

    @cached_property
    def _learned_prior(self) -> Beta:
        return self._borrowed.learned_prior()

    @cached_property
    def prior(self) -> Beta:
        return self._own_priors_or(self._learned_prior)

    @property
    def posterior(self) -> Beta:
        """The posterior of each variant's rate, had it been given to all of a segment's trials."""
        return self._with_doubt(self._borrowed).plus(self.prior)

    def beliefs(self) -> Beliefs:
        weak = self._own_priors_or(self._learned_prior.times(np.minimum(1 / self._learned_prior.rarer, 1)))
        return Beliefs(self.posterior, self._with_doubt(self._borrowed).plus(weak), self._as_observed)

    def overall(self, sizes: Floats) -> Beta:
        """Returns the posterior over all segments, (..., K), given each one's number of trials."""
        return posterior.over_segments(
            self._with_doubt(self._borrowed), self._with_doubt(self._effects), self.prior, sizes
        )

    def evidence(self, segment: int | slice, offered: Bools) -> Evidence:
        """Returns what the policy sees of the variants on offer, in one segment or in several."""
        successes, trials, alpha, beta, total, dispersion, advantages = self._for_policy[..., segment, :][
            ..., offered
        ]
        priors, settings = np.stack([alpha, beta], -1), self._settings
        weights = 1.0 if settings.weights is None else settings.weights[offered]
        return Evidence(
            successes, trials, priors, total, dispersion, weights, settings.goal == "decide", advantages
        )

    def allocate(self, segment: int | slice, offered: Bools, decisions: int) -> Floats:
        """Returns each variant's probability for the next decisions; NaN where it is not on offer."""
        minimum = self.minimum_shares(offered)[..., offered]
        shares = policies.allocate(self._settings.policy, self.evidence(segment, offered), decisions, minimum)
        probabilities = np.full((*shares.shape[:-1], len(offered)), np.nan)
        probabilities[..., offered] = shares
        return probabilities

    def minimum_shares(self, offered: Bools) -> Floats:
        return self._settings.minimum_shares(self._beaten, offered)

    @cached_property
    def _as_observed(self) -> Beta:
        return self.observed.plus(self.prior)

    @cached_property
    def _doubt(self) -> Floats:
        return base_rate_doubt(self._effects.plus(self.prior), self._as_observed, self.observed.trials)

    def _with_doubt(self, counts: Beta) -> Beta:
        """Allows for the doubt about the mean base rate. All variants share it, so a policy need not."""
        return widened(counts, self.prior, self._doubt)

    def _own_priors_or(self, other: Beta) -> Beta:
        """Returns the prior that the definition gives each variant, or else the other."""
        priors = self._settings.priors
        own = np.full((2, self.sums.trials.shape[-1]), np.nan) if priors is None else priors.T
        return Beta(*(np.where(np.isnan(mine), each, mine) for mine, each in zip(own, other, strict=True)))

    @cached_property
    def _for_policy(self) -> Floats:
        """The parts of `Evidence`, stacked."""
        kind = self._settings.policy.kind
        if kind.reads_posterior:
            counts, prior = self._borrowed, self.prior
        else:
            counts = posterior.borrow(self.observed if kind.matches_variance else self._counts)
            prior = self._own_priors_or(Beta(np.ones(1), np.ones(1)))
        total = self._counts.trials.sum((-2, -1), keepdims=True)
        stacked = np.empty((7, *self.sums.trials.shape))
        advantages = standardised(self._timeline.advantages()) if kind.reads_advantages else 0
        parts = counts.successes, counts.trials, *prior, total, 1 / self.worth, advantages
        for place, part in enumerate(parts):
            stacked[place] = part
        return stacked
