"""Weighs trials by their age, since their rewards take time to arrive and old evidence may fade.

Trials are summed in cohorts, by when they were decided. Old cohorts merge, so there are about a hundred
however long the experiment has run. The delay curve says what share of the rewards arrives by each age.
"""

import struct
from enum import IntEnum
from typing import NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from whicharm.policies import Floats
from whicharm.stats.sums import Packed, Sums

# Delays run from milliseconds to months, so each bucket is half as wide again as the last.
EDGES_MS = np.concatenate([[0], 10 * 1.5 ** np.arange(54)])
BUCKETS = len(EDGES_MS) - 1
_WIDTHS_MS = np.diff(EDGES_MS)
# A cohort may span this share of its age.
_SPAN = 0.25


class UpdateKind(IntEnum):
    TRIALS = -1
    COUNTED = 0
    LATE = 1
    SILENT = 2  # a reward that says nothing about delays
    REOPENED = 3  # a reward that was late until the window was widened


# What some trials, or one reward, add to the cohorts. Updates are cheap to store, and are folded in later.
_UPDATE_FIELDS = ("decided_at_ms", "segment", "variant", *Sums._fields, "delay_ms", "kind")
_UPDATES = np.dtype([(name, "<f8") for name in _UPDATE_FIELDS])
encode_update = struct.Struct(f"<{len(_UPDATE_FIELDS)}d").pack


class WeighedCohorts(NamedTuple):
    sums: Sums  # (..., segments, K): faded, with each trial counted by the share of its rewards now due
    undue: Floats  # (..., segments, K): the rest of the faded trials
    arrivals: Floats  # (..., buckets): each bucket's share of the rewards


