"""Adds one transaction's new rows to the rollups: totals, cohorts, the curve of trials and job progress."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from whicharm.history import breakdowns, progress, recaps, rewards, sequential_tests, totals
from whicharm.history.cohorts import append_updates
from whicharm.history.contexts import Context
from whicharm.history.database import Connection
from whicharm.history.rewards import RewardedTrial
from whicharm.history.trials import stored_allocations, trials_at
from whicharm.history.visitors import Holder
from whicharm.model.experiment import Disabled, Experiment
from whicharm.model.metric import Metric, Tally
from whicharm.model.trial import Cell, Position, Reward, Trial, decode_allocations
from whicharm.stats.cohorts import UPDATE_MS, Arrival, Update, encode_updates
from whicharm.stats.offers import Offers

_NO_REWARDS = Tally()


class _Origin(NamedTuple):
    """What a reward's cohort update needs to know of the trial, beyond its stratum and variant."""

    offer: int = 0
    inverse_probability: float = 0.0  # stays 0 unless the inverse sums are kept


class _Change(NamedTuple):
    """How a trial's outcome changes, and how many events of a mean it gains."""

    before: float = 0.0
    after: float = 0.0
    events: int = 0


class Rollups:
    """Gathers the changes to some experiments' rollups, until `store` writes them together."""

    def __init__(self, connection: Connection, *experiments: Experiment) -> None:
        self._connection = connection
        self._experiments = experiments
        self._increments = totals.Increments()
        self._updates: defaultdict[int, list[Update]] = defaultdict(list)  # by experiment id
        self.progress = progress.read_all(connection, [experiment.id for experiment in experiments])
        self.recounts = progress.read_recounts(connection, *experiments)

    def store(self) -> None:
        updated = (
            (experiment, self.progress[experiment.id], encode_updates(self._updates[experiment.id]))
            for experiment in self._experiments
            if self._updates[experiment.id]
        )
        append_updates(self._connection, updated)
        self._increments.store(self._connection, *self._experiments)
        progress.write(self._connection, *self.progress.values())
        recaps.outdate(self._connection, *self.progress)

    def add_trials(
        self, experiment: Experiment, trials: Sequence[Trial], allocations: Mapping[int, bytes]
    ) -> None:
        state, updates = self.progress[experiment.id], self._updates[experiment.id]
        totals.extend_curve(self._connection, experiment, state.trials, trials)
        state.trials += len(trials)
        self._schedule_maturing(experiment, trials)
        self._schedule_comparing(experiment, trials[0].decided_at_ms)
        sequential_tests.note_trials(self._connection, experiment, trials, state.compared_at_ms)
        breakdowns.note_trials(self._connection, experiment, trials, state.compared_at_ms)
        used = dict.fromkeys(map(attrgetter("allocation_id"), trials))
        offers = self._number_offers(experiment, {key: allocations[key] for key in used})

        groups: Counter[tuple[int, int, int, int, int]] = Counter()
        alike = Counter(map(attrgetter("decided_at_ms", "allocation_id", "stratum", "variant"), trials))
        for (at_ms, allocation_id, stratum, variant), count in alike.items():
            # Metrics are in the order in which they were added, so those that cover a trial come first.
            last_metric = bisect_right(experiment.metrics_since_ms, at_ms)
            groups[at_ms - at_ms % UPDATE_MS, offers[allocation_id], stratum, variant, last_metric] += count
        served: Counter[tuple[int, int, int]] = Counter()
        for (at_ms, offer, stratum, variant, last_metric), count in groups.items():
            updates.append(Update(at_ms, offer, stratum, variant, last_metric=last_metric, trials=count))
            served[stratum, variant, last_metric] += count
        for (stratum, variant, last_metric), count in served.items():
            for position in range(last_metric + 1):
                self._increments[experiment.id, position, stratum, variant].trials += count
        if _keeps_inverses(experiment, experiment.metric):
            updates += _inverse_updates(trials, offers)

    def expect_trials(
        self,
        experiment: Experiment,
        trials: Sequence[Trial],
        allocations: Mapping[int, bytes],
        contexts: Mapping[Position, Context],
        disabled: Mapping[Position, Disabled],
    ) -> None:
        """Adds the trials' probabilities to each variant's expected trials, for the sample ratio check.

        `disabled` maps a deferred trial to the variants that were disabled when it was exposed.
        Those variants could not have got the trial, so their probabilities count as 0.
        """
        state, roster = self.progress[experiment.id], experiment.roster
        if contexts or disabled:
            own = {position: context.probabilities for position, context in contexts.items()}
            encoded = [own.get(trial.position) or allocations[trial.allocation_id] for trial in trials]
            decoded, ids = decode_allocations(encoded, roster)
            shares, uses = np.nan_to_num(decoded), np.ones(len(trials))
            columns = {each: list(map(each.has, ids)) for each in set(disabled.values())}
            for place, trial in enumerate(trials if disabled else ()):
                if trial.position in disabled:
                    shares[place, columns[disabled[trial.position]]] = 0
            shares /= shares.sum(-1, keepdims=True)
        else:
            counts = Counter(map(attrgetter("allocation_id"), trials))
            shares = np.nan_to_num(decode_allocations([allocations[key] for key in counts], roster)[0])
            uses = np.array(list(counts.values()), float)
        state.set_expected_trials(state.expected_trials(len(roster)).plus(shares[:, : len(roster)], uses))

    def schedule_sweep(self, experiment: Experiment, holders: Sequence[Holder]) -> None:
        """Schedules the job `sweep` for when the earliest of the holders' deferred decisions expires."""
        if holders:
            state, first_ms = self.progress[experiment.id], min(map(attrgetter("decided_at_ms"), holders))
            state.schedule_sweep(first_ms + experiment.metric.closing_ms)

    def tallies(self, experiment: Experiment, metric: Metric, new: Iterable[Reward]) -> dict[Position, Tally]:
        """Returns, for each trial that has a reward in `new`, the tally of its rewards already in SQL.

        Empty unless the metric's rewards add up.
        """
        if not metric.adds_up:
            return {}  # a trial that has a reward takes no other
        groups = defaultdict(set)
        for reward in new:
            groups[self._counted_by(experiment, metric, reward.position)].add(reward.position)
        tallies: dict[Position, Tally] = {}
        for counted_by, positions in groups.items():
            tallies |= rewards.tallies_at(self._connection, experiment, counted_by, positions)
        return tallies

    def add_rewards(
        self,
        experiment: Experiment,
        metric: Metric,
        new: Sequence[Reward],
        cells: Mapping[Position, Cell],
        tallies: dict[Position, Tally],
    ) -> None:
        """Counts `new` rewards, and adds them in place to `tallies`, each trial's earlier rewards."""
        own, updates = self.progress[experiment.id].of(metric), self._updates[experiment.id]
        origins = self._origins(experiment, metric, [reward.position for reward in new])
        compared_at_ms = self.progress[experiment.id].compared_at_ms
        if sequential_tests.note_rewards(self._connection, metric, new, compared_at_ms):
            self._schedule_comparing(experiment, min(map(attrgetter("rewarded_at_ms"), new)))
        if metric.is_main:
            breakdowns.note_rewards(self._connection, experiment, new, compared_at_ms)
        for reward in new:
            position = reward.position
            stratum, variant = cell = cells[position]
            counted_by = self._counted_by(experiment, metric, position)
            is_late = not reward.counts_in(counted_by)
            if not is_late and reward.decided_at_ms <= own.matured_through_ms:
                self._rewind(experiment, metric)
            if not is_late and reward.reward == metric.missing_reward:
                latest_ms = own.zero_reward_trial_ms.get(variant, 0)
                own.zero_reward_trial_ms[variant] = max(reward.decided_at_ms, latest_ms)

            increment = self._increments[experiment.id, metric.position, stratum, variant]
            tally = tallies.get(position, _NO_REWARDS)
            tallies[position] = tally.plus(counted_by, reward.reward, reward.rewarded_at_ms, is_late=is_late)
            change = _recount(increment, metric, tally, counted_by, tallies[position], counted_by)
            if not is_late:
                increment.reach(
                    metric.excess(counted_by.cap(reward.reward)) if metric.is_mean else change.after
                )
            arrival = Arrival.LATE if is_late else Arrival.COUNTED
            updates.append(_reward_update(metric, reward, origins[position], cell, arrival, change))

    def remove_rewards(
        self,
        experiment: Experiment,
        metric: Metric,
        removed: Sequence[Reward],
        cells: Mapping[Position, Cell],
        tallies: Mapping[Position, Tally],
    ) -> None:
        """Takes out late rewards that counted ones replace. `tallies` has each trial's remaining rewards."""
        origins = self._origins(experiment, metric, [reward.position for reward in removed])
        put_back: dict[Position, Tally] = {}
        for reward in removed:
            position, cell = reward.position, cells[reward.position]
            counted_by = self._counted_by(experiment, metric, position)
            without = put_back.get(position, tallies.get(position, _NO_REWARDS))
            put_back[position] = reward.added_to(without, counted_by)
            increment = self._increments[experiment.id, metric.position, *cell]
            change = _recount(increment, metric, put_back[position], counted_by, without, counted_by)
            arrival = Arrival.NOTHING if reward.counts_in(counted_by) else Arrival.REPLACED
            update = _reward_update(metric, reward, origins[position], cell, arrival, change)
            self._updates[experiment.id].append(update)

    def recount(self, experiment: Experiment, trials: Sequence[RewardedTrial], old: Metric) -> None:
        """Recounts these trials' rewards by the metric's new times and range, undoing the count by `old`."""
        new, updates = experiment.metrics[old.position], self._updates[experiment.id]
        origins = self._origins(experiment, new, [trial.position for trial in trials])
        for trial in trials:
            origin, cell = origins[trial.position], trial.cell
            increment = self._increments[experiment.id, new.position, *cell]
            change = _recount(increment, new, trial.tally(old), old, trial.tally(new), new)
            if change.before != change.after or change.events:
                updates.append(_reward_update(new, trial.rewards[0], origin, cell, Arrival.NOTHING, change))
            for reward in trial.rewards:
                if reward.counts_in(new):
                    increment.reach(new.excess(new.cap(reward.reward)) if new.is_mean else change.after)
                    if not reward.counts_in(old):
                        updates.append(_reward_update(new, reward, origin, cell, Arrival.REOPENED, _Change()))

    def _counted_by(self, experiment: Experiment, metric: Metric, position: Position) -> Metric:
        """Returns the metric to count a trial by: the old version, until a recount reaches the trial."""
        recount = self.recounts.get((experiment.id, metric.position))
        return recount.old if recount and position > recount.after else metric

    def _number_offers(self, experiment: Experiment, allocations: Mapping[int, bytes]) -> dict[int, int]:
        """Maps each allocation id to the index of its offer in `progress.offers`, adding any new offer."""
        state = self.progress[experiment.id]
        known = Offers(experiment.shape, state.offers)
        numbers = known.numbers(allocations, experiment.roster)
        state.offers = known.to_text()
        return numbers

    def _origins(
        self, experiment: Experiment, metric: Metric, positions: Sequence[Position]
    ) -> Mapping[Position, _Origin]:
        """Returns each trial's offer and 1 / probability, querying SQL only if the defaults will not do."""
        origins = dict.fromkeys(positions, _Origin())
        has_several_offers = len(Offers(experiment.shape, self.progress[experiment.id].offers)) > 1
        keeps_inverses = _keeps_inverses(experiment, metric)
        if has_several_offers or keeps_inverses:
            trials = trials_at(self._connection, experiment, positions)
            used = stored_allocations(self._connection, experiment, (trial.allocation_id for trial in trials))
            offers = self._number_offers(experiment, used)
            for trial in trials:
                inverse = 1 / trial.probability if keeps_inverses else 0.0
                origins[trial.position] = _Origin(offers[trial.allocation_id], inverse)
        return origins

    def _schedule_maturing(self, experiment: Experiment, trials: Sequence[Trial]) -> None:
        """Schedules `judge` for new trials. One in a time span already matured restarts a metric's judging.

        The exception is trials exposed after a further metric's shorter window: they just mature unrewarded.
        """
        state, earliest_ms = self.progress[experiment.id], min(map(attrgetter("decided_at_ms"), trials))
        for metric in experiment.metrics:
            state.schedule_judging(earliest_ms + metric.maturing_ms)
            through_ms = state.of(metric).matured_through_ms
            if earliest_ms > through_ms:
                continue
            overdue = [trial for trial in trials if trial.decided_at_ms <= through_ms]
            # Exposure is allowed until the main window closes, which may be after this metric's has.
            if metric.final_age_ms < experiment.metric.window_ms and all(each.deferred for each in overdue):
                self._mature_unrewarded(experiment, metric, overdue)
            else:
                self._rewind(experiment, metric)

    def _schedule_comparing(self, experiment: Experiment, at_ms: int) -> None:
        """Wakes the jobs `compare` and `guard`, which keep themselves due while trials are growing older."""
        state = self.progress[experiment.id]
        state.compare_at_ms = state.compare_at_ms or at_ms
        if experiment.guardrails:
            state.guard_at_ms = state.guard_at_ms or at_ms

    def _mature_unrewarded(self, experiment: Experiment, metric: Metric, trials: Sequence[Trial]) -> None:
        """Marks trials as matured with no reward, as they were exposed after the metric's window closed."""
        own = self.progress[experiment.id].of(metric)
        for trial in trials:
            if trial.decided_at_ms >= metric.since_ms:
                own.matured += 1
                self._increments[experiment.id, metric.position, trial.stratum, trial.variant].expired += 1

    def _rewind(self, experiment: Experiment, metric: Metric) -> None:
        """Restarts a metric's judging, as a stalled node or slow clock added rows to a matured time span."""
        progress.rewind(self._connection, self.progress[experiment.id], metric)
        for key, increment in self._increments.items():
            if key[:2] == (experiment.id, metric.position):
                increment.expired = 0


