"""Stores events in SQL. Rollups count only the rows that were new, so replaying an event adds nothing."""

import logging
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Self, TypeVar

import numpy as np

from whicharm.history import contexts, dead_letters, erasures, experiments, visitors
from whicharm.history.contexts import Context
from whicharm.history.database import Connection, DatabaseError
from whicharm.history.progress import Progress
from whicharm.history.rewards import add_rewards
from whicharm.history.trials import add_allocations, add_trials, stored_allocations, trials_at
from whicharm.history.visitors import Link
from whicharm.live.shards import LiveCounts, Shard
from whicharm.model import events
from whicharm.model.experiment import Experiment
from whicharm.model.metric import TIE, Tally
from whicharm.model.requests import MAX_REWARDS
from whicharm.model.trial import (
    ASSIGNMENT,
    Cell,
    Position,
    Reward,
    Trial,
    decode_allocation,
    encode_allocation,
)
from whicharm.writer.rollups import Rollups
from whicharm.writer.visitors import VisitorChanges

log = logging.getLogger(__name__)

Row = TypeVar("Row", Trial, Reward)

_BYTES_AT_ONCE = 1_000_000
_BARRED = bytes([events.LIMITED, events.PLACEHOLDER])
_NOTE_BYTES = events.REWARD_NOTE.size
_MISFIT = "it does not fit the stored definition"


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


@dataclass
class _Rewards:
    """What a run of events holds for one metric."""

    rows: list[Reward] = field(default_factory=list)
    counted: list[Reward] = field(default_factory=list)  # those that Redis counted; the rest are late
    earlier: dict[Position, Tally] = field(default_factory=dict)  # what their trials had before


