"""Duels: which pairs to show, what their answers say, and how the sequential test takes them.

Arrays of pairs are (..., K, K), by the variant shown first and then the one shown second.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy.special import betainc

from whicharm.model.metric import TIE
from whicharm.policies import Bools, Floats, Goal, Policy
from whicharm.policies.policy import DECIDE_SHARE
from whicharm.stats.beta import Beta
from whicharm.stats.sums import Block, Counts, Sums


class Preferences(NamedTuple):
    """Answers over both orders. Cell i, j is for i against j, and a tie is half a win for each."""

    wins: Floats
    ties: Floats

    @classmethod
    def of_answers(cls, answers: Sums) -> Self:
        """The sums are of the first variant's reward: 1, 0, or a half for a tie."""
        ties = 4 * (answers.total - answers.squares)
        return cls(np.maximum(answers.total + (answers.trials - answers.total).mT, 0), ties + ties.mT)

    @classmethod
    def of_counts(cls, counts: Counts) -> Self:
        """A duel's counts have the rival's position, from 1, in the segment's place."""
        return cls.of_answers(Sums(*(each[1:].T for each in counts[1:])))

    @property
    def posterior(self) -> Beta:
        """Of the share of answers that prefer i to j."""
        return Beta(1 + self.wins, 1 + self.wins.mT)

    @property
    def chances_ahead(self) -> Floats:
        """The chance that more people prefer i to j than j to i."""
        return np.asarray(betainc(1 + self.wins.mT, 1 + self.wins, 0.5))

    def probability_best(self, offered: Bools) -> Floats:
        """Returns each offered variant's chance of beating every other, scaled to sum to 1."""
        is_rival = offered[..., None, :] & ~np.eye(offered.shape[-1], dtype=bool)
        # As logarithms, since in a ring of preferences every product can be tiny.
        logs = np.where(offered, (np.log(np.maximum(self.chances_ahead, 1e-300)) * is_rival).sum(-1), -np.inf)
        chances: Floats = np.exp(logs - logs.max(-1, keepdims=True))
        chances /= chances.sum(-1, keepdims=True)
        return chances

    def against_the_field(self, enabled: Bools) -> Beta:
        """Returns the posterior of each variant's share of wins against an enabled rival picked at random."""
        is_rival = enabled & ~np.eye(len(enabled), dtype=bool)
        weights, rates = is_rival / np.maximum(is_rival.sum(-1, keepdims=True), 1), self.posterior.rates
        mean = np.where(is_rival.any(-1), (weights * rates).sum(-1), 0.5)
        variance = (weights**2 * rates * (1 - rates) / self.posterior.trials).sum(-1)
        return Beta(mean, 1 - mean).times(mean * (1 - mean) / np.where(variance > 0, variance, 0.125))


def allocate(preferences: Preferences, offered: Bools, trials: float, policy: Policy, goal: Goal) -> Floats:
    """Returns each ordered pair's probability. Both orders are equally likely, as people favour the first.

    Two variants are drawn by their chance of being best, and one that is drawn twice is shown alone. A
    shrinking share of the duels goes evenly to all pairs.
    """
    count, best = int(offered.sum()), preferences.probability_best(offered)
    exploring = min(1, max((count / max(trials, 1)) ** 0.5, DECIDE_SHARE * (goal == "decide")))
    exploring = 0 if count == 1 else exploring if policy.kind.learns else 1
    pairs = np.outer(offered, offered) & ~np.eye(len(offered), dtype=bool)
    allocation: Floats = (1 - exploring) * best[..., None] * best[..., None, :]
    return allocation + exploring * pairs / max(pairs.sum(), 1)


def blocks(answers: Sums, unanswered: Floats) -> Iterator[Block]:
    """Yields duels as the sequential test takes trials. `unanswered` (..., K) includes those shown alone.

    Given its pair, a duel's order is a coin toss. So it is a trial of the first variant, with the two at
    even odds, and any bias to the first position cancels.
    """
    count = unanswered.shape[-1]
    answered = answers.trials.reshape(-1, count, count).any(0)
    for one, other in np.argwhere(np.triu(answered | answered.T, 1)):
        allocation, sums = np.full(unanswered.shape, np.nan), np.zeros((len(answers), *unanswered.shape))
        allocation[..., [one, other]] = 0.5
        for own, of_pairs in zip(sums, answers, strict=True):
            own[..., [one, other]] = of_pairs[..., [one, other], [other, one]]
        yield Block(allocation, Sums(*sums))
    for variant in np.flatnonzero(unanswered.reshape(-1, count).any(0)):
        is_own = np.arange(count) == variant
        trials = unanswered * is_own
        yield Block(
            np.broadcast_to(np.where(is_own, 1, np.nan), trials.shape),
            Sums(trials, TIE * trials, TIE**2 * trials),
        )
