"""What one metric's comparisons have proven, which a report's intervals alone do not tell."""

from typing import Literal

from whicharm.model.clock import in_words
from whicharm.reports.metric_results import MetricResults


class Proof:
    def __init__(self, results: MetricResults) -> None:
        self._slots = {name: slot for slot, name in enumerate(results.roster.names)}
        self._beats = results.test.beats
        self._horizon_ms, self._metric = results.horizon_ms, results.metric
        self._variance_removed = results.test.variance_removed()

    def result(self, variant: str, versus: str) -> Literal["better", "worse", "unproven"]:
        own, other = self._slots[variant], self._slots[versus]
        return "better" if self._beats[own, other] else "worse" if self._beats[other, own] else "unproven"

    @property
    def adjustment(self) -> str:
        """A sentence on the noise that attributes took out, or "" if that is next to none."""
        if not round(self._variance_removed or 0, 2):
            return ""
        return f"Attributes took {self._variance_removed:.0%} of the noise out of “{self._metric.name}”."

    @property
    def reach(self) -> str:
        """A sentence on how far the comparisons reach, if that is short of the final age, or else ""."""
        metric = self._metric
        if not 0 < self._horizon_ms < metric.final_age_ms:
            return ""
        delivery = f" and {in_words(metric.delivery_ms / 1000)} for delivery" if metric.delivery_ms else ""
        return (
            f"So far, lifts compare the first {in_words(self._horizon_ms / 1000)} after each visit,"
            f" of the {in_words(metric.window_ms / 1000)} allowed for a reward{delivery}."
        )
