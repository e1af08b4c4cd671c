"""Signs that an experiment is wired up wrongly. Each failure's message says what to do."""

from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Struct

from whicharm.inference.contrast import RHO, boundary
from whicharm.inference.silence import FALSE_ALARM_RATE, Events, Silence
from whicharm.model.metric import Metric
from whicharm.model.validation import means
from whicharm.policies import Floats
from whicharm.stats.cohorts import Cohorts

_MIN_EVENTS = 10
_LATE_SHARE = 0.1
_CAPPED_SHARE, _MOSTLY_CAPPED_SHARE = 0.2, 0.5
_DUPLICATE_SHARE = 0.2
_LIMITED_SHARE = 0.1
_UNEXPOSED_SHARE = 0.1
_PLACEHOLDER_SHARE = 0.01
_SILENT_MATURED_TRIALS = 500


class Check(Struct):
    check: str
    ok: bool
    message: str
    is_serious: Annotated[bool, means("Whether it has failed so that the results cannot be trusted.")] = False

    def within(self, metric: str) -> str:
        """Returns the message, prefixed with the name of the further metric that it is about."""
        return f"In {metric!r}, {self.message}"


class ExpectedTrials(NamedTuple):
    """How many trials the logged probabilities predict for each variant."""

    mean: Floats
    variance: Floats

    def plus(self, allocations: Floats, draws: Floats) -> "ExpectedTrials":
        """Returns the sums with more trials added: `draws[n]` of them from the allocation in row n."""
        return ExpectedTrials(
            self.mean + draws @ allocations, self.variance + draws @ (allocations * (1 - allocations))
        )


def allocation_match(
    names: list[str], served: Floats, expected_trials: ExpectedTrials, is_deferred: bool = False
) -> Check:
    """Checks for a sample ratio mismatch against the logged probabilities. Valid however often it is run.

    `served` counts each variant's trials. If `is_deferred`, a failure is blamed on missing calls to /expose.
    """
    expected, variance = expected_trials
    excess = np.abs(served - expected) / boundary(variance, RHO, FALSE_ALARM_RATE / len(names))
    worst = int(excess.argmax())
    if excess[worst] <= 1:
        return Check("allocation_match", True, "Traffic matches the logged probabilities.")
    cause = "Trials were lost or altered: run `whicharm check`, and look in the table `set_aside`."
    if is_deferred:
        worst = int(((expected - served) / np.sqrt(variance + RHO)).argmax())
        cause = "It is exposed less often than it is drawn: call /expose at the same point for every variant."
    message = (
        f"{names[worst]!r} has {served[worst]:,.0f} trials where the logged probabilities give about"
        f" {expected[worst]:,.0f}, so do not trust the comparisons. {cause}"
    )
    return Check("allocation_match", False, message, is_serious=True)


def late_rewards(names: list[str], late: Floats, counted: Floats) -> Check:
    share, words = _worst_share(names, late, late + counted)
    if share <= _LATE_SHARE:
        return Check(
            "late_rewards",
            True,
            f"{late.sum():,.0f} of {(late + counted).sum():,.0f} rewards came after the window.",
        )
    hint = "They are not counted, so widen `window_seconds`."
    return Check("late_rewards", False, f"{words} came after the window. {hint}", is_serious=True)


def capped_rewards(names: list[str], capped: Floats, rewarded: Floats) -> Check:
    share, words = _worst_share(names, capped, rewarded)
    if share <= _CAPPED_SHARE:
        return Check(
            "capped_rewards", True, f"{capped.sum():,.0f} of {rewarded.sum():,.0f} rewards were capped."
        )
    message = (
        f"{words} lay outside `reward_range`, and were capped. Check their unit (cents for euros, say),"
        " or widen the range."
    )
    return Check("capped_rewards", False, message, is_serious=share > _MOSTLY_CAPPED_SHARE)


def _worst_share(names: list[str], some: Floats, rewards: Floats) -> tuple[float, str]:
    """Returns the highest ratio `some` / `rewards`, overall or of one variant, and a phrase that states it.

    Both arrays are counts by variant. A ratio counts as 0 where `some` is below `_MIN_EVENTS`.
    """
    some, rewards = np.append(some.sum(), some), np.append(rewards.sum(), rewards)
    shares = np.where(some >= _MIN_EVENTS, some / np.maximum(rewards, 1), 0)
    worst = int(shares.argmax())
    whose = f" for {names[worst - 1]!r}" if worst else ""
    return float(shares[worst]), f"{some[worst]:,.0f} of {rewards[worst]:,.0f} rewards{whose}"


def further_metrics(checks: dict[str, list[Check]], is_blind: bool) -> Check:
    """Merges the further metrics' checks, keyed by metric. `is_blind`: some guardrail may be missing harm."""
    failed = [check.within(name) for name in checks for check in checks[name] if not check.ok]
    fine = "Few rewards of the further metrics are late or capped."
    return Check("metric_rewards", not failed, " ".join(failed) or fine, is_serious=is_blind)


