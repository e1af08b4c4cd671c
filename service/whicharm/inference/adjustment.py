"""Takes out of a comparison the noise that the trials' predictions explain: regression adjustment, or CUPED.

A prediction owes nothing to its trial's variant, so two variants' mean predictions differ only by chance.
Each age's rewards are regressed on the predictions, and that chance difference is taken off. So a prediction
that is useless or badly scaled costs next to nothing. Arrays are (the two variants, ages, ...).
"""

import numpy as np

from whicharm.policies import Floats
from whicharm.stats.frame import Predicted

# The ages are averaged over different trials, so what is left of a variance is too rough to trust below this.
_LEAST_LEFT = 0.1
_ROUNDING = 1e-9


def still_to_arrive(by_age: Floats) -> Floats:
    """Sums each age with all the later ones."""
    return by_age if by_age.shape[1] == 1 else by_age[:, ::-1].cumsum(1)[:, ::-1]


class Adjustment:
    """One slope for each age, pooled over both variants by their `shares` of the trials.

    `arrivals` are the mean outcomes that each age adds, and `predicted` holds means too. Under a mean for
    each event an outcome is x − `ratio` · e. Otherwise `ratio` is 0.
    """

    def __init__(self, arrivals: Floats, predicted: Predicted, shares: Floats, ratio: Floats | float) -> None:
        self._ratio = ratio
        self._centre, self._arrival = ((shares * each).sum(0) for each in (predicted.total, arrivals))
        covariance, variance = ((shares * each).sum(0) for each in self._centred(arrivals, predicted))
        varies = variance > _ROUNDING * (variance + self._centre**2)
        self._variance, self._precision = variance, varies / np.where(varies, variance, 1)
        self._slopes = covariance * self._precision
        # By how much each variant's mean outcome is too high, for the trials that it happened to get.
        self.luck: Floats = (self._slopes * (predicted.total - self._centre)).sum(1, keepdims=True)

    def left_of(self, spreads: Floats, arrivals: Floats, predicted: Predicted) -> Floats:
        """Returns what is left of `spreads`, the mean squares of what arrives from each age on.

        The means may be weighted otherwise than those that gave the slopes.
        """
        slopes, (covariance, variance) = self._slopes, self._centred(arrivals, predicted)
        pooled = (slopes * self._variance)[None]
        # A variant whose own slope differs keeps a part of the prediction, which the later ages then meet.
        kept = (covariance - slopes * variance) * self._precision * (still_to_arrive(pooled) - pooled)
        explained = still_to_arrive(slopes * (2 * still_to_arrive(covariance) - slopes * variance) + 2 * kept)
        return np.asarray(np.maximum(spreads - explained, _LEAST_LEFT * spreads))

    def _centred(self, arrivals: Floats, predicted: Predicted) -> tuple[Floats, Floats]:
        """Returns the predictions' mean product with the outcomes, and mean square, about the centres."""
        centre, products = self._centre, predicted.products - self._ratio * predicted.event_products
        covariance = products - centre * arrivals - self._arrival * (predicted.total - centre)
        return covariance, predicted.squares - centre * (2 * predicted.total - centre)
