"""When an experiment's trials came, and when more can be expected."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from whicharm.history import changes, trials
from whicharm.history.database import Connection
from whicharm.model.clock import in_words
from whicharm.model.experiment import Experiment
from whicharm.stats.cohorts import UPDATE_MS, Cohorts

_HOUR_MS = 3_600_000
# Traffic is taken to go on as over this time, which holds each weekday once.
_RECENT_MS = 7 * 24 * _HOUR_MS
# A silence is a stop once it is as long as the time before it, within these limits. A night is none.
_SHORTEST_STOP_MS, _LONGEST_GAP_MS = _HOUR_MS, 24 * _HOUR_MS


class Traffic:
    def __init__(
        self, connection: Connection, experiment: Experiment, now_ms: int, cohorts: Callable[[], Cohorts]
    ) -> None:
        self._connection, self._experiment, self._now_ms = connection, experiment, now_ms
        self._cohorts = cohorts

    @cached_property
    def first_ms(self) -> int:
        """When the first trial was decided, or 0."""
        return trials.start_time(self._connection, self._experiment)

    @cached_property
    def last_ms(self) -> int:
        """When the last trial was decided, or 0."""
        return trials.last_time(self._connection, self._experiment)

    @property
    def is_coming(self) -> bool:
        definition = self._experiment.definition
        return definition.state == "running" and definition.traffic > 0 and not self._has_stopped

    @property
    def words(self) -> str:
        """A sentence, with a space before it, if traffic has stopped or is held back. Otherwise empty."""
        if not (share := self._experiment.definition.traffic):
            return " It enrols nobody while `traffic` is 0."
        stop = (
            f" No visitor has come for {in_words((self._now_ms - self.last_ms) / 1000)}." * self._has_stopped
        )
        return stop + f" It enrols only {100 * share:g}% of the visitors." * (share < 1)

    def time_of_trial(self, number: float, cohorts: Cohorts) -> float:
        """Estimates when (in ms) a metric's trial of that number came, or will come. inf if never."""
        times_ms, counts = cohorts.growth(self._now_ms)
        if number <= counts[-1] + 0.5:
            return min(float(np.interp(number, counts, times_ms)), self.last_ms)
        return self._now_ms + (number - counts[-1]) / self._trials_a_ms if self._trials_a_ms else np.inf

    @property
    def _has_stopped(self) -> bool:
        gap_ms = min(max(self.last_ms - self.first_ms, _SHORTEST_STOP_MS), _LONGEST_GAP_MS)
        return 0 < self.last_ms < self._now_ms - gap_ms

    @cached_property
    def _trials_a_ms(self) -> float:
        """The pace of the last week, or since the experiment was last resumed or its `traffic` changed."""
        if not self.is_coming:
            return 0.0
        since_ms = max(self._now_ms - _RECENT_MS, self.first_ms, self._experiment.state_since_ms)
        from_ms = changes.last_change_ms(self._connection, self._experiment, "traffic", since_ms)
        if from_ms > self._now_ms:  # this node's clock is behind another's
            return 0.0
        cohorts = self._cohorts()
        times_ms, counts = cohorts.growth(self._now_ms, with_retired=True)
        # A cohort that began earlier cannot be split, so count from its end: as far past its mean time as
        # its start is before.
        first = int(np.searchsorted(times_ms, from_ms - UPDATE_MS))
        if first:
            end_ms = 2 * cohorts.means_ms[first - 1] - times_ms[first - 1]
            from_ms = max(from_ms, min(end_ms, times_ms[first]))
        return float((counts[-1] - counts[first]) / max(self._now_ms - from_ms, 1))