class Cohorts:
    def __init__(self, shape: tuple[int, ...]) -> None:
        """`shape` is (..., segments, K). Simulated runs, along the leading axes, share their times."""
        self.starts_ms = np.zeros(0)
        self.means_ms = np.zeros(0)
        self._stacked = np.zeros((0, len(Sums._fields), *shape))
        # Rewards by the bucket of their delay.
        self.counted_delays, self.late_delays = np.zeros((2, *shape[:-2], BUCKETS))

    @property
    def sums(self) -> Sums:
        """Views that can be added to, each (cohorts, ..., segments, K)."""
        return Sums(*self._stacked.swapaxes(0, 1))

    def open(self, times_ms: Floats, now_ms: float) -> None:
        """Adds empty cohorts for trials decided at these times, unless existing cohorts cover them."""
        later = np.unique(times_ms[times_ms > self.means_ms.max(initial=-np.inf)])
        # Grouped at once, since a backlog can bring hours of them.
        age_groups = np.floor(-np.log1p(np.maximum(now_ms - later, 0)) / _SPAN * 2)
        _, firsts = np.unique(age_groups, return_index=True)
        if later.size:
            means_ms = np.add.reduceat(later - now_ms, firsts) / np.diff([*firsts, len(later)]) + now_ms
            self.starts_ms = np.append(self.starts_ms, later[firsts])
            self.means_ms = np.append(self.means_ms, means_ms)
            self._stacked = np.concatenate([self._stacked, np.zeros((len(firsts), *self._stacked.shape[1:]))])

    def index_of(self, times_ms: Floats) -> NDArray[np.intp]:
        return np.maximum(np.searchsorted(self.starts_ms, times_ms, "right") - 1, 0)

    def fold(self, encoded_updates: bytes, now_ms: int) -> None:
        """Adds the updates to the sums and the delays."""
        if not encoded_updates:
            return
        updates = np.frombuffer(encoded_updates, _UPDATES)
        times_ms, kinds = updates["decided_at_ms"], updates["kind"]
        self.open(times_ms[kinds == UpdateKind.TRIALS], now_ms)
        if len(self.starts_ms):
            places = self.index_of(times_ms), updates["segment"].astype(int), updates["variant"].astype(int)
            for name, sums in self.sums._asdict().items():
                np.add.at(sums, places, updates[name])
        counted, late, reopened = (
            np.bincount(bucket_of(updates["delay_ms"][kinds == kind]), minlength=BUCKETS)
            for kind in (UpdateKind.COUNTED, UpdateKind.LATE, UpdateKind.REOPENED)
        )
        self.counted_delays += counted + reopened
        self.late_delays += late - reopened
        self.merge(now_ms)

    def merge(self, now_ms: float) -> None:
        """Joins neighbouring cohorts that have become narrow for their age."""
        starts, firsts = self.starts_ms.tolist(), [0]
        for index, end_ms in enumerate([*starts[2:], now_ms], 1):
            if index < len(starts) and end_ms - starts[firsts[-1]] > _SPAN * (now_ms - end_ms):
                firsts.append(index)
        if len(firsts) < len(starts):
            sizes = self.sums.trials.reshape(len(starts), -1).sum(-1) + 1e-9
            weighted_ms = np.add.reduceat(sizes * (self.means_ms - now_ms), firsts)
            offsets = weighted_ms / np.add.reduceat(sizes, firsts)
            self.starts_ms, self.means_ms = self.starts_ms[firsts], now_ms + offsets
            self._stacked = np.array([group.sum(0) for group in np.split(self._stacked, firsts[1:])])

    def weigh(self, now_ms: float, window_ms: float, half_life_ms: float | None) -> WeighedCohorts:
        ages_ms = np.maximum(now_ms - self.means_ms, 0)
        lived, faded = passed(np.minimum(ages_ms, window_ms)), fade(ages_ms, half_life_ms)
        arrivals = self._arrivals(self.counted_delays, lived, prior=1)
        sums = Sums(*np.tensordot(faded, self._stacked, 1))
        undue = np.einsum("...c,c...gk->...gk", (1 - arrivals @ lived.T) * faded, self.sums.trials)
        return WeighedCohorts(sums._replace(trials=sums.trials - undue), undue, arrivals)

    def curve(self, now_ms: float) -> tuple[Floats, Floats]:
        """Returns ages up to the oldest seen, and the share of rewards that arrive by each, late ones too."""
        ages_ms = np.maximum(now_ms - self.means_ms, 0)
        arrivals = self._arrivals(self.counted_delays + self.late_delays, passed(ages_ms), prior=0)
        points_ms = np.unique(np.minimum(EDGES_MS[1:], max(ages_ms.max(), EDGES_MS[1])))
        return points_ms, np.minimum(passed(points_ms) @ arrivals, 1)

    def to_bytes(self) -> bytes:
        arrays = self.starts_ms, self.means_ms, self._stacked, (self.counted_delays, self.late_delays)
        return msgspec.msgpack.encode([Packed.of(array) for array in arrays])

    @classmethod
    def from_bytes(cls, data: bytes, shape: tuple[int, int]) -> Self:
        starts, means, stacked, delays = msgspec.msgpack.decode(data, type=list[Packed])
        cohorts = cls(shape)
        cohorts.starts_ms, cohorts.means_ms = starts.unpack(), means.unpack()
        cohorts._stacked = stacked.unpack(*shape)
        cohorts.counted_delays, cohorts.late_delays = delays.unpack()
        return cohorts

    def _arrivals(self, rewards: Floats, lived: Floats, prior: float) -> Floats:
        """Returns each bucket's share of the rewards, scaled to sum to 1 at the oldest age seen.

        `rewards` is (..., buckets) and `lived` (cohorts, buckets). A bucket's rate is its rewards over the
        trials old enough to have reached it. Each gets 1/rate pseudo-trials too, so that one reward in a
        thin bucket cannot dominate.
        """
        trials = np.einsum("c...gk->...c", self.sums.trials)
        pseudo_trials = (trials.sum(-1, keepdims=True) + 1) / (rewards.sum(-1, keepdims=True) + 1)
        rates = (rewards + prior / BUCKETS) / (trials @ lived + pseudo_trials)
        shares: Floats = rates / np.maximum(rates @ lived.max(0, initial=0), 1e-300)[..., None]
        return shares


def bucket_of(delays_ms: Floats) -> NDArray[np.intp]:
    return np.clip(np.searchsorted(EDGES_MS, delays_ms, "right") - 1, 0, BUCKETS - 1)


def passed(ages_ms: Floats) -> Floats:
    """Returns how much of each bucket a trial of each age has lived through. The first counts at once."""
    shares: Floats = np.clip((ages_ms[..., None] - EDGES_MS[:-1]) / _WIDTHS_MS, 0, 1)
    shares[..., 0] = 1
    return shares


def fade(ages_ms: Floats, half_life_ms: float | None) -> Floats:
    return np.ones(np.shape(ages_ms)) if half_life_ms is None else np.exp2(-ages_ms / half_life_ms)
