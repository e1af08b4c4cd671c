"""Signs that an experiment is wired up wrongly. Each failure's message says what to do."""

from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Struct

from whicharm.inference.contrast import RHO, boundary
from whicharm.inference.silence import FALSE_ALARM_RATE, Silence
from whicharm.model.metric import Metric
from whicharm.model.requests import MAX_DEVICES
from whicharm.model.validation import means
from whicharm.policies import Bools, Floats

_MIN_EVENTS = 10
LATE_SHARE = 0.1
CAPPED_SHARE, _MOSTLY_CAPPED_SHARE = 0.2, 0.5
# Variants report unequally if one's share of trials with an event is surely under this part of another's.
_EQUAL_REPORTING = 0.8
_DUPLICATE_SHARE = 0.2
_LIMITED_SHARE = 0.1
_UNEXPOSED_SHARE = 0.1
_PLACEHOLDER_SHARE = 0.01
_CROSSED_SHARE = 0.05
_UNAVAILABLE_SHARE = 0.2
_SILENT_MATURED_TRIALS = 500
_LATE_REMEDY = (
    "Lengthen `window_seconds` to count them. If a nightly job only sends them late, set"
    " `delivery_seconds` and send their `occurred_at`."
)


class Check(Struct):
    check: str
    ok: bool
    message: str
    is_serious: Annotated[bool, means("Whether it has failed so that the results cannot be trusted.")] = False

    def within(self, metric: str) -> str:
        """Returns the message, prefixed with the name of the further metric that it is about."""
        return f"In “{metric}”, {self.message}"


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
        return Check("allocation_match", True, "Each variant has had the share of visitors that it should.")
    cause = "Records were lost or altered: run `whicharm check`, and look in the table `set_aside`."
    if is_deferred:
        worst = int(((expected - served) / np.sqrt(variance + RHO)).argmax())
        cause = "It is exposed less often than it is drawn: call /expose at the same point for every variant."
    message = (
        f"“{names[worst]}” has {served[worst]:,.0f} visitors where it should have about"
        f" {expected[worst]:,.0f}, so do not trust the comparisons. {cause}"
    )
    return Check("allocation_match", False, message, is_serious=True)


def late_rewards(names: list[str], late: Floats, counted: Floats) -> Check:
    share, words = _worst_share(names, late, late + counted)
    if share <= LATE_SHARE:
        return Check(
            "late_rewards",
            True,
            f"{late.sum():,.0f} of {(late + counted).sum():,.0f} rewards came too late.",
        )
    message = f"{words} came too late, and are not counted. {_LATE_REMEDY}"
    return Check("late_rewards", False, message, is_serious=True)


def late_among_latest(late: int, rewards: int) -> Check:
    """Stands in for `late_rewards` where variants retire before their late rewards come.

    It is never serious, since those rewards tilt no comparison that is left.
    """
    words = f"{late:,} of the latest {rewards:,} rewards came too late"
    if late < _MIN_EVENTS or late <= LATE_SHARE * rewards:
        return Check("late_rewards", True, f"{words}.")
    return Check("late_rewards", False, f"{words}, and are not counted. {_LATE_REMEDY}")


def capped_rewards(names: list[str], capped: Floats, rewarded: Floats) -> Check:
    share, words = _worst_share(names, capped, rewarded)
    if share <= CAPPED_SHARE:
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
    whose = f" for “{names[worst - 1]}”" if worst else ""
    return float(shares[worst]), f"{some[worst]:,.0f} of {rewards[worst]:,.0f} rewards{whose}"


def hit_alike(faulty: Floats, rewards: Floats, trials: Floats) -> bool:
    """Returns whether a fault hit the variants alike, which thins their comparison but does not tilt it.

    That is so if its `faulty` rewards are split among them as all `rewards` were, up to some time.
    Both are counts by variant, and `trials` is (cohorts, K).
    """
    so_far = np.cumsum(trials, 0) * rewards / np.maximum(trials.sum(0), 1)
    so_far = so_far[so_far.sum(1) >= faulty.sum() / 2]
    expected = faulty.sum() * so_far / so_far.sum(1, keepdims=True)
    # Four standard errors, and a tenth more since the rates may have drifted.
    return bool((np.abs(faulty - expected) <= 4 * np.sqrt(expected + 1) + 0.1 * expected).all(1).any())