def unheard_guardrail(matured: int, late: int, metric: Metric) -> Check | None:
    """Fails a guardrail that has no counted reward, or returns None if its `matured` trials are too few.

    Call it for no other guardrail. `late` is the number of rewards that came after the window.
    """
    if matured < _SILENT_MATURED_TRIALS:
        return None
    if late:
        message = "every reward came after the window, so the guardrail is blind. Widen its `window_seconds`."
        return Check("metric_rewards", False, message, is_serious=True)
    return _blind(f"no reward has come, though {matured:,} windows have closed", "", metric)


def unheard_variant(name: str, metric: Metric) -> Check:
    return _blind(f"no reward has been counted for {name!r}, unlike the others", f" of {name!r}", metric)


def silent_guardrail(names: list[str], silence: Silence, metric: Metric) -> Check:
    whose = "" if silence.variant is None else f" of {names[silence.variant]!r}"
    finding = f"events have stopped: the last {silence.trials:,.0f} trials{whose} that are due have none"
    return _blind(finding, whose, metric)


def _blind(finding: str, whose: str, metric: Metric) -> Check:
    message = (
        f"{finding}. The guardrail may be blind, so check the call to /reward. If there was truly nothing to"
        f" report, send one reward of {metric.missing_reward:g} for a new trial{whose} to show that it works."
    )
    return Check("metric_rewards", False, message, is_serious=True)


def feature_values(mistakes: list[str]) -> Check:
    message = " ".join(mistakes) or "No feature is known to be left out, misnamed or mistyped."
    return Check("feature_values", not mistakes, message, is_serious=bool(mistakes))


def duplicate_rewards(duplicates: int, counted: int) -> Check:
    ok = duplicates < _MIN_EVENTS or duplicates <= _DUPLICATE_SHARE * (duplicates + counted)
    hint = "" if ok else " A cached decision may be shared by many visitors: call /choose for each one."
    message = f"{duplicates:,} of {duplicates + counted:,} rewards repeated a decision id.{hint}"
    return Check("duplicate_rewards", ok, message)


def rate_limit(limited: int, trials: int) -> Check:
    ok = limited < _MIN_EVENTS or limited <= _LIMITED_SHARE * (limited + trials)
    message = f"{limited:,} of {limited + trials:,} new visitors were past the public rate limit."
    if not ok:
        message += (
            " A proxy may be hiding their addresses: have it send X-Forwarded-For, and list it in"
            " WHICHARM_TRUSTED_PROXIES. Otherwise someone is making up visitors."
        )
    return Check("rate_limit", ok, message)


def exposed_by_reward(by_reward: int, rewarded: int) -> Check:
    ok = by_reward < _MIN_EVENTS or by_reward <= _UNEXPOSED_SHARE * rewarded
    hint = "" if ok else " Those without one are missing, so the rates are too high. Call /expose for all."
    return Check(
        "exposed_by_reward", ok, f"{by_reward:,} deferred decisions were exposed only by a reward.{hint}"
    )


def placeholder_ids(placeholders: int, trials: int) -> Check:
    message = (
        f"{placeholders:,} choices had a placeholder such as 'undefined' or 'null' for a user id, and were"
        " excluded. Send a real id, or none."
    )
    return Check("placeholder_ids", placeholders <= _PLACEHOLDER_SHARE * (placeholders + trials), message)


def no_rewards(rewards: int, trials: int, matured: int, metric: Metric) -> Check:
    if rewards:
        return Check("no_rewards", True, "Rewards have arrived.")
    ok = matured < _SILENT_MATURED_TRIALS
    hint = "Check that /reward is called, with the same user id or the decision id."
    if ok:
        hint = f"They are overdue once {_SILENT_MATURED_TRIALS} windows have closed."
    return Check(
        "no_rewards",
        ok,
        f"No reward yet, after {trials:,} trials. {hint}",
        is_serious=not ok and _is_silence_bad(metric),
    )


def stopped_rewards(cohorts: Cohorts, metric: Metric, now_ms: float) -> Check:
    """Fails if rewards have been absent for longer than even a steep fall in the rate would explain."""
    if silence := Events(cohorts, metric, now_ms).stopped():
        message = (
            f"Rewards have stopped: the last {silence.trials:,.0f} trials that are due have none"
            f" other than {metric.missing_reward:g}. Check what /reward is sent, and what it answers."
        )
        return Check("stopped_rewards", False, message, is_serious=_is_silence_bad(metric))
    return Check("stopped_rewards", True, "Rewards have not stopped.")


def _is_silence_bad(metric: Metric) -> bool:
    """Returns false if the missing reward is the best outcome, as with errors: silence is then normal."""
    return metric.missing < 1


def comparable_rates(highest: str, beaten_by: str | None) -> Check:
    """Fails if `highest`, the variant with the highest rate, has been beaten in the sequential test."""
    if beaten_by is None:
        return Check("comparable_rates", True, "The judged trials do not contradict the rates.")
    message = (
        f"{highest!r} has the highest rate, but {beaten_by!r} has beaten it side by side. Which one is better"
        " may have changed over time: if so, set `half_life_seconds`."
    )
    return Check("comparable_rates", False, message)
