"""A log of trials, as arrays: the input of the off-policy estimates."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from whicharm.model.metric import Direction
from whicharm.policies import Bools, Floats, epoch_length
from whicharm.stats.scale import Scale
from whicharm.stats.sums import Extremes

# Epochs stop growing here, which bounds the working memory.
_EPOCH_ROWS = 200_000
SIGNS: dict[Direction, int] = {"higher": 1, "lower": -1}
# What a replayed learner takes the range of the excess to be, until two rewards differ.
FIRST_SCALES: dict[Direction, Scale] = {"higher": Scale(0.0, 1.0), "lower": Scale(-1.0, 0.0)}


@dataclass(frozen=True)
class LoggedEpoch:
    """Consecutive logged trials over which a policy would keep its allocations. Rewards are rescaled."""

    variants: NDArray[np.intc]
    rewards: Floats  # rescaled
    probabilities: Floats
    offers: NDArray[np.intp]  # each trial's row in the two tables below
    offered: Bools
    starved: Bools
    missing: float  # the missing reward, rescaled


@dataclass(frozen=True)
class Log:
    """Logged trials in order of time. Each has an offer: the variants that were available to it."""

    names: list[str]
    variants: NDArray[np.intc]
    rewards: Floats  # in the user's units
    probabilities: Floats
    offers: NDArray[np.intc]  # each trial's row in the two tables below
    offered: Bools  # (offers, K)
    starved: Bools  # (offers, K): on offer, but with probability 0
    reward_range: tuple[float, float]
    missing_reward: float = 0.0

    def __len__(self) -> int:
        return len(self.variants)

    @cached_property
    def scale(self) -> Scale:
        """From the least reward to the greatest, in the user's units, whichever is better."""
        return Scale.seen(Extremes(self.rewards.min(), self.rewards.max()), Scale(*self.reward_range))

    @property
    def missing(self) -> float:
        """The missing reward, rescaled."""
        return float(self.scale.rescale(self.missing_reward))

    def rescaled(self, rows: slice) -> Floats:
        return self.scale.rescale(self.rewards[rows])

    def epochs(self) -> Iterator[LoggedEpoch]:
        done = 0
        while done < len(self):
            rows = slice(done, done + min(epoch_length(done), _EPOCH_ROWS))
            used, offers = np.unique(self.offers[rows], return_inverse=True)
            trials = self.variants[rows], self.rescaled(rows), self.probabilities[rows]
            yield LoggedEpoch(*trials, offers, self.offered[used], self.starved[used], self.missing)
            done = rows.stop
