"""An epoch: one allocation, and how long it may serve."""

from itertools import accumulate
from random import Random

import msgspec
import numpy as np

from whicharm.live import counts as redis_counts
from whicharm.model import counts
from whicharm.model.counts import Advice
from whicharm.model.events import Allocation
from whicharm.model.experiment import Experiment
from whicharm.policies import epoch_length

MAX_AGE_MS = 5000


class Epoch:
    def __init__(
        self, experiment: Experiment, fields: dict[bytes, bytes], batch: int, now_ms: int, random: Random
    ) -> None:
        trials = int(fields.get(b"trials", 0))
        self.stamp = experiment.stamp
        self.ends_at_trials = trials + epoch_length(trials)
        # Index policies share out this many decisions, so a larger batch needs another epoch.
        self.decisions = max(batch, epoch_length(trials))
        self._revision = fields.get(b"revision", b"0")
        self._born_ms = now_ms
        advice = msgspec.msgpack.decode(fields[b"advice"], type=Advice) if b"advice" in fields else Advice()
        probabilities = counts.allocation(
            experiment, redis_counts.decode(experiment, fields), advice, self.decisions
        )
        self.allocation = Allocation(random.getrandbits(63), probabilities.astype("<f8").tobytes())
        self._choices = [(int(at), float(probabilities[at])) for at in np.flatnonzero(probabilities > 0)]
        self._cumulative = list(accumulate(probability for _, probability in self._choices))

    def revision_needed(self, now_ms: int) -> bytes:
        """Once old, the epoch serves only while its evidence is unchanged."""
        return self._revision if abs(now_ms - self._born_ms) >= MAX_AGE_MS else b""

    def draw(self, decisions: int, random: Random) -> list[tuple[int, float]]:
        """Variants, each with the probability of drawing it."""
        return random.choices(self._choices, cum_weights=self._cumulative, k=decisions)
