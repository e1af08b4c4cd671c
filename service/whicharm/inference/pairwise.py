"""Compares each pair of variants on concurrent trials only, so that drift favours neither.

Let p be the variants' probabilities, μ their true rates, r a trial's outcome and c any forecast of r. Given
that a trial got i or j, the chance that it got j is q = pⱼ/(pᵢ+pⱼ). Its score Z is q(r − c) if it got i, and
−(1 − q)(r − c) if it got j. So Z has the mean q(1 − q)(μᵢ − μⱼ).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from whicharm.policies import Bools, Floats
from whicharm.stats.frame import Block, Frame

# The boundary is tightest when the variance is a few times this, for binary rewards.
RHO = 25.0
ALL = slice(None)
# An experiment with many variants is judged in bands of rows, which bounds the temporary arrays.
_PAIRS_AT_ONCE = 100_000


def boundary(variance: Floats, rho: Floats | float, alpha: float) -> Floats:
    """Returns Robbins's normal-mixture boundary for a running sum. `rho` tunes where it is tightest.

    A sum of mean 0 crosses it with a chance of about alpha, however often it is checked.
    """
    return np.sqrt((variance + rho) * np.log((variance + rho) / (rho * alpha**2)))


class Scores(NamedTuple):
    """The sums that compare variant i with variant j. The module's docstring defines Z and q."""

    score: Floats  # ΣZ
    variance: Floats
    overlap: Floats  # Σq(1 − q); the score's mean is this times μᵢ − μⱼ
    level: Floats  # its mean is the overlap times μᵢ

    def per_overlap(self, sums: Floats) -> Floats:
        """Returns `sums` / overlap, which turns a score into a difference of rates. NaN if no overlap."""
        return sums / np.where(self.overlap > 0, self.overlap, np.nan)


class Differences(NamedTuple):
    """μᵢ − μⱼ with an interval that holds however often it is read. NaN if the pair never ran together."""

    estimate: Floats
    low: Floats
    high: Floats
    rate: Floats  # μᵢ over the same times


