"""The job `break_down`: adds trials, and their rewards of each age, to the groups of the attributes.

It follows `compare`, and goes up to the same time. Where the groups or the variants to show have clearly
changed, it starts again from the first trial that breakdowns cover, unless too many have been pruned.
"""

import numpy as np

from whicharm.history import breakdowns, jobs, progress, recaps, tables, totals, trials
from whicharm.history.attributes import AttributeReader, read_sample
from whicharm.history.breakdowns import IS_NO_STRAGGLER, Breakdowns, Layout
from whicharm.history.cohorts import read_cohorts
from whicharm.history.database import Connection
from whicharm.history.frames import Span
from whicharm.history.progress import Progress
from whicharm.history.trials import START, at_positions, end_of, page_after
from whicharm.learners.config import LearnerConfig
from whicharm.learners.context.grouping import MIN_GROUP_TRIALS, Grouping
from whicharm.learners.registry import LEARNERS
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Position
from whicharm.stats.frame import Frame
from whicharm.writer.jobs import Turn

# A step reads at most so many trials, and values of attributes. Whatever is left stays due.
_TRIALS_AT_ONCE, _VALUES_AT_ONCE = 5000, 100_000
_SAMPLE_TRIALS = 4000
# The groups are reviewed whenever one has grown by this factor.
_REVIEW_GROWTH = 1.25
# Groups times variants, which sets the size of the sums.
_MAX_CELLS = 2000
_MIN_VARIANTS = 4
# A variant takes the place of one with sums only if it has this many times the trials.
_ADVANTAGE = 2
# An erased trial stays in its groups, but its later rewards go to `missing`. So few may be erased.
_ERASED_SHARE = 0.001
# Better groups are not worth leaving out more than this share of the trials.
_PRUNED_SHARE = 0.1


def break_down(turn: Turn) -> None:
    connection, experiment = turn.connection, turn.read_experiment()
    jobs.clear_request(connection, experiment, "break_down")
    own = progress.read(connection, experiment)
    if not experiment.attributes or not own.trials:
        return
    state = breakdowns.read(connection, experiment)
    if state is None and trials.first_time(connection, experiment) is None:
        return  # all have been pruned
    if state is None or state.cursors.at_ms > own.compared_at_ms:  # a clock had run ahead
        state = _started(connection, experiment, _revised(turn, experiment, own, None))
    has_caught_up = _Step(connection, experiment, state).take(own.compared_at_ms)
    counts = np.where(state.sums.trials >= MIN_GROUP_TRIALS, state.sums.trials, 0)
    has_grown = (counts > _REVIEW_GROWTH * np.array(state.cursors.reviewed)).any()
    if has_caught_up and has_grown and _can_start_again(connection, experiment, own, state):
        state.cursors.reviewed = counts.tolist()
        layout = _revised(turn, experiment, own, state.layout)
        if layout.groupings != state.layout.groupings or set(layout.variants) != set(state.layout.variants):
            state = _started(connection, experiment, layout)
            has_caught_up = _Step(connection, experiment, state).take(own.compared_at_ms)
    breakdowns.write(connection, experiment, state, _most_erasures(state))
    recaps.outdate(connection, experiment.id)
    if not has_caught_up:
        jobs.request(connection, experiment, "break_down")


def _can_start_again(
    connection: Connection, experiment: Experiment, own: Progress, state: Breakdowns
) -> bool:
    """Returns whether nearly all the trials in the sums are still stored."""
    stored = own.trials - totals.count_pruned(connection, experiment.id, experiment.metric)
    return bool(stored >= (1 - _PRUNED_SHARE) * state.sums.trials.sum() / len(experiment.attributes))


def _started(connection: Connection, experiment: Experiment, layout: Layout) -> Breakdowns:
    breakdowns.clear(connection, experiment)
    return Breakdowns.empty(experiment, layout)


def _revised(turn: Turn, experiment: Experiment, own: Progress, old: Layout | None) -> Layout:
    """Chooses the groups, and the variants that fit: the control, then the most tried enabled ones."""
    connection, roster, since_ms = turn.connection, experiment.roster, _since_ms(turn, experiment, own)
    sample = read_sample(connection, experiment, own.trials, since_ms, _SAMPLE_TRIALS)
    earlier = old.groupings if old else [Grouping()] * len(experiment.attributes)
    layout = Layout([grouping.revised(sample, at) for at, grouping in enumerate(earlier)], [], since_ms)
    tried = totals.read(connection, experiment).counts.trials.sum(0) + 1
    tried *= np.where(np.isin(roster.ids, old.variants if old else []), _ADVANTAGE, 1)
    order = np.lexsort((-tried, ~roster.enabled, np.arange(len(roster)) != roster.control))
    layout.variants = [roster.ids[slot] for slot in order[: _room(layout)]]
    return layout


def _since_ms(turn: Turn, experiment: Experiment, own: Progress) -> int:
    """Returns when breakdowns begin: at the start, or once variants have retired, when the control came.

    Nothing before can be compared with the control. And a slot's control retires every few days, which must
    not mean reading years of trials again. Pruned trials are left out in any case.
    """
    if not experiment.retired_names:
        return own.stored_since_ms
    (cohorts,) = read_cohorts(turn.connection, experiment, own, turn.now_ms, metrics=1)
    return max(cohorts.first_served_ms(experiment.roster.control), own.stored_since_ms)


