"""Sums trials by group, for a breakdown: each variant beside the control, at each age.

The weights are those of `pairwise.py`. A trial's groups are worked out once. Its weights then wait, summed
with those of its neighbours in time, until they have all reached the next age.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from whicharm.inference.pairwise import moments_for, pair_weights, places_for
from whicharm.model.metric import Aggregate
from whicharm.policies import Floats
from whicharm.stats.frame import Frame
from whicharm.stats.sums import Ints

# The last axis of the sums: a variant's trials, the control's beside it, and its own beside the control.
SIDES = ALONE, CONTROL, BESIDE = range(3)
# Trials that wait together were decided within this share of the age that they wait for.
_SHARE_OF_AGE = 1 / 8


def sum_by_group(frame: Frame, groups: Ints, slots: Sequence[int], shape: tuple[int, int, int]) -> Floats:
    """Returns the frame's sums with each trial's weight and with its square, as (2, *shape, slots, sides).

    `shape` is (moments, ages, groups). `groups` has each row's group under each attribute, as (attributes,
    rows), and no two attributes share a number. The first of `slots` is the control.
    """
    size, columns = (*shape[1:], len(slots), len(SIDES)), np.arange(len(slots))
    column_of = np.full(frame.allocations.shape[1], -1)
    column_of[list(slots)] = columns
    own = column_of[frame.variants]
    summed, controls, rivals = (np.flatnonzero(each) for each in (own >= 0, own == 0, own > 0))

    def weights_beside(rows: Ints, others: Sequence[int]) -> Floats:
        return pair_weights(frame, rows, np.array(others, np.intp)[None]).ravel()

    rows = np.concatenate([summed, controls.repeat(len(slots) - 1), rivals])
    cells = np.concatenate(
        [
            own[summed] * len(SIDES) + ALONE,
            np.tile(columns[1:], len(controls)) * len(SIDES) + CONTROL,
            own[rivals] * len(SIDES) + BESIDE,
        ]
    )
    alone = pair_weights(frame, summed, frame.variants[summed, None]).ravel()
    weights = np.concatenate([alone, weights_beside(controls, slots[1:]), weights_beside(rivals, slots[:1])])
    places = ((frame.ages[rows] * shape[2] + groups[:, rows]) * math.prod(size[-2:]) + cells).ravel()
    sums = [
        np.bincount(places, np.tile(moment * weights**power, len(groups)), math.prod(size))
        for power in (1, 2)
        for moment in frame.moments[: shape[0], rows]
    ]
    return np.reshape(sums, (2, shape[0], *size)).astype(float)


@dataclass
class GroupSums:
    """The sums of `sum_by_group` over trials that are growing older.

    As in `PairwiseSums`, several ages are followed by one more place, for the final trials' whole outcomes.
    """

    ages_ms: list[int]
    through_ms: list[int]  # for each age: the trials decided up to this time have reached it
    trials: Floats  # of each group, whatever their variant
    sums: Floats
    # Trials' weights, by the age that they wait for and a time by which they had all been decided.
    waiting: dict[tuple[int, int], Floats] = field(default_factory=dict)

    @classmethod
    def empty(cls, ages_ms: list[int], aggregate: Aggregate, groups: int, variants: int) -> Self:
        shape = 2, moments_for(aggregate), places_for(len(ages_ms)), groups, variants, len(SIDES)
        return cls(ages_ms, [-1] * len(ages_ms), np.zeros(groups), np.zeros(shape))

    def advance(self, now_ms: int, last_ms: int) -> None:
        """Lets the trials grow older. `last_ms` is when the last was decided. Their rewards must follow."""
        for age, age_ms in enumerate(self.ages_ms):
            step_ms = self._step_ms(age)
            through_ms = last_ms if last_ms + age_ms <= now_ms else (now_ms - age_ms) // step_ms * step_ms
            through_ms = self.through_ms[age] = max(self.through_ms[age], through_ms)
            for key in [key for key in self.waiting if key[0] == age and min(key[1], last_ms) <= through_ms]:
                self._hold(self.waiting.pop(key), range(age, age + 1), key[1])

    def add_trials(self, frame: Frame, groups: Ints, slots: Sequence[int], decided_ms: Ints) -> None:
        """Adds trials, without their rewards, at each age that they have reached: the first at least."""
        reached = (decided_ms[:, None] <= self.through_ms).sum(1)
        is_final, steps_ms = reached == len(self.ages_ms), np.take(self._steps_ms, reached)
        ends_ms = np.where(is_final, 0, -(-decided_ms // steps_ms) * steps_ms)
        keys, batches = np.unique(ends_ms * len(self._steps_ms) + reached, return_inverse=True)
        sums = sum_by_group(frame._replace(ages=batches), groups, slots, (1, len(keys), len(self.trials)))
        for batch, key in enumerate(keys.tolist()):
            end_ms, ages = divmod(key, len(self._steps_ms))
            self._hold(sums[:, 0, batch], range(ages), end_ms)

    def count(self, groups: Ints) -> None:
        self.trials = self.trials + np.bincount(groups.ravel(), minlength=len(self.trials))

    def add_rewards(self, frame: Frame, groups: Ints, slots: Sequence[int]) -> None:
        """Adds what rewards bring at the frame's ages."""
        _, moments, places, count, *_ = self.sums.shape
        self.sums += sum_by_group(frame, groups, slots, (moments, places, count))

    def rearrange(self, columns: Sequence[int]) -> None:
        """Keeps these variants' columns, in this order. −1 gives an empty column, for a new variant."""

        def taken(sums: Floats) -> Floats:
            return np.asarray(sums[..., columns, :] * (np.array(columns) >= 0)[:, None])

        self.sums, self.waiting = taken(self.sums), {key: taken(each) for key, each in self.waiting.items()}

    @property
    def _steps_ms(self) -> list[int]:
        return [self._step_ms(age) for age in range(len(self.ages_ms) + 1)]

    def _step_ms(self, age: int) -> int:
        """Returns the time whose trials reach the age together. Each step is two of the one before."""
        return math.ceil(_SHARE_OF_AGE * self.ages_ms[0]) << age if age else 1

    def _hold(self, weights: Floats, ages: range, end_ms: int) -> None:
        """Adds trials' weights at these ages, and keeps them for the next."""
        is_final = ages.stop == len(self.ages_ms)
        self.sums[:, 0, ages.start : None if is_final else ages.stop] += weights[:, None]
        if not is_final:
            step_ms = self._step_ms(ages.stop)
            key = ages.stop, -(-end_ms // step_ms) * step_ms
            self.waiting[key] = self.waiting.get(key, 0) + weights