def _keeps_inverses(experiment: Experiment, metric: Metric) -> bool:
    """Returns whether the metric's cohorts need sums weighted by 1 / probability, which some policies use."""
    return metric.is_main and experiment.definition.policy.kind.reads_advantages


def _inverse_updates(trials: Sequence[Trial], offers: Mapping[int, int]) -> list[Update]:
    """Returns the updates that add each new trial's 1 / probability to the main metric's cohorts."""
    inverses: defaultdict[tuple[int, int, int, int], float] = defaultdict(float)
    for trial in trials:
        at_ms = trial.decided_at_ms - trial.decided_at_ms % UPDATE_MS
        inverses[at_ms, offers[trial.allocation_id], trial.stratum, trial.variant] += 1 / trial.probability
    return [Update(*place, inverse_trials=inverse) for place, inverse in inverses.items()]


def _recount(
    increment: totals.Increment, metric: Metric, old: Tally, old_by: Metric, new: Tally, new_by: Metric
) -> _Change:
    """Counts a trial's `new` tally in place of its `old` one, each by the given form of the metric."""
    before, after = increment.count(old, metric, old_by, sign=-1), increment.count(new, metric, new_by)
    return _Change(before, after, metric.events(new) - metric.events(old))


def _reward_update(
    metric: Metric, reward: Reward, origin: _Origin, cell: Cell, arrival: Arrival, change: _Change
) -> Update:
    """Returns the cohort update for a reward, which makes this change to its trial."""
    before, after, events = change
    # A reward that equals the missing one adds nothing to the sums, so its delay does not matter.
    is_idle = reward.reward == metric.missing_reward and not metric.is_mean
    return Update(
        reward.decided_at_ms,
        origin.offer,
        *cell,
        first_metric=metric.position,
        last_metric=metric.position,
        arrival=Arrival.NOTHING if is_idle else arrival,
        delay_ms=reward.delay_ms,
        total=after - before,
        squares=after**2 - before**2,
        inverse_total=(after - before) * origin.inverse_probability,
        events=events,
    )
