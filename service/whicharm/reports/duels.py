"""What a report says of a duel."""

from itertools import permutations
from typing import Annotated

import numpy as np
from msgspec import Struct

from whicharm.learners.duel import Preferences
from whicharm.model.validation import means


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
        """Whether `variant` has more wins than `rival`. Names break ties, so one row of a pair is ahead."""
        return (self.wins, self.rival) > (self.losses, self.variant)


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
