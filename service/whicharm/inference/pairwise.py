"""Sums each pair of variants' trials so that both variants meet the same times and visitors.

Let p be the variants' probabilities. Beside variant j, a trial of i has the weight pⱼ/(pᵢ + pⱼ). So each
decision adds the same expected weight to both, and drift favours neither. These are called overlap weights.
"""

from collections.abc import Sequence

import numpy as np

from whicharm.inference.contrast import RHO, Contrast, contrast_of
from whicharm.model.metric import Aggregate
from whicharm.policies import Floats
from whicharm.stats.frame import Block, Frame, Predicted
from whicharm.stats.sums import Extremes, Ints

ALL = slice(None)
# Wide experiments are added and compared in pieces of this many numbers, which bounds the temporary arrays.
_NUMBERS_AT_ONCE = 50_000
# How many of the fields of `Moments` each kind of metric needs.
_MOMENTS: dict[Aggregate, int] = {"first": 3, "sum": 4, "mean": 7}


def moments_for(aggregate: Aggregate) -> int:
    return _MOMENTS[aggregate]


def aggregate_with(moments: int) -> Aggregate:
    """Undoes `moments_for`."""
    return next(aggregate for aggregate, count in _MOMENTS.items() if count == moments)


def places_for(ages: int) -> int:
    """Returns the length of the axis of ages in `PairwiseSums`."""
    return ages + (ages > 1)


