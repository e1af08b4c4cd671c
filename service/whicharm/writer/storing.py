"""Inserts the rows from a batch of events, and adds those that were not yet in SQL to the rollups.

After SQL is restored from a backup, Redis can have counted something that SQL's definition lacks, such as a
variant. Such a row is a *misfit*: it becomes a dead letter, and its experiment is reloaded into Redis.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Self, TypeVar

import numpy as np

from whicharm.history import contexts, dead_letters, experiments, visitors
from whicharm.history.contexts import Context
from whicharm.history.database import Connection
from whicharm.history.rewards import add_rewards
from whicharm.history.trials import add_allocations, add_trials, stored_allocations, trials_at
from whicharm.history.visitors import Link
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Tally
from whicharm.model.requests import MAX_REWARDS
from whicharm.model.trial import Position, Reward, Trial, decode_allocation, encode_allocation, is_defined
from whicharm.writer.rollups import Rollups
from whicharm.writer.rows import Rows
from whicharm.writer.visitors import VisitorChanges

Row = TypeVar("Row", Trial, Reward)

_MISFIT = "it does not fit the stored definition"


@dataclass
class Discrepancies:
    """The ids of the experiments in which Redis counted rows that SQL refused."""

    overcounted: set[int] = field(default_factory=set)  # correcting their counts is enough
    misfitting: set[int] = field(default_factory=set)  # these need a reload

    def __ior__(self, other: Self) -> Self:
        self.overcounted |= other.overcounted
        self.misfitting |= other.misfitting
        return self


def store(connection: Connection, by_experiment: dict[int, Rows]) -> Discrepancies:
    """Stores the rows of all the experiments, with one insert for each table. Skips deleted experiments."""
    if not by_experiment:
        return Discrepancies()
    stored = experiments.with_ids(connection, list(by_experiment))
    rollups = Rollups(connection, *stored)
    batches = [_Batch(connection, rollups, experiment, by_experiment[experiment.id]) for experiment in stored]
    _insert_trials(connection, batches)
    _insert_visitors(connection, batches)
    _insert_rewards(connection, batches)
    discrepancies = Discrepancies()
    for batch in batches:
        batch.roll_up(discrepancies)
    rollups.store()
    return discrepancies


def _insert_trials(connection: Connection, batches: list["_Batch"]) -> None:
    trials = [trial for batch in batches for trial in batch.fitting_trials()]
    allocations = [
        (batch.experiment.id, *pair) for batch in batches for pair in batch.rows.allocations.items()
    ]
    add_allocations(connection, allocations)
    new = _by_experiment(add_trials(connection, trials))
    for batch in batches:
        batch.new_trials = new[batch.experiment.id]


def _insert_visitors(connection: Connection, batches: list["_Batch"]) -> None:
    visitors.add_holders(connection, [holder for batch in batches for holder in batch.changes.holders])
    visitors.add_links(connection, [link for batch in batches for link in batch.fitting_links()])
    for batch in batches:
        if batch.changes.owners:
            visitors.give_trials(connection, batch.experiment, batch.changes.owners)


def _insert_rewards(connection: Connection, batches: list["_Batch"]) -> None:
    for position in sorted({position for batch in batches for position in batch.rows.rewards}):
        rewarded = [batch for batch in batches if position in batch.rows.rewards]
        rewards = [reward for batch in rewarded for reward in batch.fitting_rewards(position)]
        new = _by_experiment(add_rewards(connection, position, rewards))
        for batch in rewarded:
            batch.new_rewards[position] = new[batch.experiment.id]


def _by_experiment(rows: Iterable[Row]) -> defaultdict[int, list[Row]]:
    grouped: defaultdict[int, list[Row]] = defaultdict(list)
    for experiment_id, group in groupby(rows, attrgetter("experiment_id")):
        grouped[experiment_id] += group
    return grouped


class _Batch:
    """One experiment's new rows. The `fitting_` methods return those that fit its definition in SQL."""

    def __init__(self, connection: Connection, rollups: Rollups, experiment: Experiment, rows: Rows) -> None:
        self._connection = connection
        self._rollups = rollups
        self.experiment = experiment
        self.rows = rows
        self.changes = rows.visitors or VisitorChanges()
        # The rows that SQL accepted. Rewards are by the metric's position.
        self.new_trials: list[Trial] = []
        self.new_rewards: dict[int, list[Reward]] = {}
        self._earlier_tallies: dict[int, dict[Position, Tally]] = {}
        self._has_misfits = False
        if rows.visitors:
            self._add_exposed_trials()

    def fitting_trials(self) -> list[Trial]:
        """Dead-letters the trials of unknown variants and strata, and returns the rest.

        Allocations that include an unknown variant, and their trials, are renormalised over the known ones.
        """
        rows = self.rows
        variants = len(self.experiment.definition.variants)
        known_shares = {}
        for allocation_id, stored in rows.allocations.items():
            if len(shares := decode_allocation(stored)) > variants:
                known_share = known_shares[allocation_id] = float(np.nansum(shares[:variants])) or 1.0
                rows.allocations[allocation_id] = encode_allocation(shares[:variants] / known_share)
        last_stratum = max(map(attrgetter("stratum"), rows.trials), default=0)
        if not known_shares and last_stratum < len(self.experiment.strata):
            return rows.trials
        self._has_misfits = True
        fitting = []
        for trial in rows.trials:
            if is_defined(self.experiment, trial.stratum, trial.variant):
                probability = trial.probability / known_shares.get(trial.allocation_id, 1)
                fitting.append(trial.with_allocation(probability, trial.allocation_id))
            else:
                dead_letters.add_row(self._connection, trial, _MISFIT)
        return fitting

    def fitting_links(self) -> list[Link]:
        """Returns the links whose trial is in SQL. The rest are dropped, as erasure could never find them."""
        if not self.changes.links:
            return []
        earlier = {link.position for link in self.changes.links} - {each.position for each in self.new_trials}
        lost = earlier - {trial.position for trial in trials_at(self._connection, self.experiment, earlier)}
        self._has_misfits |= bool(lost)
        return [link for link in self.changes.links if link.position not in lost]

    def fitting_rewards(self, position: int) -> list[Reward]:
        """Dead-letters a metric's rewards that do not fit the definition, and returns those to store."""
        experiment = self.experiment
        rewards = self.rows.rewards[position]
        metric = experiment.metrics[position] if position < len(experiment.metrics) else None
        earlier = self._rollups.tallies(experiment, metric, rewards.rows) if metric else {}
        self._earlier_tallies[position] = earlier
        rewards_so_far = Counter({trial: tally.rewards for trial, tally in earlier.items()})
        counted = set(rewards.counted)
        fitting = []
        for reward in rewards.rows:
            if not (
                metric
                and is_defined(experiment, *self.rows.cells[reward.position])
                and reward.decided_at_ms >= metric.since_ms
                and bool(reward.event_id) == (metric.aggregate == "sum")
            ):
                dead_letters.add_row(self._connection, reward, _MISFIT, position)
                self._has_misfits = True
            # Redis limits the rewards that count, and keeps no record of late ones.
            elif reward in counted or rewards_so_far[reward.position] < MAX_REWARDS:
                rewards_so_far[reward.position] += 1
                fitting.append(reward)
        return fitting

    def roll_up(self, discrepancies: Discrepancies) -> None:
        """Adds the new rows to the rollups, and notes whether Redis counted any that SQL refused."""
        experiment = self.experiment
        rows = self.rows
        rollups = self._rollups
        rollups.add_draws(experiment, self.changes.holders)
        own_contexts = self._store_contexts()
        if self.new_trials:
            rollups.add_trials(experiment, self.new_trials, rows.allocations)
            rollups.expect_trials(
                experiment, self.new_trials, rows.allocations, own_contexts, self.changes.disabled
            )
        lost: Counter[int] = Counter()  # by metric, the rewards that Redis counted and SQL did not
        for position, rewards in rows.rewards.items():
            if new := self.new_rewards[position]:
                metric = experiment.metrics[position]
                rollups.add_rewards(experiment, metric, new, rows.cells, self._earlier_tallies[position])
            lost[position] = (Counter(rewards.counted) - Counter(new)).total()
        rows.reward_statuses["counted"] -= lost.total()
        rows.add_counters_to(rollups.progress[experiment.id])
        if self._has_misfits:
            discrepancies.misfitting.add(experiment.id)
        elif len(self.new_trials) < len(rows.trials) or lost[0]:  # Redis counts only the main metric
            discrepancies.overcounted.add(experiment.id)

    def _add_exposed_trials(self) -> None:
        """Adds to `rows` a trial, with its allocation, for each deferred decision that was exposed.

        If the allocation was lost with Redis or in a restore, the trial is stored as if no other variant had
        been on offer, so that it counts but affects no comparison.
        """
        rows = self.rows
        self.changes.replay(self._connection, self.experiment)
        earlier = {trial.allocation_id for trial in self.changes.exposed} - rows.allocations.keys()
        rows.allocations |= stored_allocations(self._connection, self.experiment, earlier)
        for trial in self.changes.exposed:
            if trial.allocation_id not in rows.allocations:
                # Drawn allocations' ids are never negative.
                trial = trial.with_allocation(1.0, allocation_id=-1 - trial.variant)
                only_this_variant = np.append([np.nan] * trial.variant, 1)
                rows.allocations[trial.allocation_id] = encode_allocation(only_this_variant)
            rows.trials.append(trial)

    def _store_contexts(self) -> dict[Position, Context]:
        """Stores new contexts. Returns them, and those of newly exposed trials, by trial position."""
        connection = self._connection
        rows = self.rows
        if not (rows.contexts or (rows.visitors and self.experiment.definition.features)):
            return {}
        positions = {trial.position for trial in self.new_trials}
        # An erasure could not find the context of a trial that SQL refused.
        refused = {trial.position for trial in rows.trials} - positions
        contexts.add(connection, [row for position, row in rows.contexts.items() if position not in refused])
        contexts.remove(connection, self.experiment, self.changes.dropped)
        return rows.contexts | contexts.at(connection, self.experiment, positions - rows.contexts.keys())
