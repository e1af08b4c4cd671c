"""An experiment's evidence at one moment, and the allocations that follow from it."""

import numpy as np
from numpy.typing import NDArray

from whicharm import policies
from whicharm.analysis import learning
from whicharm.model.advice import Advice
from whicharm.model.counts import Counts
from whicharm.model.experiment import Experiment
from whicharm.policies import Floats


class Allocator:
    def __init__(self, experiment: Experiment, counts: Counts, advice: Advice, now_ms: int) -> None:
        self._definition = definition = experiment.definition
        self._beaten = np.zeros(len(definition.variants), bool)
        self._beaten[advice.beaten] = True
        self.sums = advice.sums(experiment, counts, now_ms)
        self.shifts = advice.sure_shifts(experiment)
        self.evidence = learning.evidence(
            definition.policy, self.sums, experiment.missing, experiment.priors, self.shifts
        )

    def allocate(self, segment: int, offered: NDArray[np.bool_], decisions: int) -> Floats:
        """Each variant's probability for the next decisions; NaN where it is not on offer."""
        definition, probabilities = self._definition, np.full(len(offered), np.nan)
        minimum = policies.minimum_shares(definition.min_share, definition.goal, self._beaten[offered])
        evidence = learning.restrict(self.evidence, segment, offered)
        probabilities[offered] = policies.allocate(definition.policy, evidence, decisions, minimum)
        return probabilities
