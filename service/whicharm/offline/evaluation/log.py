"""A log of trials, as arrays: the input of the off-policy estimates."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from whicharm.policies import Bools, Floats, epoch_length

# Epochs stop growing here, which bounds the working memory.
_EPOCH_ROWS = 200_000


@dataclass(frozen=True)
class LoggedEpoch:
    """Consecutive logged trials over which a policy would keep its allocations. Rewards are rescaled."""

    variants: NDArray[np.intc]
    rewards: Floats  # rescaled
    probabilities: Floats
    offers: NDArray[np.intp]  # each trial's row in the two tables below
    offered: Bools
    starved: Bools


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

    def __len__(self) -> int:
        return len(self.variants)

    def rescaled(self, rows: slice) -> Floats:
        low, high = self.reward_range
        return (self.rewards[rows] - low) / (high - low)

    def epochs(self) -> Iterator[LoggedEpoch]:
        done = 0
        while done < len(self):
            rows = slice(done, done + min(epoch_length(done), _EPOCH_ROWS))
            used, offers = np.unique(self.offers[rows], return_inverse=True)
            trials = self.variants[rows], self.rescaled(rows), self.probabilities[rows]
            yield LoggedEpoch(*trials, offers, self.offered[used], self.starved[used])
            done = rows.stop
