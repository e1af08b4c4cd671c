"""Decides what may be shipped, for the recommendation, `auto_conclude`, `ends_at` and the dashboard alike."""

from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from whicharm.history.progress import Progress
from whicharm.inference.health import Check
from whicharm.reports.guardrails import GuardrailResults
from whicharm.reports.health import set_up_checks
from whicharm.reports.metric_results import MetricResults

# An unproven leader is chosen only if it is at least this likely to beat the control.
_LEAST_CHANCE = 0.75

Cause = Literal["caught", "set_up", "late_rewards", "looks_harmed", "unjudged", "unheard"]


class Hold(NamedTuple):
    """Why a variant may not be shipped."""

    cause: Cause
    words: str  # a clause, in which "it" is the variant

    @property
    def sentence(self) -> str:
        return f"{self.words[0].upper()}{self.words[1:]}."


ONLY_QUICKER = Hold("late_rewards", "it may lead only because others' rewards come late")


class Conclusion(NamedTuple):
    variant: str
    reason: str  # a clause


class Shipping:
    def __init__(self, main: MetricResults, guardrails: list[GuardrailResults], progress: Progress) -> None:
        self.main = main
        self.guardrails = guardrails
        self.progress = progress
        self._names, self._control = main.roster.names, main.roster.control
        self._is_paused = main.experiment.definition.state == "paused"

    @cached_property
    def set_up_checks(self) -> list[Check]:
        return set_up_checks(self.main, self.progress)

    @cached_property
    def fault(self) -> str | None:
        """The message of the first serious failed health check on the main metric or a guardrail, if any."""
        for check in self.set_up_checks:
            if check.is_serious:
                return check.message
        blind = (each.fault.within(each.metric.name) for each in self.guardrails if each.fault)
        return next(blind, None)

    def hold(self, variant: int) -> Hold | None:
        """Returns why the variant may not be recommended or shipped automatically, or None if it may.

        Keeping the control changes nothing for visitors, so it is held only if a guardrail has caught it.
        """
        if caught := self.caught(variant):
            return caught
        if variant == self._control:
            return None
        if self.fault:
            return Hold("set_up", "a failed check puts its results in doubt")
        if self.main.is_only_quicker(variant):
            return ONLY_QUICKER
        if harmed := _listed([each for each in self.guardrails if each.looks_harmed[variant]]):
            return Hold("looks_harmed", f"so far it looks worse than the control on the guardrail {harmed}")
        if unjudged := _listed([each for each in self.guardrails if each.share_judged[variant] < 1]):
            return Hold(
                "unjudged", f"too few of its visitors have had time to show on the guardrail {unjudged}"
            )
        if unheard := _listed([each for each in self.guardrails if not each.has_rewards]):
            return Hold("unheard", f"no reward has been counted for the guardrail {unheard}")
        return None

    def caught(self, variant: int) -> Hold | None:
        """Returns a hold if a guardrail ever showed the variant to do harm, even if it was re-enabled."""
        harmed = _listed([each for each in self.guardrails if each.harmed[variant]])
        return Hold("caught", f"a guardrail has shown that it harms {harmed}") if harmed else None

    def conclusion(self) -> Conclusion:
        """Returns the variant to conclude on if the experiment must end now, with or without a proof."""
        main, control = self.main, self._control
        if self._is_paused:
            return self._keep("it was paused")
        if not main.has_leader:
            return self._keep("no variant was ahead")
        name, title = self._names[main.leader], main.roster.titles[main.leader]
        if hold := self.hold(main.leader):
            return self._keep(f"“{title}” was ahead, but {hold.words}")
        if self.main.winners.named[main.leader]:
            return Conclusion(name, "this variant was proven best")
        if main.leader != control and main.apart_from(control)[main.leader]:
            return self._keep(f"“{title}” was ahead, but was never on offer together with the control")
        if main.leader != control and main.estimate.chance_above(main.leader, control) < _LEAST_CHANCE:
            return self._keep("no variant was likely enough to beat the control")
        return Conclusion(name, "this variant was ahead, though not proven best")

    def _keep(self, cause: str) -> Conclusion:
        # A caught variant becomes the control if it is enabled again and those before it are disabled.
        if (hold := self.hold(self._control)) and not self._is_paused:
            for variant in np.flatnonzero(self.main.roster.enabled).tolist():
                if not self.hold(variant):
                    return Conclusion(
                        self._names[variant], f"the control was passed over, since {hold.words}"
                    )
        return Conclusion(self._names[self._control], f"{cause}, so the control stays")


def _listed(guardrails: list[GuardrailResults]) -> str:
    return ", ".join(f"“{each.metric.name}”" for each in guardrails)
