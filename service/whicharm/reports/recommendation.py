"""Recommends what to do with an experiment. The API, commands, dashboard and webhooks all use this."""

import math
from typing import Annotated, Literal

import numpy as np
from msgspec import Struct

from whicharm.inference.guardrails import MOST_SHARE
from whicharm.inference.stopping import Outlook, StoppingRule, segments_differ, time_of_trial
from whicharm.model.clock import in_words, to_datetime
from whicharm.model.definition import DAY_SECONDS
from whicharm.model.validation import means
from whicharm.reports.features import CLEARLY, PROBABLY, describe_features
from whicharm.reports.metric_results import MetricResults
from whicharm.reports.shipping import Hold, Shipping

Action = Literal["none", "fix_setup", "keep_running", "ship", "safe_to_ship", "wait"]

_LONGEST_FORECAST_DAYS = 3650


class Recommendation(Struct):
    action: Annotated[Action, means("Only `ship` is a proof. `safe_to_ship` means that little can be lost.")]
    variant: Annotated[str | None, means("The variant to conclude on, for `ship` and `safe_to_ship`.")]
    message: str
    expected_loss: Annotated[
        float | None, means("What concluding on the leader is expected to lose, as a share of its rate.")
    ] = None
    days_left: Annotated[float | None, means("An estimate of the time to `ship` or `safe_to_ship`.")] = None


