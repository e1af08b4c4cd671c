"""Matured trials, summed so that the verdict and the gain can be read off.

The service and the simulator both feed it blocks up to `checkpoint` trials, then call `judge`. Checkpoints
and estimates depend on nothing but the order of the trials, so one history always gives one verdict.
"""

from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from whicharm.analysis import gain
from whicharm.analysis.arrays import Packed
from whicharm.analysis.blocks import Block
from whicharm.analysis.pairs import Pairs
from whicharm.analysis.posterior import dispersion, shrunk_rates
from whicharm.policies import Floats

FIRST_CHECKPOINT = 20


def next_checkpoint(judged_trials: int, variants: int) -> int:
    """2% further on, within limits that bound the work of judging often and of one long step."""
    if not judged_trials:
        return FIRST_CHECKPOINT
    return judged_trials + min(max(10 * variants, judged_trials // 50), max(20_000, 100 * variants))


class Ledger:
    def __init__(self, variants: int, runs: tuple[int, ...] = (), segments: int = 1) -> None:
        shape = (*runs, variants)
        self.pairs = Pairs(segments, shape)
        self.gain = gain.GainSums(runs)
        self.trials = np.zeros(shape)
        self.successes = np.zeros(shape)
        self.squares = np.zeros(shape)
        self.offered = np.zeros(variants)  # 1 for each variant that has ever been on offer
        self.judged_trials = 0
        self._estimate()

    @property
    def variants(self) -> int:
        return max(2, int(self.offered.sum()))

    @property
    def checkpoint(self) -> int:
        return next_checkpoint(self.judged_trials, self.variants)

    def add(self, block: Block) -> None:
        self.pairs.add(block, self._pooled_rate)
        self.gain.add(block, self._rates, self._dispersion)
        self.trials += block.trials
        self.successes += block.successes
        self.squares += block.squares
        self.offered[~np.isnan(block.allocation).reshape(-1, len(self.offered)).all(0)] = 1

    def judge(self) -> None:
        self.judged_trials = round(self.trials.sum(-1).max())
        self._estimate()
        self.pairs.judge(self._dispersion, self.variants)

    def differences(self) -> tuple[Floats, Floats, Floats]:
        return self.pairs.differences(self._dispersion, self.variants)

    def beaten(self, enabled: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.asarray((self.pairs.beats & enabled[..., None]).any(-2))

    def winners(self, enabled: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """True for the variant, if any, that beats every other enabled one."""
        wins = (self.pairs.beats & enabled).sum(-1)
        winners: NDArray[np.bool_] = enabled & (wins > 0) & (wins == enabled.sum() - 1)
        return winners

    def drift_corrections(self) -> Floats:
        """Successes to add, so that each rate differs from the busiest variant's as it did side by side."""
        busiest = self.trials.argmax(-1)[..., None]
        score, overlap = (
            np.take_along_axis(each, busiest[..., None], -1)[..., 0] for each in self.pairs.totals()[::2]
        )
        reference = np.take_along_axis(self.successes / np.maximum(self.trials, 1), busiest, -1)
        corrections = self.trials * (reference + score / np.maximum(overlap, 1)) - self.successes
        return np.where(overlap > np.maximum(0.02 * self.trials, 1), corrections, 0)

    def gain_has_floor(self, promised: float) -> NDArray[np.bool_]:
        return self.gain.has_floor(promised, self.variants, self.judged_trials)

    def gain_has_rewards(self) -> NDArray[np.bool_]:
        """Counts the rarer outcome, and a fractional reward by how much it varies."""
        rarer = np.minimum(self.successes.sum(-1), (self.trials - self.successes).sum(-1))
        enough: NDArray[np.bool_] = rarer >= gain.MIN_REWARDS * self._dispersion[..., 0]
        return enough

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode([Packed.of(array) for array in self._arrays()])

    @classmethod
    def from_bytes(cls, data: bytes, variants: int, segments: int = 1) -> Self:
        """Leaves room for the variants and segments added since."""
        ledger = cls(variants, (), segments)
        for array, stored in zip(
            ledger._arrays(), msgspec.msgpack.decode(data, type=list[Packed]), strict=True
        ):
            array[...] = stored.unpack(*array.shape)
        ledger.judged_trials = round(ledger.trials.sum())
        ledger._estimate()
        return ledger

    def _arrays(self) -> list[Floats]:
        """Their order is part of the stored format."""
        pairs, sums = self.pairs, self.gain
        return [
            *(self.offered, self.trials, self.successes, self.squares),
            pairs.segment_trials,
            *(pairs.score, pairs.observed_variance, pairs.expected_variance, pairs.overlap, pairs.proven),
            *(sums.estimate, sums.observed_variance, sums.expected_variance, sums.lowest_probability),
        ]

    def _estimate(self) -> None:
        trials, successes = self.trials.sum(-1, keepdims=True), self.successes.sum(-1, keepdims=True)
        self._pooled_rate = successes / np.maximum(trials, 1)
        self._rates = shrunk_rates(self.successes, self.trials)
        self._dispersion = dispersion(successes, self.squares.sum(-1, keepdims=True), trials)
