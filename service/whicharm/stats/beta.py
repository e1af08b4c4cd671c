"""Beta distributions of the variants' rates, their priors, and what a trial is worth to them."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, betaln

from whicharm.policies import Floats
from whicharm.stats.sums import Sums, dispersion

# A prior is usually worth this many of the rarer outcome, which is a variance of about 0.1 in log odds.
PRIOR_OUTCOMES = 10
# Candidate strengths of a learned prior. It takes many variants, or a wide gap, to overrule the usual one.
_STRENGTHS = np.geomspace(0.3, 300, 13)
_LOG_CHANCES = -(np.log(_STRENGTHS / PRIOR_OUTCOMES) ** 2) / 4


class Beta(NamedTuple):
    """Success and failure counts: fractional, and perhaps including a prior. The last axis is the variant."""

    successes: Floats
    failures: Floats

    @property
    def trials(self) -> Floats:
        return self.successes + self.failures

    @property
    def rates(self) -> Floats:
        return self.successes / self.trials

    @property
    def rarer(self) -> Floats:
        """The successes, or the failures if those are fewer. Their number sets how well a rate is known."""
        return np.minimum(self.successes, self.failures)

    @property
    def precision(self) -> Floats:
        """One over the variance of the log odds."""
        return self.failures * self.rates

    @property
    def interval(self) -> tuple[Floats, Floats]:
        """The ends of each rate's 95% credible interval."""
        return np.asarray(betaincinv(*self, 0.025), float), np.asarray(betaincinv(*self, 0.975), float)

    def plus(self, other: "Beta | tuple[float, float]") -> "Beta":
        return Beta(self.successes + other[0], self.failures + other[1])

    def times(self, factor: Floats | float) -> "Beta":
        return Beta(self.successes * factor, self.failures * factor)

    def clipped(self) -> "Beta":
        return Beta(np.maximum(self.successes, 0), np.maximum(self.failures, 0))

    def sum(self, axis: int = -1) -> "Beta":
        return Beta(self.successes.sum(axis, keepdims=True), self.failures.sum(axis, keepdims=True))

    def take(self, index: int | slice, axis: int) -> "Beta":
        """Indexes both arrays along `axis`, which must be negative."""
        place = (..., index, *[slice(None)] * (-axis - 1))
        return Beta(self.successes[place], self.failures[place])

    def moved(self, odds_ratio: Floats, rates: Floats) -> "Beta":
        """Multiplies the counts' odds by `odds_ratio`.

        `rates` only set the result's number of trials. If they are `self.rates`, `precision` is unchanged.
        """
        growth = 1 + rates * (odds_ratio - 1)
        return Beta(self.successes * growth, self.failures * (growth / odds_ratio))

    def typical(self, strength: Floats | float) -> "Beta":
        """Sums the variants' counts, after scaling each down so that no variant dominates.

        Each keeps its rate, with fewer trials than give `strength` rarer outcomes at the pooled rate.
        """
        pooled = self.sum().plus((1, 1))
        return self.times(1 / (1 + self.trials * (pooled.rarer / pooled.trials / strength))).sum()

    def prior(
        self, seed: "Beta | tuple[float, float]" = (0.5, 0.5), strength: Floats | float = PRIOR_OUTCOMES
    ) -> "Beta":
        """Returns a prior centred on the variants' `typical` rate, worth up to `strength` rarer outcomes.

        `seed` is added to the pooled counts, so that there is a rate even with no data.
        """
        typical = self.typical(strength).plus(seed)
        return typical.times(np.minimum(strength / typical.rarer, 1))

    def learned_prior(self) -> "Beta":
        """Returns an empirical-Bayes prior at the typical rate: weaker if the variants lie far apart."""
        strengths = self.candidates(_STRENGTHS)
        typical, trials = self.typical(strengths), self.trials.sum(-1, keepdims=True)
        pooled = typical.times(trials / (typical.trials + 1e-9)).plus((0.5, 0.5))
        priors = pooled.times(strengths / pooled.rarer)
        fit = priors.log_chance(priors.plus(self)).sum(-1, keepdims=True) + self.candidates(_LOG_CHANCES)
        weights = np.exp(fit - fit.max(0))
        weights /= weights.sum(0)
        # The variances add: that of the variants about their typical rate, and that of the rate itself.
        return Beta(
            *(
                1 / (weights * (1 / own + 1 / centre)).sum(0)
                for own, centre in zip(priors, pooled, strict=True)
            )
        )

    def candidates(self, values: Floats) -> Floats:
        """Reshapes the 1-D `values` to (n, 1, ..., 1), to broadcast along a new first axis of the counts."""
        return values.reshape(-1, *[1] * self.successes.ndim)

    def log_chance(self, after: "Beta") -> Floats:
        """Returns the log marginal likelihood of the outcomes that update this prior to `after`."""
        chance: Floats = betaln(*after) - betaln(*self)
        return chance


def trial_worth(sums: Sums) -> Floats:
    """Returns how many 0-or-1 trials one trial of each variant is worth: 1 / `dispersion`, so at least 1.

    `sums` is (..., segments, K), of rescaled rewards. Uses the larger of the pooled dispersion and the
    variant's own. The latter includes one imagined reward of 0 or 1, whichever is further from the mean, in
    case such rewards are rare.
    """
    own = np.array(sums).sum(-2, keepdims=True)
    far_end = own[1] < own[0] / 2
    by_variant = dispersion(Sums(own[0] + 1, *(own[1:] + far_end)))
    return 1 / np.maximum(by_variant, dispersion(Sums(*own.sum(-1, keepdims=True))))
