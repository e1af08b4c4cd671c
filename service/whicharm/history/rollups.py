"""What one transaction's new rows add to the running totals."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter

import numpy as np
from sqlalchemy import Connection

from whicharm.history import curve, maturing, progress, recent, rewards
from whicharm.history.bulk import Values
from whicharm.history.rewards import Position, Reward
from whicharm.history.totals import Increments
from whicharm.model.experiment import Experiment

Cell = tuple[int, int]  # a segment and a variant

# Places in a row of the trials table.
_DECIDED_AT, _ALLOCATION, _TIME_AND_CELL = itemgetter(1), itemgetter(6), itemgetter(1, 4, 3)
# Trials this close in time share a note.
_NOTE_MS = 100


class Rollups:
    def __init__(self, connection: Connection, known: Mapping[int, Experiment]) -> None:
        self._connection = connection
        self._increments = Increments()
        self._notes: defaultdict[int, list[bytes]] = defaultdict(list)
        self.progress = progress.read_all(connection, known)

    def add_trials(
        self, experiment: Experiment, trials: Sequence[Values], allocations: Mapping[int, bytes]
    ) -> None:
        done = self.progress[experiment.id]
        curve.extend(self._connection, experiment, done.trials, trials)
        done.trials += len(trials)
        expectations = done.expectations(len(experiment.enabled))
        for allocation_id, count in Counter(map(_ALLOCATION, trials)).items():
            shares = np.fmax(np.frombuffer(allocations[allocation_id], "<f8"), 0)
            expected = count * shares
            expectations[: len(shares)] += np.array([expected, expected - expected * shares]).T
        done.expected = expectations.astype("<f8").tobytes()
        earliest_ms = min(map(_DECIDED_AT, trials))
        due_at_ms = maturing.due_at(experiment, earliest_ms)
        done.due_at_ms = min(due_at_ms, done.due_at_ms or due_at_ms)
        self._touch(experiment.id, earliest_ms)
        self.count_trials(experiment.id, map(_TIME_AND_CELL, trials))

    def count_trials(self, experiment_id: int, trials: Iterable[Values]) -> None:
        """Each is a time, a segment and a variant."""
        coarse: defaultdict[Values, int] = defaultdict(int)
        for (at_ms, segment, variant), count in Counter(trials).items():
            coarse[at_ms - at_ms % _NOTE_MS, segment, variant] += count
        for (at_ms, segment, variant), count in coarse.items():
            self._increments[experiment_id, segment, variant].trials += count
            self._notes[experiment_id].append(
                recent.NOTE.pack(at_ms, segment, variant, count, 0, 0, 0, recent.OF_TRIALS)
            )

    def add_rewards(
        self,
        experiment: Experiment,
        new: Iterable[Reward],
        cells: Mapping[Position, Cell],
        earlier: Iterable[Reward],
    ) -> None:
        tallies, missing = rewards.tallies(experiment, earlier), experiment.missing
        for each in new:
            before, cell = tallies[each.position], cells[each.position]
            after = tallies[each.position] = each.added_to(before, experiment)
            increment, excess, squares = self._increments[experiment.id, *cell], 0.0, 0.0
            increment.late += after.only_late - before.only_late
            delay_ms = each.rewarded_at_ms - each.decided_at_ms
            kind = recent.LATE if delay_ms > experiment.window_ms else recent.COUNTED
            if kind == recent.COUNTED:
                self._touch(experiment.id, each.decided_at_ms)
                for sign, total in ((-1, before.reward), (1, after.reward)):
                    if total is not None:
                        rescaled = experiment.rescale(total)
                        increment.rewarded += sign
                        increment.successes += sign * rescaled
                        increment.squares += sign * rescaled**2
                        excess, squares = (
                            excess + sign * (rescaled - missing),
                            squares + sign * (rescaled - missing) ** 2,
                        )
            if each.reward == experiment.definition.missing_reward:
                kind = recent.SILENT
            self._notes[experiment.id].append(
                recent.NOTE.pack(each.decided_at_ms, *cell, 0, excess, squares, delay_ms, kind)
            )

    def take_notes(self, experiment_id: int) -> bytes:
        return b"".join(self._notes.pop(experiment_id, ()))

    def store(self) -> None:
        recent.append(
            self._connection, [(self.progress[each], self.take_notes(each)) for each in list(self._notes)]
        )
        self._increments.store(self._connection)
        progress.write(self._connection, self.progress.values())

    def _touch(self, experiment_id: int, decided_at_ms: int) -> None:
        # Only a stalled node or a slow clock can change a trial that has matured.
        if decided_at_ms <= self.progress[experiment_id].matured_through_ms:
            maturing.rewind(self._connection, self.progress[experiment_id])
