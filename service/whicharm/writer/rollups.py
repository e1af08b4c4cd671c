"""Works out what one transaction's new rows add to the rollups: totals, curve, cohorts and progress."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

import numpy as np

from whicharm.history import progress, rewards, totals
from whicharm.history.cohorts import append_updates
from whicharm.history.database import Connection
from whicharm.history.rewards import RewardedTrial
from whicharm.history.trials import allocations_of, trials_at
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric, Tally
from whicharm.model.trial import Cell, Position, Reward, Trial, decode_allocation
from whicharm.stats.cohorts import UPDATE_MS, UpdateKind, encode_update, stratum
from whicharm.stats.offers import Offers


class Rollups:
    def __init__(self, connection: Connection, *experiments: Experiment) -> None:
        self._connection = connection
        self._increments = totals.Increments()
        self._updates: defaultdict[int, list[bytes]] = defaultdict(list)
        self.progress = progress.read_all(connection, [experiment.id for experiment in experiments])
        self.recounts = progress.read_recounts(connection, *experiments)

    def add_trials(
        self, experiment: Experiment, trials: Sequence[Trial], allocations: Mapping[int, bytes]
    ) -> None:
        state = self.progress[experiment.id]
        totals.extend_curve(self._connection, experiment, state.trials, trials)
        state.trials += len(trials)
        expected = state.expected_trials(len(experiment.enabled))
        draws = Counter(map(attrgetter("allocation_id"), trials))
        decoded = {allocation_id: decode_allocation(allocations[allocation_id]) for allocation_id in draws}
        for allocation_id, count in draws.items():
            expected.add(np.fmax(decoded[allocation_id], 0), count)
        state.set_expected_trials(expected)
        known = Offers(experiment.shape, state.offers)
        offers = known.numbers(decoded)
        state.offers = known.to_text()
        earliest_ms = min(map(attrgetter("decided_at_ms"), trials))
        due_at_ms = earliest_ms + experiment.metric.maturing_ms
        state.due_at_ms = min(due_at_ms, state.due_at_ms or due_at_ms)
        self._rewind_if_matured(experiment, earliest_ms)

        coarse: Counter[tuple[int, int, int, int]] = Counter()
        exact = Counter(map(attrgetter("decided_at_ms", "allocation_id", "segment", "variant"), trials))
        for (at_ms, allocation_id, segment, variant), count in exact.items():
            coarse[at_ms - at_ms % UPDATE_MS, offers[allocation_id], segment, variant] += count
        for (at_ms, offer, segment, variant), count in coarse.items():
            self._increments[experiment.id, segment, variant].trials += count
            update = encode_update(at_ms, stratum(offer, segment), variant, count, 0, 0, 0, UpdateKind.TRIALS)
            self._updates[experiment.id].append(update)

    def tallies(self, experiment: Experiment, new: Iterable[Reward]) -> dict[Position, Tally]:
        """Returns what the trials of these rewards have had so far. Call it before they are inserted."""
        if experiment.metric.aggregate == "first":
            return {}  # a trial that has a reward takes no other
        by_window = defaultdict(set)
        for reward in new:
            by_window[self._metric_at(experiment, reward.position).window_ms].add(reward.position)
        tallies: dict[Position, Tally] = {}
        for window_ms, positions in by_window.items():
            tallies |= rewards.tallies_at(self._connection, experiment, window_ms, positions)
        return tallies

    def add_rewards(
        self,
        experiment: Experiment,
        new: Sequence[Reward],
        cells: Mapping[Position, Cell],
        tallies: dict[Position, Tally],
    ) -> None:
        offers = self._offers_at(experiment, [reward.position for reward in new])
        for reward in new:
            position = reward.position
            cell, metric = cells[position], self._metric_at(experiment, position)
            before = tallies.get(position) or Tally()
            after = tallies[position] = reward.added_to(before, metric.window_ms)
            kind = UpdateKind.LATE if reward.delay_ms > metric.window_ms else UpdateKind.COUNTED
            if kind == UpdateKind.COUNTED:
                self._rewind_if_matured(experiment, reward.decided_at_ms)
            change = self._swap_tally(experiment, cell, (before, metric), (after, metric))
            self._update_cohorts(experiment, reward, offers[position], cell, change, kind)

    def widen(self, experiment: Experiment, trials: Sequence[RewardedTrial], old: Metric) -> None:
        """Counts these trials' rewards by the experiment's metric, in place of the old one."""
        new, offers = experiment.metric, self._offers_at(experiment, [trial.position for trial in trials])
        for trial in trials:
            place = offers[trial.position], trial.cell
            before, after = trial.tally(old.window_ms), trial.tally(new.window_ms)
            if any(change := self._swap_tally(experiment, trial.cell, (before, old), (after, new))):
                self._update_cohorts(experiment, trial.rewards[0], *place, change, UpdateKind.SILENT)
            for reward in trial.rewards:
                if old.window_ms < reward.delay_ms <= new.window_ms:
                    self._update_cohorts(experiment, reward, *place, (0, 0), UpdateKind.REOPENED)

    def store(self) -> None:
        updates = [(self.progress[key], b"".join(parts)) for key, parts in self._updates.items()]
        append_updates(self._connection, updates)
        self._increments.store(self._connection)
        progress.write(self._connection, *self.progress.values())

    def _offers_at(self, experiment: Experiment, positions: Sequence[Position]) -> Counter[Position]:
        """Returns the number of each trial's offer, which a reward does not carry."""
        state = self.progress[experiment.id]
        if not positions or len(known := Offers(experiment.shape, state.offers)) < 2:
            return Counter()
        trials = trials_at(self._connection, experiment, positions)
        offers = known.numbers(allocations_of(self._connection, experiment, trials))
        state.offers = known.to_text()
        return Counter({trial.position: offers[trial.allocation_id] for trial in trials})

    def _metric_at(self, experiment: Experiment, position: Position) -> Metric:
        """Returns the metric that a trial is counted by: the old one until a recount has reached it."""
        recount = self.recounts.get(experiment.id)
        return recount.old if recount and position > recount.after else experiment.metric

    def _swap_tally(
        self, experiment: Experiment, cell: Cell, before: tuple[Tally, Metric], after: tuple[Tally, Metric]
    ) -> tuple[float, float]:
        """Replaces a trial's tally. Returns the change in (reward - missing reward) and in its square."""
        increment, excess, squares = self._increments[experiment.id, *cell], 0.0, 0.0
        increment.late += after[0].only_late - before[0].only_late
        if before[0].reward == after[0].reward and before[1] is after[1]:
            return excess, squares
        for sign, (tally, metric) in ((-1, before), (1, after)):
            if tally.reward is not None:
                rescaled = experiment.metric.rescale(metric.cap(tally.reward))
                increment.rewarded += sign
                increment.successes += sign * rescaled
                increment.squares += sign * rescaled**2
                excess += sign * (rescaled - experiment.metric.missing)
                squares += sign * (rescaled - experiment.metric.missing) ** 2
        return excess, squares

    def _update_cohorts(
        self,
        experiment: Experiment,
        reward: Reward,
        offer: int,
        cell: Cell,
        change: tuple[float, float],
        kind: UpdateKind,
    ) -> None:
        if reward.reward == experiment.metric.missing_reward:
            kind = UpdateKind.SILENT
        segment, variant = cell
        update = encode_update(
            reward.decided_at_ms, stratum(offer, segment), variant, 0, *change, reward.delay_ms, kind
        )
        self._updates[experiment.id].append(update)

    def _rewind_if_matured(self, experiment: Experiment, decided_at_ms: int) -> None:
        # Only a stalled node or a slow clock can change a trial that has matured.
        if decided_at_ms <= self.progress[experiment.id].matured_through_ms:
            progress.rewind(self._connection, self.progress[experiment.id])
