"""Keeps the trials' sums in cohorts, by when they were decided.

Cohorts merge as they grow old, so there are about 150 however long the experiment has run. Young cohorts are
short enough to be weighed by reward delay. Neighbouring cohorts form the periods of the base rate.
No cohort or period spans two *phases*: the stretches between changes to the definition that move traffic.
In the shapes below, K is the number of variants' slots.
"""

import struct
from collections.abc import Iterable
from copy import copy
from enum import IntEnum
from typing import NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from whicharm.model.roster import NO_SLOT, Roster
from whicharm.policies import Floats
from whicharm.stats.delay import BUCKETS, EDGES_MS, arrivals, bucket_of, decay, passed
from whicharm.stats.sums import Ints, Packed, Sums

# A cohort may span this share of its age.
_SPAN = 0.25
# A period may hold this share of the trials before it.
_PERIOD_GROWTH = 0.05
# A period may always hold a 200th of all trials, or 100 trials, so that there are fewer than 100 periods.
_FIRST_PERIODS = 200
_LEAST_PERIOD_TRIALS = 100
# Trials this close in time share one update.
UPDATE_MS = 10
_SUMS, _INVERSES = len(Sums._fields), 2


class Arrival(IntEnum):
    """How an update's reward arrived, which decides the delay histogram that counts it."""

    NOTHING = 0
    COUNTED = 1
    LATE = 2
    REOPENED = 3  # a reward that was late, and counts now that the window is wider
    REPLACED = 4  # a late reward that was deleted, since a counted one took its place


class Update(msgspec.Struct, gc=False):
    """What some trials, or one reward, add to the cohorts. It is stored until `Cohorts.fold` applies it."""

    decided_at_ms: int
    offer: int
    stratum: int
    variant: int  # its id
    # The positions of the metrics to update. New trials are for several metrics, so that none needs a copy.
    first_metric: int = 0
    last_metric: int = 0
    arrival: Arrival = Arrival.NOTHING
    delay_ms: int = 0
    trials: float = 0
    total: float = 0  # Σx, where x is a trial's excess
    squares: float = 0  # Σx²
    inverse_trials: float = 0  # Σ1/p, where p is a trial's probability
    inverse_total: float = 0  # Σx/p
    events: float = 0  # how many rewards it adds, if the metric is a mean for each event


# The stored type of each field of `Update`, in codes that both `struct` and NumPy know.
_CODES = "qBBHBBHqdddddd"
_pack = struct.Struct(f"<{_CODES}").pack
_RECORD = np.dtype([(name, f"<{code}") for name, code in zip(Update.__struct_fields__, _CODES, strict=True)])


def encode_updates(updates: Iterable[Update]) -> bytes:
    return b"".join([_pack(*msgspec.structs.astuple(update)) for update in updates])


def period_length(before: float, total: float) -> float:
    """Returns how many trials a period holds, if `before` of the experiment's `total` trials precede it."""
    return max(_LEAST_PERIOD_TRIALS, total / _FIRST_PERIODS, _PERIOD_GROWTH * before)


class WeighedCohorts(NamedTuple):
    """The cohorts, decayed by age and joined into periods.

    A trial counts by the share of its rewards that should have arrived by now.
    """

    periods: Sums  # (periods, ..., offers, strata, K)
    inverse: Floats  # the periods' inverse sums, weighted likewise; empty if none are kept
    sizes: Floats  # each period's decayed number of trials
    times_ms: Floats  # each period's mean time
    phases: Ints  # each period's phase
    undue: Floats  # (..., strata, K): the part of the decayed trials that does not count yet
    arrivals: Floats  # (..., buckets): each delay bucket's share of the rewards


