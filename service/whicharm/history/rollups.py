"""What one transaction's new rows add to the running totals."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple, Self

import numpy as np
from sqlalchemy import Connection, select

from whicharm.history import curve, maturing, progress, recent, rewards, tables
from whicharm.history.bulk import Values
from whicharm.history.rewards import Cell, Position, Reward, RewardedTrial
from whicharm.history.totals import Increments
from whicharm.model import allocations
from whicharm.model.experiment import Experiment
from whicharm.model.tally import Tally

# Places in a row of the trials table.
_DECIDED_AT, _ALLOCATION, _TIME_AND_CELL = itemgetter(1), itemgetter(6), itemgetter(1, 4, 3)
# Trials this close in time share a note.
_NOTE_MS = 100


class Limits(NamedTuple):
    """The window within which a reward counts, and the range that caps it."""

    window_ms: int
    low: float
    high: float

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        return cls(experiment.window_ms, *experiment.definition.reward_range)


class Recount(NamedTuple):
    old: Limits
    after: Position  # the last trial that is counted by the new limits


def recounts_of(connection: Connection, ids: Collection[int]) -> dict[int, Recount]:
    rows = connection.execute(select(tables.recounts).where(tables.recounts.c.experiment_id.in_(ids)))
    return {
        row.experiment_id: Recount(Limits(row.window_ms, row.low, row.high), (row.after_ms, row.after_nonce))
        for row in rows
    }


class Rollups:
    def __init__(self, connection: Connection, known: Mapping[int, Experiment]) -> None:
        self._connection = connection
        self._increments = Increments()
        self._notes: defaultdict[int, list[bytes]] = defaultdict(list)
        self._limits = {experiment_id: Limits.of(experiment) for experiment_id, experiment in known.items()}
        self.progress = progress.read_all(connection, known)
        self.recounts = recounts_of(connection, known)

    def add_trials(
        self, experiment: Experiment, trials: Sequence[Values], drawn_from: Mapping[int, bytes]
    ) -> None:
        done = self.progress[experiment.id]
        curve.extend(self._connection, experiment, done.trials, trials)
        done.trials += len(trials)
        expectations = done.expectations(len(experiment.enabled))
        for allocation_id, count in Counter(map(_ALLOCATION, trials)).items():
            shares = np.fmax(allocations.decode(drawn_from[allocation_id]), 0)
            expected = count * shares
            expectations[: len(shares)] += np.array([expected, expected - expected * shares]).T
        done.expected = expectations.astype("<f8").tobytes()
        earliest_ms = min(map(_DECIDED_AT, trials))
        due_at_ms = maturing.due_at(experiment, earliest_ms)
        done.due_at_ms = min(due_at_ms, done.due_at_ms or due_at_ms)
        self._touch(experiment.id, earliest_ms)
        self._count_trials(experiment.id, map(_TIME_AND_CELL, trials))

    def _count_trials(self, experiment_id: int, trials: Iterable[Values]) -> None:
        """Each is a time, a segment and a variant."""
        coarse: defaultdict[Values, int] = defaultdict(int)
        for (at_ms, segment, variant), count in Counter(trials).items():
            coarse[at_ms - at_ms % _NOTE_MS, segment, variant] += count
        for (at_ms, segment, variant), count in coarse.items():
            self._increments[experiment_id, segment, variant].trials += count
            self._notes[experiment_id].append(
                recent.NOTE.pack(at_ms, segment, variant, count, 0, 0, 0, recent.OF_TRIALS)
            )

    def tallies(self, experiment: Experiment, new: Iterable[Reward]) -> dict[Position, Tally]:
        """Returns what the trials of these rewards have had so far. Call it before they are inserted."""
        if experiment.definition.aggregate == "first":
            return {}  # a trial that has a reward takes no other
        by_window = defaultdict(set)
        for reward in new:
            by_window[self._limits_at(experiment, reward.position).window_ms].add(reward.position)
        return {
            position: tally
            for window_ms, positions in by_window.items()
            for position, tally in rewards.tallies_at(
                self._connection, experiment, window_ms, positions
            ).items()
        }

    def add_rewards(
        self,
        experiment: Experiment,
        new: Iterable[Reward],
        cells: Mapping[Position, Cell],
        tallies: dict[Position, Tally],
    ) -> None:
        for reward in new:
            position = reward.position
            cell, limits = cells[position], self._limits_at(experiment, position)
            before = tallies.get(position) or Tally()
            after = tallies[position] = reward.added_to(before, limits.window_ms)
            kind = recent.LATE if reward.delay_ms > limits.window_ms else recent.COUNTED
            if kind == recent.COUNTED:
                self._touch(experiment.id, reward.decided_at_ms)
            sums = self._replace(experiment, cell, (before, limits), (after, limits))
            self._note(experiment, reward, cell, sums, kind)

    def widen(self, experiment: Experiment, trials: Iterable[RewardedTrial], old: Limits) -> None:
        """Counts these trials' rewards by the experiment's limits, in place of the old ones."""
        new = self._limits[experiment.id]
        for trial in trials:
            before, after = trial.tally(old.window_ms), trial.tally(new.window_ms)
            if any(sums := self._replace(experiment, trial.cell, (before, old), (after, new))):
                self._note(experiment, trial.rewards[0], trial.cell, sums, recent.SILENT)
            for reward in trial.rewards:
                if old.window_ms < reward.delay_ms <= new.window_ms:
                    self._note(experiment, reward, trial.cell, (0, 0), recent.REOPENED)

    def store(self) -> None:
        notes = [(self.progress[experiment_id], b"".join(own)) for experiment_id, own in self._notes.items()]
        recent.append(self._connection, notes)
        self._increments.store(self._connection)
        progress.write(self._connection, self.progress.values())

    def _limits_at(self, experiment: Experiment, position: Position) -> Limits:
        recount = self.recounts.get(experiment.id)
        return recount.old if recount and position > recount.after else self._limits[experiment.id]

    def _replace(
        self, experiment: Experiment, cell: Cell, before: tuple[Tally, Limits], after: tuple[Tally, Limits]
    ) -> tuple[float, float]:
        """Swaps a trial's tally in the totals. Returns the change in its excess, and in that squared."""
        increment, excess, squares = self._increments[experiment.id, *cell], 0.0, 0.0
        increment.late += after[0].only_late - before[0].only_late
        if before[0].reward == after[0].reward and before[1] is after[1]:
            return excess, squares
        for sign, (tally, limits) in ((-1, before), (1, after)):
            if tally.reward is not None:
                rescaled = experiment.rescale(min(max(tally.reward, limits.low), limits.high))
                increment.rewarded += sign
                increment.successes += sign * rescaled
                increment.squares += sign * rescaled**2
                excess += sign * (rescaled - experiment.missing)
                squares += sign * (rescaled - experiment.missing) ** 2
        return excess, squares

    def _note(
        self, experiment: Experiment, reward: Reward, cell: Cell, sums: tuple[float, float], kind: int
    ) -> None:
        if reward.reward == experiment.definition.missing_reward:
            kind = recent.SILENT
        self._notes[experiment.id].append(
            recent.NOTE.pack(reward.decided_at_ms, *cell, 0, *sums, reward.delay_ms, kind)
        )

    def _touch(self, experiment_id: int, decided_at_ms: int) -> None:
        # Only a stalled node or a slow clock can change a trial that has matured.
        if decided_at_ms <= self.progress[experiment_id].matured_through_ms:
            maturing.rewind(self._connection, self.progress[experiment_id])
