"""The conditions of a simulation: its length, the true rates, and how rewards and offers behave."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from whicharm.offline.files.rates import Rates
from whicharm.policies import Floats

Drift = Literal["none", "rising", "falling", "sine", "step", "burst", "swap"]

# Order values follow a gamma law of this shape: a standard deviation of 0.7 times the mean.
_ORDER_SHAPE = 2.0


@dataclass(frozen=True)
class Scenario:
    """Times and delays are fractions of `decisions`. `rates` is empty when simulating contexts or duels."""

    rates: Floats  # chances of a success: (experiments, K), or (experiments, segments, K) with equal segments
    decisions: int
    drift: Drift = "none"
    orders: Floats | None = None  # (K,): a success's mean worth, as a share of the range; else 1
    delay: Floats | float = 0.0  # a reward's mean delay, for all variants or for each
    eligible: float = 1.0  # each variant's chance of being on offer in an epoch
    last_joins: float = 0.0  # when the last variant is added
    periods: Rates | None = None  # the one experiment's rates over time, in place of `rates`
    half_life: float | None = None  # this and `window` replace the times in the learner's config
    window: float | None = None  # twice the mean delay, unless given
    planned_trials: int | None = None

    @property
    def is_textbook(self) -> bool:
        """Whether the regret bounds apply: immediate 0/1 rewards, steady rates, no segments, all on offer."""
        plain = self.drift == "none" and self.periods is None and self.orders is None and self.rates.ndim == 2
        return plain and not np.any(self.delay) and (self.eligible, self.last_joins) == (1, 0)

    def chances(self, rates: Floats, decision: float) -> Floats:
        """Returns the success chances at this decision, with drift applied. Any `periods` replace `rates`."""
        progress = decision / self.decisions
        if self.periods:
            rates = np.broadcast_to(self.periods.at(progress), rates.shape)
        if self.drift == "swap":
            return rates if progress < 0.5 else rates[..., ::-1]
        factor = {
            "none": 1.0,
            "rising": 0.6 + progress,
            "falling": 1.6 - progress,
            "sine": 1 + 0.5 * math.sin(10 * math.pi * progress),
            "step": 1.0 if progress < 0.15 else 2.0,
            "burst": 4.0 if 0.1 < progress < 0.15 else 1.0,
        }[self.drift]
        return np.minimum(rates * factor, 1.0)

    def steady_until(self, decision: int) -> int:
        """Returns the decision up to which the rates may be taken as constant."""
        ends = np.ceil(self.periods.shares.cumsum() * self.decisions) if self.periods else np.zeros(0)
        return int(
            ends[ends > decision].min(initial=min(decision + max(1, self.decisions // 100), self.decisions))
        )

    def means(self, chances: Floats) -> Floats:
        """Returns the mean rescaled rewards, given the chances of a success."""
        return chances if self.orders is None else chances * self.orders

    def worth(self, variants: NDArray[np.intp], rng: np.random.Generator) -> Floats:
        """Draws the rescaled reward of one success for each entry of `variants`."""
        if self.orders is None:
            return np.ones(len(variants))
        return np.minimum(rng.gamma(_ORDER_SHAPE, self.orders[variants] / _ORDER_SHAPE), 1)