class Adviser:
    """Makes an experiment's recommendation. It fits a posterior only where the answer depends on one."""

    def __init__(self, shipping: Shipping) -> None:
        self._shipping = shipping
        self._main = shipping.main
        self._guardrails = shipping.guardrails
        self._experiment = shipping.main.experiment
        self._definition = self._experiment.definition
        self._roster = self._experiment.roster
        self._default = self._roster.slot_of[self._experiment.default]

    def recommend(self) -> Recommendation:
        main, experiment = self._main, self._experiment
        if self._definition.state in ("concluded", "archived") or self._roster.enabled.sum() < 2:
            return Recommendation("none", None, self._settled())
        if fault := self._shipping.fault:
            return Recommendation("fix_setup", None, f"Fix the set-up before you trust the results. {fault}")
        if not experiment.is_lasting:
            return self._keep_running("with a half-life, the best variant is taken to change")
        features = describe_features(main)
        if telling := [each.name for each in features if each.matters_at(CLEARLY)]:
            return self._keep_running(f"the best variant depends on “{telling[0]}”")
        if not main.test.judged_trials or not main.totals.counts.rewarded.any():
            return self._wait(None, None)
        if experiment.segments and segments_differ(main.test, self._roster.enabled, main.leader):
            return self._keep_running("segments have different winners")
        outlook = None if main.learner_type.earns_nothing_because else self._outlook()
        name, loss = self._roster.names[main.leader], _defined(outlook.expected_loss) if outlook else None
        is_proven = self._main.winners.named[main.leader]
        is_safe = bool(outlook and loss is not None and outlook.is_safe)
        hold = self._shipping.hold(main.leader)
        # A guardrail that only lacks data is not worth mentioning until the main metric has decided.
        if hold and (is_proven or is_safe or hold.cause not in ("unjudged", "unheard")):
            return self._held(hold, loss)
        in_doubt = [each.name for each in features if each.matters is None or each.matters_at(PROBABLY)]
        if in_doubt and (is_proven or is_safe):
            message = f"Wait: “{name}” leads on average, but the best variant may depend on “{in_doubt[0]}”."
            return Recommendation("wait", None, message, loss)
        if is_proven:
            message = f"Ship “{name}”: it is the proven winner.{self._guardrail_words(main.leader)}"
            return Recommendation("ship", name, message, loss, 0)
        if is_safe and loss is not None:
            message = (
                f"It is safe to ship “{name}”. It is not proven better, but concluding on it is expected"
                f" to lose only {_share(loss)} of the rate.{self._guardrail_words(main.leader)}"
            )
            return Recommendation("safe_to_ship", name, message, loss, 0)
        return self._wait(loss, _defined(outlook.trials_needed()) if outlook else None)

    def _held(self, hold: Hold, loss: float | None) -> Recommendation:
        leader = self._main.leader
        name, days = self._roster.names[leader], None
        message = f"Wait: “{name}” leads, but {hold.words}."
        if hold.cause == "caught":
            message = f"Do not ship “{name}”: {hold.words}. Disable it, so that the others can be decided on."
        elif hold.cause == "late_rewards":
            message += " Widen `window_seconds`."
        elif hold.cause == "unheard":
            zero = next(each.metric.missing_reward for each in self._guardrails if not each.has_rewards)
            message += (
                f" If its event is truly rare, send one reward of {zero:g} to show that the call works."
            )
        elif hold.cause == "unjudged" and (days := self._days_until_judged(leader)) is not None:
            message += f" That is about {in_words(max(days * DAY_SECONDS, 1))} away."
        return Recommendation("wait", None, message, loss, days)

    def _keep_running(self, cause: str) -> Recommendation:
        keep = "Keep it running" if self._definition.traffic else "Raise its `traffic` from 0"
        keep = "Resume it" if self._definition.state == "paused" else keep
        message = f"{keep}: {cause}, so no one variant is the answer."
        if not self._definition.policy.kind.learns:
            message += " A fixed split earns nothing from that: set `policy` to `tuned_thompson`."
        return Recommendation("keep_running", None, message)

    def _outlook(self) -> Outlook:
        main, fields = self._main, self._definition
        rule = StoppingRule(
            main.metric, self._roster.enabled, fields.policy, fields.goal, fields.tolerated_loss
        )
        return Outlook(rule, main.test, main.matured_posterior(), main.leader)

    def _settled(self) -> str:
        served, named = self._roster.names[self._default], self._main.winners.named
        if self._definition.state in ("running", "paused"):
            stops = (
                f" The guardrail `{each.metric.name}` stopped “{self._roster.names[variant]}”."
                for each in self._guardrails
                for variant in np.flatnonzero(each.stopped & ~self._roster.enabled)
            )
            return f"Only “{served}” is enabled, so there is nothing to compare.{next(stops, '')}"
        harm = self._shipping.caught(self._default)
        caught = f" {harm.sentence}" if harm else ""
        if named[self._default]:
            return f"Done: everyone gets “{served}”, the proven winner.{caught}"
        if named.any():
            winner, hold = self._roster.names[named.argmax()], self._shipping.hold(int(named.argmax()))
            if hold:
                return f"Everyone gets “{served}”.{caught} “{winner}” beat it, but {hold.words}."
            return f"Everyone gets “{served}”, although the test proved “{winner}” better.{caught}"
        return f"Done: everyone gets “{served}”, which the test did not prove best.{caught}"

    def _wait(self, loss: float | None, needed_trials: float | None) -> Recommendation:
        main, planned = self._main, self._definition.planned_trials
        if self._definition.state == "paused":
            served = self._roster.names[self._default]
            until = "until you resume" + ", or it reaches its end" * bool(self._definition.ends_at)
            return Recommendation(
                "wait", None, f"Paused with no decision: everyone gets “{served}” {until}.", loss
            )
        if not self._shipping.progress.trials:
            cause = (
                "no visitor has arrived yet"
                if self._definition.traffic
                else "it enrols nobody while `traffic` is 0"
            )
            return Recommendation("wait", None, f"Wait: {cause}.")
        if not main.progress.matured:
            first = to_datetime(int(main.cohorts.starts_ms[0]) + main.metric.window_ms)
            state = f"Wait: the first results are final on {first:%Y-%m-%d at %H:%M} UTC."
        elif loss is None:
            state = "Wait: it is too early to tell."
        else:
            state = f"Wait: “{self._roster.names[main.leader]}” is ahead, but it is too early to ship it."
        is_planned = planned is not None and main.test.judged_trials < planned
        wanted = planned if is_planned else needed_trials
        waits = [] if wanted is None else [(main, wanted)]
        if wanted is not None and not is_planned and main.leader != self._roster.control:
            waits += [(each.results, MOST_SHARE * wanted) for each in self._guardrails]
        days = self._days_until_matured(waits)
        if days is not None:
            event = f"The planned look at {planned:,} trials" if is_planned else "A decision"
            state += f" {event} is about {in_words(max(days * DAY_SECONDS, 1))} away."
        elif not self._definition.traffic:
            state += " It enrols nobody while `traffic` is 0."
        return Recommendation("wait", None, state, loss, days)

    def _days_until_judged(self, variant: int) -> float | None:
        """Forecasts the days until every guardrail has judged enough of the variant's trials.

        Returns None if they all have already, or if the wait cannot be forecast.
        """
        unjudged = (each for each in self._guardrails if each.share_judged[variant] < 1)
        return self._days_until_matured([(each.results, each.trials_needed(variant)) for each in unjudged])

    def _days_until_matured(self, waits: list[tuple[MetricResults, float]]) -> float | None:
        """Forecasts the days until, for every (metric, count) in `waits`, that many trials have matured."""
        is_enrolling = self._definition.traffic and self._definition.state == "running"
        has_trials = all(trials <= each.totals.counts.trials.sum() for each, trials in waits)
        if not waits or not (is_enrolling or has_trials):
            return None
        now_ms = self._main.now_ms
        ends_ms = (
            time_of_trial(each.cohorts, trials, now_ms) + each.metric.maturing_ms for each, trials in waits
        )
        days = max(max(ends_ms) - now_ms, 0) / 1000 / DAY_SECONDS
        return float(f"{days:.3g}") if days < _LONGEST_FORECAST_DAYS else None

    def _guardrail_words(self, variant: int) -> str:
        if not self._guardrails:
            return ""
        if variant == self._roster.control:
            return " It is the control, so the guardrails have nothing to clear."
        uncleared = ", ".join(
            f"`{each.metric.name}`" for each in self._guardrails if not each.cleared[variant]
        )
        if uncleared:
            return f" The guardrails have not been cleared: harm to {uncleared} is not ruled out."
        return " The guardrails have been cleared."


def _defined(value: np.ndarray) -> float | None:
    return max(float(value), 0) if math.isfinite(value) else None


def _share(loss: float) -> str:
    return "0.01% or less" if loss < 0.0001 else f"{loss:.2%}"
