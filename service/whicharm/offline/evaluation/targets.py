"""Policies to try on a log. Each gives its allocation under an epoch's offers, then sees the epoch."""

from typing import Protocol

import numpy as np

from whicharm.offline.evaluation.log import LoggedEpoch
from whicharm.policies import Floats, Policy
from whicharm.stats.evidence import Allocator
from whicharm.stats.sums import Sums

REPLAYS = 8


class Target(Protocol):
    def play(self, epoch: LoggedEpoch) -> Floats:
        """Returns allocations, (replays, offers, K), from earlier epochs. Zeros where it cannot serve."""


class Uniform:
    def play(self, epoch: LoggedEpoch) -> Floats:
        allocation: Floats = epoch.offered / epoch.offered.sum(-1, keepdims=True)
        return allocation[None]


class Always:
    def __init__(self, variant: int) -> None:
        self._variant = variant

    def play(self, epoch: LoggedEpoch) -> Floats:
        allocation = np.zeros((1, *epoch.offered.shape))
        allocation[0, :, self._variant] = epoch.offered[:, self._variant]
        return allocation


class Replay:
    """A learning policy, which sees a trial with chance min(1, its own probability / the logged one).

    So it never learns from more trials of a variant than it would have made itself.
    """

    def __init__(self, policy: Policy, variants: int, rng: np.random.Generator) -> None:
        self._policy, self._rng = policy, rng
        self._sums = Sums(*np.zeros((len(Sums._fields), REPLAYS, 1, variants)))  # one segment

    def play(self, epoch: LoggedEpoch) -> Floats:
        sets, set_of_offer = np.unique(epoch.offered, axis=0, return_inverse=True)
        allocator = Allocator(self._policy, self._sums)
        by_set = [allocator.allocate(0, offered, len(epoch.variants)) for offered in sets]
        allocations: Floats = np.nan_to_num(np.stack(by_set, 1))[:, set_of_offer.ravel()]
        for replay, allocation in enumerate(allocations):
            luck = self._rng.random(len(epoch.variants))
            seen = luck * epoch.probabilities < allocation[epoch.offers, epoch.variants]
            added = Sums.by_variant(epoch.variants[seen], epoch.rewards[seen], sets.shape[1])
            for sums, amounts in zip(self._sums, added, strict=True):
                sums[replay] += amounts
        return allocations

    def missed_share(self, wanted: Floats) -> float:
        """Returns the share of its wanted trials that the log lacked, for the worst-served variant."""
        return float(np.max(1 - (self._sums.trials.mean((0, 1)) + 1) / (wanted.mean(0) + 1), initial=0))
