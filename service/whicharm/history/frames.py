"""Reads an experiment's trials as frames, with their allocations and one metric's outcomes."""

from collections.abc import Iterator

import numpy as np

from whicharm.history import contexts, rewards, trials
from whicharm.history.database import Connection
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.trial import Position, decode_allocations
from whicharm.policies import Floats
from whicharm.stats.frame import Frame
from whicharm.stats.sums import Ints

# Each trial can have an allocation of its own, with a thousand variants. This bounds a frame's memory.
_ALLOCATIONS_A_FRAME = 2000


class TrialPage:
    """Up to `count` trials past `after` and no later than `through_ms`. Read once, to serve every metric."""

    def __init__(
        self, connection: Connection, experiment: Experiment, after: Position, through_ms: int, count: int
    ) -> None:
        self._connection = connection
        self._experiment = experiment
        rows = trials.read_trials(connection, experiment, after, through_ms, count)
        self.last = rows[-1].position if rows else after
        self._period_ms = after[0], self.last[0]
        self._row_of = {trial.position: row for row, trial in enumerate(rows)}
        self._variants = np.array([experiment.roster.slot_of[trial.variant] for trial in rows], np.intp)
        self._strata = np.array([trial.stratum for trial in rows], np.intp)
        self._allocation_ids = np.array([trial.allocation_id for trial in rows], np.intp)

    def __len__(self) -> int:
        return len(self._row_of)

    def frames(self, metric: Metric) -> Iterator[Frame]:
        """Yields the trials with their outcomes in this metric, split into frames to bound memory."""
        outcomes, is_rewarded = np.full(len(self), metric.missing), np.zeros(len(self), bool)
        tallies = rewards.tallies_between(self._connection, self._experiment, metric, *self._period_ms)
        for position, tally in tallies.items():
            if (row := self._row_of.get(position)) is not None:
                outcomes[row] = metric.outcome(tally)
                is_rewarded[row] = tally.reward is not None
        for rows, allocation_rows, allocations in self._by_allocation():
            columns = (column[rows] for column in (self._variants, self._strata, outcomes, is_rewarded))
            yield Frame._make([*columns, allocation_rows, allocations])

    def _by_allocation(self) -> Iterator[tuple[Ints, Ints, Floats]]:
        """Yields batches: the trials' indices, each trial's row in the allocations, and the allocations."""
        connection, experiment = self._connection, self._experiment
        stored = contexts.between(connection, experiment, *self._period_ms, with_values=False)
        own = {self._row_of[key]: row.probabilities for key, row in stored.items() if key in self._row_of}
        if own:  # a trial with a context has an allocation of its own
            yield np.array(list(own)), np.arange(len(own)), self._decoded(list(own.values()))
        shared = np.delete(np.arange(len(self)), list(own))
        ids, places = np.unique(self._allocation_ids[shared], return_inverse=True)
        for first in range(0, len(ids), _ALLOCATIONS_A_FRAME):
            page = ids[first : first + _ALLOCATIONS_A_FRAME].tolist()
            encoded = trials.stored_allocations(connection, experiment, page)
            is_in = (first <= places) & (places < first + len(page))
            yield shared[is_in], places[is_in] - first, self._decoded([encoded[key] for key in page])

    def _decoded(self, encoded: list[bytes]) -> Floats:
        roster = self._experiment.roster
        return roster.by_slot(decode_allocations(encoded, roster.id_count))
