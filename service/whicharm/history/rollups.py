"""What one transaction's new rows add to the running totals."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

import numpy as np
from sqlalchemy import Connection

from whicharm.history import curve, maturing, progress
from whicharm.history.bulk import Values
from whicharm.history.totals import Increments
from whicharm.model.experiment import Experiment

# Places in a row of the trials table.
_EXPERIMENT, _DECIDED_AT, _ALLOCATION, _CELL = (
    itemgetter(0),
    itemgetter(1),
    itemgetter(6),
    itemgetter(0, 4, 3),
)


class Rollups:
    def __init__(self, connection: Connection, known: dict[int, Experiment]) -> None:
        self._connection = connection
        self._known = known
        self._increments = Increments()
        self._progress = progress.read_all(connection, known)

    def add_trials(self, trials: Sequence[Values], allocations: dict[tuple[int, int], bytes]) -> None:
        for cell, count in Counter(map(_CELL, trials)).items():
            self._increments[cell].trials += count
        for experiment_id, group in groupby(sorted(trials, key=_EXPERIMENT), _EXPERIMENT):
            experiment, done, added = self._known[experiment_id], self._progress[experiment_id], list(group)
            curve.extend(self._connection, experiment, done.trials, added)
            done.trials += len(added)
            expectations = done.expectations(len(experiment.enabled))
            for allocation_id, count in Counter(map(_ALLOCATION, added)).items():
                shares = np.fmax(np.frombuffer(allocations[experiment_id, allocation_id], "<f8"), 0)
                expectations[: len(shares), 0] += count * shares
                expectations[: len(shares), 1] += count * shares * (1 - shares)
            done.expected = expectations.astype("<f8").tobytes()
            earliest_ms = min(map(_DECIDED_AT, added))
            due_at_ms = maturing.due_at(experiment, earliest_ms)
            done.due_at_ms = min(due_at_ms, done.due_at_ms or due_at_ms)
            self._touch(experiment_id, earliest_ms)

    def add_reward(self, row: Values, segment: int, variant: int) -> None:
        experiment_id, decided_at_ms, _, rewarded_at_ms, reward = row
        experiment, increment = self._known[experiment_id], self._increments[experiment_id, segment, variant]
        if rewarded_at_ms > decided_at_ms + experiment.window_ms:
            increment.late += 1
            return
        rescaled = experiment.rescale(reward)
        increment.rewarded += 1
        increment.successes += rescaled
        increment.squares += rescaled**2
        self._touch(experiment_id, decided_at_ms)

    def add_duplicates(self, experiment_id: int, duplicates: int) -> None:
        self._progress[experiment_id].duplicates += duplicates

    def store(self) -> None:
        self._increments.store(self._connection)
        progress.write(self._connection, self._progress.values())

    def _touch(self, experiment_id: int, decided_at_ms: int) -> None:
        # Only a stalled node or a slow clock can change a trial that has matured.
        if decided_at_ms <= self._progress[experiment_id].matured_through_ms:
            maturing.rewind(self._connection, self._progress[experiment_id])
