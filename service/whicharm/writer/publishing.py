"""Publishes a shard's experiments from SQL to Redis, within one transaction that holds the shard's lock.

A changed definition is published at once. A *load* copies state to Redis page by page, small experiments
first: everything after Redis has lost data, or just reward marks and counts after a metric is changed.
"""

import logging
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from msgspec.structs import replace

from whicharm.history import contexts, experiments, jobs, progress, rewards, totals, visitors
from whicharm.history.database import Connection
from whicharm.history.trials import START, read_sticky_users, read_trials
from whicharm.live import keys, loading
from whicharm.live.loading import Load, Page, Stage
from whicharm.live.shards import Shard
from whicharm.live.store import Store, Unavailable
from whicharm.model import amendments
from whicharm.model.clock import Clock
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer
from whicharm.model.metric import IN_FLIGHT_MS, Metric
from whicharm.writer.ingest import Intake
from whicharm.writer.jobs.weigh import snapshot_of

log = logging.getLogger(__name__)

_NEXT_STAGES: dict[Stage, Stage] = {"users": "draws", "draws": "counts"}


@dataclass
class Publisher:
    connection: Connection
    store: Store
    shard: Shard
    signer: Signer
    clock: Clock
    # By name, the ids of the experiments whose current definition Redis lacks.
    unserved: dict[str, int] = field(default_factory=dict)
    _loads: dict[int, Load] = field(default_factory=dict)
    _resting: set[int] = field(default_factory=set)  # ids whose load failed recently, and is not retried yet

    @property
    def is_complete(self) -> bool:
        return not self.unserved and not self._loads

    def update(self) -> None:
        """Removes deleted experiments, publishes changed ones, and finds those that need a load."""
        sql_stamps = experiments.stamps(self.connection, self.shard.number)
        self.shard.keep_only({name: experiment_id for name, (experiment_id, _) in sql_stamps.items()})
        redis_stamps, self._loads = self.shard.stamps(), self.shard.loads()
        self._resting = jobs.failed_lately(self.connection, "load", self.clock())
        for name, (experiment_id, stamp) in sql_stamps.items():
            if redis_stamps.get(name) != stamp:
                self.unserved[name] = experiment_id
                if redis_stamps.get(name) and experiment_id not in self._resting:
                    self._resting.add(experiment_id)
                    with self._isolated("load", experiment_id):
                        self._change(experiments.get(self.connection, name))
                        self._resting.remove(experiment_id)

    def reconcile(self, intake: Intake) -> bool:
        """Repairs experiments in which Redis counted rows that SQL refused. Returns whether it suspended any.

        An experiment with misfits (see `storing.py`) is suspended for a reload. Others get corrected counts.
        """
        before = len(self.unserved)
        while ids := intake.misfitting or intake.overcounted:
            is_misfit = ids is intake.misfitting
            experiment = experiments.find(self.connection, ids.pop())
            if experiment and experiment.name not in self.unserved:
                if is_misfit:
                    self._suspend(experiment)
                else:
                    self._correct(experiment, intake)
        return len(self.unserved) > before

    def load(self, intake: Intake, is_drained: bool, until: float, only: str | None = None) -> bool:
        """Loads missing state into Redis until the monotonic time `until`. Returns True if cut short.

        `is_drained` means that SQL has all the shard's events. `only` limits the work to one experiment name.
        """
        ids = {*self.unserved.values(), *self._loads} - self._resting
        progress_by_id = progress.read_all(self.connection, ids)
        if only is not None:
            chosen = experiments.find(self.connection, only)
            ids &= {chosen.id} if chosen else set()
        # An experiment waits until the history holds all that Redis had counted for it. A new one has none.
        if not is_drained:
            ids = ids & self.shard.never_served(self.unserved)
        for experiment_id in sorted(ids, key=lambda key: progress_by_id[key].trials):
            with self._isolated("load", experiment_id):
                self._load(experiments.get(self.connection, experiment_id), until)
            if (load := self._loads.get(experiment_id)) and load.reopened_ms is not None:
                self._settle(experiments.get(self.connection, experiment_id), load, intake)
            if time.monotonic() > until:
                return not self.is_complete
        return False

    def _change(self, experiment: Experiment) -> None:
        old, before = self.shard.experiment(experiment.id), self._loads.get(experiment.id)
        if not old or not amendments.is_compatible(old, experiment):
            self._suspend(experiment)
            return
        self._set_snapshot(experiment)
        after = before
        if experiment.definition.state == "archived":
            after = None
        elif old.generation != experiment.generation:
            after = self._catching_up(old, experiment, before)
        self._publish(experiment, after)
        if experiment.retired:
            loading.drop_retired_counts(self.store, experiment)

    def _catching_up(self, old: Experiment, experiment: Experiment, unfinished: Load | None) -> Load:
        """Plans the load that follows a change of metrics: any marks and sums that differ, then the counts.

        The plan also covers `unfinished`, an earlier change's load, which it replaces.
        """
        reopened_ms = (unfinished and unfinished.reopened_ms) or 0
        widened = set(unfinished.widened if unfinished else ())
        for before, metric in zip(old.metrics, experiment.metrics, strict=False):
            if (age_ms := _stale_from_age_ms(before, metric)) is not None:
                reopened_ms = max(reopened_ms, self.clock() - age_ms + IN_FLIGHT_MS)
                widened.add(metric.position)
        return Load(experiment.generation, "rewards", START, reopened_ms, tuple(sorted(widened)))

    def _load(self, experiment: Experiment, until: float) -> None:
        if experiment.definition.state == "archived":
            self._publish(experiment, None)
            return
        load, is_reload = self._loads.get(experiment.id), experiment.name in self.unserved
        resumable = experiment.generation, None  # a full reload of this generation
        if load is None or (is_reload and (load.generation, load.reopened_ms) != resumable):
            before, load = load, Load(experiment.generation, "rewards", START, reopened_ms=None, widened=())
            loading.begin(self.store, experiment, before, load)
            self._loads[experiment.id] = load
        while load.stage != "counts":
            page, after = (self._marks if load.stage == "rewards" else self._visitors)(experiment, load)
            loading.add(self.store, experiment, load, after, page)
            self._loads[experiment.id] = load = after
            if load.after != START and time.monotonic() > until:
                return
        if is_reload:
            counts, extremes, *_ = totals.read(self.connection, experiment)
            loading.set_counts(self.store, experiment, counts)
            loading.set_extremes(self.store, experiment, extremes, only_outwards=False)
            self._set_snapshot(experiment)
            is_recounting = progress.read_recounts(self.connection, experiment)
            self._publish(experiment, replace(load, reopened_ms=0, widened=()) if is_recounting else None)
            if counts.trials.any():
                log.info("Loaded %s into Redis from the history", experiment.name)

    def _marks(self, experiment: Experiment, load: Load) -> tuple[Page, Load]:
        """Returns the next page of reward marks and sums, and the load's progress after that page."""
        page, now_ms = Page(), self.clock()
        is_reload = load.reopened_ms is None
        metrics = [metric for metric in experiment.metrics if is_reload or metric.position in load.widened]
        by_metric = {
            metric: rewards.read_page(
                self.connection,
                experiment,
                metric,
                max(load.after, (now_ms - metric.mark_ms, -1)),
                len(metrics),
            )
            for metric in metrics
        }
        last = min((own.last for own in by_metric.values() if own.last), default=None)
        for metric, own in by_metric.items():
            for trial in own.trials:
                if last and trial.position > last:
                    break
                decided_at_ms, owner = trial.position[0], keys.mark_owner(trial.position[1], metric.position)
                counted = [reward for reward in trial.rewards if reward.counts_in(metric)]
                for reward in counted:
                    mark = owner + keys.event_mark(metric, reward.event_id)
                    page.marks[mark] = decided_at_ms + metric.mark_ms
                # Skip the sum of a trial that still takes rewards: Redis's may be ahead of SQL's.
                is_held = load.reopened_ms is None or decided_at_ms <= load.reopened_ms
                if metric.adds_up and counted and is_held:
                    amounts = [reward.reward for reward in counted]
                    page.sums[owner] = sum(map(metric.cap, amounts) if metric.is_mean else amounts)
                    page.sums[owner + keys.REWARD_COUNT_SUFFIX] = len(counted)
        if last:
            return page, replace(load, after=last)
        return page, replace(load, stage="users" if load.reopened_ms is None else "counts", after=START)

    def _visitors(self, experiment: Experiment, load: Load) -> tuple[Page, Load]:
        """Returns the next page of users or deferred decisions, and the load's progress after it."""
        page, user_hash = Page(), self.signer.user_hash
        if load.stage == "users":
            place = self.connection, experiment, load.after
            trials = read_sticky_users(*place) or read_trials(*place)
            page.users = {
                user_hash(trial.holder): trial.assignment.encode() for trial in trials if trial.holder
            }
            page.exposed = {trial.nonce.to_bytes(8): "" for trial in trials if trial.deferred}
            positions = [trial.position for trial in trials]
        else:
            holders = visitors.read_holders(self.connection, experiment, load.after)
            page.draws = {user_hash(each.user_id): each.draw for each in holders}
            positions = [(each.decided_at_ms, each.nonce) for each in holders]
        if positions:
            return page, replace(load, after=max(positions))
        return page, replace(load, stage=_NEXT_STAGES[load.stage], after=START)

    def _settle(self, experiment: Experiment, load: Load, intake: Intake) -> None:
        """After a metric is changed, sets Redis's counts to SQL's. Ends the load once SQL has recounted."""
        is_over = load.stage == "counts" and not progress.read_recounts(self.connection, experiment)
        self._correct(experiment, intake)
        if is_over:
            loading.add(self.store, experiment, load, None, Page())
            del self._loads[experiment.id]

    def _set_snapshot(self, experiment: Experiment) -> None:
        # A failure here must not stop the experiment from serving: decisions can use the plain counts.
        with self._isolated("weigh", experiment.id):
            snapshot = snapshot_of(self.connection, experiment, self.clock())
            loading.set_snapshot(self.store, experiment, snapshot)
            loading.set_model(self.store, experiment, contexts.read_model(self.connection, experiment))

    def _publish(self, experiment: Experiment, load: Load | None) -> None:
        loading.publish(self.store, experiment, self._loads.pop(experiment.id, None), load)
        del self.unserved[experiment.name]
        if load:
            self._loads[experiment.id] = load

    def _suspend(self, experiment: Experiment) -> None:
        loading.suspend(self.store, experiment)
        self._loads.pop(experiment.id, None)
        self.unserved[experiment.name] = experiment.id

    def _correct(self, experiment: Experiment, intake: Intake) -> None:
        live, stored = intake.catch_up_to(experiment), totals.read(self.connection, experiment)
        loading.correct(self.store, experiment, live.counts, stored.counts)
        if live.extremes != stored.extremes:
            loading.set_extremes(self.store, experiment, stored.extremes, only_outwards=False)
            # That may have overwritten the extreme of a reward that came meanwhile.
            intake.catch_up_to(experiment)
            extremes = totals.read(self.connection, experiment).extremes
            loading.set_extremes(self.store, experiment, extremes, only_outwards=True)

    def _isolated(self, job: str, experiment_id: int) -> AbstractContextManager[None]:
        return jobs.isolated(self.connection, job, experiment_id, self.clock(), Unavailable)


def _stale_from_age_ms(old: Metric, new: Metric) -> int | None:
    """Returns the least age of a trial whose marks or sum a change may outdate in Redis, if any."""
    if new.is_main and new.is_mean and not new.caps_like(old):
        return 0  # its sum is of capped events
    if not new.outwaits(old):
        return None
    return old.window_ms if new.window_ms > old.window_ms else old.final_age_ms
