"""Whether each variant harms a guardrail metric, and whether that metric's rewards are arriving."""

from functools import cached_property

import numpy as np

from whicharm.inference import guardrails, health
from whicharm.inference.health import Check
from whicharm.inference.silence import Events
from whicharm.policies import Bools, Floats
from whicharm.reports.metric_results import MetricResults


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
        checks = [*self.results.reward_checks, self._silence()]
        return next((check for check in checks if check and check.is_serious), None)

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

    def _silence(self) -> Check | None:
        """Checks whether rewards that are due never came or have stopped, for all variants or for one."""
        stored, roster, progress = self.results.totals, self.results.roster, self.results.progress
        names, enabled, counted = roster.names, roster.enabled, stored.counted_rewards.sum(0)
        if not counted.any():
            return health.unheard_guardrail(progress.matured, int(stored.late_rewards.sum()), self.metric)
        events = Events(self.results.cohorts, self.metric, self.results.now_ms)
        is_unheard = enabled & (counted == 0) & (stored.expired.sum(0) >= guardrails.LEAST_TRIALS)
        if is_unheard.any() and (is_unheard := is_unheard & events.should_have_come(enabled)).any():
            return health.unheard_variant(names[is_unheard.argmax()], self.metric)
        zeros_ms = np.array([progress.zero_reward_trial_ms.get(variant, 0) for variant in roster.ids])
        for silence in filter(None, [events.stopped(), *events.stopped_alone(enabled)]):
            last_zero_ms = zeros_ms.max() if silence.variant is None else zeros_ms[silence.variant]
            # A reward of zero shows that the call still works, unless it predates the silence.
            if last_zero_ms < silence.evident_ms:
                return health.silent_guardrail(names, silence, self.metric)
        return None
