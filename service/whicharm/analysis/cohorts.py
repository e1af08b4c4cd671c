"""Trials and rewards by when the trial was decided, so that each can be weighed by its age.

Old cohorts merge, so there are about a hundred however long the experiment has run.
"""

from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from whicharm.analysis import delay
from whicharm.analysis.arrays import Packed
from whicharm.policies import Floats

# Along the first axis of `sums`. A reward's excess is what it is worth over the missing reward.
TRIALS, EXCESS, SQUARES = range(3)
# A cohort may span this share of its age.
_SPAN = 0.25


@dataclass(frozen=True)
class Weighed:
    sums: Floats  # (3, ..., segments, K): faded, with each trial counted by the share of its rewards now due
    undue: Floats  # (..., segments, K): the rest of the faded trials
    arrivals: Floats  # (..., buckets)


def fade(ages_ms: Floats, half_life_ms: float | None) -> Floats:
    return np.ones(np.shape(ages_ms)) if half_life_ms is None else np.exp2(-ages_ms / half_life_ms)


class Cohorts:
    def __init__(self, shape: tuple[int, ...]) -> None:
        """`shape` is (..., segments, K). Runs along the leading axes share their times."""
        self.starts_ms = np.zeros(0)
        self.means_ms = np.zeros(0)
        self.sums = np.zeros((0, 3, *shape))
        # Rewards by the bucket of their delay: those that counted, and those that were late.
        self.delays = np.zeros((2, *shape[:-2], delay.BUCKETS))

    def open(self, times_ms: Floats, now_ms: float) -> None:
        """Adds empty cohorts for these trials, unless they belong to those there are."""
        later = np.unique(times_ms[times_ms > self.means_ms.max(initial=-np.inf)])
        # Grouped at once, since a backlog can bring hours of them.
        _, firsts = np.unique(
            np.floor(-np.log1p(np.maximum(now_ms - later, 0)) / _SPAN * 2), return_index=True
        )
        if later.size:
            means_ms = np.add.reduceat(later - now_ms, firsts) / np.diff([*firsts, len(later)]) + now_ms
            self.starts_ms, self.means_ms = (
                np.append(self.starts_ms, later[firsts]),
                np.append(self.means_ms, means_ms),
            )
            self.sums = np.concatenate([self.sums, np.zeros((len(firsts), *self.sums.shape[1:]))])

    def index_of(self, times_ms: Floats) -> NDArray[np.intp]:
        return np.maximum(np.searchsorted(self.starts_ms, times_ms, "right") - 1, 0)

    def merge(self, now_ms: float) -> None:
        starts, firsts = self.starts_ms.tolist(), [0]
        for index, end_ms in enumerate([*starts[2:], now_ms], 1):
            if index < len(starts) and end_ms - starts[firsts[-1]] > _SPAN * (now_ms - end_ms):
                firsts.append(index)
        if len(firsts) < len(starts):
            sizes = self.sums[:, TRIALS].reshape(len(starts), -1).sum(-1) + 1e-9
            offsets = np.add.reduceat(sizes * (self.means_ms - now_ms), firsts) / np.add.reduceat(
                sizes, firsts
            )
            self.starts_ms, self.means_ms = self.starts_ms[firsts], now_ms + offsets
            self.sums = np.array([each.sum(0) for each in np.split(self.sums, firsts[1:])])

    def weigh(self, now_ms: float, window_ms: float, half_life_ms: float | None) -> Weighed:
        ages_ms = np.maximum(now_ms - self.means_ms, 0)
        lived, faded = delay.passed(np.minimum(ages_ms, window_ms)), fade(ages_ms, half_life_ms)
        arrivals = delay.arrivals(self.delays[0], self._trials(), lived, prior=1)
        sums = np.tensordot(faded, self.sums, 1)
        undue = np.einsum("...c,c...gk->...gk", (1 - arrivals @ lived.T) * faded, self.sums[:, TRIALS])
        sums[TRIALS] -= undue
        return Weighed(sums, undue, arrivals)

    def curve(self, now_ms: float) -> tuple[Floats, Floats]:
        """Ages up to the oldest seen, and the share of rewards that arrive by each, late ones included."""
        ages_ms = np.maximum(now_ms - self.means_ms, 0)
        arrivals = delay.arrivals(self.delays.sum(0), self._trials(), delay.passed(ages_ms), prior=0)
        points_ms = np.unique(np.minimum(delay.EDGES_MS[1:], max(ages_ms.max(), delay.EDGES_MS[1])))
        return points_ms, np.minimum(delay.passed(points_ms) @ arrivals, 1)

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(
            [Packed.of(each) for each in (self.starts_ms, self.means_ms, self.sums, self.delays)]
        )

    @classmethod
    def from_bytes(cls, data: bytes, shape: tuple[int, int]) -> Self:
        starts, means, sums, delays = msgspec.msgpack.decode(data, type=list[Packed])
        cohorts = cls(shape)
        cohorts.starts_ms, cohorts.means_ms = starts.unpack(), means.unpack()
        cohorts.sums, cohorts.delays = sums.unpack(*shape), delays.unpack()
        return cohorts

    def _trials(self) -> Floats:
        trials: Floats = np.einsum("c...gk->...c", self.sums[:, TRIALS])
        return trials
