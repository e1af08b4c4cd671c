"""Checks that one metric's rewards are arriving as they should."""

import numpy as np

from whicharm.inference import guardrails, health
from whicharm.inference.health import Check
from whicharm.inference.silence import Events
from whicharm.reports.metric_results import MetricResults


def reward_checks(results: MetricResults) -> list[Check]:
    """The health checks for rewards that are late or capped."""
    names, stored = results.roster.names, results.totals
    checks = [health.late_rewards(names, stored.late_rewards.sum(0), stored.counted_rewards.sum(0))]
    if results.metric.clips or results.metric.adds_up or stored.capped.any():
        checks.append(health.capped_rewards(names, stored.capped.sum(0), stored.counts.rewarded.sum(0)))
    return checks


def guardrail_fault(results: MetricResults) -> Check | None:
    """Returns a guardrail's first serious failed check, if any. It is then blind: unable to detect harm."""
    checks = [*reward_checks(results), _silence(results)]
    return next((check for check in checks if check and check.is_serious), None)


def _silence(results: MetricResults) -> Check | None:
    """Checks whether rewards that are due never came or have stopped, for all variants or for one."""
    stored, roster, progress = results.totals, results.roster, results.progress
    names, enabled, counted = roster.names, roster.enabled, stored.counted_rewards.sum(0)
    if not counted.any():
        return health.unheard_guardrail(progress.matured, int(stored.late_rewards.sum()), results.metric)
    events = Events(results.cohorts, results.metric, results.now_ms)
    is_unheard = enabled & (counted == 0) & (stored.expired.sum(0) >= guardrails.LEAST_TRIALS)
    if is_unheard.any() and (is_unheard := is_unheard & events.should_have_come(enabled)).any():
        return health.unheard_variant(names[is_unheard.argmax()], results.metric)
    zeros_ms = np.array([progress.zero_reward_trial_ms.get(variant, 0) for variant in roster.ids])
    for silence in filter(None, [events.stopped(), *events.stopped_alone(enabled)]):
        last_zero_ms = zeros_ms.max() if silence.variant is None else zeros_ms[silence.variant]
        # A reward of zero shows that the call still works, unless it predates the silence.
        if last_zero_ms < silence.evident_ms:
            return health.silent_guardrail(names, silence, results.metric)
    return None
