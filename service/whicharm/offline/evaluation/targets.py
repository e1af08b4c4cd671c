"""Policies to try on a log. Each gives its allocation under an epoch's offers, then sees the epoch."""

from typing import Protocol

import numpy as np

from whicharm.offline.evaluation.log import LoggedEpoch
from whicharm.policies import Evidence, Floats, Policy, allocate

REPLAYS = 8


class Target(Protocol):
    def play(self, epoch: LoggedEpoch) -> Floats:
        """(replays, offers, K), from earlier epochs alone. All zero under an offer that it cannot serve."""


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
        self._successes, self._trials = np.zeros((2, REPLAYS, variants))

    def play(self, epoch: LoggedEpoch) -> Floats:
        sets, set_of_offer = np.unique(epoch.offered, axis=0, return_inverse=True)
        allocation = np.zeros((REPLAYS, *sets.shape))
        for at, offered in enumerate(sets):
            evidence = Evidence(self._successes[:, offered], self._trials[:, offered])
            allocation[:, at, offered] = allocate(self._policy, evidence, len(epoch.variants))
        allocation = allocation[:, set_of_offer.ravel()]
        for own, successes, trials in zip(allocation, self._successes, self._trials, strict=True):
            luck = self._rng.random(len(epoch.variants))
            seen = luck * epoch.probabilities < own[epoch.offers, epoch.variants]
            successes += np.bincount(epoch.variants[seen], epoch.rewards[seen], len(trials))
            trials += np.bincount(epoch.variants[seen], minlength=len(trials))
        return allocation

    def missed_share(self, wanted: Floats) -> float:
        """Of the trials it wanted, the share that the log could not supply, for the worst-served variant."""
        return float(np.max(1 - (self._trials.mean(0) + 1) / (wanted.mean(0) + 1), initial=0))
