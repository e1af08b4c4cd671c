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
    """The bandit's sample-ratio check, valid however often it is read."""
    expected, variance = expected_trials
    excess = np.abs(served - expected) / boundary(variance, RHO, _FALSE_ALARM_RATE / len(names))
    worst = int(excess.argmax())
    if excess[worst] <= 1:
        return Check("allocation_match", True, "Traffic matches the logged probabilities.")
    return Check(
        "allocation_match",
        False,
        f"{names[worst]!r} has {served[worst]:,.0f} trials where the logged probabilities give about"
        f" {expected[worst]:,.0f}. Trials were lost or altered, so do not trust the comparisons.",
    )


def late_rewards(late: int, counted: int) -> Check:
    ok = late < _MIN_EVENTS or late <= _LATE_SHARE * (late + counted)
    advice = "" if ok else " They are not learned from, so `window_seconds` is too short."
    return Check("late_rewards", ok, f"{late:,} of {late + counted:,} rewards came after the window.{advice}")


def duplicate_rewards(duplicates: int, counted: int) -> Check:
    ok = duplicates < _MIN_EVENTS or duplicates <= _DUPLICATE_SHARE * (duplicates + counted)
    advice = "" if ok else " A cached decision may be shared by many visitors: call /choose for each one."
    message = f"{duplicates:,} of {duplicates + counted:,} rewards repeated a decision id.{advice}"
    return Check("duplicate_rewards", ok, message)


def rate_limit(limited: int, trials: int) -> Check:
    ok = limited < _MIN_EVENTS or limited <= _LIMITED_SHARE * (limited + trials)
    advice = (
        ""
        if ok
        else " A proxy may be hiding their addresses: have it send X-Forwarded-For, and list it in"
        " WHICHARM_TRUSTED_PROXIES. Otherwise someone is making up visitors."
    )
    message = f"{limited:,} of {limited + trials:,} new visitors were past the public rate limit.{advice}"
    return Check("rate_limit", ok, message)


def no_rewards(rewards: int, trials: int, matured: int) -> Check:
    if rewards:
        return Check("no_rewards", True, "Rewards are arriving.")
    ok = matured < _SILENT_MATURED_TRIALS and trials < _SILENT_TRIALS
    advice = "" if ok else " Check that /reward is called, with the same user id or the decision id."
    return Check("no_rewards", ok, f"No reward yet, after {trials:,} trials.{advice}")


def comparable_rates(by_rate: str, side_by_side: str) -> Check:
    """Takes the leader by each measure."""
    if by_rate == side_by_side:
        return Check("comparable_rates", True, "The judged trials do not contradict the rates.")
    return Check(
        "comparable_rates",
        False,
        f"{by_rate!r} may owe its higher rate to when or to whom it was served. Side by side,"
        f" {side_by_side!r} leads: go by the comparisons. If `eligible` depends on the kind of visitor, name"
        " those kinds as `segments`.",
    )
