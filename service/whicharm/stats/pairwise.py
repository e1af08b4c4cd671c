"""Compares each pair of variants on concurrent trials only, so that drift favours neither.

Given that a trial went to i or j, it went to j with chance q = pⱼ/(pᵢ+pⱼ). So Z, which is q(r − c) for i's
trials and −(1 − q)(r − c) for j's, has the mean q(1 − q)(μᵢ − μⱼ) for any c fixed beforehand.
"""

from typing import NamedTuple

import numpy as np

from whicharm.policies import Bools, Floats
from whicharm.stats.sums import Block

FALSE_WINNER_RATE = 0.05
# The boundary is tightest when the variance is a few times this, for binary rewards.
RHO = 25.0
ALL = slice(None)
# An experiment with many variants is judged in bands of rows, which bounds the temporary arrays.
_PAIRS_AT_ONCE = 100_000


def boundary(variance: Floats, rho: Floats | float, alpha: float) -> Floats:
    """Returns Robbins's normal-mixture boundary, which a martingale ever crosses with chance about alpha."""
    return np.sqrt((variance + rho) * np.log((variance + rho) / (rho * alpha**2)))


class Scores(NamedTuple):
    score: Floats  # ΣZ
    variance: Floats
    overlap: Floats  # Σq(1 − q); the score's mean is this times μᵢ − μⱼ


class Differences(NamedTuple):
    """μᵢ − μⱼ and the ends of its confidence sequence; NaN for a pair that was never served side by side."""

    estimate: Floats
    low: Floats
    high: Floats


class PairwiseScores:
    """Pairwise sums, each (segments, ..., K, K). Cell i, j sums i's trials while j was on offer."""

    def __init__(self, segments: int, shape: tuple[int, ...]) -> None:
        square = (*shape, shape[-1])
        self.segment_trials = np.zeros((segments, *shape[:-1]))
        self.score = np.zeros((segments, *square))
        self.observed_variance = np.zeros((segments, *square))
        self.expected_variance = np.zeros((segments, *square))
        self.overlap = np.zeros((segments, *square))
        # Above 0 where i beats j: the difference's lower bound at the time that this was shown.
        self.proven = np.zeros(square)

    def add(self, block: Block, pooled_rate: Floats) -> None:
        rows = np.flatnonzero(block.sums.trials.reshape(-1, block.sums.trials.shape[-1]).any(0))
        served = slice(None) if len(rows) == block.sums.trials.shape[-1] else rows
        p_i, p_j = block.allocation[..., served, None], block.allocation[..., None, :]
        both = p_i + p_j
        q = np.divide(p_j, both, out=np.zeros(both.shape), where=both > 0)
        mixed = q * (1 - q)
        first, second = (sums[..., served, None] for sums in block.sums.residuals(pooled_rate))
        self.segment_trials[block.segment] += block.sums.trials.sum(-1)
        self.score[block.segment][..., served, :] += q * first
        self.observed_variance[block.segment][..., served, :] += q * q * second
        self.expected_variance[block.segment][..., served, :] += mixed * second
        self.overlap[block.segment][..., served, :] += mixed * block.sums.trials[..., served, None]

    def judge(self, dispersion: Floats, variants: int) -> None:
        least = np.zeros(self.proven.shape)
        for rows in self._bands():
            score, margin, overlap = self._sums(dispersion, variants, rows)
            crossed = (score > margin) & (overlap > 0) & (self.proven[..., rows, :] == 0)
            np.divide(score - margin, overlap, out=least[..., rows, :], where=crossed)
        if (crossed := least > 0).any():
            # A pair that reverses keeps only its later result.
            self.proven[crossed.mT] = 0
            self.proven[crossed] = np.minimum(least[crossed], 1)

    @property
    def beats(self) -> Bools:
        return self.proven > 0

    def differences(self, dispersion: Floats, variants: int, rows: slice) -> Differences:
        """Returns μᵢ − μⱼ and its interval, which excludes 0 exactly where one variant beats the other."""
        score, margin, overlap = self._sums(dispersion, variants, rows)
        overlap = np.where(overlap > 0, overlap, np.nan)
        proven = self.proven[..., rows, :], self.proven.mT[..., rows, :]
        least, most = (np.where(bound > 0, bound, -1.0) for bound in proven)
        return Differences(
            np.clip(score / overlap, least, -most),
            np.clip((score - margin) / overlap, least, -most),
            np.clip((score + margin) / overlap, least, -most),
        )

    def totals(self, rows: slice = ALL) -> Scores:
        """Returns ΣZ, its variance and the overlap, for the variants in `rows` against every other.

        Segments count by their size. A plain sum would favour whichever variant leads in the closest race.
        """
        score = self.score[..., rows, :] - self.score.mT[..., rows, :]
        overlap, observed, expected = (
            sums[..., rows, :] + sums.mT[..., rows, :]
            for sums in (self.overlap, self.observed_variance, self.expected_variance)
        )
        if len(score) == 1:
            return Scores(score[0], np.maximum(observed, expected)[0], overlap[0])
        sizes = np.where(overlap > 0, self.segment_trials[..., None, None], 0)
        weights = sizes / np.maximum(overlap, 1e-9)
        # Scaled so that all are 1 where the segments overlap alike.
        weights *= sizes.sum(0) / np.maximum((weights * sizes).sum(0), 1e-9)
        variance = np.maximum((weights**2 * observed).sum(0), (weights**2 * expected).sum(0))
        return Scores((weights * score).sum(0), variance, (weights * overlap).sum(0))

    def _bands(self) -> list[slice]:
        segments, variants = len(self.score), self.score.shape[-1]
        height = max(1, _PAIRS_AT_ONCE // (segments * variants))
        return [slice(start, start + height) for start in range(0, variants, height)]

    def _sums(self, dispersion: Floats, variants: int, rows: slice) -> tuple[Floats, Floats, Floats]:
        score, variance, overlap = self.totals(rows)
        rho = RHO * dispersion[..., None] ** 2
        # The variance misses rare, large rewards that have not been seen yet. So a lead must also exceed
        # what such rewards could be worth if they were absent only by chance.
        observed, expected = self.observed_variance, self.expected_variance
        weight = np.maximum(_share(observed, expected, rows), _share(observed.mT, expected.mT, rows))
        alpha = FALSE_WINNER_RATE / (variants - 1)
        return score, np.maximum(boundary(variance, rho, alpha), weight * np.log(2 / alpha)), overlap


def _share(observed: Floats, expected: Floats, rows: slice) -> Floats:
    """Returns observed / (observed + expected) variance over all segments; 1 where both are 0."""
    observed, expected = observed[..., rows, :].sum(0), expected[..., rows, :].sum(0)
    both = observed + expected
    share: Floats = np.divide(observed, both, out=np.ones(both.shape), where=both > 0)
    return share
