"""What a report says of a duel."""

from itertools import permutations
from typing import Annotated

import numpy as np
from msgspec import Struct

from whicharm.learners.duel import Preferences
from whicharm.model.experiment import Stratum
from whicharm.model.validation import means
from whicharm.policies import Bools
from whicharm.reports.metric_results import MetricResults


class Preference(Struct):
    variant: str
    rival: str
    wins: int
    losses: int
    ties: int
    rate: Annotated[float | None, means("The share of their answers that prefer `variant`; a tie is half.")]
    interval: Annotated[tuple[float, float] | None, means("At 95%, for `rate`.")]

    @property
    def answers(self) -> int:
        return self.wins + self.ties + self.losses

    @property
    def record(self) -> str:
        return f"{self.wins:,}–{self.ties:,}–{self.losses:,}"

    @property
    def is_ahead(self) -> bool:
        """Whether `variant` has more wins than `rival`. Names break ties, so one row of a pair is ahead."""
        return (self.wins, self.rival) > (self.losses, self.variant)


def ring(beats: Bools, enabled: Bools) -> list[int]:
    """Returns the slots of a shortest ring, in which each beats the next and the last beats the first.

    It is empty unless every enabled variant is beaten by another. `beats[i, j]` means that i has beaten j.
    """
    among = beats & enabled & enabled[:, None]
    if not enabled.any() or not among[:, enabled].any(0).all():
        return []
    # Rings are rare, and this import would add a tenth to every process's start.
    from scipy.sparse.csgraph import shortest_path

    steps, previous = shortest_path(among, unweighted=True, return_predecessors=True)
    first, last = divmod(int(np.where(among.T, steps, np.inf).argmin()), len(enabled))
    slots = [last]
    while slots[0] != first:
        slots.insert(0, int(previous[first, slots[0]]))
    return slots


def count_shown_alone(main: MetricResults) -> int:
    """Returns how many of a duel's trials showed one variant, with no rival."""
    experiment, trials = main.experiment, main.totals.counts.trials
    own_strata = [experiment.strata.index(Stratum(rival=variant)) for variant in main.roster.ids]
    return int(trials[own_strata, range(len(own_strata))].sum())


def describe_preferences(names: list[str], preferences: Preferences) -> list[Preference]:
    wins, ties = preferences
    low, high = preferences.posterior.interval
    outright = np.rint(wins - ties / 2).astype(int)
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
