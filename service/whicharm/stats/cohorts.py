"""Keeps the trials' sums in cohorts, by when they were decided.

Cohorts merge as they grow old, so there are about 150 however long the experiment has run. Young ones are
short enough to weigh by reward delay, and neighbouring ones form the periods of the base rate.
"""

import struct
from copy import copy
from enum import IntEnum
from typing import NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from whicharm.policies import Floats
from whicharm.stats.delay import BUCKETS, EDGES_MS, arrivals, bucket_of, decay, passed
from whicharm.stats.sums import Packed, Sums

# A cohort may span this share of its age.
_SPAN = 0.25
# A period may add this share to the trials before it. The first ones are longer, so that there are under 100.
_PERIOD_GROWTH = 0.05
_FIRST_PERIODS = 200
_LEAST_PERIOD_TRIALS = 100
# Trials this close in time share one update.
UPDATE_MS = 10
_SUMS = len(Sums._fields)
_BYTE = 256  # a segment fits in one, and so does an offer


class UpdateKind(IntEnum):
    TRIALS = -1
    COUNTED = 0
    LATE = 1
    SILENT = 2  # a reward that says nothing about delays
    REOPENED = 3  # a reward that was late until the window was widened
    INVERSE = 4  # adds to the inverse sums alone


# What some trials, or one reward, add to the cohorts. Updates are cheap to store, and are folded in later.
_UPDATE_FIELDS = ("decided_at_ms", "stratum", "variant", *Sums._fields, "delay_ms", "kind")
_UPDATES = np.dtype([(name, "<f8") for name in _UPDATE_FIELDS])
encode_update = struct.Struct(f"<{len(_UPDATE_FIELDS)}d").pack


def stratum(offer: int, segment: int, metric: int = 0) -> int:
    """Returns the number by which an update names an offer, a segment and a metric's position.

    An update of trials is for all the metrics up to that one, so that they need no copy each.
    """
    return (metric * _BYTE + offer) * _BYTE + segment


def period_length(before: float, total: float) -> float:
    """Returns how many trials share one base rate, after so many of an experiment's `total`."""
    return max(_LEAST_PERIOD_TRIALS, total / _FIRST_PERIODS, _PERIOD_GROWTH * before)


class WeighedCohorts(NamedTuple):
    # (periods, ..., offers, segments, K): faded, with each trial counted by the share of its rewards now due
    periods: Sums
    inverse: Floats  # the periods' inverse sums, likewise weighted; empty if none are kept
    sizes: Floats  # each period's faded trials
    times_ms: Floats  # their mean time
    undue: Floats  # (..., segments, K): the rest of the faded trials
    arrivals: Floats  # (..., buckets): each bucket's share of the rewards


