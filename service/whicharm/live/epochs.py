"""An epoch caches the allocations computed from one reading of the evidence, until that is out of date."""

from array import array
from bisect import bisect
from itertools import accumulate
from random import Random

import msgspec
import numpy as np

from whicharm.live import keys
from whicharm.model.experiment import Experiment
from whicharm.model.requests import Offer
from whicharm.model.trial import encode_allocation
from whicharm.policies import Floats, epoch_length
from whicharm.stats.evidence import Allocator
from whicharm.stats.snapshot import EvidenceSnapshot, Reading, Settings, Timeline

MAX_AGE_MS = 5000
# Callers can send any number of different `eligible` lists.
_OFFERS_KEPT = 256
_decode_snapshot = msgspec.msgpack.Decoder(EvidenceSnapshot).decode


class Sampler:
    """One allocation, ready to draw from."""

    def __init__(self, probabilities: Floats, random: Random) -> None:
        self.id = random.getrandbits(63)
        self.probabilities = encode_allocation(probabilities)
        possible = np.flatnonzero(probabilities > 0)
        # Arrays take a sixth of the memory of lists.
        self._variants = array("H", possible.tolist())
        self._shares = array("d", probabilities[possible].tolist())
        self._cumulative = array("d", accumulate(self._shares))

    def draw(self, random: Random) -> tuple[int, float]:
        """Returns a random variant and the probability of drawing it."""
        # The last bound is left out, so that rounding cannot run past the end.
        place = bisect(self._cumulative, random.random() * self._cumulative[-1], 0, len(self._variants) - 1)
        return self._variants[place], self._shares[place]


class Epoch:
    def __init__(
        self,
        experiment: Experiment,
        fields: dict[bytes, bytes],
        batch: int,
        now_ms: int,
        last: "Epoch | None",
    ) -> None:
        trials = int(fields.get(b"trials", 0))
        self.experiment = experiment
        self.ends_at_trials = trials + epoch_length(trials)
        # Index policies share out this many decisions, so a larger batch needs another epoch.
        self.decisions = max(batch, epoch_length(trials))
        self._evidence = b"%d %b" % (trials, fields.get(b"revision", b"0"))
        self._born_ms = now_ms
        packed = fields.get(b"advice")
        snapshot = EvidenceSnapshot() if packed is None else _decode_snapshot(packed)
        earlier = last._readings if last and last.experiment.stamp == experiment.stamp else []
        now = Reading(now_ms, keys.decode_counts(experiment, fields).sums(experiment.metric.missing))
        timeline = Timeline(snapshot, Settings.of(experiment), [*earlier, now])
        self._readings: list[Reading] = timeline.readings
        self._allocator = Allocator(timeline)
        self._samplers: dict[Offer, Sampler] = {}

    def evidence_needed(self, now_ms: int) -> bytes:
        """Returns the evidence version that Redis must still have, or empty while the epoch is young."""
        return self._evidence if abs(now_ms - self._born_ms) >= MAX_AGE_MS else b""

    def sampler(self, offer: Offer, random: Random) -> Sampler:
        if sampler := self._samplers.get(offer):
            return sampler
        offered = self.experiment.enabled
        if offer.eligible is not None:
            offered = np.zeros_like(offered)
            offered[list(offer.eligible)] = True
        if len(self._samplers) >= _OFFERS_KEPT:
            self._samplers.clear()
        probabilities = self._allocator.allocate(offer.segment, offered, self.decisions)
        sampler = self._samplers[offer] = Sampler(probabilities, random)
        return sampler
