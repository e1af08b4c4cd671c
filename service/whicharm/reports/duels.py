"""What a report says of a duel."""

from functools import cached_property
from itertools import permutations
from typing import Annotated

import numpy as np
from msgspec import Struct

from whicharm.inference.verdict import contenders
from whicharm.learners import duel as duels
from whicharm.learners.rates.posterior import interval
from whicharm.model.validation import means
from whicharm.policies import Bools, Floats
from whicharm.reports.evidence import MetricEvidence
from whicharm.stats.beta import Beta


class Preference(Struct):
    variant: str
    rival: str
    wins: int
    losses: int
    ties: int
    rate: Annotated[float | None, means("The share of their answers that prefer `variant`; a tie is half.")]
    interval: Annotated[tuple[float, float] | None, means("At 95%, for `rate`.")]

    @property
    def is_ahead(self) -> bool:
        """True for exactly one of a pair's two orders, so that a table can show each pair once."""
        return (self.wins, self.rival) > (self.losses, self.variant)


class DuelEvidence(MetricEvidence):
    """A variant's rate is its share of wins against a rival picked at random."""

    @cached_property
    def preferences(self) -> duels.Preferences:
        return duels.Preferences.of_counts(self.totals.counts)

    @cached_property
    def posterior(self) -> Beta:
        return self.preferences.against_the_field(self.experiment.roster.enabled)

    @property
    def has_rate(self) -> Bools:
        return np.asarray((self.preferences.wins + self.preferences.wins.T).sum(-1) > 0)

    @property
    def has_rewards(self) -> bool:
        return bool(self.has_rate.any())

    def outcomes(self, segments: slice) -> Beta:
        return Beta(self.preferences.wins.sum(-1), self.preferences.wins.sum(0))

    def observed_rates(self, segments: slice) -> Floats:
        wins, losses = self.outcomes(segments)
        return np.asarray(np.divide(wins, wins + losses, out=np.full(len(wins), 0.5), where=self.has_rate))

    def probability_best(self, posterior: Beta) -> Floats:
        return self.preferences.probability_best(self.experiment.roster.enabled)[
            self.experiment.roster.enabled
        ]

    def next_allocation(self, segment: int) -> Floats:
        fields, trials = self.experiment.definition, self.totals.counts.trials.sum()
        pairs = duels.allocate(
            self.preferences, self.experiment.roster.enabled, trials, fields.policy, fields.goal
        )
        return np.asarray(pairs.sum(-1))

    @cached_property
    def leader(self) -> int:
        among = contenders(self.test, self.experiment.roster.enabled, is_lasting=True)
        return int(
            np.where(among, self.preferences.probability_best(self.experiment.roster.enabled), -1).argmax()
        )

    def chance_of_beating(self, other: int) -> float:
        return float(self.preferences.chances_ahead[self.leader, other])


def describe_preferences(evidence: DuelEvidence) -> list[Preference]:
    names, (wins, ties) = evidence.experiment.roster.names, evidence.preferences
    (low, high), outright = interval(evidence.preferences.posterior), np.rint(wins - ties / 2).astype(int)
    answers = wins + wins.T
    return [
        Preference(
            names[one],
            names[other],
            int(outright[one, other]),
            int(outright[other, one]),
            round(ties[one, other]),
            float(wins[one, other] / answers[one, other]) if answers[one, other] else None,
            (float(low[one, other]), float(high[one, other])) if answers[one, other] else None,
        )
        for one, other in permutations(range(len(names)), 2)
    ]
