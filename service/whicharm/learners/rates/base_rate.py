"""Separates each variant's effect from a base rate that moves: log odds = base rate + effect.

All of it rests on `join`. Given old and new counts, it estimates how far the base rate has moved between
them, restates the old ones as if they had been made at the new base rate, and adds the two up. `Filter` joins
one period after another, as a Kalman filter would. On steady rates nothing moves, and the counts simply add
up.
"""

from typing import NamedTuple, Self

import numpy as np

from whicharm.policies import Floats
from whicharm.stats.beta import PRIOR_OUTCOMES, Beta

# Three models of the base rate: steady, wandering, swinging. Each has a random walk's variance in log odds,
# and an expected number of jumps, per unit of log trials. Each gets a filter, weighted by its likelihood.
_WALKS, _JUMPS = np.array([[0, 0], [0.05, 0.3], [1, 0.3]]).T
_JUMP_VARIANCE = 1.0

_ALL_CELLS = (-3, -2, -1)


class Joined(NamedTuple):
    counts: Beta  # the old counts at the new ones' base rate, plus the new
    prior: Beta
    variance: Floats  # of the base rate's step
    inertia: Floats  # the share of each variant's precision that comes from the old counts
    log_likelihood: Floats

    def discounted(self, trials: Floats) -> Beta:
        """Returns the joined counts, scaled down to allow for the uncertainty of the base rate's step.

        A variant is scaled down more, the further its `inertia` is from the variants' mean `inertia`, which
        is weighted by `trials`.
        """
        doubt = self.variance * (self.inertia - _mean(self.inertia, trials)) ** 2
        return widened(self.counts, self.prior, doubt)


def join(
    old: Beta,
    new: Beta,
    variances: Floats,
    chances: Floats | float = 1.0,
    axes: tuple[int, ...] = (-1,),
    strength: Floats | float = PRIOR_OUTCOMES,
) -> Joined:
    """Adds old counts to new ones, after restating the old counts at the new counts' base rate.

    The base rate's step, in log odds, is shared along `axes`. Its prior is a mixture of normals, with
    `variances` and mixing `chances` along axis 0. `strength` is as in `Beta.prior`.
    """
    # Without this seed, the first counts of all would look like a step away from a rate of 50%.
    seed = old.sum().plus(new.sum()).clipped().plus((0.5, 0.5))
    prior = old.prior(seed.times(0.5 / seed.rarer), strength)
    belief = old.plus(prior)
    rates = belief.rates
    # A variant tells of the step only as far as its effect was known before.
    weights = belief.trials / (belief.trials + np.abs(new.trials))
    rise = np.maximum((weights * new.successes * (1 - rates)).sum(axes, keepdims=True), 0)
    fall = np.maximum((weights * new.failures * rates).sum(axes, keepdims=True), 0)
    ratio, variance, cost = _step(rise, fall, variances, chances)
    before, prior = belief.moved(ratio, rates), prior.moved(ratio, rates)
    counts = old.moved(ratio, rates).plus(new).clipped()
    after = counts.plus(prior)
    fit = before.log_chance(after).sum(axes, keepdims=True)
    return Joined(counts, prior, variance, np.minimum(before.precision / after.precision, 1), fit - cost)


def _step(rise: Floats, fall: Floats, variances: Floats, chances: Floats | float) -> tuple[Floats, ...]:
    """Estimates the base rate's step. Returns its odds ratio, its variance in log odds, and an Occam penalty.

    Subtracting the penalty from the log likelihood at the estimate gives the log marginal likelihood.
    rise/fall is the Mantel-Haenszel odds ratio, and the log likelihood of a ratio r is taken to be
    2·rise·(1 − 1/√r) + 2·fall·(1 − √r). The prior mixes `variances` by their `chances`, as in `join`.
    A component of variance v adds 1/v to `rise` and `fall`.
    """
    strength = 1 / (variances + 1e-9)
    up, down = np.sqrt(rise + strength), np.sqrt(fall + strength)
    peaks = 2 * (up - down) ** 2
    highest = peaks.max(0)
    weights = chances * np.exp(peaks - highest) * np.sqrt(strength / (up * down)) + 1e-300
    total, steps = weights.sum(0), 2 * np.log(up / down)
    step = (weights * steps).sum(0) / total
    variance = (weights * (1 / (up * down) + (steps - step) ** 2)).sum(0) / total
    root = np.exp(step / 2)
    return root**2, variance, 2 * rise * (1 - 1 / root) + 2 * fall * (1 - root) - highest - np.log(total)