@dataclass
class _Rows:
    """What a run of events holds for one experiment."""

    allocations: dict[int, bytes] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    rewards: defaultdict[int, _Rewards] = field(default_factory=lambda: defaultdict(_Rewards))  # by metric
    cells: dict[Position, Cell] = field(default_factory=dict)  # of the rewarded trials
    statuses: Counter[str] = field(default_factory=Counter)
    duplicates: int = 0
    barred: Counter[int] = field(default_factory=Counter)  # visitors who got no trial, by the note's byte
    visitors: VisitorChanges | None = None
    contexts: dict[Position, Context] = field(default_factory=dict)  # of new trials and draws
    misfits: bool = False

    def add(self, event: events.Trials | events.Rewards | events.Visitors, note: bytes) -> None:
        if isinstance(event, events.Trials):
            self._add_trials(event, note)
        elif isinstance(event, events.Visitors):
            self.visitors = self.visitors or VisitorChanges()
            self.visitors.add(event, note)
        else:
            self._add_rewards(event, note)

    def _add_trials(self, event: events.Trials, note: bytes) -> None:
        experiment_id, statuses = event.experiment_id, note.rstrip(_BARRED)
        if len(statuses) < len(note):
            self.barred.update(note[len(statuses) :])
        self.allocations |= event.allocations
        self.trials += [
            Trial(experiment_id, decided_at_ms, nonce, variant, segment, probability, allocation_id, user_id)
            for (variant, segment, decided_at_ms, nonce, probability), allocation_id, user_id, status in zip(
                ASSIGNMENT.iter_unpack(event.assignments),
                event.allocation_ids,
                event.user_ids,
                statuses,
                strict=True,
            )
            if status == events.NEW
        ]
        if event.contexts:
            drawn = zip(ASSIGNMENT.iter_unpack(event.assignments), event.contexts, statuses, strict=True)
            self.contexts |= {
                fields[2:4]: Context(experiment_id, fields[2], fields[3], *context)
                for fields, context, status in drawn
                if status != events.SEEN
            }

    def _add_rewards(self, event: events.Rewards, note: bytes) -> None:
        experiment_id, rewards, codes = event.experiment_id, self.rewards[event.metric], note[::_NOTE_BYTES]
        self.statuses["ignored"] += event.ignored
        for code in events.STATUSES.keys() & set(codes):
            self.statuses[events.STATUSES[code]] += codes.count(code)
        self.duplicates += 0 if event.metric else codes.count(events.DUPLICATE)
        for amount, event_id, (status, variant, segment, decided_at_ms, nonce) in zip(
            event.rewards, event.event_ids, events.REWARD_NOTE.iter_unpack(note), strict=True
        ):
            if status in (events.COUNTED, events.LATE):
                if event.is_duel:
                    amount = TIE if amount == events.NO_PREFERENCE else float(amount == variant)
                reward = Reward(experiment_id, decided_at_ms, nonce, event_id, event.rewarded_at_ms, amount)
                rewards.rows.append(reward)
                self.cells[reward.position] = segment, variant
                if status == events.COUNTED:
                    rewards.counted.append(reward)

    def add_exposed_trials(self, connection: Connection, experiment: Experiment) -> None:
        """Adds the trials that were exposed, with their allocations.

        An allocation can have been lost with Redis or in a restore. Its trial is then stored as if no other
        variant had been on offer, so that it counts and weighs in no comparison.
        """
        if self.visitors is None:
            return
        self.visitors.replay(connection, experiment)
        earlier = {trial.allocation_id for trial in self.visitors.exposed} - self.allocations.keys()
        self.allocations |= stored_allocations(connection, experiment, earlier)
        for trial in self.visitors.exposed:
            if trial.allocation_id not in self.allocations:
                # Drawn allocations' ids are never negative.
                trial = trial.among_fewer(1.0, allocation_id=-1 - trial.variant)
                self.allocations[trial.allocation_id] = encode_allocation(
                    np.append([np.nan] * trial.variant, 1)
                )
            self.trials.append(trial)

    def fitting_trials(self, connection: Connection, experiment: Experiment) -> list[Trial]:
        """Dead-letters the trials of unknown variants and segments, and returns the rest.

        Allocations that include an unknown variant, and their trials, are renormalised over the known ones.
        """
        (segments, variants), known_shares = experiment.shape, {}
        for allocation_id, stored in self.allocations.items():
            if len(shares := decode_allocation(stored)) > variants:
                known_share = known_shares[allocation_id] = float(np.nansum(shares[:variants])) or 1.0
                self.allocations[allocation_id] = encode_allocation(shares[:variants] / known_share)
        if not known_shares and max(map(attrgetter("stratum"), self.trials), default=0) < segments:
            return self.trials
        fitting, self.misfits = [], True
        for trial in self.trials:
            if trial.variant < variants and trial.stratum < segments:
                probability = trial.probability / known_shares.get(trial.allocation_id, 1)
                fitting.append(trial.among_fewer(probability, trial.allocation_id))
            else:
                dead_letters.add_row(connection, trial, _MISFIT)
        return fitting

    def fitting_rewards(
        self, connection: Connection, experiment: Experiment, position: int, rollups: Rollups
    ) -> list[Reward]:
        """Dead-letters a metric's rewards that do not fit the definition, and returns those to store."""
        (segments, variants), rewards = experiment.shape, self.rewards[position]
        metric = experiment.metrics[position] if position < len(experiment.metrics) else None
        if metric:
            rewards.earlier = rollups.tallies(experiment, metric, rewards.rows)
        fitting, counted = [], set(rewards.counted)
        rewards_so_far = Counter({trial: tally.rewards for trial, tally in rewards.earlier.items()})
        for reward in rewards.rows:
            segment, variant = self.cells[reward.position]
            if not (
                metric
                and segment < segments
                and variant < variants
                and reward.decided_at_ms >= metric.since_ms
                and bool(reward.event_id) == (metric.aggregate == "sum")
            ):
                dead_letters.add_row(connection, reward, _MISFIT, position)
                self.misfits = True
            # Redis limits the rewards that count, and keeps no record of late ones.
            elif reward in counted or rewards_so_far[reward.position] < MAX_REWARDS:
                rewards_so_far[reward.position] += 1
                fitting.append(reward)
        return fitting

    def fitting_links(self, connection: Connection, experiment: Experiment, new: list[Trial]) -> list[Link]:
        """Returns the links whose trial is stored. An erasure could not find one that lacks it."""
        if not (self.visitors and self.visitors.links):
            return []
        earlier = {link.position for link in self.visitors.links} - {trial.position for trial in new}
        lost = earlier - {trial.position for trial in trials_at(connection, experiment, earlier)}
        self.misfits |= bool(lost)
        return [link for link in self.visitors.links if link.position not in lost]

    def store_contexts(
        self, connection: Connection, experiment: Experiment, new: list[Trial]
    ) -> dict[Position, Context]:
        """Stores those of the new trials and the draws, and returns those of the new trials."""
        if not (self.contexts or (self.visitors and experiment.definition.features)):
            return {}
        positions = {trial.position for trial in new}
        # An erasure could not find the context of a trial that SQL refused.
        refused = {trial.position for trial in self.trials} - positions
        contexts.add(connection, [row for position, row in self.contexts.items() if position not in refused])
        contexts.remove(connection, experiment, self.visitors.dropped if self.visitors else ())
        return self.contexts | contexts.at(connection, experiment, positions - self.contexts.keys())

    def add_counters_to(self, progress: Progress) -> None:
        progress.duplicates += self.duplicates
        progress.limited += self.barred[events.LIMITED]
        if self.visitors:
            progress.exposures += len(self.visitors.exposed)
            progress.exposures_by_reward += self.visitors.exposed_by_reward
        progress.placeholders += self.barred[events.PLACEHOLDER]
        if self.duplicates or self.barred:
            progress.schedule_weighing()  # so that a failed check is announced
        progress.reward_statuses = dict(self.statuses + Counter(progress.reward_statuses))


