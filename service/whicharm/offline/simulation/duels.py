"""The world of duels: each pair of variants has a known chance that one is preferred to the other."""

from collections.abc import Iterator

import numpy as np

from whicharm.inference.contrast import DUEL_RHO
from whicharm.learners.config import LearnerConfig
from whicharm.learners.duel import DuelLearner
from whicharm.learners.learner import Allocation, AllocationRequest, Knowledge, Learner
from whicharm.model.metric import TIE
from whicharm.offline.simulation.scenario import Scenario
from whicharm.offline.simulation.world import Served, World
from whicharm.policies import Bools, Floats
from whicharm.stats.frame import Block
from whicharm.stats.sums import Counts, Sums


class DuelWorld(World):
    """Duels that are answered with no delay. Regret is NaN if every variant loses to some other.

    `preferences[i, j]` is the chance that i is preferred to j. It rises by `first_bias` if i comes first.
    """

    ends = (-TIE, TIE)
    rho = DUEL_RHO
    has_gain = False  # preferences earn nothing

    def __init__(
        self,
        preferences: Floats,
        decisions: int,
        config: LearnerConfig,
        runs: int,
        rng: np.random.Generator,
        first_bias: float = 0.0,
    ) -> None:
        count = len(preferences)
        config = config._replace(rival_strata=range(count))
        super().__init__(Scenario(np.empty(0), decisions), config, runs, count, rng)
        self._first_wins = np.clip(preferences + first_bias, 0, 1)
        self._is_pair = ~np.eye(count, dtype=bool)
        self._counts = Counts(*np.zeros((len(Counts._fields), runs, count, count)))
        self.true_winner = np.asarray(((preferences > 0.5) | ~self._is_pair).all(-1))
        unbeaten = (preferences >= 0.5).all(-1)
        # A variant's regret is the chance that the best variant is preferred to it, less one half.
        self._gaps = preferences[unbeaten.argmax()] - 0.5 if unbeaten.any() else np.full(count, np.nan)

    def learner(self, now: int, beaten: Bools) -> Learner:
        return DuelLearner(self.config, Knowledge(self._counts))

    def request(self, start: int, end: int) -> AllocationRequest:
        return AllocationRequest(self.enabled(start))

    def serve(self, start: int, end: int, allocation: Allocation) -> Served:
        shares = allocation.arms.reshape(self.runs, -1)
        shown = self.rng.multinomial(end - start, shares / shares.sum(-1, keepdims=True))
        shown = shown.reshape(allocation.arms.shape)
        won = self.rng.binomial(shown * self._is_pair, self._first_wins).astype(float)
        answered = shown * self._is_pair.astype(float)
        answers = Sums(answered, won - TIE * answered, TIE**2 * answered)
        for counts, added in zip(self._counts, (shown.astype(float), *answers), strict=False):
            counts += added.mT
        self.regret += (shown * (self._gaps[:, None] + self._gaps) / 2).sum((1, 2))
        self.even_split_regret += (end - start) * self._gaps.mean()
        return Served([], [_blocks(answers)])


def _blocks(answers: Sums) -> Iterator[Block]:
    """Yields each pair's answers, (runs, K, K), as `DuelLearner.feed` gives them to the sequential test."""
    runs, count, _ = answers.trials.shape
    answered = answers.trials.any(0)
    for pair in np.argwhere(np.triu(answered | answered.T, 1)):
        allocation, sums = np.full((runs, count), np.nan), np.zeros((len(answers), runs, count))
        allocation[:, pair] = 0.5
        for own, of_pairs in zip(sums, answers, strict=True):
            own[:, pair] = of_pairs[:, pair, pair[::-1]]
        yield Block(allocation, Sums(*sums))
