"""Target policies: those whose reward is estimated from trials that another policy logged."""

import math
from typing import Protocol

import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.learners.learner import AllocationRequest
from whicharm.model.metric import Direction
from whicharm.offline.evaluation.log import FIRST_SCALES, SIGNS, LoggedEpoch
from whicharm.offline.rehearsal import Rehearsal
from whicharm.policies import Floats, Policy
from whicharm.stats.sums import Sums

REPLAYS = 8


class Target(Protocol):
    def play(self, epoch: LoggedEpoch) -> Floats:
        """Returns each offer's allocation, (replays, offers, K), then learns from the epoch's trials.

        An allocation is all zeros if the policy cannot serve that offer.
        """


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
    """A learning policy, replayed on the log several times by rejection sampling.

    It learns from a trial with chance min(1, its probability of that variant / the logged probability).
    So, on average, it sees no more trials of a variant than it would have made itself.
    """

    def __init__(
        self, policy: Policy, variants: int, rng: np.random.Generator, direction: Direction = "higher"
    ) -> None:
        self._sign = SIGNS[direction]
        self._service = Rehearsal(
            (REPLAYS, 1, variants), LearnerConfig(policy, declared=FIRST_SCALES[direction])
        )
        self._rng = rng
        self._done = 0

    def play(self, epoch: LoggedEpoch) -> Floats:
        sets, set_of_offer = np.unique(epoch.offered, axis=0, return_inverse=True)
        learner, count = self._service.learner(self._done), len(epoch.variants)
        by_set = [learner.allocate(AllocationRequest(offered, 0, count)).shares for offered in sets]
        allocations: Floats = np.nan_to_num(np.stack(by_set, 1))[:, set_of_offer.ravel()]
        luck = self._rng.random((REPLAYS, count))
        replays, seen = np.nonzero(luck * epoch.probabilities < allocations[:, epoch.offers, epoch.variants])
        shape = len(sets), REPLAYS, 1, sets.shape[1]
        cells = set_of_offer.ravel()[epoch.offers[seen]], replays, 0, epoch.variants[seen]
        rewards = self._sign * (epoch.rewards[seen] - epoch.missing)
        self._service.add_extremes(replays, rewards)
        sums = Sums.by_variant(np.ravel_multi_index(cells, shape), rewards, math.prod(shape))
        for offered, *added in zip(sets, *(each.reshape(shape) for each in sums), strict=True):
            self._service.add_trials(self._done + count / 2, offered, Sums(*added), np.zeros(REPLAYS))
        self._done += count
        return allocations

    def missed_share(self, wanted: Floats) -> float:
        """Returns the share of its wanted trials that a variant did not get, for the worst-off variant.

        `wanted`, (replays, K), is how many trials the policy would have given each variant.
        """
        seen = self._service.sums.trials.mean((0, 1))
        return float(np.max(1 - (seen + 1) / (wanted.mean(0) + 1), initial=0))
