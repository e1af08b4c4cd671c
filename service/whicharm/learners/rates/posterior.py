"""Turns the base rate filter's counts into the posterior of the rates, for the default policy and reports.

Counts are pooled across offers, across segments, and by a prior across variants. The strength of each pooling
is learned from how well it predicts the counts (empirical Bayes). Arrays are (..., segments, K).
"""

import numpy as np
from scipy.special import expit

from whicharm.learners.rates.base_rate import Filter, at_base_rate_of, averaged, join
from whicharm.policies import Floats
from whicharm.policies.kind import Kind
from whicharm.stats.beta import PRIOR_OUTCOMES, Beta

# Candidate variances of the gap in log odds between the visitors of two offers.
_OFFER_VARIANCES = np.array([0, 0.05, 1])
# The variance of a step that is left to the data.
_FREE_VARIANCE = np.array([10.0])
_NEWTON_STEPS = 12
# Candidates for what a segment borrows, in counts of the rarer outcome, and the variance of its base rate.
_BORROWINGS, _SEGMENT_VARIANCES = np.array(
    [*((most, 0) for most in (0, 3, 10, 30, 100, 300, 1e18)), *((most, 1) for most in (10, 30, 100, 1e18))]
).T


def effects(state: Filter, observed: Beta | None = None) -> Beta:
    """Returns each segment's counts in one phase, corrected for the base rates of their periods and offers.

    They are restated at the segment's mean base rate, which is found from the raw counts, `observed`. Those
    are by default the counts of the steady model, which only adds up.
    """
    steady = Beta(state.counts.successes[0], state.counts.failures[0])
    observed = observed or steady.sum(-3).take(0, -3)
    if state.counts.successes.shape[-3] == 1:
        return averaged(state.counts.take(0, -3), state.log_likelihood[..., 0], observed)
    by_offer = averaged(state.counts, state.log_likelihood, steady)
    counts, fit = by_offer.take(0, -3), np.zeros(1)
    variances = observed.candidates(_OFFER_VARIANCES)[None]
    for offer in range(1, by_offer.successes.shape[-3]):
        joined = join(counts, by_offer.take(offer, -3), variances)
        counts, fit = joined.discounted(joined.counts.trials), fit + joined.log_likelihood
    return averaged(counts, fit.sum(-2, keepdims=True), observed)


def over_phases(earlier: Beta, latest: Beta, policy: Kind) -> Beta:
    """Joins two phases by a free step: people move traffic on launch days, when the base rate moves too."""
    # The usual prior on the effects takes a little of them for the step. It is kept only for a policy that
    # reads the result, which would otherwise explore a new variant for too long.
    strength = PRIOR_OUTCOMES if policy.reads_posterior else 1
    joined = join(earlier, latest, latest.candidates(_FREE_VARIANCE), strength=strength)
    # The doubt falls on the variants that are not being served, since only their trials can settle it.
    return joined.discounted(latest.trials)


def borrow(counts: Beta) -> Beta:
    """Partial pooling: returns each segment's counts plus a prior made from the other segments' counts.

    The prior's strength is chosen by marginal likelihood.
    """
    if counts.successes.shape[-2] == 1:
        return counts
    variances, whole = counts.candidates(_SEGMENT_VARIANCES), counts.sum(-2)
    # Where the segments' base rates may differ, their counts are first brought to a common one.
    levelled = at_base_rate_of(counts, whole.sum().times(counts.trials / (whole.sum().trials + 1e-9)))
    lent = Beta(*np.where(variances > 0, np.array(levelled)[:, None], np.array(counts)[:, None]))
    others = lent.sum(-2).plus(lent.times(-1)).clipped()
    pooled = whole.sum().plus((1, 1))
    on_hand = others.trials * pooled.rarer / pooled.trials + 1e-9
    borrowed = others.times(np.minimum(counts.candidates(_BORROWINGS) / on_hand, 1))
    joined = join(borrowed, counts, variances[None])
    best = joined.log_likelihood.sum(-2, keepdims=True).argmax(0)[None]
    return Beta(*(np.take_along_axis(each, best, 0)[0] for each in joined.discounted(counts.trials)))


def over_segments(borrowed: Beta, own: Beta, prior: Beta, sizes: Floats) -> Beta:
    """Returns the posterior of each variant's rate over all segments, weighted by the segments' `sizes`.

    A segment's rate is from `borrowed` plus `prior`. As `borrow` counts some trials several times, the
    result's trials are capped at those in `own`, the counts before borrowing, plus one average `prior`'s.
    """
    shares = ((sizes + 1e-9) / (sizes + 1e-9).sum(-1, keepdims=True))[..., None]
    counts, prior_trials = borrowed.plus(prior), shares * prior.trials
    # Each outcome's rate comes from its own count, since one less a rate near 1 can round to 0.
    rates = np.array(counts) / counts.trials
    means = (shares * rates).sum(-2)
    variance = (shares**2 * rates.prod(0) / (borrowed.trials + prior_trials)).sum(-2)
    trials = np.minimum(means.prod(0) / variance, (own.trials + prior_trials).sum(-2))
    return Beta(*means).times(trials)


def by_segment(own: Beta, overall: Beta, sizes: Floats) -> Beta:
    """Moves the segments' `own` posteriors until their mean by `sizes` is the `overall` rate.

    A policy drops a variant where it was unlucky, so the segments' own rates are a little low on average.
    Each moves as far as it is in doubt, in log odds, and keeps its number of trials.
    """
    shares = ((sizes + 1e-9) / (sizes + 1e-9).sum(-1, keepdims=True))[..., None]
    log_odds, give = np.log(np.divide(*own)), shares / own.trials
    give /= give.max(-2, keepdims=True)
    for _ in range(_NEWTON_STEPS):
        rates = expit(log_odds)
        gap = overall.rates - (shares * rates).sum(-2)
        slope = (shares * give * rates * (1 - rates)).sum(-2) + 1e-300
        log_odds += give * np.clip(gap / slope, -1, 1)[..., None, :]
    return Beta(expit(log_odds), expit(-log_odds)).times(own.trials)
