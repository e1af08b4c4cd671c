"""Whether each variant harms a guardrail metric, and whether that metric's rewards are arriving."""

from functools import cached_property

import numpy as np

from whicharm.inference import guardrails
from whicharm.inference.health import Check
from whicharm.policies import Bools, Floats
from whicharm.reports.metric_results import MetricResults
from whicharm.reports.reward_checks import guardrail_fault


class GuardrailResults:
    """What one guardrail says of each variant, by slot. Each part is worked out when first needed."""

    def __init__(self, results: MetricResults, main: MetricResults) -> None:
        self.results = results
        self.metric = results.metric
        self.harmed: Bools = np.isin(results.roster.ids, results.progress.harmed)
        self.stopped: Bools = np.isin(results.roster.ids, results.progress.stopped)
        self._main = main
        self._control = main.roster.control
        self._guardrail_count = len(main.experiment.guardrails)

    @property
    def has_rewards(self) -> bool:
        return bool(self.results.totals.counted_rewards.any())

    @cached_property
    def fault(self) -> Check | None:
        """The first serious failed check, if any. It makes the guardrail blind: unable to detect harm."""
        return guardrail_fault(self.results)

    @cached_property
    def share_judged(self) -> Floats:
        """Each variant's judged trials, as a share of those that the guardrail needs. 1 or more is enough."""
        return guardrails.share_judged(self.results.test, self._main.test, self._control)

    def trials_needed(self, variant: int) -> float:
        """Forecasts the matured trials, over all variants, at which this variant's `share_judged` is 1."""
        # Until the guardrail has judged some of the variant's trials, go by the main metric's split.
        main = self._main.test
        test = self.results.test if self.share_judged[variant] else main
        share = guardrails.share_judged(test, main, self._control)[variant]
        return float(test.judged_trials / share) if share else np.inf

    @cached_property
    def looks_harmed(self) -> Bools:
        own = self.results
        return guardrails.looks_harmed(
            own.test, own.cohorts, self.metric, self._control, self._guardrail_count
        )

    @cached_property
    def cleared(self) -> Bools:
        """Marks the variants for which harm is ruled out; none if the guardrail has a fault or no rewards."""
        found = guardrails.harm(self.results.test, self.metric, self._control, self._guardrail_count)
        can_see = self.has_rewards and not self.fault
        return np.asarray(found.ruled_out & can_see & ~self.looks_harmed & ~self.harmed)
