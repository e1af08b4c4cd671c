"""Compares each variant with the control in each group of a breakdown, and tests whether the lifts differ.

A group is a small experiment, so its intervals are the sequential test's. Arrays are (groups, variants), and
the first variant is the control.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from whicharm.inference.contrast import Contrast
from whicharm.inference.group_sums import ALONE, BESIDE, CONTROL
from whicharm.inference.lift import Bounded, lifts_over
from whicharm.inference.pairwise import PairwiseSums, aggregate_with
from whicharm.inference.sequential_test import SequentialTest, Terms
from whicharm.model.metric import Metric
from whicharm.policies import Bools, Floats
from whicharm.stats.frame import Moments
from whicharm.stats.sums import Extremes, Ints

# The chance that any attribute is ever said to differ, if none does.
FALSE_DIFFERENCE_RATE = 0.05
# A variant's rate in a group rests on at least this many trials, so that it is nobody's own outcome.
MIN_RATE_TRIALS = 10
# A comparison side by side counts in full towards the rates once it rests on this many of the rarer outcome.
_TRUSTED_OUTCOMES = 16
# A rate is clearly above or below 0 at this many standard errors of its comparison.
_CLEAR_ERRORS = 3
# By how much the log of the variant's rate over the control's may vary among groups, and how likely each is.
_SPREADS, _CHANCES = np.array([0.05, 0.15, 0.5]), np.array([0.1, 0.75, 0.15])


class GroupResults(NamedTuple):
    """Each variant's figures in each group. NaN where there is none."""

    rates: Floats  # in the user's units
    lift: Bounded
    contrast: Contrast  # of the control against the variant


@np.errstate(divide="ignore", invalid="ignore")
def compare_groups(sums: Floats, metric: Metric, extremes: Extremes, terms: Terms) -> GroupResults:
    """`sums` are those of `sum_by_group`. Each interval's error rate is that of a test with these `terms`."""
    test = SequentialTest(_as_pairs(sums), terms, extremes)
    both = test.against_all(0)
    alone, pair = both.at((..., 0)), both.at((..., 1))
    is_known = _trials(sums[..., ALONE]) >= MIN_RATE_TRIALS
    is_compared = is_known & is_known[:, :1] & ~np.isnan(pair.difference)
    rates = _rates(alone, pair, np.asarray(extremes.lowest * extremes.highest >= 0))
    rates = np.where(is_known, np.clip(rates, *extremes), np.nan)
    shown = np.where(is_compared[..., None], np.stack(np.broadcast_arrays(rates[:, :1], rates), -1), np.nan)
    lift = Bounded._make(each[..., 1] for each in lifts_over(0, test, metric, shown).lift)
    # With no reward of the control's beside it, a lift has no upper end, and would be read without a doubt.
    lift = lift._replace(estimate=np.where(np.isinf(lift.high), np.nan, lift.estimate))
    pair = pair._replace(other=np.where(is_compared, pair.other, np.nan))
    return GroupResults(metric.from_excess(rates), lift, pair)