class PairwiseScores:
    """Running sums, (segments, ..., K, K). Cell (i, j) sums over i's trials in which j was also on offer."""

    def __init__(self, segments: int, shape: tuple[int, ...]) -> None:
        square = (*shape, shape[-1])
        self.segment_trials = np.zeros((segments, *shape[:-1]))
        self.score = np.zeros((segments, *square))
        self.observed_variance = np.zeros((segments, *square))
        self.expected_variance = np.zeros((segments, *square))
        self.overlap = np.zeros((segments, *square))
        self.centre = np.zeros((segments, *square))  # Σq(1 − q)c
        # Above 0 where i beats j: the difference's lower bound at the time that this was shown.
        self.proven = np.zeros(square)

    def add_block(self, block: Block, pooled_rate: Floats) -> None:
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
        mixed *= block.sums.trials[..., served, None]
        self.overlap[block.segment][..., served, :] += mixed
        self.centre[block.segment][..., served, :] += mixed * pooled_rate[..., None]

    def add_frame(self, trials: Frame, pooled_rate: Floats) -> None:
        """Adds trials that each had their own allocation, with inverse-probability weights in place of q.

        With q, visitors would count by how evenly they were split, which depends on their context. The
        weights are scaled to equal q under an even split. `pooled_rate` is the forecast c.
        """
        probabilities, residual = trials.probabilities, trials.outcomes[:, None] - pooled_rate
        possible = np.nan_to_num(probabilities) > 0
        scale = 0.5 / possible.sum(-1, keepdims=True)
        inverse = np.divide(scale, probabilities, out=np.zeros(possible.shape), where=possible)
        own = trials.is_served * inverse * residual
        overlap = (possible * scale / 2).T @ possible
        self.segment_trials[0] += len(residual)
        self.score[0] += own.T @ possible
        self.observed_variance[0] += (own**2).T @ possible
        self.expected_variance[0] += (scale * inverse * residual**2).T @ possible
        self.overlap[0] += overlap
        self.centre[0] += overlap * pooled_rate

    def own_rates(self) -> tuple[Floats, Floats]:
        """Returns each variant's rate and that estimate's variance, over its trials beside one other variant.

        The other variant is the one that it overlaps most. Both figures are NaN if it overlaps none.
        """
        scores, variants = self.totals(), np.arange(self.proven.shape[-1])
        pairs = variants, np.where(variants[:, None] == variants, 0, scores.overlap).argmax(-1)
        overlap = np.where(
            (pairs[0] != pairs[1]) & (scores.overlap[pairs] > 0), scores.overlap[pairs], np.nan
        )
        variance = np.maximum(self.observed_variance, self.expected_variance).sum(0)
        return scores.level[pairs] / overlap, variance[pairs] / overlap**2

    def judge(self, dispersion: Floats, alpha: float, one_look: Bools | None = None) -> None:
        """Records in `proven` the pairs whose score has crossed the sequential boundary.

        Given the mask `one_look`, it tests only those pairs, and by a fixed-horizon z-test.
        """
        least = np.zeros(self.proven.shape)
        for rows in self._bands():
            score, variance, overlap, _ = self.totals(rows)
            margin = self.margin(variance, dispersion, alpha, rows, one_look is not None)
            crossed = (score > margin) & (overlap > 0) & (self.proven[..., rows, :] == 0)
            if one_look is not None:
                crossed &= one_look[..., rows, :]
            np.divide(score - margin, overlap, out=least[..., rows, :], where=crossed)
        if (crossed := least > 0).any():
            # A pair that reverses keeps only its later result.
            self.proven[crossed.mT] = 0
            self.proven[crossed] = np.minimum(least[crossed], 1)

    @property
    def beats(self) -> Bools:
        return self.proven > 0

    def differences(self, dispersion: Floats, alpha: float, rows: slice) -> Differences:
        """Returns μᵢ − μⱼ and its interval, which excludes 0 exactly where one variant beats the other."""
        scores = self.totals(rows)
        margin = self.margin(scores.variance, dispersion, alpha, rows)
        proven = self.proven[..., rows, :], self.proven.mT[..., rows, :]
        least, most = (np.where(bound > 0, bound, -1.0) for bound in proven)
        estimate, low, high = (
            np.clip(scores.per_overlap(scores.score + side * margin), least, -most) for side in (0, -1, 1)
        )
        return Differences(estimate, low, high, np.clip(scores.per_overlap(scores.level), 0, 1))

    def by_segment(self, rows: slice) -> Scores:
        """Returns the scores of the variants in `rows` against every other, in each segment."""
        score, overlap, level, observed, expected = self._both_ways(rows)
        return Scores(score, np.maximum(observed, expected), overlap, level)

    def totals(self, rows: slice = ALL) -> Scores:
        """Returns the scores of the variants in `rows` against every other, over all segments.

        Segments count by their size. A plain sum would favour whichever variant leads in the closest race.
        """
        if len(self.score) == 1:
            return Scores(*(sums[0] for sums in self.by_segment(rows)))
        score, overlap, level, observed, expected = self._both_ways(rows)
        sizes = np.where(overlap > 0, self.segment_trials[..., None, None], 0)
        weights = sizes / np.maximum(overlap, 1e-9)
        # Scaled so that all are 1 where the segments overlap alike.
        weights *= sizes.sum(0) / np.maximum((weights * sizes).sum(0), 1e-9)
        variance = np.maximum((weights**2 * observed).sum(0), (weights**2 * expected).sum(0))
        score, overlap, level = ((weights * sums).sum(0) for sums in (score, overlap, level))
        return Scores(score, variance, overlap, level)

    def margin(
        self, variance: Floats, dispersion: Floats, alpha: float, rows: slice, is_one_look: bool = False
    ) -> Floats:
        """Returns the size that a score must pass to count as a difference, with error rate `alpha`.

        `alpha` holds however often the test is run, or with `is_one_look` for a single planned test.
        `variance` is that of the scores of the variants in `rows`. `dispersion` is the forecast's.
        """
        if is_one_look:
            usual = -ndtri(alpha / 2) * np.sqrt(variance)
        else:
            usual = boundary(variance, RHO * dispersion[..., None] ** 2, alpha)
        # The variance misses rare, large rewards that have not been seen yet. So a lead must also exceed
        # what such rewards could be worth if they were absent only by chance.
        observed, expected = self.observed_variance, self.expected_variance
        weight = np.maximum(_share(observed, expected, rows), _share(observed.mT, expected.mT, rows))
        return np.asarray(np.maximum(usual, weight * np.log(2 / alpha)))

    def _both_ways(self, rows: slice) -> tuple[Floats, ...]:
        """Combines cells (i, j) and (j, i) into (score, overlap, level, observed and expected variance)."""
        own = self.score[..., rows, :]
        overlap, centre, observed, expected = (
            sums[..., rows, :] + sums.mT[..., rows, :]
            for sums in (self.overlap, self.centre, self.observed_variance, self.expected_variance)
        )
        return own - self.score.mT[..., rows, :], overlap, own + centre, observed, expected

    def _bands(self) -> list[slice]:
        segments, variants = len(self.score), self.score.shape[-1]
        height = max(1, _PAIRS_AT_ONCE // (segments * variants))
        return [slice(start, start + height) for start in range(0, variants, height)]


def _share(observed: Floats, expected: Floats, rows: slice) -> Floats:
    """Returns, for each pair (i, j) with variant i in `rows`, observed / (observed + expected) variance.

    Each variance is first summed over the segments. The result is 1 where both are 0.
    """
    observed, expected = observed[..., rows, :].sum(0), expected[..., rows, :].sum(0)
    both = observed + expected
    share: Floats = np.divide(observed, both, out=np.ones(both.shape), where=both > 0)
    return share
