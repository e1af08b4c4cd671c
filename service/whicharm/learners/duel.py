"""The learner of a duel: picks the pairs to show, estimates preferences, and feeds the sequential test.

Arrays of pairs are (..., K, K), by the variant shown first and then the one shown second.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import betainc

from whicharm.learners.config import LearnerConfig
from whicharm.learners.floors import required_floors
from whicharm.learners.learner import AllocationRequest, Estimate, Learner
from whicharm.model.metric import TIE
from whicharm.policies import Bools, Floats, Proposal
from whicharm.stats.beta import Beta
from whicharm.stats.frame import Frame
from whicharm.stats.scale import Scale
from whicharm.stats.sums import Counts, Sums

# An answer's excess is measured from a tie, and either side can always win.
_SCALE = Scale(-TIE, TIE)
# A variant is clearly behind a rival if it has no more than this chance of being ahead.
_CLEARLY_BEHIND = 0.05


class Preferences(NamedTuple):
    """Wins and ties of i against j, at [i, j], whichever was shown first. A tie is also half a win each."""

    wins: Floats
    ties: Floats

    @classmethod
    def of(cls, answers: Sums) -> Self:
        """Adds up both orders of each pair. In `answers`, the first variant earns ½, −½, or 0 for a tie."""
        ties = answers.trials - 4 * answers.squares
        firsts = answers.total + TIE * answers.trials
        return cls(np.maximum(firsts + (answers.trials - firsts).mT, 0), ties + ties.mT)

    @property
    def posterior(self) -> Beta:
        """The posterior of the share of answers that prefer i to j."""
        return Beta(1 + self.wins, 1 + self.wins.mT)

    @property
    def chances_ahead(self) -> Floats:
        """The chance that more people prefer i to j than j to i."""
        return np.asarray(betainc(1 + self.wins.mT, 1 + self.wins, 0.5))

    def probability_best(self, offered: Bools) -> Floats:
        """Returns each offered variant's product of chances of beating each rival, scaled to sum to 1."""
        # As logarithms, since in a ring of preferences every product can be tiny.
        logs = (np.log(np.maximum(self.chances_ahead, 1e-300)) * _rivals(offered)).sum(-1)
        logs = np.where(offered, logs, -np.inf)
        chances: Floats = np.exp(logs - logs.max(-1, keepdims=True))
        chances /= chances.sum(-1, keepdims=True)
        return chances

    def against_the_field(self, enabled: Bools) -> Beta:
        """Returns the posterior of each variant's share of wins against an enabled rival picked at random."""
        is_rival = _rivals(enabled)
        weights, rates = is_rival / np.maximum(is_rival.sum(-1, keepdims=True), 1), self.posterior.rates
        mean = np.where(is_rival.any(-1), (weights * rates).sum(-1), 0.5)
        variance = (weights**2 * rates * (1 - rates) / self.posterior.trials).sum(-1)
        return Beta(mean, 1 - mean).times(mean * (1 - mean) / np.where(variance > 0, variance, 0.125))


@dataclass(frozen=True)
class _PairwiseEstimate(Estimate):
    """Ranks variants head to head, not by rate. A rate here is the mean share of wins over rivals."""

    preferences: Preferences

    @property
    def probability_best(self) -> Floats:
        ahead = np.where(_rivals(self.enabled), self.preferences.chances_ahead, 1)[self.enabled]
        if (ahead.min(-1) <= _CLEARLY_BEHIND).all():
            # In a ring none is best, so the chances are not scaled to sum to 1.
            return np.asarray(ahead.prod(-1))
        return self.preferences.probability_best(self.enabled)[self.enabled]

    def chance_above(self, one: int, other: int) -> float:
        return float(self.preferences.chances_ahead[one, other])

    def leader(self, among: Bools) -> int:
        return int(np.where(among, self.preferences.probability_best(self.enabled), -1).argmax())


class DuelLearner(Learner):
    """Learns from the running counts alone. Its arms are ordered pairs; the pair (i, i) shows i alone."""

    earns_nothing_because = no_regret_because = "A duel has preferences, and earns no reward."

    @cached_property
    def preferences(self) -> Preferences:
        counts = Counts(*(array[..., self.config.rival_strata, :].mT for array in self.knowledge.counts))
        return Preferences.of(Sums(counts.rewarded, counts.total, counts.squares))

    def estimate(self, enabled: Bools, segment: int | None = None) -> Estimate:
        preferences = self.preferences
        has_rate = (preferences.wins + preferences.wins.T).sum(-1) > 0
        posterior = preferences.against_the_field(enabled)
        return _PairwiseEstimate(posterior, _SCALE, has_rate, enabled, np.full(1, np.nan), preferences)

    @classmethod
    def feed(cls, config: LearnerConfig, frame: Frame) -> Frame:
        """Makes each duel a trial of the variant shown first, drawn at even odds against its rival.

        The order is random, so any bias to the first position cancels.
        """
        slots, rows = np.arange(len(config.rival_strata)), np.arange(len(frame.strata))
        is_shown = (slots == frame.variants[:, None]) | (frame.strata[:, None] == config.rival_strata)
        allocations = np.where(is_shown, 0.5, np.nan)
        return frame._replace(strata=0 * rows, allocation_rows=rows, allocations=allocations)

    def arm_strata(self, segment: int) -> Sequence[int]:
        return self.config.rival_strata

    def outcomes(self, strata: slice, unrewarded: Floats) -> Beta:
        return Beta(self.preferences.wins.sum(-1), self.preferences.wins.sum(0))

    def observed_rates(self, strata: slice) -> Floats:
        wins, losses = self.preferences.wins.sum(-1), self.preferences.wins.sum(0)
        rates = TIE * (wins - losses) / np.maximum(wins + losses, 1)
        return np.where(self.knowledge.counts.trials.any(0), rates, np.nan)

    def _propose(self, request: AllocationRequest) -> Proposal:
        """Double Thompson sampling: each of the two variants is drawn by its chance of being best.

        Both orders are equally likely, as people favour the first. A shrinking share of the duels goes evenly
        to all pairs. Under a policy that does not learn, all duels do.
        """
        offered, trials = request.offered, self.knowledge.counts.trials.sum((-2, -1))[..., None]
        pairs = _pairs(offered)
        exploring = np.minimum(1, (offered.sum() / np.maximum(trials, 1)) ** 0.5)
        exploring = np.where(self.config.policy.kind.learns, exploring, 1) * pairs.any()
        best = self.preferences.probability_best(offered)
        both = (best[..., None] * best[..., None, :]).reshape(*best.shape[:-1], -1)
        return Proposal((1 - exploring) * both, exploring * pairs / max(pairs.sum(), 1))

    def _required_floors(self, offered: Bools) -> Floats:
        # A beaten variant still tells the others apart, so no pair counts as beaten.
        return required_floors(self.config, _pairs(offered), beaten=False)


def _rivals(offered: Bools) -> Bools:
    """Returns a (K, K) mask, true at [i, j] if j is on offer and is not i."""
    return np.asarray(offered & ~np.eye(len(offered), dtype=bool))


def _pairs(offered: Bools) -> Bools:
    """Returns a flat mask of length K², true at i·K + j if i and j differ and are both on offer."""
    return np.asarray(offered[:, None] & _rivals(offered)).ravel()
