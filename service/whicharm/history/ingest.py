"""Puts events into the history. Rollups take only the rows that really went in, so a replay adds nothing."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter

import msgspec
from sqlalchemy import Connection, Table

from whicharm.history import bulk, experiments, forgetting, rewards, set_aside, tables
from whicharm.history.bulk import Row, Values
from whicharm.history.rewards import Position, Reward
from whicharm.history.rollups import Cell, Rollups
from whicharm.model import events
from whicharm.model.ids import ASSIGNMENT


def ingest(connection: Connection, shard: int, entries: Sequence[events.Entry]) -> set[int]:
    """Gives the ids of the experiments for which Redis counted an event that the history left out."""
    rows, short = _Rows(), set()
    for entry in entries:
        try:
            event = events.decoder.decode(entry.event)
        except msgspec.DecodeError as error:
            set_aside.add(connection, "stream", entry, str(error))
            continue
        if isinstance(event, events.Trials):
            rows.add_trials(event, entry.note)
        elif isinstance(event, events.Rewards):
            rows.add_rewards(event, entry.note)
        else:
            # In order: earlier trials lose the user, and a later one keeps it.
            short |= rows.store(connection)
            rows = _Rows()
            forgetting.unlink_user(connection, shard, event.user_id)
    return short | rows.store(connection)


class _Rows:
    """By experiment id."""

    def __init__(self) -> None:
        self._allocations: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
        self._trials: defaultdict[int, list[Values]] = defaultdict(list)
        self._rewards: defaultdict[int, list[Reward]] = defaultdict(list)
        self._duplicates: defaultdict[int, int] = defaultdict(int)
        self._counted: list[Reward] = []
        self._cells: dict[Position, Cell] = {}

    def add_trials(self, event: events.Trials, note: bytes) -> None:
        experiment_id = event.experiment_id
        self._allocations[experiment_id].update(event.allocations)
        self._trials[experiment_id] += [
            (experiment_id, decided_at_ms, nonce, variant, segment, probability, allocation_id, user_id)
            for (variant, segment, decided_at_ms, nonce, probability), allocation_id, user_id, status in zip(
                ASSIGNMENT.iter_unpack(event.assignments),
                event.allocation_ids,
                event.user_ids,
                note,
                strict=True,
            )
            if status == events.NEW
        ]

    def add_rewards(self, event: events.Rewards, note: bytes) -> None:
        own = self._rewards[event.experiment_id]
        for amount, event_id, (status, variant, segment, decided_at_ms, nonce) in zip(
            event.rewards, event.event_ids, events.REWARD_NOTE.iter_unpack(note), strict=True
        ):
            if status == events.DUPLICATE:
                self._duplicates[event.experiment_id] += 1
            elif status in (events.COUNTED, events.LATE):
                own.append(
                    Reward(event.experiment_id, decided_at_ms, nonce, event_id, event.rewarded_at_ms, amount)
                )
                self._cells[decided_at_ms, nonce] = segment, variant
                if status == events.COUNTED:
                    self._counted.append(own[-1])

    def store(self, connection: Connection) -> set[int]:
        if not (ids := self._trials.keys() | self._rewards.keys()):
            return set()
        # Those deleted since are left out.
        known = {each.id: each for each in experiments.where(connection, tables.experiments.c.id.in_(ids))}
        rollups = Rollups(connection, known)
        allocations = [(each, *pair) for each in known for pair in self._allocations[each].items()]
        bulk.insert_or_skip(connection, tables.allocations, allocations)

        trials = _insert(connection, tables.trials, [row for each in known for row in self._trials[each]])
        for each, added in trials.items():
            rollups.add_trials(known[each], added, self._allocations[each])
        short = {each for each in known if len(trials[each]) < len(self._trials[each])}

        earlier = {
            each.id: list(
                rewards.at_times(connection, each, {row.decided_at_ms for row in self._rewards[each.id]})
            )
            for each in known.values()
            if each.definition.aggregate == "sum"
        }
        new = _insert(connection, tables.rewards, [row for each in known for row in self._rewards[each]])
        for each, experiment in known.items():
            rollups.add_rewards(experiment, new[each], self._cells, earlier.get(each, ()))
            rollups.progress[each].duplicates += self._duplicates[each]
        rollups.store()
        left_out = Counter(self._counted) - Counter(row for added in new.values() for row in added)
        return short | {row.experiment_id for row in left_out}


def _insert(connection: Connection, table: Table, rows: list[Row]) -> defaultdict[int, list[Row]]:
    added: defaultdict[int, list[Row]] = defaultdict(list)
    new = bulk.insert_new(connection, table, rows, partial(set_aside.add_row, connection, table))
    for experiment_id, group in groupby(new, itemgetter(0)):
        added[experiment_id] += group
    return added
