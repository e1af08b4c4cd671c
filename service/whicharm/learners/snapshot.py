"""The snapshot that the writer fits from the history, and how a worker brings it up to date.

The writer weighs the cohorts, and runs the base rate's filter over their periods. Redis has only running
sums, so a worker reads them from time to time, and treats the difference between two readings as a period.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from whicharm.learners.config import LearnerConfig
from whicharm.learners.rates import posterior
from whicharm.learners.rates.advantages import advantage_sums
from whicharm.learners.rates.base_rate import Filter
from whicharm.learners.rates.turnover import Turnover
from whicharm.policies import Floats
from whicharm.policies.kind import Kind
from whicharm.stats.beta import PRIOR_OUTCOMES, Beta
from whicharm.stats.cohorts import Cohorts, WeighedCohorts, period_length
from whicharm.stats.delay import decay, passed
from whicharm.stats.scale import Scale
from whicharm.stats.sums import Counts, Packed, Sums


class Reading(NamedTuple):
    """The running sums at one moment, as `LearnerConfig.sums` gives them. Each is (..., segments, K)."""

    at_ms: float
    sums: Sums


class DelayAdjustedSums(Struct, frozen=True):
    """An experiment's sums, each trial weighted by the share of its rewards expected by `as_of_ms`."""

    as_of_ms: int
    covered: Packed  # the unweighted sums; what Redis holds beyond them is newer than the snapshot
    sums: Packed
    undue: Packed
    arrivals: Packed


class PackedFilter(Struct, frozen=True):
    """The state of the base rate's filter after the last period in the history, packed for Redis.

    Each phase has a filter of its own. This is the present phase's, with the result of those before it.
    """

    scale: Packed  # that `counts` are on; a worker may have seen a new extreme since
    counts: Packed  # in trials, since what a trial is worth changes with the scale
    variance: Packed
    log_likelihood: Packed
    strength: Packed  # of the effects' prior, by segment
    lately: Packed  # the trials by offer, with each period counting twice as much as the one before
    earlier: Packed | None = None  # the joined counts of any earlier phases, in trials like `counts`

    @classmethod
    def of(
        cls, weighed: WeighedCohorts, sums: Sums, scale: Scale, worth: Floats, phase_now: int, policy: Kind
    ) -> Self:
        counts = scale.with_axes(2).outcomes(sums.trials, sums.total).clipped()
        strength = counts.times(worth).learned_prior().rarer[..., None, :, :]
        worth, shape = worth[..., None, :, :], weighed.periods.trials.shape[1:]
        periods = scale.with_axes(3).outcomes(weighed.periods.trials, weighed.periods.total).times(worth)
        state, lately, earlier = Filter.empty(shape), np.zeros(shape), None
        shares, ends_phase = weighed.sizes / weighed.sizes.cumsum(), np.diff([*weighed.phases, phase_now]) > 0
        for successes, failures, share, is_last in zip(*periods, shares, ends_phase, strict=True):
            state = state.after(Beta(successes, failures), share, strength)
            lately = lately / 2 + np.abs(successes + failures)
            if is_last:
                ended, state = posterior.effects(_largest_offer_first(state)), Filter.empty(shape)
                earlier = posterior.over_phases(earlier, ended, policy) if earlier else ended
        state = state._replace(counts=state.counts.times(1 / worth))
        arrays = [scale, *state, strength, lately]
        if earlier:
            arrays.append(earlier.times(1 / worth[..., 0, :, :]))
        return cls(*(Packed.of(np.array(each)) for each in arrays))


