"""Signs that an experiment is wired up wrongly."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from whicharm.policies import Floats
from whicharm.stats.pairwise import RHO, boundary

_FALSE_ALARM_RATE = 0.001
_MIN_EVENTS = 10
_LATE_SHARE = 0.1
_DUPLICATE_SHARE = 0.2
_LIMITED_SHARE = 0.1
_SILENT_MATURED_TRIALS = 100
_SILENT_TRIALS = 1000


class Check(Struct):
    check: str
    ok: bool
    message: str


class ExpectedTrials(NamedTuple):
    """How many trials the logged probabilities predict for each variant."""

    mean: Floats
    variance: Floats

    def add(self, probabilities: Floats, draws: int) -> None:
        expected = draws * probabilities
        self.mean[: len(expected)] += expected
        self.variance[: len(expected)] += expected - expected * probabilities


def allocation_match(names: list[str], served: Floats, expected_trials: ExpectedTrials) -> Check:
    """Checks for a sample ratio mismatch against the logged probabilities. Valid however often it is run."""
    expected, variance = expected_trials
    excess = np.abs(served - expected) / boundary(variance, RHO, _FALSE_ALARM_RATE / len(names))
    worst = int(excess.argmax())
    if excess[worst] <= 1:
        return Check("allocation_match", True, "Traffic matches the logged probabilities.")
    message = (
        f"{names[worst]!r} has {served[worst]:,.0f} trials where the logged probabilities give about"
        f" {expected[worst]:,.0f}. Trials were lost or altered, so do not trust the comparisons."
    )
    return Check("allocation_match", False, message)


def late_rewards(late: int, counted: int) -> Check:
    ok = late < _MIN_EVENTS or late <= _LATE_SHARE * (late + counted)
    hint = "" if ok else " They are not learned from, so `window_seconds` is too short."
    return Check("late_rewards", ok, f"{late:,} of {late + counted:,} rewards came after the window.{hint}")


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


def no_rewards(rewards: int, trials: int, matured: int) -> Check:
    if rewards:
        return Check("no_rewards", True, "Rewards are arriving.")
    ok = matured < _SILENT_MATURED_TRIALS and trials < _SILENT_TRIALS
    hint = "" if ok else " Check that /reward is called, with the same user id or the decision id."
    return Check("no_rewards", ok, f"No reward yet, after {trials:,} trials.{hint}")


def comparable_rates(highest: str, beaten_by: str | None) -> Check:
    """Checks that the variant with the highest `rate` has not lost on concurrent trials."""
    if beaten_by is None:
        return Check("comparable_rates", True, "The judged trials do not contradict the rates.")
    message = (
        f"{highest!r} has the highest rate, but {beaten_by!r} has beaten it side by side. Which one is better"
        " may have changed over time: if so, set `half_life_seconds`."
    )
    return Check("comparable_rates", False, message)
