"""The job `judge`: closes the trials whose window has passed, and feeds them to the sequential tests."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whicharm.history import contexts, experiments, jobs, progress, rewards, sequential_tests, trials
from whicharm.history.database import Connection
from whicharm.history.progress import Progress
from whicharm.history.totals import Increments
from whicharm.learners import duel as duels
from whicharm.model.experiment import Experiment
from whicharm.model.metric import Metric
from whicharm.model.trial import Position, decode_allocations
from whicharm.policies import Bools, Floats
from whicharm.reports.gain import estimate_gain
from whicharm.stats.sums import Block, Individuals, Sums
from whicharm.writer.jobs.turn import Turn
from whicharm.writer.notices import request_announcement

# Keeps a transaction short. Whatever is left stays due.
_TRIALS_AT_ONCE = 5000
_RUNS_KEPT = 64


def judge(turn: Turn) -> None:
    connection, experiment = turn.connection, turn.read_experiment()
    state, history = progress.read(connection, experiment), _History(connection, experiment)
    dues_ms = [history.mature(state, metric, turn.complete_at_ms) for metric in experiment.metrics]
    state.due_at_ms = min(filter(None, dues_ms), default=None)
    progress.write(connection, state)
    for metric, due_ms in zip(experiment.metrics, dues_ms, strict=True):
        if not history.take_checkpoints(state, metric, is_last=due_ms is None):
            continue
        if metric.tolerance is not None:
            jobs.request(connection, experiment, "guard")
        if metric.position == 0 and experiment.definition.goal == "decide":
            progress.weigh_soon(connection, experiment)
        if metric.position == 0 or metric.tolerance is not None:
            request_announcement(connection, experiment)
            if experiment.definition.auto_conclude:
                experiments.schedule_review(connection, experiment, 1)


class _Run(NamedTuple):
    """Consecutive trials."""

    places: dict[Position, int]  # in order
    variants: NDArray[np.intp]
    by_allocation: dict[tuple[int, int], list[int]]  # the places, by allocation id and segment


class _History:
    """One experiment's trials. What is read for one metric is kept for the others with the same window."""

    def __init__(self, connection: Connection, experiment: Experiment) -> None:
        self._connection, self._experiment = connection, experiment
        self._first_time = cache(partial(trials.first_time, connection, experiment))
        self._last_time = cache(partial(trials.last_time, connection, experiment))
        self._count = cache(partial(trials.count_between, connection, experiment))
        self._run = lru_cache(_RUNS_KEPT if experiment.definition.metrics else 0)(self._read_run)

    def mature(self, state: Progress, metric: Metric, now_ms: int) -> int | None:
        """Counts the next trials whose window has closed as matured. Returns when one more will be."""
        own, increments = state.of(metric), Increments()
        from_ms, through_ms = max(own.matured_through_ms, metric.since_ms - 1), now_ms - metric.maturing_ms
        stop_ms = self._first_time(from_ms, _TRIALS_AT_ONCE)
        # No further than the last such trial. A clock that was ahead would otherwise cover trials to come.
        own.matured_through_ms = max(from_ms, self._last_time(min(stop_ms or through_ms, through_ms)))
        period = from_ms + 1, own.matured_through_ms
        if matured := self._count(*period):
            rewarded = rewards.count_rewarded(self._connection, self._experiment, metric, *period)
            for cell, count in matured.items():
                own.matured += count
                increments[self._experiment.id, metric.position, *cell].expired = count - rewarded.get(
                    cell, 0
                )
            increments.store(self._connection)
        next_ms = self._first_time(own.matured_through_ms, 0)
        return None if next_ms is None else next_ms + metric.maturing_ms

    def take_checkpoints(self, state: Progress, metric: Metric, is_last: bool) -> bool:
        """Judges each checkpoint that the matured trials have reached, and says whether there was one.

        Once every trial has matured no further checkpoint is in sight, so the gain takes in the rest as well.
        """
        connection, experiment, own = self._connection, self._experiment, state.of(metric)
        checkpoint, start = sequential_tests.read_checkpoint(connection, experiment, metric)
        through_ms, has_gain = own.matured_through_ms, metric.position == 0
        if state.judgeable(metric) < checkpoint and not (is_last and has_gain):
            return False
        if experiment.definition.state == "archived":
            # Rewards are ignored once it is archived, so later windows were cut short.
            through_ms = min(through_ms, experiment.state_since_ms - metric.window_ms)
        test, after = sequential_tests.read(connection, experiment, metric), start
        while (checkpoint := test.checkpoint) <= state.judgeable(metric):
            wanted = checkpoint - test.judged_trials
            if len((run := self._run(after, through_ms, wanted)).places) < wanted:
                break
            for block in self._blocks(run, metric):
                test.add(block)
            if checkpoint == test.planned:
                test.judge(sequential_tests.read_look(connection, experiment))
                sequential_tests.write_look(connection, experiment, test.pairs.beats)
            else:
                test.judge()
            after = next(reversed(run.places))
        if after != start:
            sequential_tests.write(connection, experiment, metric, test, after)
        if has_gain and is_last:
            rest = self._run(after, through_ms, max(own.matured - test.judged_trials, 1))
            for block in self._blocks(rest, metric):
                test.add_to_gain(block)
        if has_gain and (is_last or after != start):
            sequential_tests.write_gain(connection, experiment, estimate_gain(experiment, test))
        return after != start

    def _read_run(self, after: Position, through_ms: int, count: int) -> _Run:
        rows = trials.read_trials(self._connection, self._experiment, after, through_ms, count)
        by_allocation = defaultdict(list)
        for place, trial in enumerate(rows):
            by_allocation[trial.allocation_id, trial.stratum].append(place)
        places = {trial.position: place for place, trial in enumerate(rows)}
        return _Run(places, np.array([trial.variant for trial in rows], np.intp), by_allocation)

    def _blocks(self, run: _Run, metric: Metric) -> Iterator[Block | Individuals]:
        """Yields the trials as the sequential test takes them."""
        if not run.places:
            return
        connection, experiment, variants = self._connection, self._experiment, len(self._experiment.roster)
        outcomes, is_rewarded = np.full(len(run.places), metric.missing), np.zeros(len(run.places), bool)
        period = next(iter(run.places))[0], next(reversed(run.places))[0]
        for position, tally in rewards.tallies_between(connection, experiment, metric, *period).items():
            if position in run.places:
                outcomes[run.places[position]] = metric.outcome(tally)
                is_rewarded[run.places[position]] = tally.reward is not None
        if experiment.is_duel:
            yield from _duel_blocks(run, outcomes, is_rewarded, variants)
        elif experiment.definition.features:
            allocations = np.empty((len(outcomes), variants))
            for allocation, _, places in self._allocations(run):
                allocations[places] = allocation
            own = contexts.between(connection, experiment, *period, with_values=False)
            own_places = {
                run.places[position]: row.probabilities
                for position, row in own.items()
                if position in run.places
            }
            allocations[list(own_places)] = decode_allocations(list(own_places.values()), variants)
            yield Individuals(allocations, run.variants, outcomes)
        else:
            for allocation, segment, places in self._allocations(run):
                yield Block(
                    allocation, Sums.by_variant(run.variants[places], outcomes[places], variants), segment
                )

    def _allocations(self, run: _Run) -> Iterator[tuple[Floats, int, list[int]]]:
        """Yields each allocation that the trials were drawn from, with its segment and their places."""
        connection, experiment, variants = self._connection, self._experiment, len(self._experiment.roster)
        groups = list(run.by_allocation.items())
        # A page at a time, since each trial can have an allocation of its own.
        for page in (
            groups[start : start + trials.PAGE_TRIALS] for start in range(0, len(groups), trials.PAGE_TRIALS)
        ):
            allocations = trials.allocations_of(connection, experiment, (key for (key, _), _ in page))
            for (allocation_id, segment), places in page:
                allocation: Floats = np.full(
                    variants, np.nan
                )  # a variant that was added later was not on offer
                allocation[: len(allocations[allocation_id])] = allocations[allocation_id]
                yield allocation, segment, places


def _duel_blocks(run: _Run, outcomes: Floats, is_answered: Bools, variants: int) -> Iterator[Block]:
    pairs = run.variants * variants
    for (_, segment), places in run.by_allocation.items():
        pairs[places] += segment - 1
    answers = Sums.by_variant(pairs[is_answered], outcomes[is_answered], variants**2)
    unanswered = np.bincount(run.variants[~is_answered], minlength=variants).astype(float)
    return duels.blocks(Sums(*(each.reshape(variants, variants) for each in answers)), unanswered)
