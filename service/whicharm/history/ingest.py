"""Puts events into the history. Rollups take only the rows that really went in, so a replay adds nothing."""

import logging
import struct
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Self

import numpy as np
from sqlalchemy import Connection, Table
from sqlalchemy.exc import SQLAlchemyError

from whicharm.history import bulk, experiments, forgetting, set_aside, tables
from whicharm.history.bulk import Row, Values
from whicharm.history.rewards import Cell, Position, Reward
from whicharm.history.rollups import Rollups
from whicharm.model import allocations, events
from whicharm.model.decisions import MAX_REWARDS
from whicharm.model.experiment import Experiment
from whicharm.model.ids import ASSIGNMENT
from whicharm.model.tally import Tally

log = logging.getLogger(__name__)

_MISFIT = "it does not fit the stored definition"
_SEGMENT = itemgetter(4)


@dataclass
class Discrepancies:
    """The ids of the experiments for which Redis holds something that the history left out."""

    overcounted: set[int] = field(default_factory=set)
    # These need a reload: their events do not fit what SQL has, as after a restore.
    misfitting: set[int] = field(default_factory=set)

    def __ior__(self, other: Self) -> Self:
        self.overcounted |= other.overcounted
        self.misfitting |= other.misfitting
        return self


def ingest(connection: Connection, shard: int, entries: Sequence[events.Entry]) -> Discrepancies:
    """An entry that cannot be stored is found by halving, and set aside."""
    try:
        with connection.begin_nested():
            return _ingest(connection, shard, entries)
    except (SQLAlchemyError, MemoryError):
        raise  # an outage, and no fault of the entries
    except Exception as error:
        if len(entries) == 1:
            log.exception("An event cannot be stored, and is set aside")
            return _set_whole_aside(connection, entries[0], type(error).__name__)
    found = ingest(connection, shard, entries[: len(entries) // 2])
    found |= ingest(connection, shard, entries[len(entries) // 2 :])
    return found


def _set_whole_aside(connection: Connection, entry: events.Entry, reason: str) -> Discrepancies:
    """Row by row if it can be read, so that an erasure finds its users."""
    rows = _Rows(connection)
    try:
        rows.add(events.decoder.decode(entry.event), entry.note)
    except (ValueError, struct.error):
        set_aside.add(connection, "stream", entry, reason)
        return Discrepancies()
    return rows.set_all_aside(reason)


def _ingest(connection: Connection, shard: int, entries: Sequence[events.Entry]) -> Discrepancies:
    rows, found = _Rows(connection), Discrepancies()
    for entry in entries:
        event = events.decoder.decode(entry.event)
        rows.add(event, entry.note)
        if isinstance(event, events.Erasure):
            # In order: earlier trials lose the user, and a later one keeps it.
            found |= rows.store()
            rows = _Rows(connection)
            forgetting.unlink_user(connection, shard, event.user_id)
    found |= rows.store()
    return found


class _Rows:
    """By experiment id."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._allocations: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
        self._trials: defaultdict[int, list[Values]] = defaultdict(list)
        self._rewards: defaultdict[int, list[Reward]] = defaultdict(list)
        self._duplicates: defaultdict[int, int] = defaultdict(int)
        self._limited: defaultdict[int, int] = defaultdict(int)
        self._counted: Counter[Reward] = Counter()
        self._cells: dict[Position, Cell] = {}
        self._misfitting: set[int] = set()

    def add(self, event: events.Event, note: bytes) -> None:
        if isinstance(event, events.Trials):
            self._add_trials(event, note)
        elif isinstance(event, events.Rewards):
            self._add_rewards(event, note)

    def set_all_aside(self, reason: str) -> Discrepancies:
        for table, by_experiment in ((tables.trials, self._trials), (tables.rewards, self._rewards)):
            for rows in by_experiment.values():
                for row in rows:
                    self._set_misfit_aside(table, row, reason)
        return Discrepancies(misfitting=self._misfitting)

    def _add_trials(self, event: events.Trials, note: bytes) -> None:
        experiment_id, limited = event.experiment_id, note.count(events.LIMITED)
        self._limited[experiment_id] += limited
        self._allocations[experiment_id].update(event.allocations)
        self._trials[experiment_id] += [
            (experiment_id, decided_at_ms, nonce, variant, segment, probability, allocation_id, user_id)
            for (variant, segment, decided_at_ms, nonce, probability), allocation_id, user_id, status in zip(
                ASSIGNMENT.iter_unpack(event.assignments),
                event.allocation_ids,
                event.user_ids,
                note[: len(note) - limited],
                strict=True,
            )
            if status == events.NEW
        ]

    def _add_rewards(self, event: events.Rewards, note: bytes) -> None:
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
                    self._counted[own[-1]] += 1

    def store(self) -> Discrepancies:
        connection = self._connection
        if not (ids := self._trials.keys() | self._rewards.keys()):
            return Discrepancies()
        # Those deleted since are left out.
        known = {each.id: each for each in experiments.where(connection, tables.experiments.c.id.in_(ids))}
        rollups = Rollups(connection, known)

        fitting = [row for experiment in known.values() for row in self._fitting_trials(experiment)]
        used = [(each, *pair) for each in known for pair in self._allocations[each].items()]
        bulk.insert_or_skip(connection, tables.allocations, used)
        trials = self._insert(tables.trials, fitting)
        for each, added in trials.items():
            rollups.add_trials(known[each], added, self._allocations[each])
        short = {each for each in known if len(trials[each]) < len(self._trials[each])}

        earlier = {
            each: rollups.tallies(experiment, self._rewards[each]) for each, experiment in known.items()
        }
        new = self._insert(
            tables.rewards,
            [row for each in known for row in self._fitting_rewards(known[each], earlier[each])],
        )
        for each, experiment in known.items():
            rollups.add_rewards(experiment, new[each], self._cells, earlier[each])
            rollups.progress[each].duplicates += self._duplicates[each]
            rollups.progress[each].limited += self._limited[each]
        rollups.store()
        left_out = self._counted - Counter(row for added in new.values() for row in added)
        return Discrepancies(short | {row.experiment_id for row in left_out}, self._misfitting)

    def _fitting_trials(self, experiment: Experiment) -> list[Values]:
        """Sets aside the trials of unknown variants and segments.

        A trial that was drawn beside an unknown variant keeps its chance among the known ones.
        """
        (segments, variants), own = experiment.shape, self._allocations[experiment.id]
        rows, known_shares = self._trials[experiment.id], {}
        for allocation_id, stored in own.items():
            if len(shares := allocations.decode(stored)) > variants:
                known_shares[allocation_id] = float(np.nansum(shares[:variants])) or 1.0
                own[allocation_id] = allocations.encode(shares[:variants] / known_shares[allocation_id])
        if not known_shares and max(map(_SEGMENT, rows), default=0) < segments:
            return rows
        fitting = []
        for row in rows:
            *key, variant, segment, probability, allocation_id, user_id = row
            if variant < variants and segment < segments:
                probability /= known_shares.get(allocation_id, 1)
                fitting.append((*key, variant, segment, probability, allocation_id, user_id))
            else:
                self._set_misfit_aside(tables.trials, row)
        self._misfitting.add(experiment.id)
        return fitting

    def _fitting_rewards(self, experiment: Experiment, earlier: dict[Position, Tally]) -> list[Reward]:
        (segments, variants), adding = experiment.shape, experiment.definition.aggregate == "sum"
        fitting, held = [], Counter({position: tally.rewards for position, tally in earlier.items()})
        for reward in self._rewards[experiment.id]:
            segment, variant = self._cells[reward.position]
            if segment >= segments or variant >= variants or bool(reward.event_id) != adding:
                self._set_misfit_aside(tables.rewards, reward)
            # Redis limits the rewards that count, and keeps no record of late ones.
            elif reward in self._counted or held[reward.position] < MAX_REWARDS:
                held[reward.position] += 1
                fitting.append(reward)
        return fitting

    def _set_misfit_aside(self, table: Table, row: Values, reason: str = _MISFIT) -> None:
        set_aside.add_row(self._connection, table, row, reason)
        self._misfitting.add(row[0])

    def _insert(self, table: Table, rows: list[Row]) -> defaultdict[int, list[Row]]:
        added: defaultdict[int, list[Row]] = defaultdict(list)
        new = bulk.insert_new(
            self._connection, table, rows, partial(set_aside.add_row, self._connection, table)
        )
        for experiment_id, group in groupby(new, itemgetter(0)):
            added[experiment_id] += group
        return added