class Cohorts:
    def __init__(self, shape: tuple[int, ...]) -> None:
        """Starts with no cohort. `shape` is (..., strata, K), where any leading axes are simulated runs."""
        self.starts_ms = np.zeros(0)
        self.means_ms = np.zeros(0)
        # When each phase after the first began, in order. They come from the log of changes.
        self.changes_ms: list[int] = []
        # Axis 1 has the `Sums`, then the two inverse sums if they are kept, and last the events if they are.
        self._stacked = np.zeros((0, _SUMS, *shape[:-2], 1, *shape[-2:]))
        # Each cohort's trials of retired variants. Those still tell of the traffic, and of rewards' delays.
        self._retired = np.zeros(0)
        # Histograms of the rewards' delays.
        self.counted_delays, self.late_delays = np.zeros((2, *shape[:-2], BUCKETS))

    @property
    def sums(self) -> Sums:
        """The sums as writable views, each (cohorts, ..., offers, strata, K)."""
        return Sums(*self._stacked.swapaxes(0, 1)[:_SUMS])

    @property
    def live_share(self) -> float:
        """The share of all trials whose variant has not retired."""
        return float(1 - self._retired.sum() / (self._retired.sum() + self._sizes().sum()))

    def inverse_sums(self) -> Floats:
        """Returns writable views of Σ1/p and Σx/p (p: a trial's probability), allocated on first use."""
        if self._stacked.shape[1] < _SUMS + _INVERSES:
            self._stacked = np.insert(self._stacked, [_SUMS] * _INVERSES, 0, axis=1)
        return self._stacked.swapaxes(0, 1)[_SUMS : _SUMS + _INVERSES]

    def events(self) -> Floats:
        """Returns a writable view of the numbers of events under a mean, allocated on first use."""
        if not self._has_events:
            self._stacked = np.concatenate([self._stacked, np.zeros_like(self._stacked[:, :1])], 1)
        return self._stacked[:, -1]

    def by_event(self) -> Self:
        """Returns a copy in which events take the place of trials. It has no inverse sums."""
        cohorts = copy(self)
        cohorts._stacked = self._stacked[:, :_SUMS].copy()
        cohorts._stacked[:, 0] = self._stacked[:, -1] if self._has_events else 0
        return cohorts

    def totals(self) -> Sums:
        """Returns the unweighted sums over all cohorts and offers."""
        return Sums(*self._stacked.sum((0, -3))[:_SUMS])

    def earliest(self, trials: float) -> Self:
        """Returns the oldest cohorts that together hold at most that number of trials."""
        count, cohorts = int((np.cumsum(self._sizes()) <= trials + 0.5).sum()), copy(self)
        cohorts.starts_ms, cohorts.means_ms = self.starts_ms[:count], self.means_ms[:count]
        cohorts._stacked, cohorts._retired = self._stacked[:count], self._retired[:count]
        return cohorts

    def growth(self, now_ms: float, with_retired: bool = False) -> tuple[Floats, Floats]:
        """Returns the cumulative number of trials over time, up to now, as (times_ms, trials)."""
        sizes = self._sizes() + with_retired * self._retired
        return np.append(np.minimum(self.starts_ms, now_ms), now_ms), np.append(0, np.cumsum(sizes))

    def first_served_ms(self, slot: int) -> int:
        """Returns when the first cohort with a trial of that variant starts, or else the last cohort.

        It is 0 for the oldest cohort, which also holds any trials from before its start.
        """
        served = np.flatnonzero(self._by_variant()[:, slot])
        index = served[0] if served.size else len(self.starts_ms) - 1
        return int(self.starts_ms[index]) if index > 0 else 0

    def set_phases(self, changes_ms: list[int]) -> None:
        """Sets `changes_ms`, without the early changes that no longer matter.

        Old phases that hold trials of at most one live variant compare nothing, so their cohorts may merge.
        """
        if self._retired.any() and (compares := (self._by_variant() > 0).sum(-1) > 1).any():
            first = self.means_ms[compares][0].round()
            changes_ms = changes_ms[max(int(np.searchsorted(changes_ms, first, "right")) - 1, 0) :]
        self.changes_ms = changes_ms

    def keep(self, slots: list[int], offers: list[int]) -> None:
        """Retires every variant but those in `slots`. `offers` has each offer's new number."""
        self._retired = self._retired + np.delete(self._by_variant(), slots, -1).sum(-1)
        kept, numbers = self._stacked[..., slots], (offers or [0])[: self._stacked.shape[-3]]
        self._stacked = np.zeros((*kept.shape[:-3], max(numbers) + 1, *kept.shape[-2:]))
        for old, new in enumerate(numbers):
            self._stacked[..., new, :, :] += kept[..., old, :, :]

    def phases(self, times_ms: Floats) -> Ints:
        """Returns the phase, from 0, that each time falls in."""
        return np.searchsorted(self.changes_ms, times_ms.round(), "right")

    def open(self, times_ms: Floats, trials: Floats, now_ms: float) -> None:
        """Adds empty cohorts for the new times in `times_ms`: those after every cohort's mean time.

        A wrong clock can leave cohorts that start after `now_ms`. A time before all of those is new if it is
        after the other cohorts' mean times.
        `trials[n]`, the number of trials at `times_ms[n]`, only helps decide which times share a cohort.
        """
        # Cohorts that a wrong clock put in the future must not keep new ones from opening before them.
        is_future = self.starts_ms > now_ms
        is_later = (times_ms > self.means_ms.max(initial=-np.inf)) | (
            (times_ms > self.means_ms[~is_future].max(initial=-np.inf))
            & (times_ms < self.starts_ms[is_future].min(initial=np.inf))
        )
        later, places = np.unique(times_ms[is_later], return_inverse=True)
        if later.size:
            # The new times are grouped before they are inserted, since a backlog can bring hours of them.
            sizes = np.bincount(places, trials[is_later] + 1e-9).astype(float)
            earlier = float(self._sizes().sum() + self._retired.sum()) if later.size > 1 else 0
            firsts = _groups(later, sizes, self.phases(later), now_ms, earlier)
            before = np.searchsorted(self.starts_ms, later[firsts])
            self.starts_ms = np.insert(self.starts_ms, before, later[firsts])
            self.means_ms = np.insert(self.means_ms, before, mean_times(later, sizes, firsts))
            self._stacked = np.insert(self._stacked, before, 0, axis=0)
            self._retired = np.insert(self._retired, before, 0)

    def make_room(self, offers: int) -> None:
        """Pads the sums' axis of offers with zeros, to a length of at least `offers`."""
        if (more := offers - self._stacked.shape[-3]) > 0:
            leading = [(0, 0)] * (self._stacked.ndim - 3)
            self._stacked = np.pad(self._stacked, [*leading, (0, more), (0, 0), (0, 0)])

    def index_of(self, times_ms: Floats) -> NDArray[np.intp]:
        """Returns the index of the cohort that each time falls in."""
        return np.maximum(np.searchsorted(self.starts_ms, times_ms, "right") - 1, 0)

    def fold(self, encoded_updates: bytes, roster: Roster, now_ms: int, metric: int = 0) -> None:
        """Adds the updates for the metric at position `metric` to the sums and the delays.

        Opens cohorts for new trials, and merges old ones. Of a retired variant it keeps trials and delays.
        """
        updates = np.frombuffer(encoded_updates, _RECORD)
        wanted = (updates["first_metric"] <= metric) & (metric <= updates["last_metric"])
        if not wanted.any():
            return
        updates = updates[wanted]
        times_ms, has_trials = updates["decided_at_ms"].astype(float), updates["trials"] > 0
        self.make_room(int(updates["offer"].max()) + 1)
        self.open(times_ms[has_trials], updates["trials"][has_trials], now_ms)
        if len(self.starts_ms):
            indices, slots = self.index_of(times_ms), roster.slots(updates["variant"])
            is_live = slots != NO_SLOT
            np.add.at(self._retired, indices[~is_live], updates["trials"][~is_live])
            live = updates if is_live.all() else updates[is_live]
            places = indices[is_live], live["offer"], live["stratum"], slots[is_live]
            for name, sums in self.sums._asdict().items():
                np.add.at(sums, places, live[name])
            if live["events"].any():
                np.add.at(self.events(), places, live["events"])
            if live["inverse_trials"].any() or live["inverse_total"].any():
                for name, sums in zip(("inverse_trials", "inverse_total"), self.inverse_sums(), strict=True):
                    np.add.at(sums, places, live[name])
        counted, late, reopened, replaced = (
            np.bincount(bucket_of(updates["delay_ms"][updates["arrival"] == arrival]), minlength=BUCKETS)
            for arrival in (Arrival.COUNTED, Arrival.LATE, Arrival.REOPENED, Arrival.REPLACED)
        )
        self.counted_delays += counted + reopened
        self.late_delays += late - reopened - replaced
        self.merge(now_ms)

    def merge(self, now_ms: float) -> None:
        """Joins neighbouring cohorts that together span little time for their age, and fit in one period."""
        sizes = self._sizes() + self._retired
        if len(firsts := _groups(self.starts_ms, sizes, self.phases(self.means_ms), now_ms)) < len(sizes):
            self.starts_ms, self.means_ms = self.starts_ms[firsts], mean_times(self.means_ms, sizes, firsts)
            self._stacked = np.array([group.sum(0) for group in np.split(self._stacked, firsts[1:])])
            self._retired = np.add.reduceat(self._retired, firsts)

    def weigh(self, now_ms: float, window_ms: float, half_life_ms: float | None) -> WeighedCohorts:
        """Sums the cohorts into periods, each cohort decayed by its age if there is a half-life.

        A trial counts only by the share of its rewards that should have arrived by now, and in full once it
        is older than the reward window, `window_ms`. Rewards that did arrive are not discounted for delay.
        """
        ages_ms = np.maximum(now_ms - self.means_ms, 0)
        lived = passed(np.minimum(ages_ms, window_ms))
        decayed = decay(ages_ms, half_life_ms)
        shares = arrivals(self.counted_delays, self._trials() + self._retired, lived, prior=1)
        undue_share = np.moveaxis(1 - shares @ lived.T, -1, 0)[..., None, None, None]
        sizes = self._sizes() * decayed + 1e-100
        phases = self.phases(self.means_ms)
        firsts = _period_starts(sizes, phases)
        # A row for each period, with its cohorts' weights.
        weights = np.repeat(np.eye(len(firsts)), np.diff([*firsts, len(sizes)]), axis=1) * decayed
        stacked = self._stacked[:, :-1] if self._has_events else self._stacked
        periods = np.tensordot(weights, stacked, 1).swapaxes(0, 1)
        # The step of `_SUMS` picks the two rows that count trials: `trials`, and Σ1/p if it is kept.
        undue = np.tensordot(weights, undue_share[:, None] * stacked[:, ::_SUMS], 1).swapaxes(0, 1)
        periods[::_SUMS] -= undue
        times_ms = mean_times(self.means_ms, sizes, firsts)
        sums = Sums(*periods[:_SUMS])
        inverse = periods[_SUMS:]
        period_sizes = np.add.reduceat(sizes, firsts)
        return WeighedCohorts(
            sums, inverse, period_sizes, times_ms, phases[firsts], undue[0].sum((0, -3)), shares
        )

    def curve(self, now_ms: float) -> tuple[Floats, Floats]:
        """Returns the cumulative distribution of reward delays, late ones included, as (delays, shares)."""
        ages_ms = np.maximum(now_ms - self.means_ms, 0)
        delays, trials = self.counted_delays + self.late_delays, self._trials() + self._retired
        shares = arrivals(delays, trials, passed(ages_ms), prior=0)
        points_ms = np.unique(np.minimum(EDGES_MS[1:], max(ages_ms.max(), EDGES_MS[1])))
        return points_ms, np.minimum(passed(points_ms) @ shares, 1)

    def to_bytes(self) -> bytes:
        arrays = [
            self.starts_ms,
            self.means_ms,
            self._stacked,
            np.array([self.counted_delays, self.late_delays]),
        ]
        retired = [Packed.of(self._retired)] if self._retired.any() else []
        return msgspec.msgpack.encode([*map(Packed.of, arrays), *retired])

    @classmethod
    def from_bytes(cls, data: bytes, shape: tuple[int, int]) -> Self:
        starts, means, stacked, delays, *retired = msgspec.msgpack.decode(data, type=list[Packed])
        cohorts = cls(shape)
        cohorts.starts_ms, cohorts.means_ms = starts.unpack(), means.unpack()
        cohorts._stacked = stacked.unpack(*shape)
        cohorts.counted_delays, cohorts.late_delays = delays.unpack()
        cohorts._retired = retired[0].unpack() if retired else np.zeros(len(cohorts.starts_ms))
        return cohorts

    @property
    def _has_events(self) -> bool:
        return self._stacked.shape[1] in (_SUMS + 1, _SUMS + _INVERSES + 1)

    def _trials(self) -> Floats:
        """Returns each cohort's number of trials, (..., cohorts)."""
        trials: Floats = np.einsum("c...ogk->...c", self.sums.trials)
        return trials

    def _by_variant(self) -> Floats:
        """Returns each cohort's trials of each variant, averaged over any simulated runs."""
        trials = self.sums.trials.sum((-3, -2))
        means: Floats = trials.mean(tuple(range(1, trials.ndim - 1)))
        return means

    def _sizes(self) -> Floats:
        """Returns each cohort's number of trials, averaged over any simulated runs. Always above 0."""
        trials = self._trials()
        sizes: Floats = np.abs(trials.mean(tuple(range(trials.ndim - 1)))) + 1e-9
        return sizes


