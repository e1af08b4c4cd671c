"""Finds silences: runs of trials with no event, longer than chance explains.

An event is a reward other than the metric's missing reward. Rewards of unequal size count as fewer events:
(Σx)²/Σx², where x is a trial's excess. That is the same in any units.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from whicharm.model.metric import Metric
from whicharm.policies import Bools, Floats
from whicharm.stats.cohorts import Cohorts

FALSE_ALARM_RATE = 0.001
# For one variant's silence in the main metric. The policy soon starves that variant, so a stricter test would
# often never end. The bound is loose: benchmarks/silences.py measures the true rate.
_MAIN_FALSE_ALARM_RATE = 0.2
# A trial's reward is overdue at the age by which this share of the rewards has come.
_DUE_SHARE = 0.99
# A silence is tested against the rate over this many events before it, since rates drift.
_LAST_EVENTS = 50
# That of all variants must be too long even had the rate fallen to this share.
_FALL = 0.2


class Silence(NamedTuple):
    """A run of trials that have had no event, although their rewards should have come by now."""

    trials: float
    evident_ms: int  # the decision time of the cohort that made the silence significant
    variant: int | None = None  # None if it is of all variants


class Events:
    """A metric's events, by cohort."""

    def __init__(self, cohorts: Cohorts, metric: Metric, now_ms: float) -> None:
        self._cohorts, self._metric, self._now_ms = cohorts, metric, now_ms
        # Each (cohorts, offers, segments, K).
        self._trials, total, squares = cohorts.sums
        events = np.divide(total**2, squares, out=np.zeros(total.shape), where=squares > 0)
        # Rewards that cancel, such as an order and its refund, leave rounding errors in the sums.
        self._events: Floats = np.where(events > 1e-9, events, 0)

    def stopped(self) -> Silence | None:
        """Returns the current silence of all variants, if even a steep fall in rate could not explain it.

        None if there has never been an event, or if the silent trials' rewards are not yet overdue.
        """
        served, by_cell = self._trials.sum(1), self._events.sum(1)
        if not (events := by_cell.sum((1, 2))).any():
            return None
        # Each trial counts by its variant's and segment's rate, since the traffic may have moved.
        trials = (served * by_cell.sum(0) / np.maximum(served.sum(0), 1)).sum((1, 2))
        end = np.flatnonzero(events)[-1] + 1
        last = _from_each_on(events[:end]) - events[:end] < _LAST_EVENTS
        lengths = _FALL * np.cumsum(trials[end:]) / trials[:end][last].sum()
        is_evident = _chance_of_none(lengths, events[:end][last].sum()) < FALSE_ALARM_RATE
        return self._if_overdue(is_evident, served[end:].sum((1, 2)))

    def stopped_alone(self, enabled: Bools) -> list[Silence]:
        """Returns a silence for each variant whose events have stopped while the others' went on.

        The silence must be long, measured both in the variant's trials and in the others' events. So neither
        a fall in the base rate nor a surge in another variant is mistaken for a silence.
        """
        trials, events = self._trials.sum((1, 2)), self._events.sum((1, 2))
        is_silent = _from_each_on(events) == 0
        is_last = ~is_silent & (_from_each_on(events) - events < _LAST_EVENTS)
        expected, surprise = self._shares_of_events(enabled)
        in_trials, in_events = (
            np.cumsum(later * is_silent, 0) / np.maximum((earlier * is_last).sum(0), 1e-9)
            for earlier, later in ((trials, trials), (expected, surprise))
        )
        # Each event starts a new silence, and so another chance of a false alarm.
        rate = _MAIN_FALSE_ALARM_RATE if self._metric.is_main else FALSE_ALARM_RATE
        rates = rate / (enabled.sum() * np.maximum(events.sum(0), 1))
        is_evident = _chance_of_none(np.minimum(in_trials, in_events), (events * is_last).sum(0)) < rates
        found = (
            self._if_overdue(is_evident[is_silent[:, at], at], trials[is_silent[:, at], at], at)
            for at in np.flatnonzero(enabled & is_evident.any(0)).tolist()
        )
        return [silence for silence in found if silence]

    def should_have_come(self, enabled: Bools) -> Bools:
        """Returns a mask of the variants that would almost surely have had an event if all had one rate."""
        _, surprise = self._shares_of_events(enabled)
        return np.asarray(surprise.sum(0) > np.log(enabled.sum() / FALSE_ALARM_RATE))

    def expected(self, enabled: Bools) -> Floats:
        """Returns how many events each variant would have had if, at each time, all had had one rate."""
        return np.asarray(self._shares_of_events(enabled)[0].sum(0))

    def _shares_of_events(self, enabled: Bools) -> tuple[Floats, Floats]:
        """Returns how many events each variant would expect if all had one rate, and −ln P(it gets none).

        Both are (cohorts, K), and conditional on the number of events that the enabled variants had together.
        """
        trials, events = self._trials * enabled, (self._events * enabled).sum(-1, keepdims=True)
        shares = trials / np.maximum(trials.sum(-1, keepdims=True), 1)
        surprise = -np.log1p(-np.where(shares < 1, shares, 0))
        return (events * shares).sum((1, 2)), (events * surprise).sum((1, 2))

    def _if_overdue(self, is_evident: Bools, trials: Floats, variant: int | None = None) -> Silence | None:
        """Returns a Silence if its first significant cohort is old enough to have had its rewards.

        `is_evident` (the silence is significant by then) and `trials` have an entry for each silent cohort.
        """
        if not is_evident.any():
            return None
        times_ms = self._cohorts.means_ms[-len(trials) :]
        is_due = times_ms < self._now_ms - self._due_ms
        if not is_due[first := is_evident.argmax()]:
            return None
        return Silence(float(trials[is_due].sum()), int(times_ms[first]), variant)

    @cached_property
    def _due_ms(self) -> float:
        # The delays so far need not show a delivery: the job that makes it may not have run yet.
        due_ms = longest_usual_delay_ms(self._cohorts, self._now_ms) + self._metric.delivery_ms
        return min(due_ms, self._metric.final_age_ms)


def longest_usual_delay_ms(cohorts: Cohorts, now_ms: float) -> float:
    """Returns the age of a trial by which nearly all rewards have arrived, late ones included."""
    ages_ms, shares = cohorts.curve(now_ms)
    return float(ages_ms[(shares >= _DUE_SHARE * shares[-1]).argmax()])


def _from_each_on(by_cohort: Floats) -> Floats:
    """Returns, for each cohort, the sum over it and all later ones."""
    return np.cumsum(by_cohort[::-1], 0)[::-1]


def _chance_of_none(length: Floats, events: Floats) -> Floats:
    """Returns the chance of no event in a span `length` times as long as one that held `events` events.

    It is the negative binomial's chance of 0, so it allows for the rate being known only from those events.
    """
    return np.asarray((1 + length) ** -events)
