"""Whether each variant harms a guardrail metric, and whether that metric's rewards are arriving."""

from functools import cached_property

import numpy as np

from whicharm.inference.guardrails import Harm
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
        self.retracted: Bools = np.isin(results.roster.ids, results.progress.retracted)
        self.main = main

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
        return self._harm.share_judged(self.main.test)

    @cached_property
    def looks_harmed(self) -> Bools:
        # Young trials have misled about a retracted variant before.
        return self._harm.suspected & (self._harm.is_whole | ~self.retracted)

    @cached_property
    def is_in_doubt(self) -> Bools:
        """Marks the caught variants whose harm the whole window does not show, though it is not refuted."""
        test = self.results.test
        return self.harmed & (test.final_trials >= test.trials) & self._harm.is_whole & ~self._harm.suspected

    @cached_property
    def cleared(self) -> Bools:
        """Marks the variants for which harm is ruled out; none if the guardrail has a fault or no rewards."""
        can_see = self.has_rewards and not self.fault
        return np.asarray(self._harm.ruled_out & can_see & ~self.harmed)

    @cached_property
    def _harm(self) -> Harm:
        experiment = self.main.experiment
        return Harm(self.results.test, self.metric, experiment.roster.control, len(experiment.guardrails))