class Snapshot(Struct, frozen=True):
    """What workers need from the history to allocate. The writer puts it in Redis."""

    beaten: list[int] = []  # the slots of the variants that the sequential test has beaten
    weights: DelayAdjustedSums | None = None
    filter: PackedFilter | None = None
    advantages: Packed | None = None
    retired: int = 0  # how many variants had retired, which tells whose slots the arrays have
    turnover: Turnover | None = None

    @classmethod
    def of(
        cls,
        config: LearnerConfig,
        cohorts: Cohorts,
        counts: Counts,
        scale: Scale,
        now_ms: int,
        with_filter: bool,
    ) -> Self:
        """Weighs the cohorts by reward delay and age, and optionally runs the base rate's filter on them."""
        if not len(cohorts.starts_ms):
            return cls()
        weighed = config.weigh(cohorts, now_ms)
        sums = Sums(*(each.sum((0, -3)) for each in weighed.periods))
        arrays = config.sums(cohorts), sums, weighed.undue, weighed.arrivals
        weights = DelayAdjustedSums(now_ms, *(Packed.of(np.array(each)) for each in arrays))
        fitted = None
        if with_filter:
            worth = config.worth(sums, counts, scale)
            fitted = PackedFilter.of(weighed, sums, scale, worth, len(cohorts.changes_ms), config.policy.kind)
        if not config.policy.kind.reads_advantages:
            return cls(weights=weights, filter=fitted, turnover=Turnover.of(cohorts, weighed))
        advantages = advantage_sums(weighed.periods, weighed.inverse).sum(-3)
        return cls(weights=weights, filter=fitted, advantages=Packed.of(advantages))


class Timeline:
    """A snapshot, brought up to date with the trials and rewards that have been counted since."""

    def __init__(self, snapshot: Snapshot, config: LearnerConfig, readings: Sequence[Reading]) -> None:
        """Extends the snapshot with later `readings` of the running sums: oldest first, the present last.

        `self.readings` keeps those that end a period. Pass them, plus a new reading, to the next `Timeline`.
        """
        self.snapshot, self.config = snapshot, config
        now, weights = readings[-1], snapshot.weights
        self.trials = now.sums.trials  # unweighted
        self._shape = self.trials.shape
        if weights is None:
            self._covered = self._older = np.zeros((len(now.sums), *self._shape))
            self._undue, self._older_left, self._newer_left = self._older[0], 1.0, 1.0
        else:
            packed = weights.covered, weights.sums, weights.undue
            self._covered, self._older, self._undue = (each.unpack(*self._shape[-2:]) for each in packed)
            self._older_left, self._newer_left = decay(self._ages_ms(weights, now), config.half_life_ms)
        self.readings = self._period_ends(readings)
        self._since = np.array([self._due_since(reading) for reading in self.readings])
        # Weighted by delay and age.
        self.sums = Sums(*(self._older_left * self._older + self._since[-1]))

    def filtered(self, scale: Scale, worth: Floats) -> Filter:
        """Returns the snapshot's filter with the later periods joined: on `scale`, each trial `worth` times.

        If the snapshot has no filter, its sums are joined to an empty one, as the first of those periods.
        """
        periods, older = np.diff(self._since, axis=0, prepend=0), self._older_left * self._older
        *runs, segments, variants = self._shape
        if packed := self.snapshot.filter:
            counts = self._restated(packed.counts, packed.scale, scale, 3).times(worth[..., None, :, :])
            state = Filter(counts, packed.variance.unpack(), packed.log_likelihood.unpack())
            # What was added since the snapshot unpacks as 0.
            strength = packed.strength.unpack(segments, 1)
            strength[strength == 0] = PRIOR_OUTCOMES
            lately, total = packed.lately.unpack(segments, variants) + 1e-9, _count(older)
        else:
            state, periods = Filter.empty((*runs, 1, segments, variants)), np.concatenate([[older], periods])
            strength, lately, total = np.full(1, PRIOR_OUTCOMES, float), np.ones((1, 1, 1)), 0.0
        scale = scale.with_axes(2)
        for period in filter(np.any, periods):
            size = abs(_count(period))
            total += size
            added = scale.outcomes(period[0], period[1]).times(worth)
            state = state.after(_by_offer(added, state, lately), size / max(total, size, 1e-9), strength)
        return _largest_offer_first(state)

    def earlier_phases(self, scale: Scale, worth: Floats) -> Beta | None:
        """Returns the counts of the phases before the one that `filtered` covers, if there were any."""
        if (packed := self.snapshot.filter) and packed.earlier:
            return self._restated(packed.earlier, packed.scale, scale, 2).times(worth)
        return None

    def advantages(self) -> Floats:
        """Returns what each variant would have earned over the pooled rate, and its squared residuals.

        Both are summed over the snapshot's periods, decayed since its fit, and over the periods after it.
        """
        periods, packed = np.diff(self._since, axis=0, prepend=0), self.snapshot.advantages
        later = advantage_sums(Sums(*periods.swapaxes(0, 1)))
        return later + self._older_left * packed.unpack(*self._shape[-2:]) if packed else later

    def _restated(self, packed: Packed, fitted_on: Packed, scale: Scale, axes: int) -> Beta:
        """Returns a fit's counts on `scale`, decayed to now. They have `axes` axes after the runs'."""
        counts = Beta(*packed.unpack(*self._shape[-2:]))
        if ((fitted := fitted_on.unpack()) != np.array(scale)).any():
            counts = scale.with_axes(axes).counts_from(Scale(*fitted).with_axes(axes), counts).clipped()
        return counts.times(self._older_left)

    def _period_ends(self, readings: Sequence[Reading]) -> list[Reading]:
        covered, now = _count(self._covered), _count(readings[-1].sums)
        # Decayed trials do not make periods longer.
        decayed = covered - self._older_left * (_count(self._older) + _count([self._undue]))
        ends, last = [], covered
        for reading in readings[:-1]:
            if last + period_length(last - decayed, now - decayed) <= (trials := _count(reading.sums)) <= now:
                ends.append(reading)
                last = trials
        return [*ends, readings[-1]]

    def _due_since(self, reading: Reading) -> Floats:
        """Returns what to add to the snapshot's sums to bring them up to the reading, decayed to now.

        Newer rewards count whatever their delay, but newer trials only by the share of their rewards that is
        due. The trials also gain the part of the snapshot's own that has come due since its fit.
        """
        newer: Floats = (reading.sums - self._covered) * self._newer_left
        if weights := self.snapshot.weights:
            lived = passed(np.minimum(self._ages_ms(weights, reading), self.config.wait_ms))
            due = np.minimum(weights.arrivals.unpack() @ lived.T, 1)[..., None, None, :]
            newer[0] = due[..., 1] * newer[0] + due[..., 0] * self._older_left * self._undue
        return newer

    @staticmethod
    def _ages_ms(weights: DelayAdjustedSums, reading: Reading) -> Floats:
        """Returns the snapshot's age at the reading, and half of that: the mean age of the newer trials."""
        since_ms = max(reading.at_ms - weights.as_of_ms, 0)
        return np.array([since_ms, since_ms / 2])


