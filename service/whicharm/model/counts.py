"""The running counts that Redis and SQL both keep, and the allocation that follows from them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from whicharm import policies
from whicharm.model.experiment import Experiment
from whicharm.policies import Evidence, Floats


@dataclass(frozen=True)
class Counts:
    """Each is indexed by segment, then variant."""

    trials: Floats
    rewarded: Floats  # trials with a counted reward
    successes: Floats  # the sum of their rescaled rewards
    squares: Floats

    @classmethod
    def empty(cls, experiment: Experiment) -> Self:
        return cls(*np.zeros((4, 1, len(experiment.definition.variants))))


class Advice(Struct, frozen=True):
    """What an allocation needs from the history. The writer puts it in Redis."""

    beaten: list[int] = []


def evidence(experiment: Experiment, counts: Counts) -> Evidence:
    """Over all variants, with a trial that has no reward worth the missing reward."""
    trials = counts.trials.sum(0)
    successes = counts.successes.sum(0) + experiment.missing * (trials - counts.rewarded.sum(0))
    return Evidence(successes=np.minimum(successes, trials), trials=trials, priors=experiment.priors)


def restrict(whole: Evidence, offered: NDArray[np.bool_]) -> Evidence:
    priors = None if whole.priors is None else whole.priors[offered]
    return Evidence(successes=whole.successes[offered], trials=whole.trials[offered], priors=priors)


def allocation(experiment: Experiment, counts: Counts, advice: Advice, decisions: int) -> Floats:
    """Each variant's probability for the next decisions; NaN where it is not on offer."""
    definition, offered = experiment.definition, experiment.enabled
    beaten = np.zeros(len(offered), bool)
    beaten[advice.beaten] = True
    minimum = policies.minimum_shares(definition.min_share, definition.goal, beaten[offered])
    probabilities = np.full(len(offered), np.nan)
    probabilities[offered] = policies.allocate(
        definition.policy, restrict(evidence(experiment, counts), offered), decisions, minimum
    )
    return probabilities
