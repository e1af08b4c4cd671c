"""Forecasts the days until an experiment can be decided, if its traffic and its rates go on as they are."""

import math

from whicharm.inference.contrast import SHARE_TO_FINISH
from whicharm.inference.guardrails import LEAST_TRIALS
from whicharm.model.definition import DAY_SECONDS
from whicharm.reports.guardrails import GuardrailResults
from whicharm.reports.metric_results import MetricResults

_LONGEST_DAYS = 3650


class Forecast:
    """Each forecast is in days, or None if it is unknown or too far off."""

    def __init__(self, main: MetricResults, guardrails: list[GuardrailResults]) -> None:
        self._main = main
        self._guardrails = guardrails if main.leader != main.roster.control else []

    def until_final(self, trials: int) -> float | None:
        """Until so many trials are final."""
        return self._days([self._final_at_ms(self._main, trials)])

    def until_decided(self, trials: float) -> float | None:
        """Until so many trials have come, and the comparisons that a decision needs cover their windows."""
        main = self._main
        times_ms = [main.traffic.time_of_trial(trials, main.cohorts), self._whole_at_ms(main, trials)]
        return self._days(times_ms + [self._whole_at_ms(each.results, trials) for each in self._guardrails])

    def until_judged(self) -> float | None:
        """Until every guardrail has judged enough of the leader's trials."""
        times_ms = []
        for each in self._guardrails:
            share, test = each.share_judged[self._main.leader], each.results.test
            if 0 < share < 1:
                times_ms.append(self._final_at_ms(each.results, test.judged_trials / share))
            elif share < 1:
                times_ms.append(self._whole_at_ms(each.results, max(test.trials.sum(), self._least_trials)))
        return self._days(times_ms)

    @property
    def _least_trials(self) -> int:
        return LEAST_TRIALS * int(self._main.roster.enabled.sum())

    def _whole_at_ms(self, results: MetricResults, trials: float) -> float:
        """When a metric's comparisons will cover the whole window, if it has so many trials."""
        final = max(SHARE_TO_FINISH * trials, min(self._least_trials, trials))
        # A variant that was added later has its own first window to wait for.
        cohorts = results.cohorts
        has_begun = cohorts.sums.trials.sum((1, 2)).cumsum(0)[:, results.roster.enabled].all(1)
        begun_ms = cohorts.starts_ms[has_begun].min(initial=results.now_ms)
        return max(self._final_at_ms(results, final), float(begun_ms) + results.metric.maturing_ms)

    def _final_at_ms(self, results: MetricResults, trials: float) -> float:
        """When so many of a metric's trials will be final."""
        return self._main.traffic.time_of_trial(trials, results.cohorts) + results.metric.maturing_ms

    def _days(self, times_ms: list[float]) -> float | None:
        days = max(max(times_ms, default=math.inf) - self._main.now_ms, 0) / 1000 / DAY_SECONDS
        return float(f"{days:.3g}") if days < _LONGEST_DAYS else None
