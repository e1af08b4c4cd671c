"""Works out what one transaction's new rows add to the rollups: totals, curve, cohorts and progress."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from whicharm.history import progress, rewards, sequential_tests, totals
from whicharm.history.cohorts import append_updates
from whicharm.history.contexts import Context
from whicharm.history.database import Connection
from whicharm.history.rewards import RewardedTrial
from whicharm.history.trials import allocations_of, trials_at
from whicharm.history.visitors import Holder
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric, Tally
from whicharm.model.trial import Cell, Position, Reward, Trial, decode_allocation, decode_allocations
from whicharm.stats.cohorts import UPDATE_MS, UpdateKind, encode_update, stratum
from whicharm.stats.offers import Offers


class _Origin(NamedTuple):
    """What the cohorts need of a trial that its reward does not carry."""

    offer: int = 0
    inverse: float = 0.0  # 1 over its probability, if the inverse sums are kept


class Rollups:
    def __init__(self, connection: Connection, *experiments: Experiment) -> None:
        self._connection = connection
        self._increments = totals.Increments()
        self._experiments = {experiment.id: experiment for experiment in experiments}
        self._updates: defaultdict[int, list[bytes]] = defaultdict(list)
        self.progress = progress.read_all(connection, [experiment.id for experiment in experiments])
        self.recounts = progress.read_recounts(connection, *experiments)

    def expect_trials(
        self,
        experiment: Experiment,
        trials: Sequence[Trial],
        allocations: Mapping[int, bytes],
        contexts: Mapping[Position, Context],
        disabled: Mapping[Position, tuple[int, ...]],
    ) -> None:
        """Adds up how many of the trials their probabilities give each variant, for the health check.

        `disabled` has, for a trial that was exposed, the variants that could not have been.
        """
        state, variants = self.progress[experiment.id], len(experiment.roster)
        if contexts or disabled:
            encoded = [
                own.probabilities
                if (own := contexts.get(trial.position))
                else allocations[trial.allocation_id]
                for trial in trials
            ]
            shares, draws = np.nan_to_num(decode_allocations(encoded, variants)), np.ones(len(trials))
            for place, trial in enumerate(trials if disabled else ()):
                shares[place, [each for each in disabled.get(trial.position, ()) if each < variants]] = 0
            shares /= shares.sum(-1, keepdims=True)
        else:
            counts = Counter(map(attrgetter("allocation_id"), trials))
            shares = np.nan_to_num(decode_allocations([allocations[key] for key in counts], variants))
            draws = np.array(list(counts.values()), float)
        state.set_expected_trials(state.expected_trials(variants).plus(shares, draws))

    def add_trials(
        self, experiment: Experiment, trials: Sequence[Trial], allocations: Mapping[int, bytes]
    ) -> None:
        state = self.progress[experiment.id]
        totals.extend_curve(self._connection, experiment, state.trials, trials)
        state.trials += len(trials)
        decoded = {
            key: decode_allocation(allocations[key])
            for key in dict.fromkeys(map(attrgetter("allocation_id"), trials))
        }
        known = Offers(experiment.shape, state.offers)
        offers = known.numbers(decoded)
        state.offers = known.to_text()
        earliest_ms = min(map(attrgetter("decided_at_ms"), trials))
        state.schedule_judging(earliest_ms + min(metric.maturing_ms for metric in experiment.metrics))
        for metric in experiment.metrics:
            if earliest_ms <= (through_ms := state.of(metric).matured_through_ms):
                # Only an exposure can rightly come after a window has closed, and only after a shorter one.
                are_exposed = all(trial.deferred for trial in trials if trial.decided_at_ms <= through_ms)
                if are_exposed and metric.window_ms < experiment.metric.window_ms:
                    self._mature_at_once(experiment, metric, trials)
                else:
                    self._rewind_if_matured(experiment, metric, earliest_ms)

        # Metrics are in the order in which they were added, so those that cover a trial come first.
        since_ms = experiment.metrics_since_ms
        coarse: Counter[tuple[int, int, int, int, int]] = Counter()
        exact = Counter(map(attrgetter("decided_at_ms", "allocation_id", "stratum", "variant"), trials))
        for (at_ms, allocation_id, segment, variant), count in exact.items():
            last_metric = bisect_right(since_ms, at_ms)
            coarse[at_ms - at_ms % UPDATE_MS, offers[allocation_id], segment, variant, last_metric] += count
        served: Counter[tuple[int, int, int]] = Counter()
        for (at_ms, offer, segment, variant, last_metric), count in coarse.items():
            served[segment, variant, last_metric] += count
            place = at_ms, stratum(offer, segment, last_metric), variant
            self._updates[experiment.id].append(encode_update(*place, count, 0, 0, 0, UpdateKind.TRIALS))
        if experiment.definition.policy.kind.reads_advantages:
            self._add_inverses(experiment, trials, offers)
        for (segment, variant, last_metric), count in served.items():
            for position in range(last_metric + 1):
                self._increments[experiment.id, position, segment, variant].trials += count

    def add_draws(self, experiment: Experiment, holders: Sequence[Holder]) -> None:
        """Makes the job `sweep` due when the first of these deferred decisions expires."""
        if holders:
            state, first_ms = self.progress[experiment.id], min(map(attrgetter("decided_at_ms"), holders))
            closes_ms = first_ms + experiment.metric.maturing_ms
            state.sweep_at_ms = min(closes_ms, state.sweep_at_ms or closes_ms)

    def tallies(self, experiment: Experiment, metric: Metric, new: Iterable[Reward]) -> dict[Position, Tally]:
        """Returns what the trials of these rewards have had so far. Call it before they are inserted."""
        if metric.aggregate == "first":
            return {}  # a trial that has a reward takes no other
        by_rules = defaultdict(set)
        for reward in new:
            by_rules[self._rules_at(experiment, metric, reward.position)].add(reward.position)
        tallies: dict[Position, Tally] = {}
        for rules, positions in by_rules.items():
            tallies |= rewards.tallies_at(self._connection, experiment, rules, positions)
        return tallies

    def add_rewards(
        self,
        experiment: Experiment,
        metric: Metric,
        new: Sequence[Reward],
        cells: Mapping[Position, Cell],
        tallies: dict[Position, Tally],
    ) -> None:
        origins = self._origins_at(experiment, metric, [reward.position for reward in new])
        for reward in new:
            position = reward.position
            cell, rules = cells[position], self._rules_at(experiment, metric, position)
            before = tallies.get(position) or Tally()
            is_late = rules.is_late(reward.decided_at_ms, reward.rewarded_at_ms)
            after = tallies[position] = before.plus(reward.reward, reward.rewarded_at_ms, is_late=is_late)
            kind = UpdateKind.LATE if is_late else UpdateKind.COUNTED
            if kind == UpdateKind.COUNTED:
                self._rewind_if_matured(experiment, metric, reward.decided_at_ms)
                if metric.position and reward.reward == metric.missing_reward:
                    latest_ms = self.progress[experiment.id].of(metric).zero_reward_trial_ms
                    latest_ms[cell[1]] = max(reward.decided_at_ms, latest_ms.get(cell[1], 0))
            change = self._swap_tally(experiment, metric, cell, (before, rules), (after, rules))
            self._update_cohorts(metric, reward, origins[position], cell, change, kind)

    def widen(self, experiment: Experiment, trials: Sequence[RewardedTrial], old: Metric) -> None:
        """Counts these trials' rewards by the metric's present rules, in place of the old ones."""
        new = experiment.metrics[old.position]
        origins = self._origins_at(experiment, new, [trial.position for trial in trials])
        for trial in trials:
            place = origins[trial.position], trial.cell
            before, after = trial.tally(old), trial.tally(new)
            if any(change := self._swap_tally(experiment, new, trial.cell, (before, old), (after, new))):
                self._update_cohorts(new, trial.rewards[0], *place, change, UpdateKind.SILENT)
            for reward in trial.rewards:
                times_ms = reward.decided_at_ms, reward.rewarded_at_ms
                if old.is_late(*times_ms) and not new.is_late(*times_ms):
                    self._update_cohorts(new, reward, *place, (0, 0), UpdateKind.REOPENED)

    def store(self) -> None:
        updates = [
            (self._experiments[key], self.progress[key], b"".join(parts))
            for key, parts in self._updates.items()
        ]
        append_updates(self._connection, updates)
        self._increments.store(self._connection)
        progress.write(self._connection, *self.progress.values())

    def _add_inverses(
        self, experiment: Experiment, trials: Sequence[Trial], offers: Mapping[int, int]
    ) -> None:
        inverses: defaultdict[tuple[int, int, int], float] = defaultdict(float)
        for trial in trials:
            at_ms = trial.decided_at_ms - trial.decided_at_ms % UPDATE_MS
            place = at_ms, stratum(offers[trial.allocation_id], trial.stratum), trial.variant
            inverses[place] += 1 / trial.probability
        for place, inverse in inverses.items():
            self._updates[experiment.id].append(encode_update(*place, inverse, 0, 0, 0, UpdateKind.INVERSE))

    def _origins_at(
        self, experiment: Experiment, metric: Metric, positions: Sequence[Position]
    ) -> Mapping[Position, _Origin]:
        state, origins = self.progress[experiment.id], dict.fromkeys(positions, _Origin())
        if not positions:
            return origins
        known = Offers(experiment.shape, state.offers)
        keeps_inverses = experiment.definition.policy.kind.reads_advantages and not metric.position
        if len(known) < 2 and not keeps_inverses:
            return origins
        trials = trials_at(self._connection, experiment, positions)
        offers = known.numbers(
            allocations_of(self._connection, experiment, (trial.allocation_id for trial in trials))
        )
        state.offers = known.to_text()
        for trial in trials:
            inverse = 1 / trial.probability if keeps_inverses else 0.0
            origins[trial.position] = _Origin(offers[trial.allocation_id], inverse)
        return origins

    def _rules_at(self, experiment: Experiment, metric: Metric, position: Position) -> Metric:
        """Returns the metric as a trial is counted by it: the old one until a recount has reached it."""
        recount = self.recounts.get((experiment.id, metric.position))
        return recount.old if recount and position > recount.after else metric

    def _swap_tally(
        self,
        experiment: Experiment,
        metric: Metric,
        cell: Cell,
        before: tuple[Tally, Metric],
        after: tuple[Tally, Metric],
    ) -> tuple[float, float]:
        """Replaces a trial's tally. Returns the change in (reward - missing reward) and in its square."""
        increment, excess, squares = self._increments[experiment.id, metric.position, *cell], 0.0, 0.0
        more_late = after[0].late_rewards - before[0].late_rewards
        increment.late += after[0].only_late - before[0].only_late
        increment.late_rewards += more_late
        increment.counted_rewards += after[0].rewards - before[0].rewards - more_late
        if before[0].reward == after[0].reward and before[1] is after[1]:
            return excess, squares
        for sign, (tally, rules) in ((-1, before), (1, after)):
            if tally.reward is not None:
                rescaled = metric.rescale(capped := rules.cap(tally.reward))
                increment.rewarded += sign
                # Sums of decimal fractions can pass a bound by a rounding error.
                increment.capped += sign * (abs(capped - tally.reward) > 1e-9 * rules.span)
                increment.successes += sign * rescaled
                increment.squares += sign * rescaled**2
                excess += sign * (rescaled - metric.missing)
                squares += sign * (rescaled - metric.missing) ** 2
        return excess, squares

    def _update_cohorts(
        self,
        metric: Metric,
        reward: Reward,
        origin: _Origin,
        cell: Cell,
        change: tuple[float, float],
        kind: UpdateKind,
    ) -> None:
        if reward.reward == metric.missing_reward:
            kind = UpdateKind.SILENT
        segment, variant = cell
        place = reward.decided_at_ms, stratum(origin.offer, segment, metric.position), variant
        updates = self._updates[reward.experiment_id]
        updates.append(encode_update(*place, 0, *change, reward.delay_ms, kind))
        if origin.inverse:
            updates.append(encode_update(*place, 0, change[0] * origin.inverse, 0, 0, UpdateKind.INVERSE))

    def _rewind_if_matured(self, experiment: Experiment, metric: Metric, decided_at_ms: int) -> None:
        # Only a stalled node or a slow clock can change a trial that has matured.
        state = self.progress[experiment.id]
        if decided_at_ms <= state.of(metric).matured_through_ms:
            progress.rewind(self._connection, state, metric)
            for key, increment in self._increments.items():
                if key[:2] == (experiment.id, metric.position):
                    increment.expired = 0

    def _mature_at_once(self, experiment: Experiment, metric: Metric, trials: Sequence[Trial]) -> None:
        """Counts as matured, with no reward, the trials exposed after a further metric's shorter window."""
        own = self.progress[experiment.id].of(metric)
        _, last_judged = sequential_tests.read_checkpoint(self._connection, experiment, metric)
        for trial in trials:
            if metric.since_ms <= trial.decided_at_ms <= own.matured_through_ms:
                own.matured += 1
                own.passed_over += trial.position < last_judged
                self._increments[experiment.id, metric.position, trial.stratum, trial.variant].expired += 1
