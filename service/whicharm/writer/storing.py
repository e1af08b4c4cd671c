"""Turns a run of events into rows, inserts them, and adds the new ones to the rollups.

After SQL is restored from a backup, Redis can have counted something that SQL's definition lacks, such as a
variant. Such a row is a *misfit*: it becomes a dead letter, and its experiment is reloaded into Redis. So
it is if Redis counted a reward by a longer window than SQL's. That one is stored, as late.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import TypeVar

import numpy as np

from whicharm.history import contexts, dead_letters, experiments, people, pruning, visitors
from whicharm.history.contexts import Context
from whicharm.history.database import Connection
from whicharm.history.rewards import add_rewards, take_late
from whicharm.history.shards import last_link
from whicharm.history.trials import add_allocations, add_trials, stored_allocations, trials_at
from whicharm.model import events
from whicharm.model.events import Change, RewardStatus, VisitStatus
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric, Tally
from whicharm.model.requests import MAX_REWARDS
from whicharm.model.trial import (
    Assignment,
    Cell,
    Position,
    Reward,
    Trial,
    decode_allocation,
    encode_allocation,
    is_defined,
)
from whicharm.writer.rollups import Rollups
from whicharm.writer.visitors import VisitorChanges

Row = TypeVar("Row", Trial, Reward)

_BARRED = bytes([VisitStatus.LIMITED, VisitStatus.PLACEHOLDER, VisitStatus.OUTSIDE_AUDIENCE])
_STORED = RewardStatus.COUNTED, RewardStatus.LATE
_MISFIT = "it does not fit the stored definition"
_PRUNED = "the trials of its time have been pruned"


@dataclass
class _MetricRewards:
    rows: list[Reward] = field(default_factory=list)
    counted: list[Reward] = field(default_factory=list)  # the rows that Redis counted; the rest are late
    earlier: dict[Position, Tally] = field(default_factory=dict)  # the rewards that SQL already had, by trial
    new: list[Reward] = field(default_factory=list)  # the rows that SQL accepted
    replaced: list[Reward] = field(default_factory=list)  # late rows, deleted to make way for counted ones

    def make_way(self, connection: Connection, experiment: Experiment, metric: Metric) -> None:
        """Drops each late reward whose trial and event id a counted one needs.

        That happens within the delivery time, when one comes without `occurred_at` and then one with it.
        """
        if not metric.delivery_ms:
            return
        delivered = [
            each for each in self.counted if each.delay_ms > metric.window_ms and each.counts_in(metric)
        ]
        self.replaced = take_late(connection, experiment, metric, delivered)
        keys = {reward.key for reward in delivered}
        self.rows = [each for each in self.rows if each.key not in keys or each.counts_in(metric)]


@dataclass
class Rows:
    """One experiment's SQL rows and health counts, collected from consecutive events."""

    allocations: dict[int, bytes] = field(default_factory=dict)
    drawn_at_ms: int = 0  # no decision was drawn from those later
    trials: list[Trial] = field(default_factory=list)
    contexts: dict[Position, Context] = field(default_factory=dict)  # of new trials and deferred decisions
    deferred: set[Position] = field(default_factory=set)  # the new deferred decisions that have a context
    # By the metric's position.
    rewards: defaultdict[int, _MetricRewards] = field(default_factory=lambda: defaultdict(_MetricRewards))
    cells: dict[Position, Cell] = field(default_factory=dict)  # of the rewarded trials
    changes: VisitorChanges = field(default_factory=VisitorChanges)
    # For the health checks.
    reward_statuses: Counter[str] = field(default_factory=Counter)
    duplicates: Counter[Position] = field(default_factory=Counter)  # by decision id, in the main metric
    limited: int = 0
    placeholders: int = 0
    turnouts: list[tuple[int, dict[str, int]]] = field(default_factory=list)  # for `Turnout.plus`, in order
    choices: list[events.Choices] = field(default_factory=list)
    # Set by `store`.
    has_misfits: bool = False
    is_overcounted: bool = False  # whether Redis's counts include a row that SQL refused

    def add(
        self, event: events.Trials | events.Rewards | events.Visitors | events.Choices, note: bytes
    ) -> None:
        if isinstance(event, events.Trials):
            self._add_trials(event, note)
        elif isinstance(event, events.Rewards):
            self._add_rewards(event, note)
        elif isinstance(event, events.Choices):
            self.choices.append(event)
        else:
            self.changes.add(event, note)

    def _add_trials(self, event: events.Trials, note: bytes) -> None:
        self.limited += note.count(VisitStatus.LIMITED)
        self.placeholders += note.count(VisitStatus.PLACEHOLDER)
        self.allocations |= event.allocations
        statuses = note.translate(None, delete=_BARRED)  # the event has no assignment for a barred visit
        self.placeholders += sum(
            statuses[place] != VisitStatus.RETURNING for place in event.beside_placeholder
        )
        assignments = list(Assignment.decode_all(event.assignments))
        if assignments:  # which share one time
            self.drawn_at_ms = max(self.drawn_at_ms, assignments[0].decided_at_ms)
        outside = note.count(VisitStatus.OUTSIDE_AUDIENCE)
        calls = outside + len(statuses) - statuses.count(VisitStatus.RETURNING) + event.returning
        # Some of those who lacked an attribute may have had a trial, and were not excluded.
        self.turnouts.append((calls, {name: min(count, outside) for name, count in event.lacked.items()}))
        self.trials += [
            Trial.of(event.experiment_id, assignment, allocation_id, user_id)
            for assignment, allocation_id, user_id, status in zip(
                assignments, event.allocation_ids, event.user_ids, statuses, strict=True
            )
            if status == VisitStatus.NEW_TRIAL
        ]
        if event.contexts:
            self.contexts |= {
                assignment.position: Context(event.experiment_id, *assignment.position, *context)
                for assignment, context, status in zip(assignments, event.contexts, statuses, strict=True)
                if status != VisitStatus.RETURNING
            }
            if VisitStatus.DEFERRED in statuses:
                pairs = zip(assignments, statuses, strict=True)
                self.deferred |= {each.position for each, status in pairs if status == VisitStatus.DEFERRED}

    def _add_rewards(self, event: events.Rewards, note: bytes) -> None:
        rewards = self.rewards[event.metric]
        statuses = events.reward_statuses(note)
        self.reward_statuses["ignored"] += event.ignored
        for status in events.STATUSES.keys() & set(statuses):
            self.reward_statuses[events.STATUSES[status]] += statuses.count(status)
        items = zip(statuses, events.rewarded_trials(note), event.rewards, event.event_ids, strict=True)
        for place, (status, trial, amount, event_id) in enumerate(items):
            if status in _STORED:
                if amount is None:
                    amount = float(event.preferred[place] == trial.variant)
                at_ms, occurred_at_ms = event.rewarded_at_ms, event.occurred_at_ms.get(place)
                reward = Reward(event.experiment_id, *trial.position, event_id, at_ms, amount, occurred_at_ms)
                rewards.rows.append(reward)
                self.cells[reward.position] = trial.stratum, trial.variant
                if status == RewardStatus.COUNTED:
                    rewards.counted.append(reward)
            elif status == RewardStatus.DUPLICATE and event.metric == 0:
                self.duplicates[trial.position] += 1

    def add_exposed_trials(self, connection: Connection, experiment: Experiment) -> None:
        """Adds the deferred decisions that were exposed to `trials`, and their allocations to `allocations`.

        If a Redis failure or a restore lost a trial's allocation, the trial is stored as if no other
        variant had been on offer, so that it counts but affects no comparison.
        """
        if not self.changes.of_deferred:
            return
        self.changes.replay(connection, experiment)
        earlier = {trial.allocation_id for trial in self.changes.exposed} - self.allocations.keys()
        self.allocations |= stored_allocations(connection, experiment, earlier)
        for trial in self.changes.exposed:
            if trial.allocation_id not in self.allocations:
                # Drawn allocations' ids are never negative.
                trial = trial.with_allocation(1.0, allocation_id=-1 - trial.variant)
                only_this_variant = np.append([np.nan] * trial.variant, 1)
                self.allocations[trial.allocation_id] = encode_allocation(only_this_variant)
            self.trials.append(trial)
            self.drawn_at_ms = max(self.drawn_at_ms, trial.decided_at_ms)

    def fitting_trials(self, connection: Connection, experiment: Experiment) -> list[Trial]:
        """Dead-letters the trials of unknown variants and strata, and returns the rest.

        Allocations that include an unknown variant, and their trials, are renormalised over the known ones.
        """
        variants = experiment.id_count
        known_shares = {}
        for allocation_id, stored in self.allocations.items():
            if len(shares := decode_allocation(stored)) > variants:
                known_share = known_shares[allocation_id] = float(np.nansum(shares[:variants])) or 1.0
                self.allocations[allocation_id] = encode_allocation(shares[:variants] / known_share)
        last_stratum = max(map(attrgetter("stratum"), self.trials), default=0)
        if not known_shares and last_stratum < len(experiment.strata):
            return self.trials
        self.has_misfits = True
        fitting = []
        for trial in self.trials:
            if is_defined(experiment, trial.stratum, trial.variant):
                probability = trial.probability / known_shares.get(trial.allocation_id, 1)
                fitting.append(trial.with_allocation(probability, trial.allocation_id))
            else:
                dead_letters.add_row(connection, trial, _MISFIT)
        return fitting

    def past_pruning(self, connection: Connection, trials: list[Trial], through_ms: int) -> list[Trial]:
        """Returns the trials past that time. The others may have been pruned already, so they are misfits."""
        for trial in trials if through_ms else ():
            if trial.decided_at_ms <= through_ms:
                dead_letters.add_row(connection, trial._replace(user_id=None), _PRUNED)  # they may be erased
                self.has_misfits = True
        return [each for each in trials if each.decided_at_ms > through_ms] if through_ms else trials

    def fitting_rewards(
        self, connection: Connection, experiment: Experiment, position: int, rollups: Rollups
    ) -> list[Reward]:
        """Returns the rewards to store for the metric at `position`, and dead-letters the misfits."""
        rewards = self.rewards[position]
        if pruned_ms := rollups.progress[experiment.id].pruned_through_ms:
            # Nothing tells any more whether a pruned trial's reward is a repeat.
            rewards.rows = [each for each in rewards.rows if each.decided_at_ms > pruned_ms]
        metric = experiment.metrics[position] if position < len(experiment.metrics) else None
        if metric:
            rewards.make_way(connection, experiment, metric)
            self.has_misfits |= not all(reward.counts_in(metric) for reward in rewards.counted)
            rewards.earlier = rollups.tallies(experiment, metric, rewards.rows)
        rewards_so_far = Counter({trial: tally.rewards for trial, tally in rewards.earlier.items()})
        counted = set(rewards.counted)
        fitting = []
        for reward in rewards.rows:
            if not (
                metric
                and is_defined(experiment, *self.cells[reward.position])
                and reward.decided_at_ms >= metric.since_ms
                and (metric.is_mean or bool(reward.event_id) == metric.adds_up)
            ):
                dead_letters.add_row(connection, reward, _MISFIT, position)
                self.has_misfits = True
            # Redis limits the rewards that count, and keeps no record of late ones.
            elif reward in counted or rewards_so_far[reward.position] < MAX_REWARDS:
                rewards_so_far[reward.position] += 1
                fitting.append(reward)
        return fitting

    def roll_up(
        self, connection: Connection, experiment: Experiment, new: list[Trial], rollups: Rollups
    ) -> None:
        """Adds the inserted trials (`new`) and rewards to the rollups, and updates the health counts."""
        rollups.schedule_sweep(experiment, self.changes.holders)
        own_contexts = self._store_contexts(connection, experiment, new)
        if new:
            rollups.add_trials(experiment, new, self.allocations)
            rollups.expect_trials(experiment, new, self.allocations, own_contexts, self.changes.disabled)
        lost: Counter[int] = Counter()  # by metric, the rewards that Redis counted and SQL did not
        for position, rewards in self.rewards.items():
            if rewards.replaced:
                metric = experiment.metrics[position]
                rollups.remove_rewards(experiment, metric, rewards.replaced, self.cells, rewards.earlier)
            if rewards.new:
                metric = experiment.metrics[position]
                rollups.add_rewards(experiment, metric, rewards.new, self.cells, rewards.earlier)
            lost[position] = (Counter(rewards.counted) - Counter(rewards.new)).total()
        self.is_overcounted = len(new) < len(self.trials) or lost[0] > 0  # Redis counts only the main metric
        self.reward_statuses["counted"] -= lost.total()

        progress = rollups.progress[experiment.id]
        progress.reward_statuses = dict(self.reward_statuses + Counter(progress.reward_statuses))
        # A user or device gets the same decision id at each visit, so its repeats are no sign of a cache.
        repeated = trials_at(connection, experiment, self.duplicates)
        progress.duplicates += sum(self.duplicates[each.position] for each in repeated if not each.user_id)
        progress.limited += self.limited
        progress.placeholders += self.placeholders
        progress.exposures += len(self.changes.exposed)
        progress.exposures_by_reward += self.changes.exposures[Change.EXPOSED_BY_REWARD]
        progress.exposures_after_reward += self.changes.exposures[Change.EXPOSED_AFTER_REWARD]
        for calls, lacked in self.turnouts if experiment.audience else ():
            progress.turnout = progress.turnout.plus(calls, lacked)
        if unheld := self.deferred - {(each.decided_at_ms, each.nonce) for each in self.changes.holders}:
            contexts.add_unheld(connection, experiment, unheld)
            progress.schedule_sweep(min(unheld)[0] + experiment.metric.closing_ms)
        for each in self.choices:
            progress.add_choices(each.choices, each.unavailable)
        has_unavailable = any(each.unavailable for each in self.choices)
        if self.duplicates or self.limited or self.placeholders or has_unavailable or progress.turnout.lacked:
            progress.schedule_weighing()  # so that a failed check is announced

    def _store_contexts(
        self, connection: Connection, experiment: Experiment, new: list[Trial]
    ) -> dict[Position, Context]:
        """Stores the events' contexts, except refused trials', and deletes those of dropped decisions.

        With features, returns the events' contexts by position, plus those that SQL had for `new` trials.
        """
        # A dropped decision can have a context even if the experiment has no attributes any more.
        if not (self.contexts or self.changes.of_deferred):
            return {}
        positions = {trial.position for trial in new}
        # An erasure could not find the context of a trial that SQL refused.
        refused = {trial.position for trial in self.trials} - positions
        contexts.add(connection, [row for position, row in self.contexts.items() if position not in refused])
        contexts.remove(connection, experiment, self.changes.dropped)
        if not experiment.definition.features:
            return {}
        return self.contexts | contexts.at(connection, experiment, positions - self.contexts.keys())


