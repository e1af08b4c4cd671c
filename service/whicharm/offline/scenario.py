"""The world that a simulation plays: true rates, how they move, and what a success is worth."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from whicharm.policies import Floats

Drift = Literal["rising", "falling", "sine"]

# Order values follow a gamma law of this shape: a standard deviation of 0.7 times the mean.
_ORDER_SHAPE = 2.0


@dataclass(frozen=True)
class Scenario:
    rates: Floats  # (experiments, K): each variant's chance of a success
    decisions: int
    drift: Drift | None = None
    orders: Floats | None = None  # (K,): a success's mean worth, as a share of the range; else 1

    @property
    def is_textbook(self) -> bool:
        return self.drift is None and self.orders is None

    def chances(self, rates: Floats, decision: float) -> Floats:
        progress = decision / self.decisions
        factor = {
            None: 1.0,
            "rising": 0.6 + progress,
            "falling": 1.6 - progress,
            "sine": 1 + 0.5 * math.sin(10 * math.pi * progress),
        }[self.drift]
        return np.minimum(rates * factor, 1.0)

    def means(self, chances: Floats) -> Floats:
        return chances if self.orders is None else chances * self.orders

    def worth(self, successes: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """The sum of these successes' rewards, and of their squares."""
        if self.orders is None:
            return successes, successes
        cells = np.repeat(np.arange(successes.size), successes.astype(int).ravel())
        values = np.minimum(rng.gamma(_ORDER_SHAPE, self.orders[cells % len(self.orders)] / _ORDER_SHAPE), 1)
        sums, squares = (
            np.bincount(cells, each, successes.size).reshape(successes.shape).astype(float)
            for each in (values, values**2)
        )
        return sums, squares
