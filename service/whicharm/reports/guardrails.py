"""What one guardrail knows of each variant, and whether its events arrive."""

from functools import cached_property

import numpy as np

from whicharm.history.progress import MetricProgress
from whicharm.inference import guardrails, health
from whicharm.inference.health import Check
from whicharm.inference.silence import Events
from whicharm.policies import Bools, Floats
from whicharm.reports.evidence import MetricEvidence


class Guardrail:
    """Each part is worked out when it is first needed. Arrays have a place for each variant."""

    def __init__(self, evidence: MetricEvidence, progress: MetricProgress, main: MetricEvidence) -> None:
        self.evidence, self.progress, self.metric = evidence, progress, evidence.metric
        self._main, self._experiment = main, main.experiment

    @property
    def has_rewards(self) -> bool:
        return bool(self.evidence.totals.counted_rewards.any())

    @cached_property
    def fault(self) -> Check | None:
        """The failed check that leaves it blind, if there is one."""
        checks = [*self.evidence.reward_checks, self._silence()]
        return next((check for check in checks if check and check.is_serious), None)

    @cached_property
    def share_judged(self) -> Floats:
        """Of the matured trials that it needs; 1 or more once it has judged a variant over its window."""
        return guardrails.share_judged(self.evidence.test, self._main.test, self._experiment.control)

    def trials_needed(self, variant: int) -> float:
        """Forecasts at how many matured trials it will have judged the variant."""
        # Before it has any of the variant's, the main metric's trials show how the traffic is split.
        main, control = self._main.test, self._experiment.control
        test = self.evidence.test if self.share_judged[variant] else main
        share = guardrails.share_judged(test, main, control)[variant]
        return float(test.judged_trials / share) if share else np.inf

    @cached_property
    def looks_harmed(self) -> Bools:
        own, experiment = self.evidence, self._experiment
        return guardrails.looks_harmed(
            own.test, own.cohorts, self.metric, experiment.control, len(experiment.guardrails)
        )

    @cached_property
    def cleared(self) -> Bools:
        """The variants for which it rules harm out. A blind guardrail clears none."""
        experiment = self._experiment
        found = guardrails.harm(
            self.evidence.test, self.metric, experiment.control, len(experiment.guardrails)
        )
        cleared = found.ruled_out & (self.has_rewards and not self.fault) & ~self.looks_harmed
        cleared[self.progress.harmed] = False
        return np.asarray(cleared)

    def _silence(self) -> Check | None:
        """Checks for events that never came or have stopped, for all variants or for one."""
        stored, enabled = self.evidence.totals, self._experiment.roster.enabled
        names, counted = self._experiment.roster.names, stored.counted_rewards.sum(0)
        if not counted.any():
            return health.unheard_guardrail(
                self.progress.matured, int(stored.late_rewards.sum()), self.metric
            )
        events = Events(self.evidence.cohorts, self.metric, self.evidence.now_ms)
        is_unheard = enabled & (counted == 0) & (stored.expired.sum(0) >= guardrails.LEAST_TRIALS)
        if is_unheard.any() and (is_unheard := is_unheard & events.should_have_come(enabled)).any():
            return health.unheard_variant(names[is_unheard.argmax()], self.metric)
        zeros_ms = self.progress.zero_reward_trial_ms
        for silence in filter(None, [events.stopped(), *events.stopped_alone(enabled)]):
            # An earlier zero shows nothing: a call that sent one for each trial may have broken since.
            if not any(
                ms >= silence.evident_ms and silence.variant in (None, at) for at, ms in zeros_ms.items()
            ):
                return health.silent_guardrail(names, silence, self.metric)
        return None