class PairwiseSums:
    """Cell (i, j) sums i's trials in which j was also on offer, for each age that they have reached.

    With several ages there is one more place after theirs, for the whole outcomes of the final trials.
    With `has_predictions`, the fields of `Predicted` follow the moments, and adjust the comparisons.
    """

    def __init__(
        self,
        variants: int,
        runs: tuple[int, ...] = (),
        segments: int = 1,
        ages: int = 1,
        aggregate: Aggregate = "first",
        has_predictions: bool = False,
    ) -> None:
        self.ages, self._moments, self.has_predictions = ages, _MOMENTS[aggregate], has_predictions
        self.trials = np.zeros((places_for(ages), segments, *runs, variants))
        # The first axis has the sums with each trial's weight, and with its square.
        self.sums = np.zeros((2, self._fields(has_predictions), *self.trials.shape, variants))

    def keep_predictions(self, is_kept: bool) -> None:
        """Drops the sums of predictions, or makes room for them: the trials so far then had none."""
        if is_kept != self.has_predictions:
            sums = np.zeros((2, self._fields(is_kept), *self.sums.shape[2:]))
            sums[:, : self._moments] = self.sums[:, : self._moments]
            self.sums, self.has_predictions = sums, is_kept

    def add_block(self, block: Block, age: int = 0) -> None:
        weights = _overlap_weights(block.allocation[..., None], block.allocation[..., None, :])
        weighted = self._kept(block.sums, block.predicted)[..., None] * weights
        self.trials[age, block.segment] += block.sums.trials
        self.sums[0, :, age, block.segment] += weighted
        self.sums[1, :, age, block.segment] += weighted * weights

    def add_frame(self, frame: Frame) -> None:
        variants = self.trials.shape[-1]
        cells = np.ravel_multi_index((frame.ages, frame.strata, frame.variants), self.trials.shape)
        np.add.at(self.trials.ravel(), cells, frame.moments[0])
        by_cell, order = self.sums.reshape(2, self.sums.shape[1], -1, variants), cells.argsort(kind="stable")
        height, kept = _NUMBERS_AT_ONCE // variants, self._kept(frame.moments, frame.predicted)
        for start in range(0, len(order), height):
            rows = order[start : start + height]
            allocations = frame.allocations[frame.allocation_rows[rows]]
            own = np.take_along_axis(allocations, frame.variants[rows, None], 1)
            if frame.is_personal:
                offered = _count_offered(frame, frame.allocation_rows[rows])
                weights = _inverse_weights(own, allocations, offered)
                # So cell (i, i) counts all visitors alike, however many variants they had.
                np.put_along_axis(weights, frame.variants[rows, None], 0.5 / own, 1)
            else:
                weights = _overlap_weights(own, allocations)
            weighted = kept[:, rows, None] * weights
            targets, firsts = np.unique(cells[rows], return_index=True)
            by_cell[:, :, targets] += np.add.reduceat([weighted, weighted * weights], firsts, axis=2)

    def keep(self, slots: list[int]) -> None:
        """Drops every variant but those in `slots`."""
        self.trials, self.sums = self.trials.take(slots, -1), self.sums.take(slots, -1).take(slots, -2)

    def keep_final_age(self) -> None:
        """Keeps only the whole outcomes of the final trials, which is all that one age would have summed."""
        self.ages, self.trials, self.sums = 1, self.trials[-1:], self.sums[:, :, -1:]

    def subtract(self, other: "PairwiseSums") -> None:
        """Takes out sums that were added before. What is left only by rounding becomes 0."""
        self.trials -= other.trials
        self.sums = np.where(np.isclose(self.sums, other.sums, rtol=1e-10, atol=0), 0, self.sums - other.sums)

    def bands(self) -> list[slice]:
        """Splits the variants into slices that are small enough to pass to `contrast`."""
        variants = self.trials.shape[-1]
        height = max(1, _NUMBERS_AT_ONCE // (len(self.trials) * self.trials.shape[1] * variants))
        return [slice(start, start + height) for start in range(0, variants, height)]

    def contrast(
        self, extremes: Extremes, rows: slice = ALL, segment: int | None = None, rho: float = RHO
    ) -> Contrast:
        """Compares the variants in `rows` with every variant, as (..., rows, K), in one segment or in all.

        Over all, each segment counts by its size. A plain sum would favour the leader of the closest race.
        """
        extremes = Extremes(*(np.asarray(end)[..., None, None] for end in extremes))
        if segment is not None or self.trials.shape[1] == 1:
            weighted, by_square = _both_ways(self.sums[:, :, :, segment or 0], rows)
            weights = weighted[0]
        else:
            weighted, by_square = _both_ways(self.sums, rows)
            has_both = (weighted[0] > 0).all(0)
            weights, sizes = (has_both * weighted[0]).sum(2), has_both * self.trials.sum(-1)[..., None, None]
            scale = np.divide(sizes, weighted[0], out=np.zeros(weighted.shape[1:]), where=has_both)
            weighted, by_square = (scale * weighted).sum(3), (scale**2 * by_square).sum(3)

        def over(places: slice) -> Contrast:
            sums, squared = (each[: self._moments, :, places] for each in (weighted, by_square))
            predicted = [each[self._moments :, :, places] for each in (weighted, by_square)]
            return contrast_of(
                sums, squared, weights[:, places], extremes, rho, predicted if self.has_predictions else None
            )

        by_age = over(slice(self.ages))
        if not (by_age.has_head_start & by_age.is_whole).any():
            return by_age
        final_share = weights[:, -1].sum(0) / np.maximum(weights[:, 0].sum(0), 1e-300)
        return by_age.or_final(over(slice(-1, None)), final_share)

    def _fields(self, has_predictions: bool) -> int:
        return self._moments + has_predictions * len(Predicted._fields)

    def _kept(self, moments: Sequence[Floats] | Floats, predicted: Predicted | Floats | None) -> Floats:
        """Returns the figures that `sums` has room for, along the first axis."""
        kept = np.asarray(moments[: self._moments])
        if not self.has_predictions:
            return kept
        assert predicted is not None
        return np.concatenate([kept, np.asarray(predicted)])


def _both_ways(sums: Floats, rows: slice) -> Floats:
    """Puts cells (i, j) and (j, i) side by side, on a new axis after the moments'."""
    return np.stack([sums[..., rows, :], sums.mT[..., rows, :]], 2)


def pair_weights(frame: Frame, rows: Ints, others: Ints) -> Floats:
    """Returns these rows' weights in `PairwiseSums` beside just the slots `others`, as (rows, others)."""
    drawn_from, variants = frame.allocation_rows[rows, None], frame.variants[rows, None]
    own, theirs = frame.allocations[drawn_from, variants], frame.allocations[drawn_from, others]
    if not frame.is_personal:
        return _overlap_weights(own, theirs)
    offered = _count_offered(frame, ALL)[frame.allocation_rows[rows]]
    return np.where(others == variants, 0.5 / own, _inverse_weights(own, theirs, offered))


def _count_offered(frame: Frame, allocation_rows: Ints | slice) -> Ints:
    """Returns, as a column, how many variants these allocations could draw, the retired ones included."""
    retired = 0 if frame.left_out is None else frame.left_out[allocation_rows]
    return np.asarray((frame.allocations[allocation_rows] > 0).sum(-1) + retired)[:, None]


def _overlap_weights(own: Floats, others: Floats) -> Floats:
    both = own + others
    return np.divide(others, both, out=np.zeros(both.shape), where=both > 0)


def _inverse_weights(own: Floats, others: Floats, offered: Ints) -> Floats:
    """Returns inverse-probability weights, scaled to be ½ under an even split.

    Overlap weights would count visitors by how evenly they were split, which depends on their context.
    """
    return np.asarray((others > 0) * 0.5 / (own * offered))
