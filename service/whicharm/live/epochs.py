"""An epoch: the allocations that a worker computes from one reading of the counts, and reuses for a while."""

from array import array
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from random import Random

import msgspec
import numpy as np

from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.fitted_model import FittedModel
from whicharm.learners.learner import Allocation, AllocationRequest, Knowledge
from whicharm.learners.registry import LEARNERS
from whicharm.learners.snapshot import Reading, Snapshot
from whicharm.live import keys
from whicharm.model.experiment import Experiment
from whicharm.model.requests import Offer, Value
from whicharm.model.roster import Roster
from whicharm.model.trial import encode_allocation
from whicharm.policies import Floats, epoch_length

MAX_AGE_MS = 5000
# Callers can send any number of different `eligible` lists.
_OFFERS_KEPT = 256
_decode_snapshot = msgspec.msgpack.Decoder(Snapshot).decode
_decode_model = msgspec.msgpack.Decoder(FittedModel).decode

Pick = tuple[int, int, float]  # a variant's id, the stratum, and the probability


class Sampler:
    """One allocation, ready to draw from. `strata[i]` is the stratum of column i of `allocation.arms`."""

    def __init__(self, allocation: Allocation, strata: Sequence[int], roster: Roster, random: Random) -> None:
        self.id = random.getrandbits(63)
        self.offered = ~np.isnan(allocation.shares)
        self.probabilities = encode_allocation(allocation.shares, roster)
        slots, arms = np.nonzero(allocation.arms > 0)
        # Arrays take a sixth of the memory of lists.
        self._variants = array("H", roster.id_array[slots].tolist())
        self._strata = array("B", np.take(strata, arms).tolist())
        self._shares = array("d", allocation.arms[slots, arms].tolist())
        self._cumulative = array("d", accumulate(self._shares))

    def draw(self, random: Random) -> Pick:
        # The last bound is left out, so that rounding cannot run past the end.
        place = bisect(self._cumulative, random.random() * self._cumulative[-1], 0, len(self._variants) - 1)
        return self._variants[place], self._strata[place], self._shares[place]


class Epoch:
    def __init__(
        self,
        experiment: Experiment,
        fields: dict[bytes, bytes],
        batch: int,
        now_ms: int,
        last: "Epoch | None",
    ) -> None:
        """`fields` is the Redis hash `counts`, `batch` the number of visits, `last` the prior epoch."""
        counts = keys.decode_counts(experiment, fields)
        # The field `trials` includes those of retired variants, which must not make epochs ever longer.
        length = epoch_length(counts.trials.sum())
        self.experiment = experiment
        self._ends_at_trials = int(fields.get(b"trials", 0)) + length
        # Index policies share out this many decisions, so a larger batch needs another epoch.
        self.decisions = max(batch, length)
        self._revision = fields.get(b"revision", b"0")
        self._born_ms = now_ms
        self._samplers: dict[Offer, Sampler] = {}

        snapshot = _decode_snapshot(fields[b"advice"]) if b"advice" in fields else Snapshot()
        if snapshot.retired != len(experiment.retired_names):
            snapshot = Snapshot()  # its slots are those of a definition that is not yet published
        model = _decode_model(fields[b"model"]).model_for(experiment) if fields.get(b"model") else None
        earlier = last._readings if last and last.experiment.stamp == experiment.stamp else []
        config = LearnerConfig.of(experiment, experiment.metric)
        readings = [*earlier, Reading(now_ms, config.sums(counts))]
        beaten = np.zeros(len(experiment.roster), bool)
        beaten[snapshot.beaten] = True
        extremes = keys.decode_extremes(experiment, fields)
        knowledge = Knowledge(counts, snapshot, readings, beaten, model, extremes=extremes)
        self._learner = LEARNERS[experiment.definition.learner](config, knowledge)
        self._readings: list[Reading] = self._learner.timeline.readings

    def limits(self, now_ms: int) -> tuple[int, bytes]:
        """Returns the trial count at which the epoch ends, and the revision that Redis's counts must have.

        Until the epoch is `MAX_AGE_MS` old, any revision will do (b""). After that a new revision ends it.
        """
        is_young = abs(now_ms - self._born_ms) < MAX_AGE_MS
        return self._ends_at_trials, b"" if is_young else self._revision

    def sampler(self, offer: Offer, random: Random) -> Sampler:
        if sampler := self._samplers.get(offer):
            return sampler
        if len(self._samplers) >= _OFFERS_KEPT:
            self._samplers.clear()
        roster = self.experiment.roster
        offered = roster.enabled
        if offer.eligible is not None:
            offered = np.zeros_like(offered)
            offered[[roster.slot_of[variant] for variant in offer.eligible]] = True
        allocation = self._learner.allocate(AllocationRequest(offered, offer.segment, self.decisions))
        self._samplers[offer] = Sampler(allocation, self._learner.arm_strata(offer.segment), roster, random)
        return self._samplers[offer]

    def draw_by_context(
        self, contexts: list[tuple[Value, ...]], samplers: list[Sampler], random: Random
    ) -> tuple[list[Pick], Floats]:
        """Draws a variant for each context, among those that its sampler offers.

        Returns the picks, and each context's own allocation, by slot.
        """
        offered = np.array([sampler.offered for sampler in samplers])
        allocations = self._learner.allocate(AllocationRequest(offered, contexts=contexts)).shares
        bounds = np.fmax(allocations, 0).cumsum(-1)  # NaN counts as 0
        # Below the last bound, so that it falls on a variant with a probability above 0.
        luck = np.array([random.random() for _ in contexts])[:, None] * np.nextafter(bounds[:, -1:], 0)
        slots = (bounds > luck).argmax(-1)
        variants = self.experiment.roster.id_array[slots]
        probabilities = allocations[np.arange(len(slots)), slots].tolist()
        picks = [(variant, 0, share) for variant, share in zip(variants.tolist(), probabilities, strict=True)]
        return picks, allocations
