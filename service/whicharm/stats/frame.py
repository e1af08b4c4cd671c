"""The trials that inference reads: sums of their outcomes, with the allocations that they were drawn from."""

from typing import NamedTuple, Self

import numpy as np

from whicharm.policies import Floats
from whicharm.stats.sums import Ints, Sums


class Moments(NamedTuple):
    """What some trials add between two ages. x is a trial's excess so far, and e its number of events.

    The first three fields are those of `Sums`, and are all that a metric with one reward a trial needs.
    """

    trials: Floats
    total: Floats  # Σ Δx
    squares: Floats  # Σ Δ(x²)
    step_squares: Floats  # Σ (Δx)²
    events: Floats  # Σ Δe
    products: Floats  # Σ Δ(ex)
    event_squares: Floats  # Σ Δ(e²)

    @classmethod
    def between(cls, before: tuple[Floats, Floats], after: tuple[Floats, Floats]) -> Self:
        """Returns what each trial's rewards add, given its (x, e) at two ages. It counts no trials."""
        (x0, e0), (x, e) = before, after
        return cls(0 * x, x - x0, x**2 - x0**2, (x - x0) ** 2, e - e0, e * x - e0 * x0, e**2 - e0**2)


class Predicted(NamedTuple):
    """What some trials add between two ages, of z, each trial's prediction. A trial with none has z = 0."""

    total: Floats  # Σz
    squares: Floats  # Σz²
    products: Floats  # Σ zΔx
    event_products: Floats  # Σ zΔe

    @classmethod
    def of(cls, predictions: Floats, moments: Moments) -> Self:
        """Returns what single trials add, given their `moments`."""
        counted = predictions * moments.trials
        return cls(counted, counted * predictions, predictions * moments.total, predictions * moments.events)


class Block(NamedTuple):
    """The sums of trials that share a segment and an allocation. Each array is (..., K)."""

    allocation: Floats  # NaN where a variant was not on offer
    sums: Sums | Moments
    segment: int = 0
    predicted: Predicted | None = None


class Frame(NamedTuple):
    """Rows of trials or of their rewards. The trials in a row share a variant, stratum and allocation."""

    variants: Ints  # slots
    strata: Ints
    ages: Ints  # which of the sequential test's ages the row is for
    moments: Floats  # (fields of `Moments`, rows)
    allocation_rows: Ints  # the row of `allocations` that the trials were drawn from
    allocations: Floats  # (allocations, K); NaN where a variant was not on offer
    is_personal: bool = False  # whether the allocations depend on who the visitor is
    predicted: Floats | None = None  # (fields of `Predicted`, rows)
    left_out: Ints | None = None  # by allocation: how many retired variants it offered, which have no column

    def as_block(self) -> Block:
        """Returns the sums as one Block with no strata, whose arrays have a row for each allocation."""
        shape = self.allocations.shape
        cells = self.allocation_rows * shape[1] + self.variants
        sums = (np.bincount(cells, each, self.allocations.size).reshape(shape) for each in self.moments[:3])
        return Block(self.allocations, Sums._make(sums))