@np.errstate(divide="ignore", invalid="ignore")
def log_evidence(contrast: Contrast, metric: Metric, attributes: Ints, count: int, rivals: int) -> Floats:
    """Returns, for each of `count` attributes, the log of the evidence that a lift varies among its groups.

    `attributes` has each group's. The evidence is the Bayes factor of lifts that scatter at random against
    one shared lift, as in a meta-analysis. If that is true, it ever reaches 1/α with a chance of about α.
    The control's `rivals` share that chance, so dropping all but the luckiest of them finds nothing.
    """
    is_compared = ~np.isnan(contrast.difference)
    variants, ages = is_compared.shape[1], contrast.horizon.max(initial=0) + 1
    # A lift changes as later rewards come, so groups are set only against those that reach the same age.
    peers = ((attributes[:, None] * variants + np.arange(variants)) * ages + contrast.horizon)[is_compared]
    pair = contrast.at(is_compared)

    def total(values: Floats | Bools) -> Floats:
        finite = np.where(np.isfinite(values), values, 0)
        return np.bincount(peers, finite, count * variants * ages).astype(float)

    control, variant = metric.from_excess(pair.own), metric.from_excess(pair.other)
    share = pair.other_trials / (pair.own_trials + pair.other_trials)
    level = share * variant + (1 - share) * control
    # One imagined reward keeps a group whose outcomes are all alike from being certain. What the last
    # doubling of age added stands for what is still to come, as for a guardrail.
    to_come = np.where(pair.is_whole, 0, np.abs(pair.own_lately) + np.abs(pair.other_lately))
    variance = pair.variance + (pair.size / pair.overlap) ** 2 + to_come**2
    # Mantel and Haenszel's shared ratio, and each group's relative departure from it.
    ratio = (total(level * variant / variance) / total(level * control / variance))[peers]
    expected = ratio * level / (share * ratio + 1 - share)
    departures = (variant - ratio * control) / expected
    variances = variance * (1 - share + share * ratio**2) / expected**2
    variances[~(np.isfinite(departures) & (ratio > 0))] = np.nan
    # One ratio on both gains and losses helps some groups and hurts others. So test the differences there.
    both, clear = np.array([control, variant]), _CLEAR_ERRORS * np.sqrt(variance)
    is_mixed = ((total(both.min(0) < -clear) > 0) & (total(both.max(0) > clear) > 0))[peers]
    scale = (total(np.abs(both).mean(0) / variance) / total(1 / variance))[peers]
    departures = np.where(is_mixed, (variant - control) / scale, departures)
    variances = np.where(is_mixed, variance / scale**2, variances)

    def log_likelihood(spread: float) -> Floats:
        weights = 1 / (variances + spread**2)
        squares = total(weights * departures**2) - total(weights * departures) ** 2 / total(weights)
        by_peers = (total(np.log(weights)) - np.log(total(weights)) - squares) / 2
        return np.asarray(np.where(total(weights) > 0, by_peers, 0).reshape(count, variants, ages).sum(-1))

    by_spread = np.stack([log_likelihood(spread) for spread in _SPREADS], -1) - log_likelihood(0)[..., None]
    # A mean over the variants allows for their number.
    is_rival = is_compared.any(0)
    if not is_rival.any():
        return np.zeros(count)
    return np.asarray(logsumexp(by_spread[:, is_rival], (1, 2), _CHANCES / max(rivals, is_rival.sum())))


def differ(log_evidences: Floats) -> Bools:
    """Returns whether each attribute's lifts differ, allowing for all the attributes along the last axis."""
    return np.asarray(log_evidences >= np.log(log_evidences.shape[-1] / FALSE_DIFFERENCE_RATE))


def _as_pairs(sums: Floats) -> PairwiseSums:
    """Lays the sums out as a test of the control (0) and the variant (1), with a run for each of both axes.

    The cell in which the control would meet itself gets the variant's trials alone, so one row compares both.
    """
    places, runs = sums.shape[2], sums.shape[3:5]
    pairs = PairwiseSums(2, runs, ages=max(places - 1, 1), aggregate=aggregate_with(sums.shape[1]))
    pairs.sums = np.zeros((*sums.shape[:3], 1, *runs, 2, 2))
    for side, cell in ((ALONE, (0, 0)), (CONTROL, (0, 1)), (BESIDE, (1, 0))):
        pairs.sums[:, :, :, 0, ..., *cell] = sums[..., side]
    pairs.trials[:] = sums[0, 0, :, None, ..., ALONE, None] > 0
    return pairs


def _trials(sums: Floats) -> Floats:
    """Returns the effective number of trials in the sums. Under a mean, of those with an event."""
    if sums.shape[1] < len(Moments._fields):
        return np.asarray(sums[0, 0, 0] ** 2 / sums[1, 0, 0])
    by_age = sums[:, :, : max(sums.shape[2] - 1, 1)].sum(2)
    return np.asarray(Moments(*by_age[0]).events ** 2 / Moments(*by_age[1]).event_squares)


def _rates(alone: Contrast, pair: Contrast, is_one_sided: Bools) -> Floats:
    """Returns the rate that each variant would have had on all of a group's trials.

    Each variant's trials are restated as the control's, by how the two compared side by side. Outcomes that
    all lie on one side of 0 move in proportion, and others by a difference. Where the two met too seldom for
    that to be more than noise, their plain means take over.
    """
    is_compared, plain = ~np.isnan(pair.difference), alone.own
    trust = np.nan_to_num(pair.outcomes_a_trial * pair.overlap / _TRUSTED_OUTCOMES).clip(0, 1)

    def moved(rate: Floats, start: Floats, end: Floats, plain_end: Floats) -> Floats:
        start, end = rate + trust * (start - rate), plain_end + trust * (end - plain_end)
        return np.asarray(np.where(is_one_sided & (start != 0), rate * end / start, rate + end - start))

    restated = moved(plain, pair.other, pair.own, plain[:, :1])
    restated[:, 0] = plain[:, 0]
    trials = np.where(np.isnan(restated), 0, alone.overlap)
    base = np.nansum(trials * restated, 1, keepdims=True) / np.nansum(trials, 1, keepdims=True)
    rates = np.where(is_compared, moved(base, pair.own, pair.other, plain), plain)
    rates[:, :1] = base
    return rates