class Cohorts:
    def __init__(self, shape: tuple[int, ...]) -> None:
        """`shape` is (..., segments, K). Simulated runs, along the leading axes, share their times."""
        self.starts_ms = np.zeros(0)
        self.means_ms = np.zeros(0)
        self._stacked = np.zeros((0, _SUMS, *shape[:-2], 1, *shape[-2:]))
        self.kept_start_ms: float | None = None  # a cohort that starts then is not merged with earlier ones
        # Rewards by the bucket of their delay.
        self.counted_delays, self.late_delays = np.zeros((2, *shape[:-2], BUCKETS))

    @property
    def sums(self) -> Sums:
        """Views that can be added to, each (cohorts, ..., offers, segments, K)."""
        return Sums(*self._stacked.swapaxes(0, 1)[:_SUMS])

    def inverse_sums(self) -> Floats:
        """Returns views of Σ1/p and Σx/p, for each trial's probability p. The first call starts them."""
        if self._stacked.shape[1] == _SUMS:
            self._stacked = np.concatenate([self._stacked, np.zeros_like(self._stacked[:, :2])], 1)
        return self._stacked.swapaxes(0, 1)[_SUMS:]

    def totals(self) -> Sums:
        """Returns the unweighted sums over all cohorts and offers."""
        return Sums(*self._stacked.sum((0, -3))[:_SUMS])

    def earliest(self, trials: float) -> Self:
        """Returns the first cohorts, as many as hold no more than so many trials."""
        count, cohorts = int((np.cumsum(self._sizes()) <= trials + 0.5).sum()), copy(self)
        cohorts.starts_ms, cohorts.means_ms = self.starts_ms[:count], self.means_ms[:count]
        cohorts._stacked = self._stacked[:count]
        return cohorts

    def growth(self, now_ms: float) -> tuple[Floats, Floats]:
        """Returns times up to now, and how many trials had been decided by each."""
        return np.append(np.minimum(self.starts_ms, now_ms), now_ms), np.append(0, np.cumsum(self._sizes()))

    def open(self, times_ms: Floats, trials: Floats, now_ms: float) -> None:
        """Adds empty cohorts for so many trials at these times, unless existing cohorts cover them."""
        # Cohorts that a wrong clock put in the future must not keep new ones from opening before them.
        is_future = self.starts_ms > now_ms
        is_later = (times_ms > self.means_ms.max(initial=-np.inf)) | (
            (times_ms > self.means_ms[~is_future].max(initial=-np.inf))
            & (times_ms < self.starts_ms[is_future].min(initial=np.inf))
        )
        later, places = np.unique(times_ms[is_later], return_inverse=True)
        if later.size:
            # Grouped at once, since a backlog can bring hours of them.
            sizes = np.bincount(places, trials[is_later] + 1e-9).astype(float)
            firsts = self._groups(later, sizes, now_ms, float(self._sizes().sum()) if later.size > 1 else 0)
            before = np.searchsorted(self.starts_ms, later[firsts])
            self.starts_ms = np.insert(self.starts_ms, before, later[firsts])
            self.means_ms = np.insert(self.means_ms, before, mean_times(later, sizes, firsts))
            self._stacked = np.insert(self._stacked, before, 0, axis=0)

    def make_room(self, offers: int) -> None:
        self._stacked = _with_offers(self._stacked, offers)

    def index_of(self, times_ms: Floats) -> NDArray[np.intp]:
        return np.maximum(np.searchsorted(self.starts_ms, times_ms, "right") - 1, 0)

    def fold(self, encoded_updates: bytes, now_ms: int, metric: int = 0) -> None:
        """Adds that metric's updates to the sums and the delays."""
        updates = np.frombuffer(encoded_updates, _UPDATES)
        metrics = updates["stratum"] // _BYTE**2
        updates = updates[(metrics == metric) | ((metrics > metric) & (updates["kind"] == UpdateKind.TRIALS))]
        if not updates.size:
            return
        times_ms, kinds = updates["decided_at_ms"], updates["kind"]
        offers, segments = np.divmod(updates["stratum"].astype(int) % _BYTE**2, _BYTE)
        self.make_room(offers.max() + 1)
        self.open(times_ms[kinds == UpdateKind.TRIALS], updates["trials"][kinds == UpdateKind.TRIALS], now_ms)
        if len(self.starts_ms):
            places = self.index_of(times_ms), offers, segments, updates["variant"].astype(int)
            is_inverse = kinds == UpdateKind.INVERSE
            for name, sums in self.sums._asdict().items():
                np.add.at(sums, places, updates[name] * ~is_inverse)
            if is_inverse.any():
                for name, sums in zip(("trials", "total"), self.inverse_sums(), strict=True):
                    np.add.at(sums, places, updates[name] * is_inverse)
        counted, late, reopened = (
            np.bincount(bucket_of(updates["delay_ms"][kinds == kind]), minlength=BUCKETS)
            for kind in (UpdateKind.COUNTED, UpdateKind.LATE, UpdateKind.REOPENED)
        )
        self.counted_delays += counted + reopened
        self.late_delays += late - reopened
        self.merge(now_ms)

    def merge(self, now_ms: float) -> None:
        """Joins neighbouring cohorts that have become narrow for their age, and fit in one period."""
        sizes = self._sizes()
        if len(firsts := self._groups(self.starts_ms, sizes, now_ms)) < len(sizes):
            self.starts_ms, self.means_ms = self.starts_ms[firsts], mean_times(self.means_ms, sizes, firsts)
            self._stacked = np.array([group.sum(0) for group in np.split(self._stacked, firsts[1:])])

    def refine(self, encoded_updates: bytes, from_ms: float, to_ms: float | None, now_ms: int) -> None:
        """Replaces the sums of the trials from one time up to another, or to the end, by these updates."""
        starts_ms, means_ms, stacked = self.starts_ms, self.means_ms, self._stacked
        first, last = np.searchsorted(starts_ms, [from_ms, to_ms or np.inf])
        self.starts_ms, self.means_ms = starts_ms[:first], means_ms[:first]
        self._stacked, self.kept_start_ms = stacked[:first].copy(), to_ms
        self.fold(encoded_updates, now_ms)
        if to_ms is not None:
            # What the replaced cohorts hold of later trials stays in one, under the first offer.
            rest = (stacked[:last].sum((0, 2)) - self._stacked.sum((0, 2)))[None, :, None]
            parts, offers = (self._stacked, rest, stacked[last:]), self._stacked.shape[-3]
            self._stacked = np.concatenate([_with_offers(part, offers) for part in parts])
            self.starts_ms = np.concatenate([self.starts_ms, [to_ms], starts_ms[last:]])
            self.means_ms = np.concatenate(
                [self.means_ms, [means_ms[:last].max(initial=to_ms)], means_ms[last:]]
            )

    def weigh(self, now_ms: float, window_ms: float, half_life_ms: float | None) -> WeighedCohorts:
        ages_ms = np.maximum(now_ms - self.means_ms, 0)
        lived, faded = passed(np.minimum(ages_ms, window_ms)), decay(ages_ms, half_life_ms)
        shares = arrivals(self.counted_delays, self._trials(), lived, prior=1)
        undue_share = np.moveaxis(1 - shares @ lived.T, -1, 0)[..., None, None, None]
        sizes = self._sizes() * faded + 1e-100
        firsts = _period_starts(sizes)
        # A row for each period, with its cohorts' weights.
        weights = np.repeat(np.eye(len(firsts)), np.diff([*firsts, len(sizes)]), axis=1) * faded
        periods = np.tensordot(weights, self._stacked, 1).swapaxes(0, 1)
        # The rows that count trials are the first of the sums, and the first of any inverse sums.
        undue = np.tensordot(weights, undue_share[:, None] * self._stacked[:, ::_SUMS], 1).swapaxes(0, 1)
        periods[::_SUMS] -= undue
        times_ms = mean_times(self.means_ms, sizes, firsts)
        return WeighedCohorts(
            Sums(*periods[:_SUMS]),
            periods[_SUMS:],
            np.add.reduceat(sizes, firsts),
            times_ms,
            undue[0].sum((0, -3)),
            shares,
        )

    def curve(self, now_ms: float) -> tuple[Floats, Floats]:
        """Returns ages up to the oldest seen, and the share of rewards that arrive by each, late ones too."""
        ages_ms = np.maximum(now_ms - self.means_ms, 0)
        shares = arrivals(self.counted_delays + self.late_delays, self._trials(), passed(ages_ms), prior=0)
        points_ms = np.unique(np.minimum(EDGES_MS[1:], max(ages_ms.max(), EDGES_MS[1])))
        return points_ms, np.minimum(passed(points_ms) @ shares, 1)

    def to_bytes(self) -> bytes:
        arrays = self.starts_ms, self.means_ms, self._stacked, (self.counted_delays, self.late_delays)
        return msgspec.msgpack.encode([Packed.of(array) for array in arrays])

    @classmethod
    def from_bytes(cls, data: bytes, shape: tuple[int, int]) -> Self:
        starts, means, stacked, delays = msgspec.msgpack.decode(data, type=list[Packed])
        cohorts = cls(shape)
        cohorts.starts_ms, cohorts.means_ms = starts.unpack(), means.unpack()
        sums = stacked.unpack(*shape)
        cohorts._stacked = sums if sums.ndim == 5 else sums[:, :, None]  # schema 0001 had no offers
        cohorts.counted_delays, cohorts.late_delays = delays.unpack()
        return cohorts

    def _trials(self) -> Floats:
        """Returns each cohort's number of trials, (..., cohorts)."""
        trials: Floats = np.einsum("c...ogk->...c", self.sums.trials)
        return trials

    def _sizes(self) -> Floats:
        """Returns each cohort's mean number of trials over the simulated runs, and never quite 0."""
        trials = self._trials()
        sizes: Floats = np.abs(trials.mean(tuple(range(trials.ndim - 1)))) + 1e-9
        return sizes

    def _groups(self, starts_ms: Floats, sizes: Floats, now_ms: float, earlier: float = 0) -> list[int]:
        """Returns the first index of each run of cohorts that is narrow for its age and fits in a period."""
        starts, counts = starts_ms.tolist(), (earlier + np.cumsum(sizes)).tolist()
        firsts, before = [0], earlier
        for index, end_ms in enumerate([*starts[1:], now_ms][1:], 1):
            is_narrow = end_ms - starts[firsts[-1]] <= _SPAN * (now_ms - end_ms)
            is_small = counts[index] - before <= period_length(before, counts[-1])
            if not (is_narrow and is_small) or starts[index] == self.kept_start_ms:
                firsts.append(index)
                before = counts[index - 1]
        return firsts


def _period_starts(sizes: Floats) -> list[int]:
    """Returns the first cohort of each period. A cohort goes where most of it fits."""
    firsts, before, held, total = [], 0.0, np.inf, float(sizes.sum())
    for index, size in enumerate(sizes.tolist()):
        if held + size / 2 > period_length(before, total):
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


def _with_offers(sums: Floats, offers: int) -> Floats:
    more = offers - sums.shape[-3]
    return np.pad(sums, [*[(0, 0)] * (sums.ndim - 3), (0, more), (0, 0), (0, 0)]) if more > 0 else sums