def _groups(starts_ms: Floats, sizes: Floats, phases: Ints, now_ms: float, earlier: float = 0) -> list[int]:
    """Splits cohorts into groups that may be merged, and returns the index at which each starts.

    A group spans at most `_SPAN` of its age, and fits in one period. `earlier` counts preceding trials.
    """
    starts, counts, phase_of = starts_ms.tolist(), (earlier + np.cumsum(sizes)).tolist(), phases.tolist()
    firsts, before = [0], earlier
    for index, end_ms in enumerate([*starts[1:], now_ms][1:], 1):
        is_narrow = end_ms - starts[firsts[-1]] <= _SPAN * (now_ms - end_ms)
        is_small = counts[index] - before <= period_length(before, counts[-1])
        if not (is_narrow and is_small and phase_of[index] == phase_of[index - 1]):
            firsts.append(index)
            before = counts[index - 1]
    return firsts


def _period_starts(sizes: Floats, phases: Ints) -> list[int]:
    """Returns the index of each period's first cohort.

    A cohort joins the last period if that is of its phase, and half of its trials fit.
    """
    firsts, before, held, total, phase_of = [], 0.0, np.inf, float(sizes.sum()), phases.tolist()
    for index, size in enumerate(sizes.tolist()):
        if held + size / 2 > period_length(before, total) or phase_of[index] != phase_of[index - 1]:
            firsts.append(index)
            held = 0.0
        before, held = before + size, held + size
    return firsts


def mean_times(times_ms: Floats, sizes: Floats, firsts: list[int]) -> Floats:
    """Returns the mean time of each group, weighted by size. `firsts` are the indices where groups start."""
    # Summed as offsets, since times since 1970 would lose digits.
    offsets_ms = np.add.reduceat(sizes * (times_ms - times_ms[0]), firsts) / np.add.reduceat(sizes, firsts)
    means_ms: Floats = times_ms[0] + offsets_ms
    return means_ms