def mended(check: Check) -> Check:
    """Passes a check of late or capped rewards whose fault has ended, and hit the variants alike."""
    state = "late" if check.check == "late_rewards" else "capped"
    return Check(check.check, True, f"Rewards are no longer {state}. Those that were hit the variants alike.")


def equal_reporting(
    names: list[str], enabled: Bools, trials: Floats, rewarded: Floats, expected: Floats
) -> Check:
    """Checks that a mean's variants have like shares of trials with an event. Valid however often it is run.

    They must differ both for each trial and against `expected`, which is in proportion to the events that
    each would have if all reported alike. That allows for variants served at unlike times.
    """
    shares = rewarded / np.maximum(trials, 1)
    margin = boundary(rewarded * (1 - shares), RHO, FALSE_ALARM_RATE / len(names))
    is_known, bases = enabled & (expected > 0), np.maximum([trials, expected], 1e-9)
    least, most = (rewarded - margin) / bases, (rewarded + margin) / bases
    high = int(np.where(is_known, least[1], -np.inf).argmax())
    is_low = is_known & (most < _EQUAL_REPORTING * least[:, [high]]).all(0)
    if not is_low.any():
        return Check("equal_reporting", True, "No variant is known to have far fewer visitors with an event.")
    low = int(np.where(is_low, shares, np.inf).argmin())
    message = (
        f"{100 * shares[high]:.3g}% of the visitors of “{names[high]}” have an event, and"
        f" {100 * shares[low]:.3g}% of those of “{names[low]}”, so their means describe different visitors."
        " If every visitor should report, find out who does not. For orders, compare their total too."
    )
    return Check("equal_reporting", False, message)


def further_metrics(checks: dict[str, list[Check]], is_blind: bool) -> Check:
    """Merges the further metrics' checks, keyed by metric. `is_blind`: some guardrail may be missing harm."""
    failed = [check.within(name) for name in checks for check in checks[name] if not check.ok]
    fine = "The further metrics' rewards show no fault."
    return Check("metric_rewards", not failed, " ".join(failed) or fine, is_serious=is_blind)


def unheard_guardrail(matured: int, late: int, metric: Metric) -> Check | None:
    """Fails a guardrail that has no counted reward, or returns None if its `matured` trials are too few.

    Call it for no other guardrail. `late` is the number of rewards that came too late.
    """
    if matured < _SILENT_MATURED_TRIALS:
        return None
    if late:
        message = f"every reward came too late, so the guardrail is blind. {_LATE_REMEDY}"
        return Check("metric_rewards", False, message, is_serious=True)
    return _blind(f"no reward has come, though {matured:,} visitors have had their time", "", metric)


def unheard_variant(name: str, metric: Metric) -> Check:
    return _blind(f"no reward has been counted for “{name}”, unlike the others", f" of “{name}”", metric)


def silent_guardrail(names: list[str], silence: Silence, metric: Metric) -> Check:
    whose = "" if silence.variant is None else f" of “{names[silence.variant]}”"
    finding = (
        f"events have stopped: the last {silence.trials:,.0f} visitors{whose} should have had some by now"
    )
    return _blind(finding, whose, metric)


def _blind(finding: str, whose: str, metric: Metric) -> Check:
    message = (
        f"{finding}. The guardrail may be blind, so check the call to /reward.{_ask_zero(whose, metric)}"
    )
    return Check("metric_rewards", False, message, is_serious=True)


def _ask_zero(whose: str, metric: Metric) -> str:
    if metric.is_mean:
        return ""  # it would count in the mean
    return (
        f" If there was truly nothing to report, send one reward of {metric.missing_reward:g} for a new"
        f" visitor{whose} to show that it works."
    )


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


