"""Turns one experiment's events into rows for SQL. It reads nothing from the database."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from whicharm.history.contexts import Context
from whicharm.history.progress import Progress
from whicharm.model import events
from whicharm.model.events import RewardStatus, VisitStatus
from whicharm.model.trial import Assignment, Cell, Position, Reward, Trial
from whicharm.writer.visitors import VisitorChanges

_BARRED = bytes([VisitStatus.LIMITED, VisitStatus.PLACEHOLDER])
_STORED = RewardStatus.COUNTED, RewardStatus.LATE


@dataclass
class MetricRewards:
    rows: list[Reward] = field(default_factory=list)
    counted: list[Reward] = field(default_factory=list)  # the rows that Redis counted; the rest are late


@dataclass
class Rows:
    """One experiment's SQL rows and health counters, collected from consecutive events."""

    allocations: dict[int, bytes] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    contexts: dict[Position, Context] = field(default_factory=dict)  # of new trials and deferred decisions
    # By the metric's position.
    rewards: defaultdict[int, MetricRewards] = field(default_factory=lambda: defaultdict(MetricRewards))
    cells: dict[Position, Cell] = field(default_factory=dict)  # of the rewarded trials
    visitors: VisitorChanges | None = None
    # For the health checks.
    reward_statuses: Counter[str] = field(default_factory=Counter)
    duplicates: int = 0
    limited: int = 0
    placeholders: int = 0

    def add(self, event: events.Trials | events.Rewards | events.Visitors, note: bytes) -> None:
        if isinstance(event, events.Trials):
            self._add_trials(event, note)
        elif isinstance(event, events.Visitors):
            self.visitors = self.visitors or VisitorChanges()
            self.visitors.add(event, note)
        else:
            self._add_rewards(event, note)

    def add_counters_to(self, progress: Progress) -> None:
        progress.duplicates += self.duplicates
        progress.limited += self.limited
        progress.placeholders += self.placeholders
        if self.visitors:
            progress.exposures += len(self.visitors.exposed)
            progress.exposures_by_reward += self.visitors.exposed_by_reward
        if self.duplicates or self.limited or self.placeholders:
            progress.schedule_weighing()  # so that a failed check is announced
        progress.reward_statuses = dict(self.reward_statuses + Counter(progress.reward_statuses))

    def _add_trials(self, event: events.Trials, note: bytes) -> None:
        self.limited += note.count(VisitStatus.LIMITED)
        self.placeholders += note.count(VisitStatus.PLACEHOLDER)
        self.allocations |= event.allocations
        statuses = note.translate(None, delete=_BARRED)  # the event has no assignment for a barred visit
        assignments = list(Assignment.decode_all(event.assignments))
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

    def _add_rewards(self, event: events.Rewards, note: bytes) -> None:
        rewards = self.rewards[event.metric]
        statuses = events.reward_statuses(note)
        self.reward_statuses["ignored"] += event.ignored
        for status in events.STATUSES.keys() & set(statuses):
            self.reward_statuses[events.STATUSES[status]] += statuses.count(status)
        if event.metric == 0:
            self.duplicates += statuses.count(RewardStatus.DUPLICATE)
        items = zip(statuses, events.rewarded_trials(note), event.rewards, event.event_ids, strict=True)
        for place, (status, trial, amount, event_id) in enumerate(items):
            if status in _STORED:
                if amount is None:
                    amount = float(event.preferred[place] == trial.variant)
                reward = Reward(event.experiment_id, *trial.position, event_id, event.rewarded_at_ms, amount)
                rewards.rows.append(reward)
                self.cells[reward.position] = trial.stratum, trial.variant
                if status == RewardStatus.COUNTED:
                    rewards.counted.append(reward)
