"""An epoch caches the allocations computed from one reading of the evidence, until that is out of date."""

from array import array
from bisect import bisect
from itertools import accumulate
from random import Random

import msgspec
import numpy as np

from whicharm.learners import duel as duels
from whicharm.learners.context.fitted_model import FittedModel
from whicharm.learners.rates.evidence import Allocator
from whicharm.learners.rates.snapshot import EvidenceSnapshot, Reading, Settings, Timeline
from whicharm.live import keys
from whicharm.model.experiment import Experiment
from whicharm.model.requests import Offer, Value
from whicharm.model.trial import encode_allocation
from whicharm.policies import Floats, epoch_length

MAX_AGE_MS = 5000
# Callers can send any number of different `eligible` lists.
_OFFERS_KEPT = 256
_decode_snapshot = msgspec.msgpack.Decoder(EvidenceSnapshot).decode
_decode_model = msgspec.msgpack.Decoder(FittedModel).decode

Pick = tuple[int, int, float]  # a variant, its segment (or in a duel its rival, from 1), and the probability


class Sampler:
    """One allocation, ready to draw from."""

    def __init__(
        self, probabilities: Floats, random: Random, segment: int, pairs: Floats | None = None
    ) -> None:
        """A duel draws from `pairs`, and `probabilities` is then each variant's chance of being first."""
        self.id = random.getrandbits(63)
        self.probabilities, self.shares = encode_allocation(probabilities), probabilities
        table = probabilities[:, None] if pairs is None else pairs
        variants, rivals = np.nonzero(table > 0)
        # Arrays take a sixth of the memory of lists.
        self._variants = array("H", variants.tolist())
        self._segments = array("B", (rivals + (segment if pairs is None else 1)).tolist())
        self._shares = array("d", table[variants, rivals].tolist())
        self._cumulative = array("d", accumulate(self._shares))

    def draw(self, random: Random) -> Pick:
        # The last bound is left out, so that rounding cannot run past the end.
        place = bisect(self._cumulative, random.random() * self._cumulative[-1], 0, len(self._variants) - 1)
        return self._variants[place], self._segments[place], self._shares[place]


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
        self._counts = keys.decode_counts(experiment, fields)
        now = Reading(now_ms, self._counts.sums(experiment.metric.missing))
        timeline = Timeline(snapshot, Settings.of(experiment), [*earlier, now])
        self._readings: list[Reading] = timeline.readings
        self._allocator = Allocator(timeline)
        self._samplers: dict[Offer, Sampler] = {}
        is_personal = experiment.definition.features and experiment.definition.policy.kind.learns
        self._model = (
            _decode_model(fields[b"model"]).model_for(experiment)
            if is_personal and fields.get(b"model")
            else None
        )

    def evidence_needed(self, now_ms: int) -> bytes:
        """Returns the evidence version that Redis must still have, or empty while the epoch is young."""
        return self._evidence if abs(now_ms - self._born_ms) >= MAX_AGE_MS else b""

    def sampler(self, offer: Offer, random: Random) -> Sampler:
        if sampler := self._samplers.get(offer):
            return sampler
        offered = self.experiment.roster.enabled
        if offer.eligible is not None:
            offered = np.zeros_like(offered)
            offered[list(offer.eligible)] = True
        if len(self._samplers) >= _OFFERS_KEPT:
            self._samplers.clear()
        fields, pairs = self.experiment.definition, None
        if self.experiment.is_duel:
            preferences, trials = duels.Preferences.of_counts(self._counts), self._counts.trials.sum()
            pairs = duels.allocate(preferences, offered, trials, fields.policy, fields.goal)
            probabilities = np.where(offered, pairs.sum(-1), np.nan)
        elif fields.features and fields.policy.kind.learns:
            probabilities = np.where(offered, 1 / offered.sum(), np.nan)  # until there is a model
        else:
            probabilities = self._allocator.allocate(offer.segment, offered, self.decisions)
        sampler = self._samplers[offer] = Sampler(probabilities, random, offer.segment, pairs)
        return sampler

    def draw_by_context(
        self, contexts: list[tuple[Value, ...]], samplers: list[Sampler], random: Random
    ) -> tuple[list[Pick], Floats]:
        """Returns a pick for each context, among what its sampler offers, and the allocations drawn from."""
        allocations = np.array([sampler.shares for sampler in samplers])
        if self._model:
            offered = ~np.isnan(allocations)
            allocations = self._model.allocate(contexts, offered, self._allocator.minimum_shares(offered))
        bounds = np.nancumsum(allocations, -1)
        # Below the last bound, so that it falls on a variant with a probability above 0.
        luck = np.array([random.random() for _ in contexts])[:, None] * np.nextafter(bounds[:, -1:], 0)
        variants = (bounds > luck).argmax(-1)
        probabilities = allocations[np.arange(len(variants)), variants].tolist()
        return [
            (variant, 0, share) for variant, share in zip(variants.tolist(), probabilities, strict=True)
        ], allocations
