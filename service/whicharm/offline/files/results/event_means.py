"""Adds up an export's mean for each event, in which a trial has a `value` and that many `events`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whicharm.inference.fixed_horizon import Sample
from whicharm.offline.files.trial_rows import MAX_VARIANTS
from whicharm.policies import Floats


class EventMean(NamedTuple):
    """One variant's mean for each event.

    `sample` has an outcome for each trial with an event, and by the delta method that mean and its variance.
    """

    events: int
    sample: Sample


class EventTotals:
    """The sums from which each numbered group's `EventMean` follows."""

    def __init__(self) -> None:
        self._sums = np.zeros((6, MAX_VARIANTS))
        self._origin: float | None = None  # sums are about this, since squares of large values lose spread

    def add(self, groups: NDArray[np.uint16], values: Floats, events: Floats) -> None:
        """Adds trials that have an event. `values` are the means of their own events."""
        if not len(values):
            return
        self._origin = float(values[0]) if self._origin is None else self._origin
        totals = events * (values - self._origin)
        terms = None, events, totals, events**2, events * totals, totals**2
        self._sums += [np.bincount(groups, each, MAX_VARIANTS) for each in terms]

    def mean(self, group: int) -> EventMean:
        trials, events, total, event_squares, products, squares = self._sums[:, group].tolist()
        if self._origin is None or not trials:
            return EventMean(0, Sample())
        ratio = total / events
        residuals = squares - ratio * (2 * products - ratio * event_squares)  # Σ(total − ratio · events)²
        residuals *= residuals > 1e-12 * squares  # any less is rounding, and would prove any difference
        sample = Sample(trials, trials * (self._origin + ratio), residuals * (trials / events) ** 2)
        return EventMean(round(events), sample)
