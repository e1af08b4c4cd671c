"""An epoch: the allocations of one moment's evidence, and how long they may serve."""

from array import array
from bisect import bisect
from itertools import accumulate
from random import Random

import msgspec
import numpy as np

from whicharm.live import counts
from whicharm.model import allocations
from whicharm.model.advice import Advice
from whicharm.model.allocator import Allocator
from whicharm.model.experiment import Experiment
from whicharm.model.visits import Offer
from whicharm.policies import Floats, epoch_length

MAX_AGE_MS = 5000
# Callers can send any number of different `eligible` lists.
_OFFERS_KEPT = 256


class Wheel:
    """One allocation, ready to draw from."""

    def __init__(self, probabilities: Floats, random: Random) -> None:
        self.id = random.getrandbits(63)
        self.probabilities = allocations.encode(probabilities)
        possible = np.flatnonzero(probabilities > 0)
        # Arrays take a sixth of the memory of lists.
        self._variants = array("H", possible.tolist())
        self._shares = array("d", probabilities[possible].tolist())
        self._cumulative = array("d", accumulate(self._shares))

    def draw(self, random: Random) -> tuple[int, float]:
        """A variant, and the probability of drawing it."""
        # The last bound is left out, so that rounding cannot run past the end.
        place = bisect(self._cumulative, random.random() * self._cumulative[-1], 0, len(self._variants) - 1)
        return self._variants[place], self._shares[place]


class Epoch:
    def __init__(self, experiment: Experiment, fields: dict[bytes, bytes], batch: int, now_ms: int) -> None:
        trials = int(fields.get(b"trials", 0))
        self.experiment = experiment
        self.ends_at_trials = trials + epoch_length(trials)
        # Index policies share out this many decisions, so a larger batch needs another epoch.
        self.decisions = max(batch, epoch_length(trials))
        self._evidence = b"%d %b" % (trials, fields.get(b"revision", b"0"))
        self._born_ms = now_ms
        advice = msgspec.msgpack.decode(fields[b"advice"], type=Advice) if b"advice" in fields else Advice()
        self._allocator = Allocator(experiment, counts.decode(experiment, fields), advice, now_ms)
        self._wheels: dict[Offer, Wheel] = {}

    def evidence_needed(self, now_ms: int) -> bytes:
        """Once old, the epoch serves only while its evidence is unchanged."""
        return self._evidence if abs(now_ms - self._born_ms) >= MAX_AGE_MS else b""

    def wheel(self, offer: Offer, random: Random) -> Wheel:
        if wheel := self._wheels.get(offer):
            return wheel
        offered = self.experiment.enabled
        if offer.eligible is not None:
            offered = np.zeros_like(offered)
            offered[list(offer.eligible)] = True
        if len(self._wheels) >= _OFFERS_KEPT:
            self._wheels.clear()
        wheel = self._wheels[offer] = Wheel(
            self._allocator.allocate(offer.segment, offered, self.decisions), random
        )
        return wheel
