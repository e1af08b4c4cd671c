"""The sequential test: running sums of matured trials, from which the verdict and the gain follow.

The service and the simulator both feed it blocks up to `checkpoint` trials, then call `judge`. Checkpoints
and estimates depend on nothing but the order of the trials, so one history always gives one verdict.
"""

from collections.abc import Iterable, Iterator
from typing import Self

import msgspec
import numpy as np

from whicharm.inference import gain
from whicharm.inference.pairwise import ALL, Differences, PairwiseScores
from whicharm.inference.personalisation import PersonalisationSums
from whicharm.policies import Bools, Floats
from whicharm.stats.beta import Beta
from whicharm.stats.sums import Block, Individuals, Packed, Sums, dispersion

FALSE_WINNER_RATE = 0.05
# With `planned_trials`, the one look takes this much of that rate, and the sequence the rest.
_LOOK_RATE = 0.04
_FIRST_CHECKPOINT = 20
# An array with more numbers than this is stored in slices of this many.
_SLICE_NUMBERS = 100_000
_FIRST_SCHEMA_ARRAYS = 12


def next_checkpoint(judged_trials: int, variants: int, planned: int | None = None) -> int:
    """Returns the trial count at which to judge next: 2% more, clamped so steps are neither tiny nor huge."""
    step = min(max(10 * variants, judged_trials // 50), max(20_000, 100 * variants))
    checkpoint = judged_trials + step if judged_trials else _FIRST_CHECKPOINT
    return planned if planned and judged_trials < planned < checkpoint else checkpoint


class SequentialTest:
    def __init__(
        self, variants: int, runs: tuple[int, ...] = (), segments: int = 1, planned: int | None = None
    ) -> None:
        shape, self.planned = (*runs, variants), planned
        self.pairs = PairwiseScores(segments, shape)
        self.gain, self.personalisation = gain.GainSums(runs), PersonalisationSums(variants)
        self._served, self._offers = np.zeros((3, segments, *shape)), np.zeros((2, segments, *shape))
        # Views of those two, each (segments, ..., K).
        self.served = Sums(*self._served)
        self.offered_trials = self._offers[0]  # of all variants, while each was on offer
        self.judged_trials = self._unjudged_trials = 0
        self._estimate()

    @property
    def trials(self) -> Floats:
        return np.asarray(self.served.trials.sum(0))

    @property
    def successes(self) -> Floats:
        return np.asarray(self.served.total.sum(0))

    @property
    def offered(self) -> Bools:
        return np.asarray(self.offered_trials.reshape(-1, self._offers.shape[-1]).any(0))

    @property
    def variants(self) -> int:
        return max(2, int(self.offered.sum()))

    @property
    def checkpoint(self) -> int:
        return next_checkpoint(self.judged_trials, self.variants, self.planned)

    @property
    def alpha(self) -> float:
        """The error rate of each pair's confidence sequence."""
        return (FALSE_WINNER_RATE - (_LOOK_RATE if self.planned else 0)) / (self.variants - 1)

    @property
    def rarer_outcomes(self) -> Floats:
        """How many successes, or failures if those are fewer, the trials are worth in 0-or-1 rewards."""
        rarer = np.minimum(self.successes.sum(-1), (self.trials - self.successes).sum(-1))
        return np.asarray(rarer / self.dispersion[..., 0])

    def add(self, block: Block | Individuals) -> None:
        if isinstance(block, Individuals):
            self._add_individuals(block)
            return
        self.pairs.add(block, self._pooled_rate)
        self.gain.add(block, self._rates, self.dispersion)
        sums = np.array(block.sums)
        self._served[:, block.segment] += sums
        self._offers[:, block.segment] += sums[:2].sum(-1, keepdims=True) * ~np.isnan(block.allocation)

    def _add_individuals(self, trials: Individuals) -> None:
        self.pairs.add_individuals(trials, self._pooled_rate)
        self.gain.add_individuals(trials, self._rates, self.dispersion)
        self.personalisation.add(trials, self._pooled_rate)
        self._served[:, 0] += Sums.by_variant(trials.variants, trials.rewards, self._served.shape[-1])
        offered = ~np.isnan(trials.allocations)
        self._offers[:, 0] += offered.sum(0), trials.rewards @ offered

    def add_to_gain(self, block: Block | Individuals) -> None:
        """Adds trials past the last checkpoint to the gain alone. The test must not be stored afterwards."""
        if isinstance(block, Individuals):
            self.gain.add_individuals(block, self._rates, self.dispersion)
            self._unjudged_trials += len(block.rewards)
        else:
            self.gain.add(block, self._rates, self.dispersion)
            self._unjudged_trials += round(block.sums.trials.sum())

    def judge(self, first_look: Bools | None = None) -> None:
        """If the trials are being judged anew, the planned look can only confirm what its first one found."""
        self.judged_trials = round(self.trials.sum(-1).max())
        self._estimate()
        self.pairs.judge(self.dispersion, self.alpha)
        if self.judged_trials == self.planned:
            pairs = np.ones(self.pairs.proven.shape, bool) if first_look is None else first_look
            self.pairs.judge(self.dispersion, _LOOK_RATE / (self.variants - 1), pairs)

    def differences(self, rows: slice = ALL) -> Differences:
        return self.pairs.differences(self.dispersion, self.alpha, rows)

    def beaten(self, enabled: Bools) -> Bools:
        return np.asarray((self.pairs.beats & enabled[..., None]).any(-2))

    def winners(self, enabled: Bools) -> Bools:
        """Returns a mask of the variant, if any, that beats every other enabled one."""
        wins = (self.pairs.beats & enabled).sum(-1)
        winners: Bools = enabled & (wins > 0) & (wins == enabled.sum() - 1)
        return winners

    def gain_has_floor(self, promised: float) -> Bools:
        return self.gain.has_floor(promised, self.variants, self.judged_trials + self._unjudged_trials)

    def gain_has_rewards(self) -> Bools:
        return self.rarer_outcomes >= gain.MIN_REWARDS

    def to_bytes(self) -> bytes:
        """Serialises the sums. A large array leaves only its shape here; `slices` yields its numbers."""
        packed = [
            Packed(array.shape, b"") if array.size > _SLICE_NUMBERS else Packed.of(array)
            for array in self._arrays()
        ]
        return msgspec.msgpack.encode(packed)

    def slices(self) -> Iterator[tuple[int, int, bytes]]:
        """Yields (array index, first row, little-endian doubles) for each non-zero slice of a large array."""
        for part, array in enumerate(self._arrays()):
            if array.size > _SLICE_NUMBERS:
                # Whole rows, so that each still has its place once variants are added.
                rows, height = array.reshape(-1, array.shape[-1]), _SLICE_NUMBERS // array.shape[-1]
                for start in range(0, len(rows), height):
                    if rows[start : start + height].any():
                        yield part, start, rows[start : start + height].astype("<f8").tobytes()

    @classmethod
    def from_bytes(
        cls,
        data: bytes,
        variants: int,
        segments: int = 1,
        slices: Iterable[tuple[int, int, bytes]] = (),
        planned: int | None = None,
    ) -> Self:
        """Restores a stored test, with room for the variants and segments added since."""
        test, stored = cls(variants, (), segments, planned), msgspec.msgpack.decode(data, type=list[Packed])
        arrays = test._arrays()
        for array, packed in zip(arrays, stored, strict=False):
            if packed.data:
                array[...] = packed.unpack(*array.shape)
        for part, start, numbers in slices:
            *leading, width = stored[part].shape
            rows = np.frombuffer(numbers, "<f8").reshape(-1, width)
            places = np.unravel_index(start + np.arange(len(rows)), leading)
            arrays[part][..., :width][places] = rows
        test.judged_trials = round(test.trials.sum())
        test._estimate()
        if len(stored) == _FIRST_SCHEMA_ARRAYS:  # it kept no centre, which was the pooled rate at each time
            np.multiply(test.pairs.overlap, test._pooled_rate, out=test.pairs.centre)
        return test

    def _arrays(self) -> list[Floats]:
        """Returns the arrays to store. Their order is part of the stored format."""
        pairs, sums = self.pairs, self.gain
        return [
            *(self._served, self._offers, pairs.segment_trials),
            *(pairs.score, pairs.observed_variance, pairs.expected_variance, pairs.overlap, pairs.proven),
            *(sums.estimate, sums.observed_variance, sums.expected_variance, sums.lowest_probability),
            *(pairs.centre, self.personalisation.stacked),
        ]

    def _estimate(self) -> None:
        pooled = Sums(*self._served.sum(1).sum(-1, keepdims=True))
        self._pooled_rate = pooled.total / np.maximum(pooled.trials, 1)
        counts = Beta(self.successes, self.trials - self.successes)
        self._rates = counts.plus(counts.prior()).rates
        self.dispersion = dispersion(pooled)
