"""Puts events into the history. Rollups take only the rows that really went in, so a replay adds nothing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

from sqlalchemy import Connection, bindparam, select, update

from whicharm.history import bulk, curve, experiments, maturing, tables
from whicharm.history.bulk import Values
from whicharm.history.tables import progress
from whicharm.history.totals import Increments
from whicharm.model import events
from whicharm.model.experiment import Experiment
from whicharm.model.ids import ASSIGNMENT


def ingest(connection: Connection, entries: Sequence[events.Entry]) -> None:
    decoded = [(events.decoder.decode(entry.event), entry.note) for entry in entries]
    ids = {event.experiment_id for event, _ in decoded}
    known = {each.id: each for each in experiments.where(connection, tables.experiments.c.id.in_(ids))}
    allocations: dict[tuple[int, int], Values] = {}
    trials: list[Values] = []
    rewards: list[tuple[Values, tuple[int, int]]] = []
    for event, note in decoded:
        if event.experiment_id not in known:
            continue  # deleted since
        if isinstance(event, events.Trials):
            key = event.experiment_id, event.allocation.id
            allocations[key] = (*key, event.allocation.probabilities)
            trials += _trial_rows(event, note)
        else:
            rewards += _reward_rows(event, note)

    batch = _Batch(connection, known)
    bulk.insert_or_skip(connection, tables.allocations, list(allocations.values()))
    batch.add_trials(bulk.insert_new(connection, tables.trials, trials))
    cells = dict(rewards)
    for reward in bulk.insert_new(connection, tables.rewards, [row for row, _ in rewards]):
        batch.add_reward(reward, *cells[reward])
    batch.store()


def _trial_rows(event: events.Trials, note: bytes) -> list[Values]:
    experiment_id, allocation_id = event.experiment_id, event.allocation.id
    return [
        (experiment_id, decided_at_ms, nonce, variant, segment, probability, allocation_id, user_id)
        for (variant, segment, decided_at_ms, nonce, probability), user_id, status in zip(
            ASSIGNMENT.iter_unpack(event.assignments), event.user_ids, note, strict=True
        )
        if status == events.NEW
    ]


def _reward_rows(event: events.Rewards, note: bytes) -> Iterator[tuple[Values, tuple[int, int]]]:
    for reward, (status, variant, segment, decided_at_ms, nonce) in zip(
        event.rewards, events.REWARD_NOTE.iter_unpack(note), strict=True
    ):
        if status in (events.COUNTED, events.LATE):
            yield (
                (event.experiment_id, decided_at_ms, nonce, event.rewarded_at_ms, reward),
                (segment, variant),
            )


class _Batch:
    """The rollups of one transaction's new rows."""

    def __init__(self, connection: Connection, known: dict[int, Experiment]) -> None:
        self._connection = connection
        self._known = known
        self._increments = Increments()
        self._progress = {
            row.experiment_id: row
            for row in connection.execute(select(progress).where(progress.c.experiment_id.in_(known)))
        }
        self._updates: list[dict[str, int]] = []
        self._rewound: set[int] = set()

    def add_trials(self, trials: Sequence[Values]) -> None:
        for cell, count in Counter(map(itemgetter(0, 4, 3), trials)).items():
            self._increments[cell].trials += count
        for experiment_id, group in groupby(sorted(trials, key=itemgetter(0)), itemgetter(0)):
            experiment, before, added = self._known[experiment_id], self._progress[experiment_id], list(group)
            curve.extend(self._connection, experiment, before.trials, added)
            earliest_ms = min(map(itemgetter(1), added))
            self._touch(experiment_id, earliest_ms)
            due_at_ms = maturing.due_at(experiment, earliest_ms)
            due_at_ms = min(due_at_ms, before.due_at_ms or due_at_ms)
            self._updates.append(
                {"of": experiment_id, "trials": before.trials + len(added), "due_at_ms": due_at_ms}
            )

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

    def store(self) -> None:
        self._increments.store(self._connection)
        if self._updates:
            self._connection.execute(
                update(progress).where(progress.c.experiment_id == bindparam("of")), self._updates
            )
        for experiment_id in self._rewound:
            maturing.rewind(self._connection, experiment_id)

    def _touch(self, experiment_id: int, decided_at_ms: int) -> None:
        # Only a stalled node or a slow clock can change a trial that has matured.
        if decided_at_ms <= self._progress[experiment_id].matured_through_ms:
            self._rewound.add(experiment_id)
