"""Turns the sums of two variants' side-by-side trials into their difference, and its margin of error.

As in Kaplan and Meier's estimate, a rate is a sum over ages: what arrives at each age, averaged over all the
trials that have reached it. Its variance is as in Greenwood's formula. Each time that fewer trials reach the
next age, that loss of trials is multiplied by the variance of all that is still to arrive.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from whicharm.inference.adjustment import Adjustment, still_to_arrive
from whicharm.policies import Bools, Floats
from whicharm.stats.frame import Moments, Predicted
from whicharm.stats.sums import Extremes, Ints

# The boundary is tightest when the variance is a few times this, for rewards of size 1.
RHO = 25.0
# Preferences differ by more than rates do, and a pair gets few duels, so its boundary is tightest sooner.
DUEL_RHO = 2.5
# A comparison reaches an age once this share of its trials has, so that it stays precise. It reaches the
# final age sooner, since only then can it prove anything.
_SHARE_TO_REACH, SHARE_TO_FINISH = 1 / 2, 1 / 32
# Added to the variance at each later age, in rewards, so that seeing none there is no certainty of none.
_IMAGINED_REWARDS = 0.25
# Delays much shorter than the window say nothing of what it cuts off.
_LATE_AGES = 4


def boundary(variance: Floats, rho: Floats | float, alpha: float) -> Floats:
    """Returns Robbins's normal-mixture boundary for a running sum. `rho` tunes where it is tightest.

    A sum of mean 0 crosses it with a chance of about alpha, however often it is checked.
    """
    return np.sqrt((variance + rho) * np.log((variance + rho) / (rho * alpha**2)))


class Contrast(NamedTuple):
    """One variant against another, as excess. The figures are NaN if the two have not been compared.

    Under a mean for each event, the numbers of trials here are numbers of events.
    """

    own: Floats  # the first variant's rate
    other: Floats
    variance: Floats  # of the difference
    variance_removed: Floats  # the share of the unadjusted variance that the trials' predictions took out
    overlap: Floats  # a quarter of the final, evenly split trials that would be as precise
    size: Floats  # a typical reward's; 1 for rewards of 0 or 1
    rho: Floats  # for `boundary`
    seen_span: Floats  # from the lowest outcome so far to the highest
    own_trials: Floats  # the effective number that have reached the horizon
    other_trials: Floats
    own_lately: Floats  # what the last doubling of age before the horizon added to the rate
    other_lately: Floats
    slowness: Floats  # by how many doublings of age the other's rewards come later, near the final age
    has_head_start: Bools  # whether counting all the rewards so far would clearly favour the quicker variant
    outcomes_a_trial: Floats  # the evidence in a trial, as a number of the rarer of 0-or-1 outcomes
    events: Floats  # of a trial, on average; 1 unless the metric is a mean
    horizon: Ints  # which of the ages the comparison reaches; -1 for none
    is_whole: Bools  # whether that is the final age

    @property
    def difference(self) -> Floats:
        return self.own - self.other

    @np.errstate(divide="ignore", invalid="ignore")
    def margin(self, alpha: float) -> Floats:
        """Returns half the width of the difference's confidence sequence. It ignores the declared range."""
        usual = boundary(self.variance * self.overlap**2, self.rho, alpha) / self.overlap
        fewest = np.minimum(self.own_trials, self.other_trials)
        return np.asarray(np.maximum(usual, np.log(2 / alpha) * self.seen_span / fewest))

    @np.errstate(divide="ignore", invalid="ignore")
    def unseen(self, alpha: float, ends: tuple[float, float]) -> Floats:
        """Returns the lead that the first variant could owe to outcomes at the `ends` not having come yet.

        No variance can allow for a reward that is larger than any seen, so a proof must exceed this too.
        """
        worst, best = ends
        hidden = np.maximum((best - self.other) / self.other_trials, (self.own - worst) / self.own_trials)
        return np.asarray(np.log(2 / alpha) * hidden)

    def grown(self, growth: Floats | float) -> Self:
        """Returns the same difference on `growth` times as many trials."""
        return self._replace(
            variance=self.variance / growth,
            overlap=self.overlap * growth,
            own_trials=self.own_trials * growth,
            other_trials=self.other_trials * growth,
        )

    def or_final(self, final: Self, final_share: Floats) -> Self:
        """Takes the rates of `final`, on the final trials alone, where one variant's rewards come sooner.

        Each age is averaged over other days, so a moving base rate would count as a difference there.
        """
        final = final._replace(outcomes_a_trial=final.outcomes_a_trial * final_share)
        is_unlike = self.has_head_start & self.is_whole
        names = set(self._fields) - {"own_lately", "other_lately", "slowness", "has_head_start", "horizon"}
        return self._replace(
            **{name: np.where(is_unlike, getattr(final, name), getattr(self, name)) for name in names}
        )

    def reversed(self) -> Self:
        """Returns the second variant against the first."""
        return self._replace(
            own=self.other,
            other=self.own,
            own_trials=self.other_trials,
            other_trials=self.own_trials,
            own_lately=self.other_lately,
            other_lately=self.own_lately,
            slowness=-self.slowness,
        )

    def at(self, index: Any) -> "Contrast":
        """Indexes every field alike."""
        return Contrast._make(np.asarray(field)[index] for field in self)


