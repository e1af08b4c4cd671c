"""Recommends what to do with an experiment. The API, commands, dashboard and webhooks all use its message."""

import math
from functools import cached_property, partial
from typing import Annotated, Literal

import numpy as np
from msgspec import Struct

from whicharm import policies
from whicharm.inference.contrast import SHARE_TO_FINISH
from whicharm.inference.guardrails import LEAST_TRIALS
from whicharm.inference.stopping import Outlook, StoppingRule, segments_differ
from whicharm.model.clock import in_words
from whicharm.model.definition import DAY_SECONDS
from whicharm.model.validation import means
from whicharm.reports.duels import ring
from whicharm.reports.features import who_would_lose
from whicharm.reports.findings import Findings, listed, quoted
from whicharm.reports.metric_results import MetricResults
from whicharm.reports.shipping import Hold, Shipping
from whicharm.reports.wide_range import range_check

Action = Literal["none", "fix_setup", "keep_running", "ship", "safe_to_ship", "wait"]

_LONGEST_FORECAST_DAYS = 3650


class Recommendation(Struct):
    action: Annotated[Action, means("Only `ship` is a proof. `safe_to_ship` means that little can be lost.")]
    variant: Annotated[str | None, means("The variant to conclude on, for `ship` and `safe_to_ship`.")]
    message: Annotated[str, means("Which variant, by how much at least, what is proven, and what to do.")]
    expected_loss: Annotated[
        float | None, means("What concluding on the leader is expected to lose, as a share of its rate.")
    ] = None
    days_left: Annotated[float | None, means("An estimate of the time to `ship` or `safe_to_ship`.")] = None


