"""The check for a declared range so wide that it alone holds up a proof, or a guardrail's stop."""

from collections.abc import Sequence

import numpy as np

from whicharm.inference.health import Check
from whicharm.policies import Bools
from whicharm.reports.guardrails import GuardrailResults
from whicharm.reports.metric_results import MetricResults


def range_check(main: MetricResults, guardrails: Sequence[GuardrailResults] = ()) -> Check:
    """Fails if only the ends of `reward_range` keep the leader from a proof, or a guardrail from a stop."""
    if (_held_up(main, main.leader) & ~main.test.beats[main.leader]).any():
        return _failed("A proof", main)
    for each in guardrails:
        if (_held_up(each.results, main.roster.control) & each.looks_harmed & ~each.harmed).any():
            return _failed(f"To stop a variant, the guardrail “{each.metric.name}”", each.results)
    return Check("reward_range", True, "The width of `reward_range` delays nothing.")


def _held_up(results: MetricResults, slot: int) -> Bools:
    """Marks the enabled variants that the one in `slot` clearly leads, by less than the range could hide."""
    contrast, alpha = results.test.against_all(slot), results.test.alpha
    lead, unseen = contrast.difference, contrast.unseen(alpha, results.metric.ends)
    return np.asarray((lead > contrast.margin(alpha)) & (lead <= unseen) & results.roster.enabled)


def _failed(subject: str, results: MetricResults) -> Check:
    metric = results.metric
    least, most = np.sort(metric.from_excess(np.array(results.test.extremes)))
    message = (
        f"{subject} must allow for rewards from {metric.low:,.10g} to {metric.high:,.10g}, though those so"
        f" far lie from {least:,.6g} to {most:,.6g}. If none can be so extreme, narrow `reward_range`."
    )
    return Check("reward_range", False, message)
