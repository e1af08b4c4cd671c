"""Puts events into the history. Rollups take only the rows that really went in, so a replay adds nothing."""

from collections.abc import Iterator, Sequence
from functools import partial

import msgspec
from sqlalchemy import Connection, Table

from whicharm.history import bulk, experiments, forgetting, set_aside, tables
from whicharm.history.bulk import Values
from whicharm.history.rollups import Rollups
from whicharm.model import events
from whicharm.model.ids import ASSIGNMENT

_Noted = tuple[events.Trials | events.Rewards, bytes]


def ingest(connection: Connection, shard: int, entries: Sequence[events.Entry]) -> set[int]:
    """Gives the ids of the experiments that may have had an event left out."""
    waiting: list[_Noted] = []
    short: set[int] = set()
    for entry in entries:
        try:
            event = events.decoder.decode(entry.event)
        except msgspec.DecodeError as error:
            set_aside.add(connection, "stream", entry, str(error))
            continue
        if isinstance(event, events.Erasure):
            # In order: earlier trials lose the user, and a later one keeps it.
            short |= _store(connection, waiting)
            waiting = []
            forgetting.unlink_user(connection, shard, event.user_id)
        else:
            waiting.append((event, entry.note))
    return short | _store(connection, waiting)


def _insert(connection: Connection, table: Table, rows: list[Values]) -> Sequence[Values]:
    return bulk.insert_new(connection, table, rows, partial(set_aside.add_row, connection, table))


def _store(connection: Connection, decoded: list[_Noted]) -> set[int]:
    if not decoded:
        return set()
    ids = {event.experiment_id for event, _ in decoded}
    known = {each.id: each for each in experiments.where(connection, tables.experiments.c.id.in_(ids))}
    rollups = Rollups(connection, known)
    allocations: dict[tuple[int, int], bytes] = {}
    trials: list[Values] = []
    rewards: list[tuple[Values, tuple[int, int]]] = []
    for event, note in decoded:
        if event.experiment_id not in known:
            continue  # deleted since
        if isinstance(event, events.Trials):
            allocations[event.experiment_id, event.allocation.id] = event.allocation.probabilities
            trials += _trial_rows(event, note)
        else:
            rewards += _reward_rows(event, note)
            rollups.add_duplicates(
                event.experiment_id, note[:: events.REWARD_NOTE.size].count(events.DUPLICATE)
            )

    bulk.insert_or_skip(connection, tables.allocations, [(*key, each) for key, each in allocations.items()])
    new_trials = _insert(connection, tables.trials, trials)
    rollups.add_trials(new_trials, allocations)
    cells = dict(rewards)
    new_rewards = _insert(connection, tables.rewards, [row for row, _ in rewards])
    for reward in new_rewards:
        rollups.add_reward(reward, *cells[reward])
    rollups.store()
    return set() if len(new_trials) + len(new_rewards) == len(trials) + len(rewards) else set(known)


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