class Adviser:
    """Makes an experiment's recommendation. It fits a posterior only where the answer depends on one."""

    def __init__(self, shipping: Shipping, further: list[MetricResults]) -> None:
        self._shipping, self._further = shipping, further
        self._main = shipping.main
        self._guardrails = shipping.guardrails
        self._experiment = shipping.main.experiment
        self._definition = self._experiment.definition
        self._roster = self._experiment.roster
        self._quoted = partial(quoted, self._roster)
        self._default = self._roster.slot_of[self._experiment.default]

    @cached_property
    def _findings(self) -> Findings:
        return Findings(self._main, self._further)

    def recommend(self) -> Recommendation:
        main, experiment = self._main, self._experiment
        if self._definition.state in ("concluded", "archived") or self._roster.enabled.sum() < 2:
            return Recommendation("none", None, self._settled())
        if fault := self._shipping.fault:
            return Recommendation("fix_setup", None, f"Fix the set-up before you trust the results. {fault}")
        if not experiment.is_lasting:
            ahead = f" {self._quoted(main.leader)} is ahead for now." if main.has_leader else ""
            return self._keep_running("with a half-life, the best variant is taken to change", ahead)
        if not self._shipping.progress.trials or not main.has_leader:
            return self._wait(self._no_leader(), None)
        losers = who_would_lose(main, main.leader)
        if losers and losers.certainty == "clearly":
            return self._keep_running(
                f"“{losers.better}” is better where “{losers.feature}” is {losers.values}"
            )
        if experiment.segments and segments_differ(main.test, self._roster.enabled, main.leader):
            return self._keep_running("segments have different winners")
        if experiment.is_duel and (slots := ring(main.test.beats, self._roster.enabled)):
            beats = ", which beats ".join(map(self._quoted, [*slots[1:], slots[0]]))
            return self._keep_running(f"the preferences form a ring ({self._quoted(slots[0])} beats {beats})")
        return self._on_the_leader(losers.feature if losers else None)

    def _on_the_leader(self, doubtful_feature: str | None) -> Recommendation:
        main, findings, leader = self._main, self._findings, self._main.leader
        name, who = self._roster.names[leader], self._quoted(leader)
        is_proven = main.winners.named[leader]
        if not is_proven and findings.apart:
            message = (
                f"{who} has never been on offer together with {findings.apart}, so they cannot be compared."
                " Let some requests be eligible for both."
            )
            return self._wait(message, None)
        outlook = None if main.learner_type.earns_nothing_because else self._outlook()
        loss = _defined(outlook.expected_loss) if outlook else None
        is_safe = bool(outlook and outlook.is_safe)
        hold = self._shipping.hold(leader)
        # A guardrail that only lacks data is not worth mentioning until the main metric has decided.
        if hold and (is_proven or is_safe or hold.cause not in ("unjudged", "unheard")):
            return self._held(hold, loss)
        if doubtful_feature and (is_proven or is_safe):
            message = (
                f"Wait: on average {who} is {findings.standing}."
                f" But the best variant may depend on “{doubtful_feature}”."
            )
            return Recommendation("wait", None, message, loss)
        if not is_proven and not is_safe:
            needed = _defined(outlook.trials_needed()) if outlook else None
            return self._wait(f"{who} is {findings.standing}.{self._obstacle()}", loss, needed)
        verb = "keep" if leader == self._roster.control else "ship"
        notes = findings.caveats + self._guardrail_words(leader) + self._stops()
        if is_proven:
            message = f"{verb.capitalize()} {who}: it is {findings.standing}.{notes}"
            return Recommendation("ship", name, message, loss, 0)
        message = (
            f"It is safe to {verb} {who}: that is expected to lose only {_share(loss or 0)} of the rate."
            f" It is {findings.standing}.{notes}"
        )
        return Recommendation("safe_to_ship", name, message, loss, 0)

    def _held(self, hold: Hold, loss: float | None) -> Recommendation:
        leader, days = self._main.leader, None
        who = self._quoted(leader)
        if hold.cause == "caught":
            message = f"Do not ship {who}: {hold.words}. Disable it, so that the others can be decided on."
            return Recommendation("wait", None, message, loss)
        if hold.cause == "late_rewards":
            message = f"Wait: {who} wins within the window, but {hold.words}. Widen `window_seconds`."
            return Recommendation("wait", None, message, loss)
        message = (
            f"Wait: on `{self._main.metric.name}`, {who} is {self._findings.standing}. But {hold.words}."
        )
        if hold.cause == "unheard":
            zero = next(each.metric.missing_reward for each in self._guardrails if not each.has_rewards)
            message += (
                f" If its event is truly rare, send one reward of {zero:g} to show that the call works."
            )
        elif hold.cause == "unjudged" and (days := self._days_until_judged(leader)) is not None:
            message += f" That is about {in_words(max(days * DAY_SECONDS, 1))} away."
        return Recommendation("wait", None, message, loss, days)

    def _keep_running(self, cause: str, more: str = "") -> Recommendation:
        keep = "Keep it running" if self._definition.traffic else "Raise its `traffic` from 0"
        keep = "Resume it" if self._definition.state == "paused" else keep
        message = f"{keep}: {cause}, so no one variant is the answer.{more}"
        if not self._definition.policy.kind.learns and not self._experiment.is_duel:
            message += " A fixed split earns nothing from that: set `policy` to `tuned_thompson`."
        return Recommendation("keep_running", None, message + self._stops())

    def _outlook(self) -> Outlook:
        main, fields = self._main, self._definition
        settings = fields.policy, fields.goal, fields.tolerated_loss, fields.planned_trials
        rule = StoppingRule(main.metric, self._roster.enabled, *settings)
        return Outlook(rule, main.test, main.estimate.rates, main.estimate.variances, main.leader)

    def _settled(self) -> str:
        served, named = self._quoted(self._default), self._main.winners.named
        if self._definition.state in ("running", "paused"):
            return f"Only {served} is enabled, so there is nothing to compare.{self._stops()}"
        harm = self._shipping.caught(self._default)
        caught = f" {harm.sentence}" if harm else ""
        if named[self._default]:
            findings = self._findings
            return f"Done: everyone gets {served}, which is {findings.standing}.{findings.caveats}{caught}"
        if named.any():
            winner, hold = self._quoted(int(named.argmax())), self._shipping.hold(int(named.argmax()))
            if hold:
                return f"Everyone gets {served}.{caught} {winner} beat it, but {hold.words}."
            return f"Everyone gets {served}, although {winner} is {self._findings.standing}.{caught}"
        return f"Done: everyone gets {served}, which the test did not prove best.{caught}"

    def _no_leader(self) -> str:
        if not self._shipping.progress.trials:
            return "no visitor has arrived yet."
        if not self._main.totals.counts.rewarded.any():
            return "no reward has been counted yet, so no variant leads."
        return "no variant leads yet."

    def _obstacle(self) -> str:
        """Returns a sentence on what keeps a proof away, other than a want of traffic. It may be empty."""
        main, definition, enabled = self._main, self._definition, self._roster.enabled
        if not (check := range_check(main)).ok:
            return f" {check.message}"
        if main.test.judged_trials and (is_new := enabled & (main.test.final_trials == 0)).any():
            return f" No trial of {listed(self._roster, is_new)} is final yet."
        if definition.planned_trials and main.test.judged_trials >= definition.planned_trials:
            return f" The planned look at {definition.planned_trials:,} trials found no winner."
        has_floor = (
            policies.promised_share(definition.policy, definition.min_share) or definition.goal == "decide"
        )
        if definition.policy.kind.learns and not has_floor:
            return (
                f" `{definition.policy.name}` may leave a trailing variant too little traffic to compare."
                " Set `min_share`, or `goal: decide`."
            )
        return ""

    def _wait(self, state: str, loss: float | None, needed_trials: float | None = None) -> Recommendation:
        main, planned = self._main, self._definition.planned_trials
        if self._definition.state == "paused":
            until = "until you resume" + ", or it reaches its end" * bool(self._definition.ends_at)
            paused = f"Paused with no decision: everyone gets {self._quoted(self._default)} {until}."
            return Recommendation(
                "wait", None, f"{paused} {state[0].upper()}{state[1:]}{self._stops()}", loss
            )
        event, times_ms = "A decision", []
        if planned and main.test.judged_trials < planned and self._shipping.progress.trials:
            event, times_ms = f"The planned look at {planned:,} trials", [self._final_at_ms(main, planned)]
        elif needed_trials is not None:
            guarded = [each.results for each in self._guardrails if main.leader != self._roster.control]
            times_ms = [main.traffic.time_of_trial(needed_trials, main.cohorts)]
            times_ms += [self._whole_at_ms(each, needed_trials) for each in (main, *guarded)]
        days = self._days_until(times_ms)
        forecast = "" if days is None else f" {event} is about {in_words(max(days * DAY_SECONDS, 1))} away."
        return Recommendation(
            "wait", None, f"Wait: {state}{forecast}{main.traffic.words}{self._stops()}", loss, days
        )

    def _days_until_judged(self, variant: int) -> float | None:
        """Forecasts the days until every guardrail has judged enough of the variant's trials."""
        times_ms = []
        for each in self._guardrails:
            share, test = each.share_judged[variant], each.results.test
            if 0 < share < 1:
                times_ms.append(self._final_at_ms(each.results, test.judged_trials / share))
            elif share < 1:
                times_ms.append(self._whole_at_ms(each.results, test.trials.sum()))
        return self._days_until(times_ms)

    def _whole_at_ms(self, results: MetricResults, trials: float) -> float:
        """Forecasts when a metric's comparisons will cover the whole window, if it has so many trials."""
        least = LEAST_TRIALS * self._roster.enabled.sum()
        return self._final_at_ms(results, max(SHARE_TO_FINISH * trials, min(least, trials)))

    def _final_at_ms(self, results: MetricResults, trials: float) -> float:
        """Forecasts when so many of a metric's trials will be final."""
        return self._main.traffic.time_of_trial(trials, results.cohorts) + results.metric.maturing_ms

    def _days_until(self, times_ms: list[float]) -> float | None:
        days = max(max(times_ms, default=math.inf) - self._main.now_ms, 0) / 1000 / DAY_SECONDS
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

    def _stops(self) -> str:
        """Returns a sentence for each guardrail that has stopped a variant, which is still disabled."""
        sentences, is_disabled = "", ~self._roster.enabled
        for each in self._guardrails:
            guardrail = f" The guardrail `{each.metric.name}` stopped"
            if (stopped := each.stopped & is_disabled).any():
                sentences += f"{guardrail} {listed(self._roster, stopped)}."
            if (retracted := each.retracted & is_disabled).any():
                sentences += (
                    f"{guardrail} {listed(self._roster, retracted)}, but the whole window has not borne that"
                    " out. You can enable it again."
                )
        return sentences


def _defined(value: np.ndarray) -> float | None:
    return max(float(value), 0) if math.isfinite(value) else None


def _share(loss: float) -> str:
    return "0.01% or less" if loss < 0.0001 else f"{loss:.2%}"
