"""The linear map from a reward's excess to [0, 1], on which the Beta distributions live."""

from typing import NamedTuple, Self

import numpy as np

from whicharm.policies import Floats
from whicharm.stats.beta import Beta
from whicharm.stats.sums import Extremes, Sums

# A scale reaches this many standard deviations to each side of a prior that the user gave.
_PRIOR_DEVIATIONS = 3


class Scale(NamedTuple):
    """The excess that is rescaled to 0, and the higher one that is rescaled to 1.

    In a simulation each is an array over the runs, and `with_axes` lines it up with the runs' other arrays.
    """

    worst: Floats | float = 0.0
    best: Floats | float = 1.0

    @classmethod
    def seen(cls, extremes: Extremes, declared: "Scale") -> Self:
        """Returns the scale between the extremes, which owes nothing to the `declared` range.

        Until they differ, it runs from the one value seen to the best possible, or else from the worst to it.
        """
        lowest, highest = extremes
        if isinstance(lowest, float) and lowest < highest:  # as at nearly every decision, so it skips NumPy
            return cls(lowest, highest)
        best = np.where(lowest < highest, highest, declared.best)
        return cls(np.where(lowest < best, lowest, declared.worst)[()], best[()])

    def holding(self, priors: Beta, declared: "Scale") -> "Scale":
        """Returns the scale, widened to hold the bulk of `priors`, which are on the `declared` scale."""
        reach = _PRIOR_DEVIATIONS * np.sqrt(priors.rates * (1 - priors.rates) / (priors.trials + 1))
        low, high = np.clip([(priors.rates - reach).min(), (priors.rates + reach).max()], 0, 1)
        return Scale(
            np.minimum(self.worst, declared.excess(low)), np.maximum(self.best, declared.excess(high))
        )

    def with_axes(self, count: int) -> "Scale":
        """Returns the scale for arrays that have `count` axes after those of the runs."""
        if isinstance(self.worst, float):
            return self
        return Scale(*(np.reshape(end, np.shape(end) + (1,) * count) for end in self))

    @property
    def span(self) -> Floats | float:
        return self.best - self.worst

    def rescale(self, excess: Floats | float) -> Floats:
        return np.asarray((excess - self.worst) / self.span)

    def excess(self, rescaled: Floats | float) -> Floats:
        """Undoes `rescale`."""
        return np.asarray(self.worst + rescaled * self.span)

    def outcomes(self, trials: Floats, total: Floats) -> Beta:
        """Converts trials and their total excess to successes and failures.

        A count can be negative if the trials are weighted by delay.
        """
        successes = total / self.span - self.worst / self.span * trials
        return Beta(successes, trials - successes)

    def sums(self, sums: Sums) -> Sums:
        """Converts sums of excess to sums of rescaled rewards, with no negative count of either outcome."""
        counts = self.outcomes(sums.trials, sums.total).clipped()
        trials = counts.trials
        squares = (sums.squares + self.worst * (self.worst * trials - 2 * sums.total)) / self.span**2
        return Sums(trials, counts.successes, squares)

    def counts_from(self, other: "Scale", counts: Beta) -> Beta:
        """Restates counts that are on the `other` scale, keeping their trials and their mean excess."""
        (successes, failures), span = counts, self.span
        return Beta(
            successes * ((other.best - self.worst) / span) + failures * ((other.worst - self.worst) / span),
            successes * ((self.best - other.best) / span) + failures * ((self.best - other.worst) / span),
        )

    def belief_from(self, other: "Scale", belief: Beta) -> Beta:
        """Restates a distribution that is on the `other` scale, keeping its mean and variance as excess.

        One that is too wide for this scale keeps its mean, and the weight of one trial.
        """
        moved, trials = self.counts_from(other, belief), belief.trials
        gain = moved.successes / belief.successes * (moved.failures / belief.failures)
        gain *= (self.span / other.span) ** 2
        return moved.times(np.maximum(gain + (gain - 1) / trials, np.minimum(1 / trials, 1)))