def ingest(connection: Connection, shard: int, entries: Sequence[events.Entry]) -> Discrepancies:
    """Stores the entries. One that cannot be stored is found by bisection and becomes a dead letter."""
    try:
        with connection.begin_nested():
            return _ingest(connection, shard, entries)
    except (DatabaseError, MemoryError):
        raise  # an outage, and no fault of the entries
    except Exception as error:
        if len(entries) == 1:
            log.exception("An event cannot be stored, and is set aside")
            return _dead_letter(connection, entries[0], type(error).__name__)
    discrepancies = ingest(connection, shard, entries[: len(entries) // 2])
    discrepancies |= ingest(connection, shard, entries[len(entries) // 2 :])
    return discrepancies


def _ingest(connection: Connection, shard: int, entries: Sequence[events.Entry]) -> Discrepancies:
    by_experiment, discrepancies = defaultdict[int, _Rows](_Rows), Discrepancies()
    for entry in entries:
        event = events.decoder.decode(entry.event)
        if isinstance(event, events.Trials | events.Rewards | events.Visitors):
            by_experiment[event.experiment_id].add(event, entry.note)
        elif isinstance(event, events.Erasure):
            # In order: earlier trials lose the user, and a later one keeps it.
            discrepancies |= _store(connection, by_experiment)
            by_experiment.clear()
            user_ids = [event.user_ids] if isinstance(event.user_ids, str) else event.user_ids
            erasures.unlink(connection, shard, user_ids)
    discrepancies |= _store(connection, by_experiment)
    return discrepancies


def _store(connection: Connection, by_experiment: dict[int, _Rows]) -> Discrepancies:
    """Inserts all experiments' rows together, and rolls up the new ones. Skips deleted experiments."""
    if not by_experiment:
        return Discrepancies()
    stored = experiments.with_ids(connection, list(by_experiment))
    known = [(experiment, by_experiment[experiment.id]) for experiment in stored]
    rollups, discrepancies = Rollups(connection, *stored), Discrepancies()
    for experiment, rows in known:
        rows.add_exposed_trials(connection, experiment)
    trials = [trial for experiment, rows in known for trial in rows.fitting_trials(connection, experiment)]
    rewards: defaultdict[int, list[Reward]] = defaultdict(list)
    for experiment, rows in known:
        for position in rows.rewards:
            rewards[position] += rows.fitting_rewards(connection, experiment, position, rollups)
    allocations = [(experiment.id, *pair) for experiment, rows in known for pair in rows.allocations.items()]
    add_allocations(connection, allocations)
    new_trials = _grouped(add_trials(connection, trials))
    changed = [(experiment, rows.visitors) for experiment, rows in known if rows.visitors]
    visitors.add_holders(connection, [holder for _, changes in changed for holder in changes.holders])
    links = [
        link
        for experiment, rows in known
        for link in rows.fitting_links(connection, experiment, new_trials[experiment.id])
    ]
    visitors.add_links(connection, links)
    for experiment, changes in changed:
        visitors.give_trials(connection, experiment, changes.owners)
        rollups.add_draws(experiment, changes.holders)
    new_rewards = {
        position: _grouped(add_rewards(connection, position, rewards[position])) for position in rewards
    }
    for experiment, rows in known:
        own_allocations = rows.store_contexts(connection, experiment, trials := new_trials[experiment.id])
        if trials:
            rollups.add_trials(experiment, trials, rows.allocations)
            disabled = rows.visitors.disabled if rows.visitors else {}
            rollups.expect_trials(experiment, trials, rows.allocations, own_allocations, disabled)
        lost: Counter[int] = Counter()  # by metric, the rewards that Redis counted and SQL did not
        for position, own in rows.rewards.items():
            if new := new_rewards[position][experiment.id]:
                rollups.add_rewards(experiment, experiment.metrics[position], new, rows.cells, own.earlier)
            lost[position] = (Counter(own.counted) - Counter(new)).total()
        rows.statuses["counted"] -= lost.total()
        rows.add_counters_to(rollups.progress[experiment.id])
        if rows.misfits:
            discrepancies.misfitting.add(experiment.id)
        elif len(trials) < len(rows.trials) or lost[0]:  # Redis keeps counts of the main metric alone
            discrepancies.overcounted.add(experiment.id)
    rollups.store()
    return discrepancies


def _grouped(rows: Iterable[Row]) -> defaultdict[int, list[Row]]:
    by_experiment: defaultdict[int, list[Row]] = defaultdict(list)
    for experiment_id, group in groupby(rows, attrgetter("experiment_id")):
        by_experiment[experiment_id] += group
    return by_experiment


def _dead_letter(connection: Connection, entry: events.Entry, reason: str) -> Discrepancies:
    """Stores an entry as dead letters: one per row if it can be read, so that an erasure finds its users."""
    rows = _Rows()
    try:
        if isinstance(event := events.decoder.decode(entry.event), events.Trials | events.Rewards):
            rows.add(event, entry.note)
        elif isinstance(event, events.Visitors):
            # Without its ids, which an erasure could not find.
            dead_letters.add_unreadable(connection, events.Entry(entry.cursor, b"", entry.note), reason)
            return Discrepancies(misfitting={event.experiment_id})
    except (ValueError, struct.error):
        dead_letters.add_unreadable(connection, entry, reason)
        return Discrepancies()
    letters: list[tuple[Trial | Reward, int]] = [(trial, 0) for trial in rows.trials]
    letters += [(reward, metric) for metric, rewards in rows.rewards.items() for reward in rewards.rows]
    for row, metric in letters:
        dead_letters.add_row(connection, row, reason, metric)
    return Discrepancies(misfitting={row.experiment_id for row, _ in letters})


class Intake:
    """Reads a shard's stream into one transaction."""

    def __init__(self, connection: Connection, shard: Shard, cursor: str) -> None:
        self._connection = connection
        self._shard = shard
        self.cursor = cursor  # of the last entry that the history holds
        self.discrepancies = Discrepancies()
        self.claims: list[str] = []  # the cursors of the entries taken that need a receipt

    def take(self, through: bytes = b"+") -> bool:
        """Stores the next entries, and returns whether none is left up to `through`."""
        entries, drained = self._shard.read(_BYTES_AT_ONCE, self.cursor, through)
        if entries:
            self.discrepancies |= ingest(self._connection, self._shard.number, entries)
            self.cursor = entries[-1].cursor
            self.claims += [entry.cursor for entry in entries if entry.needs_receipt]
        return drained

    def catch_up_to(self, experiment: Experiment) -> LiveCounts:
        """Returns the experiment's counts in Redis, after storing exactly the events that they include."""
        live = self._shard.counts(experiment)
        while live.last_id and not self.take(live.last_id):
            pass
        return live