def rewards_before_exposure(lost: int, rewarded: int) -> Check:
    ok = lost < _MIN_EVENTS or lost <= _UNEXPOSED_SHARE * (lost + rewarded)
    hint = "" if ok else " Wait for /expose to answer before you call /reward, or reward by `decision_id`."
    message = f"{lost:,} visitors lost a reward that came by user just before they were exposed.{hint}"
    return Check("rewards_before_exposure", ok, message)


def crossed_users(crossed: int, trials: int) -> Check:
    ok = crossed < _MIN_EVENTS or crossed <= _CROSSED_SHARE * trials
    message = f"{crossed:,} people had two variants before their ids were linked, among {trials:,} visitors."
    if not ok:
        message += (
            " That blurs the difference between the variants. Link a device at sign-in, before its account"
            " gets a variant, or enrol only people who have signed in."
        )
    return Check("crossed_users", ok, message)


def placeholder_ids(placeholders: int, trials: int) -> Check:
    message = (
        f"{placeholders:,} choices had a placeholder for a user id, such as 'undefined', 'null' or one with"
        f" over {MAX_DEVICES} devices. Those with no other id were excluded. Send a real id, or none."
    )
    return Check("placeholder_ids", placeholders <= _PLACEHOLDER_SHARE * (placeholders + trials), message)


def unavailable(unavailable: float, choices: float, has_only_narrowed: bool) -> Check:
    """Fails if many of the latest choices were for users whose own variant could not be served.

    That is as it should be in a test that `has_only_narrowed`: it has dropped variants, and gained none.
    """
    ok = has_only_narrowed or unavailable < _MIN_EVENTS or unavailable <= _UNAVAILABLE_SHARE * choices
    message = (
        f"{100 * unavailable / choices:.0f}% of the latest choices were for users whose variant is disabled,"
        " retired or not eligible. They got the default, and were not counted."
    )
    if not ok:
        message += (
            " A user keeps their first variant for good. If items come and go, send no `user_id` or"
            " `anonymous_id`, and reward by `decision_id`. In a test, only a new experiment draws them again."
        )
    return Check("unavailable", ok, message)


def no_rewards(rewards: int, trials: int, matured: int, metric: Metric) -> Check:
    if rewards:
        return Check("no_rewards", True, "Rewards have arrived.")
    ok = matured < _SILENT_MATURED_TRIALS
    hint = "Check that /reward is called, with the same user id or the decision id."
    if ok:
        hint = f"They are overdue once {_SILENT_MATURED_TRIALS} visitors have had their time."
    return Check(
        "no_rewards",
        ok,
        f"No reward yet, after {trials:,} visitors. {hint}",
        is_serious=not ok and not is_silence_best(metric),
    )


def stopped_rewards(names: list[str], silence: Silence | None, metric: Metric) -> Check:
    """Fails if the main metric has a silence.

    Where no reward is the best outcome, a silence of all variants favours none, and only warns. That of one
    variant would make it the winner.
    """
    if silence is None:
        return Check("stopped_rewards", True, "Rewards have not stopped.")
    whose = "" if silence.variant is None else f" of “{names[silence.variant]}”"
    message = (
        f"Rewards{whose} have stopped: the last {silence.trials:,.0f} visitors{whose} should have had some by"
        f" now, but have none other than {metric.missing_reward:g}."
        " Check what /reward is sent, and what it answers."
    )
    if is_silence_best(metric):
        message += _ask_zero(whose, metric)
    elif whose:
        message += " If the variant truly gets none any more, disable it."
    return Check("stopped_rewards", False, message, is_serious=bool(whose) or not is_silence_best(metric))


def is_silence_best(metric: Metric) -> bool:
    """Returns whether having no reward is a trial's best outcome, as with errors."""
    return not metric.is_mean and metric.missing_reward == metric.best


def comparable_rates(best: str, beaten_by: str | None) -> Check:
    """Fails if `best`, the variant with the best rate, has been beaten in the sequential test."""
    if beaten_by is None:
        return Check("comparable_rates", True, "The comparisons do not contradict the rates.")
    message = (
        f"“{best}” has the best rate, but “{beaten_by}” is proven better side by side. Which one is better"
        " may have changed over time: if so, set `half_life_seconds`."
    )
    return Check("comparable_rates", False, message)