class Filter(NamedTuple):
    """The counts of all periods so far, joined under each model of how the base rate moves.

    Arrays are (models, ..., offers, segments, K), or broadcast to that.
    """

    counts: Beta  # as if all had been made at the latest base rate
    variance: Floats  # of that base rate
    log_likelihood: Floats

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> Self:
        counts, once = np.zeros((2, len(_WALKS), *shape)), np.zeros((2, len(_WALKS), *shape[:-3], 1, 1, 1))
        return cls(Beta(*counts), *once)

    def after(self, period: Beta, share: float, strength: Floats) -> "Filter":
        """Returns the filter with one more period joined. `share` is that period's part of all trials so far.

        `strength` is the size of the prior on the variants' effects, in rarer outcomes. Were it too great, a
        move of traffic to better variants would pass for a rise in the base rate.
        """
        by_model, trials = (-1, *[1] * period.successes.ndim), period.trials
        calm, jump = self.variance + share * _WALKS.reshape(by_model), share * _JUMPS.reshape(by_model)
        prior = np.array([calm, calm + _JUMP_VARIANCE]), np.array([1 - jump, jump])
        joined = join(self.counts, period, *prior, _ALL_CELLS, strength)
        # The variants that were served define the new base rate, so only their old counts leave it in doubt.
        inertia = _mean(joined.inertia, trials, _ALL_CELLS)
        fit = self.log_likelihood + joined.log_likelihood
        return Filter(joined.discounted(trials), joined.variance * inertia**2, fit)


def averaged(counts: Beta, log_likelihood: Floats, observed: Beta) -> Beta:
    """Bayesian model averaging: weights each model's counts, along the first axis, by its likelihood.

    The result is at the mean base rate of the `observed` counts, and less certain where the models disagree.
    """
    weights = np.exp(log_likelihood - log_likelihood.max(0))
    weights /= weights.sum(0)
    counts = at_base_rate_of(counts, observed)
    mean = Beta((weights * counts.successes).sum(0), (weights * counts.failures).sum(0))
    prior = mean.prior()
    log_odds = np.log(np.divide(*counts.plus(prior)))
    return widened(mean, prior, (weights * (log_odds - (weights * log_odds).sum(0)) ** 2).sum(0))


def at_base_rate_of(counts: Beta, observed: Beta) -> Beta:
    """Returns `counts` restated at the mean base rate of the `observed` trials.

    That base rate is found by comparing each variant's observed rate with its rate in `counts`.
    """
    below_one = np.nextafter(1, 0)  # an extreme rate can round to 1, which has no odds
    rates, own = (np.minimum(each.plus(each.prior()).rates, below_one) for each in (counts, observed))
    levels = Beta(own / rates, (1 - own) / (1 - rates)).times(observed.trials + 1e-9).sum()
    return counts.moved(levels.successes / levels.failures, rates)


def base_rate_doubt(belief: Beta, as_observed: Beta, trials: Floats) -> Floats:
    """Returns the variance, in log odds, that doubt about the base rate adds to every variant's rate.

    A variant's excess is the variance of `belief` (filtered) minus that of `as_observed` (unfiltered).
    The result, (..., 1), sums each positive excess times the variant's squared share of `trials`.
    """
    lost = np.maximum(1 / belief.precision - 1 / as_observed.precision, 0)
    doubt: Floats = (lost * trials**2).sum(-1, keepdims=True) / (trials.sum(-1, keepdims=True) ** 2 + 1e-9)
    return doubt


def widened(counts: Beta, prior: Beta, variance: Floats) -> Beta:
    """Scales `counts` down, at the same rates, to add about `variance` to the posterior's, in log odds."""
    return counts.times(1 / (1 + variance * counts.plus(prior).precision))


def _mean(values: Floats, weights: Floats, axes: tuple[int, ...] = (-1,)) -> Floats:
    weights = np.abs(weights) + 1e-9
    mean: Floats = (values * weights).sum(axes, keepdims=True) / weights.sum(axes, keepdims=True)
    return mean
