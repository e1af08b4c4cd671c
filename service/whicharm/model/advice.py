"""What an allocation needs from the history, and how a worker brings that up to the moment."""

import numpy as np
from msgspec import Struct

from whicharm.analysis import delay
from whicharm.analysis.arrays import Packed
from whicharm.analysis.cohorts import TRIALS, fade
from whicharm.model.counts import Counts
from whicharm.model.experiment import Experiment
from whicharm.policies import Floats


class Weights(Struct, frozen=True):
    as_of_ms: int
    covered: Packed  # the sums before weighing, which tell what Redis has counted since
    sums: Packed
    undue: Packed
    arrivals: Packed


class Advice(Struct, frozen=True):
    """The writer puts it in Redis."""

    beaten: list[int] = []
    weights: Weights | None = None
    shifts: Packed | None = None

    def sure_shifts(self, experiment: Experiment) -> Floats | None:
        return None if self.shifts is None else self.shifts.unpack(*experiment.shape)

    def sums(self, experiment: Experiment, counts: Counts, now_ms: int) -> Floats:
        """Each trial counts by the share of its rewards now due, and all evidence fades with its age."""
        live, weights, shape = counts.sums(experiment.missing), self.weights, experiment.shape
        if weights is None:
            return live
        since_ms = max(now_ms - weights.as_of_ms, 0)
        # What Redis has counted since is taken to be half that old.
        ages_ms = np.array([since_ms, since_ms / 2])
        due = np.minimum(
            delay.passed(np.minimum(ages_ms, experiment.window_ms)) @ weights.arrivals.unpack(), 1
        )
        older, newer = weights.sums.unpack(*shape), live - weights.covered.unpack(*shape)
        older[TRIALS] += due[0] * weights.undue.unpack(*shape)
        newer[TRIALS] *= due[1]
        faded = fade(ages_ms, experiment.half_life_ms)
        sums: Floats = faded[0] * older + faded[1] * newer
        return sums