def _by_offer(added: Beta, state: Filter, lately: Floats) -> Beta:
    """Splits the `added` counts among the offers, since Redis does not count by offer.

    Successes and failures are each split as expected from the recent trials, `lately`, and `state`'s rates.
    """
    added = Beta(*(each[..., None, :, :] for each in added))
    if lately.shape[-3] == 1:
        return added
    counts = Beta(state.counts.successes[-1], state.counts.failures[-1])
    rates = counts.plus(counts.prior()).rates
    shares = Beta(rates, 1 - rates).times(lately)
    return Beta(
        *(each * share / share.sum(-3, keepdims=True) for each, share in zip(added, shares, strict=True))
    )


def _largest_offer_first(state: Filter) -> Filter:
    """Sorts the offers, which are later joined one by one, so that how they were numbered does not matter."""
    if state.counts.successes.shape[-3] == 1:
        return state
    successes, failures = (each[0].sum((-2, -1), keepdims=True) for each in state.counts)
    # Rounded, so that equal sizes tie whatever order they were summed in.
    order = np.lexsort((successes, -(successes + failures).astype(np.float32)), axis=-3)[None]
    return state._replace(counts=Beta(*(np.take_along_axis(each, order, -3) for each in state.counts)))


def _count(sums: Sequence[Floats] | Floats) -> float:
    """Returns the trials over all segments and variants, averaged over any simulated runs."""
    trials = sums[0]
    return float(trials.sum() * trials.shape[-1] * trials.shape[-2] / trials.size)