def _room(layout: Layout) -> int:
    return max(_MAX_CELLS // layout.starts[-1], _MIN_VARIANTS)


def _most_erasures(state: Breakdowns) -> int:
    """Returns how many contexts may be erased while the sums stay right, and no named value becomes rare."""
    counts, layout = state.sums.trials, state.layout
    named = [
        counts[start : start + each.named]
        for start, each in zip(layout.starts, layout.groupings, strict=False)
    ]
    spare = np.concatenate(named).min(initial=np.inf) - MIN_GROUP_TRIALS
    return int(max(min(spare, _ERASED_SHARE * counts.sum() / len(named)), 0))


class _Step:
    """One step's work on an experiment's breakdowns, which it changes in place."""

    def __init__(self, connection: Connection, experiment: Experiment, state: Breakdowns) -> None:
        self._connection, self._experiment = connection, experiment
        self._layout, self._sums, self._cursors = state.layout, state.sums, state.cursors
        self._trials, self._rewards = (AttributeReader(connection, experiment) for _ in range(2))
        self._at_once = min(_TRIALS_AT_ONCE, _VALUES_AT_ONCE // len(experiment.attributes))

    def take(self, at_ms: int) -> bool:
        """Brings the sums nearer to that time, and returns whether they are there."""
        self._follow_roster()
        # Stragglers come first, or a cursor could pass one, and it would count twice.
        is_done = self._read_straggling_trials() & self._read_straggling_rewards() and self._read_rewards()
        if is_done:
            self._cursors.at_ms = at_ms
            self._sums.advance(at_ms, trials.last_time(self._connection, self._experiment))
            is_done = self._read_trials() & self._read_rewards()
        slots = [self._experiment.roster.slot_of[variant] for variant in self._layout.variants]
        if self._trials:
            read = self._trials.decoded()
            levels = self._layout.levels(read.contexts)
            self._sums.count(levels)
            for rows, frame in read.frames:
                self._sums.add_trials(self._fed(frame), levels[:, rows], slots, read.decided_ms[rows])
        if self._rewards:
            read = self._rewards.decoded()
            levels = self._layout.levels(read.contexts)
            for rows, frame in read.frames:
                self._sums.add_rewards(self._fed(frame), levels[:, rows], slots)
        return is_done

    def _follow_roster(self) -> None:
        """Drops the variants that have lost their slots, and gives any room to new ones."""
        roster, old = self._experiment.roster, self._layout.variants
        new = [variant for variant in roster.ids if variant >= self._cursors.known_variants]
        kept = ([variant for variant in old if variant in roster.slot_of] + new)[: _room(self._layout)]
        if kept != old:
            self._sums.rearrange([old.index(variant) if variant in old else -1 for variant in kept])
        self._layout.variants, self._cursors.known_variants = kept, roster.id_count

    def _read_straggling_trials(self) -> bool:
        positions = breakdowns.first_stragglers(self._connection, self._experiment, True, self._at_once)
        if positions:
            self._trials.read_trials_at(self._passed(positions, self._cursors.trials))
            breakdowns.clear_stragglers(self._connection, self._experiment, True, positions[-1])
        return len(positions) < self._at_once

    def _read_straggling_rewards(self) -> bool:
        positions = breakdowns.first_stragglers(self._connection, self._experiment, False, self._at_once)
        if positions:
            for place, through in enumerate(self._cursors.rewards):
                # A cap makes a reward's worth depend on the trial's others, so take it with and without.
                for wanted in at_positions(tables.rewards, self._passed(positions, through)):
                    for only, sign in ((wanted, 1), (wanted & IS_NO_STRAGGLER, -1)):
                        self._rewards.read_rewards(self._span(place, START, through), only, sign)
            breakdowns.clear_stragglers(self._connection, self._experiment, False, positions[-1])
        return len(positions) < self._at_once

    def _passed(self, positions: list[Position], cursor: Position) -> list[Position]:
        """Returns those of the positions that the breakdowns cover, and that the cursor has passed."""
        return [each for each in positions if self._layout.since_ms <= each[0] and each <= cursor]

    def _read_trials(self) -> bool:
        before, after = len(self._trials), self._cursors.trials
        self._cursors.trials = self._trials.read_trials(after, self._sums.through_ms[0], self._at_once)
        return len(self._trials) - before < self._at_once

    def _read_rewards(self) -> bool:
        """Reads a page of the rewards that each age lacks. Returns whether that was all of them."""
        is_done, through_ms = True, self._sums.through_ms
        own = (tables.rewards.c.experiment_id == self._experiment.id) & (tables.rewards.c.metric == 0)
        for place, after in enumerate(self._cursors.rewards):
            through = min(end_of(through_ms[min(place, len(through_ms) - 1)]), self._cursors.trials)
            if after < through and through[0] >= 0:
                _, end = page_after(self._connection, tables.rewards, own, after, self._at_once)
                self._cursors.rewards[place] = min(end or through, through)
                self._rewards.read_rewards(self._span(place, after, self._cursors.rewards[place]))
                is_done &= self._cursors.rewards[place] == through
        return is_done

    def _span(self, place: int, after: Position, through: Position) -> Span:
        ages_ms = self._sums.ages_ms
        span = Span(after, through, older_ms=ages_ms[min(place, len(ages_ms) - 1)], age=place)
        return span._replace(younger_ms=ages_ms[place - 1]) if 0 < place < len(ages_ms) else span

    def _fed(self, frame: Frame) -> Frame:
        experiment = self._experiment
        config = LearnerConfig.of(experiment, experiment.metric)
        return LEARNERS[experiment.definition.learner].feed(config, frame)