def store(connection: Connection, by_experiment: dict[int, Rows]) -> None:
    """Stores the rows of all the experiments, with one insert for each table. Skips deleted experiments."""
    if not by_experiment:
        return
    stored = experiments.with_ids(connection, list(by_experiment))
    known = [(experiment, by_experiment[experiment.id]) for experiment in stored]
    rollups = Rollups(connection, *stored)

    trials: list[Trial] = []
    rewards: defaultdict[int, list[Reward]] = defaultdict(list)  # by the metric's position
    for experiment, rows in known:
        rows.add_exposed_trials(connection, experiment)
        pruned_ms = rollups.progress[experiment.id].pruned_through_ms
        trials += rows.past_pruning(connection, rows.fitting_trials(connection, experiment), pruned_ms)
        for position in rows.rewards:
            rewards[position] += rows.fitting_rewards(connection, experiment, position, rollups)
    allocations = [
        (each.id, *pair, rows.drawn_at_ms) for each, rows in known for pair in rows.allocations.items()
    ]
    add_allocations(connection, allocations)
    has_links = any(trial.user_id for trial in trials) and last_link(connection) > 0
    accounts = people.make_way(connection, trials) if has_links else set()
    if any(each.pruned_through_ms for each in rollups.progress.values()):
        trials = pruning.without_second_trials(connection, trials)
    new_trials = _by_experiment(add_trials(connection, trials))
    if accounts:
        for experiment_id, count in people.settle(connection, rollups.progress, accounts).items():
            rollups.progress[experiment_id].add_crossed_users(count)
    visitors.add_holders(connection, [holder for _, rows in known for holder in rows.changes.holders])

    for position in sorted(rewards):
        for experiment_id, new in _by_experiment(
            add_rewards(connection, position, rewards[position])
        ).items():
            by_experiment[experiment_id].rewards[position].new = new
    for experiment, rows in known:
        rows.roll_up(connection, experiment, new_trials[experiment.id], rollups)
    rollups.store()


def _by_experiment(rows: Iterable[Row]) -> defaultdict[int, list[Row]]:
    grouped: defaultdict[int, list[Row]] = defaultdict(list)
    for experiment_id, group in groupby(rows, attrgetter("experiment_id")):
        grouped[experiment_id] += group
    return grouped