@np.errstate(divide="ignore", invalid="ignore")
def contrast_of(
    weighted: Floats,
    by_square: Floats,
    met: Floats,
    extremes: Extremes,
    rho: float,
    predicted: Sequence[Floats] | None = None,
) -> Contrast:
    """Compares two variants, given their sums with each trial's weight, and with the square of that weight.

    Both arrays are (moments, the two variants, ages, ...). `met` has the unscaled weights, which tell
    how old the trials are. `extremes` must broadcast with the last axes. `predicted` has the sums of
    `Predicted` in the same two ways, to adjust the rates and their variance by.
    """
    is_reached = _reached(met)
    weights, squares = (np.where(is_reached, sums[0], np.inf) for sums in (weighted, by_square))
    inverse_trials = by_square[0] / weights**2
    means, means_by_square = weighted[1:] / weights, by_square[1:] / squares
    is_mean = len(weighted) == len(Moments._fields)
    events = means[3].sum(1, keepdims=True) if is_mean else 1.0  # of a trial
    rates = means[0].sum(1, keepdims=True) / events
    trials = events / inverse_trials[:, :1]
    shares = trials / trials.sum(0)
    pooled = (shares * rates).sum(0)
    if is_mean:
        means, means_by_square = _residuals(means, pooled), _residuals(means_by_square, pooled)

    # A variant with few trials may by chance have had no large reward, so each also tries the other's spread.
    centres = (shares * still_to_arrive(means[0])).sum(0)
    losses = np.maximum(np.diff(inverse_trials, axis=1, prepend=0), 0) / events

    def by_age(spreads_by_square: Floats, spreads: Floats) -> tuple[Floats, Floats]:
        return (losses * spreads_by_square / events).sum(0), (losses * (spreads / events)[::-1]).sum(0)

    spreads_by_square, spreads = _spreads(means_by_square, centres), _spreads(means, centres)
    observed, swapped = by_age(spreads_by_square, spreads)
    if_final = np.maximum(observed[0], swapped[0])  # the variance if every trial had reached the horizon
    overlap = (trials[0] * shares[1])[0]
    size = _typical_size((spreads / events)[:, 0].max(0), pooled[0], extremes)
    imagined = _IMAGINED_REWARDS * size**2 * (losses * inverse_trials / events)[:, 1:].sum((0, 1))
    variance = np.maximum(observed.sum(0), swapped.sum(0)) + imagined
    one_reward = (size / overlap) ** 2
    efficiency = (if_final + one_reward) / (variance + one_reward)

    left = np.ones(variance.shape)  # of the variance
    if predicted:
        own_means, square_means = Predicted(*predicted[0] / weights), Predicted(*predicted[1] / squares)
        adjustment = Adjustment(means[0], own_means, shares, pooled if is_mean else 0.0)
        observed, swapped = by_age(
            adjustment.left_of(spreads_by_square, means_by_square[0], square_means),
            adjustment.left_of(spreads, means[0], own_means),
        )
        adjusted = np.maximum(observed.sum(0), swapped.sum(0)) + imagined
        left, variance = np.where(variance > 0, adjusted / variance, 1), adjusted
        rates = np.clip(rates - adjustment.luck / events, *extremes)

    mean_events = (shares * events).sum((0, 1))
    horizon = is_reached.sum(0) - 1
    at_horizon = np.maximum(horizon, 0)[None, None]
    own, other = np.where(np.isnan(pooled), np.nan, rates)[:, 0]
    own_trials, other_trials = (events / np.take_along_axis(inverse_trials, at_horizon, 1))[:, 0]
    lately = np.take_along_axis(means[0], at_horizon, 1) / events * (len(is_reached) > 1)
    return Contrast(
        own=own,
        other=other,
        variance=variance,
        variance_removed=1 - left,
        overlap=overlap * efficiency,
        size=size,
        rho=rho * size**2 * left,
        seen_span=np.broadcast_to(np.maximum(extremes.highest - extremes.lowest, 0), size.shape),
        own_trials=own_trials,
        other_trials=other_trials,
        own_lately=lately[0, 0],
        other_lately=lately[1, 0],
        slowness=_slowness(means[0]),
        has_head_start=_has_head_start(weighted, by_square[0], met, variance),
        outcomes_a_trial=if_final * overlap * efficiency * mean_events / size**2,
        events=mean_events,
        horizon=horizon,
        is_whole=is_reached[-1] & ~np.isnan(own),
    )


def _reached(weights: Floats) -> Bools:
    """Returns whether a comparison reaches each age, given both variants' summed weights at each."""
    both = weights.sum(0)
    is_whole = (weights[:, -1] > 0).all(0) & (both[-1] >= SHARE_TO_FINISH * both[0])
    return np.asarray(is_whole | ((weights > 0).all(0) & (both >= _SHARE_TO_REACH * both[0])))


def _slowness(by_age: Floats) -> Floats:
    """Returns how many of the last few doublings of age the second variant's rewards outlast the first's."""
    arrivals = np.abs(by_age)
    own, other = still_to_arrive(arrivals)[:, -_LATE_AGES:].sum(1) / arrivals.sum(1)
    return np.asarray(np.nan_to_num(other - own))


def _has_head_start(weighted: Floats, squares: Floats, met: Floats, variance: Floats) -> Bools:
    """Returns whether the variants differ in the share of their rewards that young trials still await.

    The difference must be clear, and must matter beside the standard error of the comparison.
    """
    if met.shape[1] == 1:
        return np.zeros(variance.shape, bool)
    weights = np.where(_reached(met), weighted[0], np.inf)
    arrivals, noise = np.abs(weighted[1] / weights), np.abs(weighted[2]) * squares / weights**3
    too_young, rates = 1 - met.sum(0) / met[:, 0].sum(0), arrivals.sum(1)
    awaited = (too_young * arrivals).sum(1) / rates
    error = np.sqrt((((too_young - awaited.mean(0)) ** 2 * noise).sum(1) / rates**2).sum(0))
    gap = np.abs(awaited[0] - awaited[1])
    return np.asarray((gap > 3 * error) & (gap * rates.mean(0) > np.sqrt(variance) / 2))


def _residuals(means: Floats, ratio: Floats) -> Floats:
    """Returns the first moments of x − ratio · e: the delta method for a mean for each event."""
    total, squares, _, events, products, event_squares = means
    squares = squares - ratio * (2 * products - ratio * event_squares)
    return np.array([total - ratio * events, squares, np.abs(squares)])  # the last bounds the steps' squares


def _spreads(means: Floats, centres: Floats) -> Floats:
    """Returns the mean square, about `centres`, of what arrives from each age on."""
    total, squares = means[:2]
    tail_squares = squares
    if squares.shape[1] > 1:
        # The rest of the squares is each step times the sum before it, so it is in earlier tails only.
        steps = means[2] if len(means) > 2 else squares
        products = np.maximum(squares - steps, 0)
        tail_squares = still_to_arrive(steps + products) - products
        tail_squares[:, 0] = squares.sum(1)
    return np.asarray(np.maximum(tail_squares - centres * (2 * still_to_arrive(total) - centres), 0))


def _typical_size(variance: Floats, rate: Floats, extremes: Extremes) -> Floats:
    """Returns the size of all-or-nothing rewards that would vary as much, and at least two deviations."""
    lowest, highest = extremes
    most = (rate - lowest) * (highest - rate)  # the variance if all outcomes lay at the extremes
    span = np.where(highest > lowest, highest - lowest, 1.0)
    share = np.where((variance > 0) & (variance < most), variance / most, 1)
    return np.asarray(np.maximum(share * span, np.minimum(2 * np.sqrt(variance), span)))
