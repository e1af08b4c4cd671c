"""Recommends what to do with an experiment. The API, commands, dashboard and webhooks all use its message."""

import math
from functools import cached_property, partial
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Struct

from whicharm import policies
from whicharm.inference.stopping import Outlook, StoppingRule, segments_differ
from whicharm.model.clock import in_words
from whicharm.model.definition import DAY_SECONDS
from whicharm.model.validation import means
from whicharm.reports.breakdowns import BreakdownResults
from whicharm.reports.duels import ring
from whicharm.reports.features import who_would_lose
from whicharm.reports.findings import Findings, listed, quoted, verb_for
from whicharm.reports.forecast import Forecast
from whicharm.reports.guardrail_findings import clearance, stops
from whicharm.reports.metric_results import MetricResults
from whicharm.reports.shipping import ONLY_QUICKER, Hold, Shipping
from whicharm.reports.turnover import is_turning_over
from whicharm.reports.wide_range import range_check

Action = Literal["none", "fix_setup", "keep_running", "ship", "safe_to_ship", "wait"]


class Recommendation(Struct):
    action: Annotated[Action, means("Only `ship` is a proof. `safe_to_ship` means that little can be lost.")]
    variant: Annotated[str | None, means("The variant to conclude on, for `ship` and `safe_to_ship`.")]
    message: Annotated[str, means("Which variant, by how much at least, what is proven, and what to do.")]
    expected_loss: Annotated[
        float | None, means("What concluding on the leader is expected to lose, as a share of its rate.")
    ] = None
    days_left: Annotated[float | None, means("An estimate of the time to `ship` or `safe_to_ship`.")] = None


class Advice(NamedTuple):
    """A recommendation, with its message in two parts."""

    action: Action
    instruction: str  # a few words, with no full stop
    grounds: str  # sentences, of which the first follows a colon
    variant: str | None = None
    expected_loss: float | None = None
    days_left: float | None = None

    @property
    def recommendation(self) -> Recommendation:
        message = f"{self.instruction}: {self.grounds}"
        return Recommendation(self.action, self.variant, message, self.expected_loss, self.days_left)


class Adviser:
    """Makes an experiment's recommendation. It fits a posterior only where the answer depends on one."""

    def __init__(
        self, shipping: Shipping, further: list[MetricResults], breakdowns: BreakdownResults
    ) -> None:
        self._shipping, self._further, self._breakdowns = shipping, further, breakdowns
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

    @cached_property
    def _forecast(self) -> Forecast:
        return Forecast(self._main, self._guardrails)

    def advise(self) -> Advice:
        stopped = "".join(map(stops, self._guardrails))
        if self._definition.state in ("concluded", "archived"):
            advice = self._settled()
        elif self._roster.enabled.sum() < 2:
            return self._alone(stopped)
        else:
            advice = self._among_several()
        return advice._replace(grounds=advice.grounds + stopped)

    def _among_several(self) -> Advice:
        main, experiment = self._main, self._experiment
        if fault := self._shipping.fault:
            return Advice("fix_setup", "Fix the set-up", f"the results cannot be trusted. {fault}")
        if not experiment.is_lasting or is_turning_over(main):
            ahead = f" {self._quoted(main.leader)} is ahead for now." if main.has_leader else ""
            if experiment.is_lasting:
                return self._keep_running("its variants come and go", ahead)
            return self._keep_running("with a half-life the best variant can change", ahead)
        if not self._shipping.progress.trials or not main.has_leader:
            return self._undecided(self._no_leader(), None)
        losers = who_would_lose(main, main.leader)
        if losers and losers.certainty == "clearly":
            better, leader = self._roster.title_of(losers.better), self._quoted(main.leader)
            cause = f"“{better}” is clearly better than {leader} where “{losers.feature}” is {losers.values}"
            return self._keep_running(cause, self._if_personalised())
        if experiment.segments and segments_differ(main.test, self._roster.enabled, main.leader):
            return self._keep_running(self._findings.dissent, self._on_average())
        if experiment.is_duel and (slots := ring(main.test.beats, self._roster.enabled)):
            beats = ", which beats ".join(map(self._quoted, [*slots[1:], slots[0]]))
            return self._keep_running(f"the preferences form a ring ({self._quoted(slots[0])} beats {beats})")
        return self._on_the_leader(losers.feature if losers else None)

    def _on_the_leader(self, doubtful_feature: str | None) -> Advice:
        main, findings, leader = self._main, self._findings, self._main.leader
        who, is_proven = self._quoted(leader), main.winners.named[leader]
        if not is_proven and (apart := findings.apart):
            state = f"{who} and {apart} have never been on offer together, so they cannot be compared."
            return self._wait(f"{state} Make some requests eligible for both.", None)
        outlook = None if main.learner_type.earns_nothing_because else self._outlook()
        loss = _defined(outlook.expected_loss) if outlook else None
        is_decided = is_proven or bool(outlook and outlook.is_safe)
        hold = self._shipping.hold(leader) or (ONLY_QUICKER if main.is_only_quicker(leader) else None)
        # A guardrail that only lacks data is not worth mentioning until the main metric has decided.
        if hold and (is_decided or hold.cause not in ("unjudged", "unheard")):
            return self._held(hold, loss)
        if not is_decided:
            state = f"{findings.subject} is {findings.standing}.{findings.caveats}{self._obstacle()}"
            return self._undecided(state, loss, outlook)
        if doubtful_feature:
            state = f"the best variant may depend on “{doubtful_feature}”.{self._on_average()}"
            return self._wait(state, loss)
        name, verb = self._roster.names[leader], verb_for(self._roster, leader)
        found = f"{findings.standing}.{findings.best_guess}{findings.caveats}"
        found += clearance(self._guardrails, leader) + self._breakdowns.loss_by(leader)
        if self._definition.state == "paused" and leader != self._default:
            found += f" While the test is paused, everyone gets {self._quoted(self._default)}."
        if is_proven:
            return Advice("ship", f"{verb.capitalize()} {who}", f"it is {found}", name, loss, 0)
        grounds = f"no variant is proven best, but testing on is expected to gain {_share(loss or 0)}."
        grounds += f" {who} is {found}{self._wide_range()}"
        return Advice("safe_to_ship", f"It is safe to {verb} {who}", grounds, name, loss, 0)

    def _held(self, hold: Hold, loss: float | None) -> Advice:
        who, findings, days = self._quoted(self._main.leader), self._findings, None
        if hold.cause == "caught":
            grounds = f"{hold.words}. Disable it, so that the others can be decided on."
            return Advice("wait", f"Do not ship {who}", grounds, expected_loss=loss)
        if hold.cause == "late_rewards":
            state = f"{who} is ahead on the rewards counted, but {hold.words}. Lengthen `window_seconds`."
            return self._wait(state, loss)
        state = (
            f"on “{self._main.metric.name}”, {who} is {findings.standing}.{findings.caveats}"
            f" It cannot be shipped yet: {hold.words}."
        )
        if hold.cause == "unheard":
            zero = next(each.metric.missing_reward for each in self._guardrails if not each.has_rewards)
            state += f" If its event is truly rare, send one reward of {zero:g} to show that the call works."
        elif hold.cause == "unjudged":
            days = self._forecast.until_judged()
        return self._wait(state, loss, days)

    def _undecided(self, state: str, loss: float | None, outlook: Outlook | None = None) -> Advice:
        """Advises to wait for more trials, or for their windows, and forecasts for how long."""
        planned = self._definition.planned_trials
        if planned and self._main.test.judged_trials < planned and self._shipping.progress.trials:
            event = f"The planned look at {planned:,} visitors"
            return self._wait(state, loss, self._forecast.until_final(planned), event)
        needed = _defined(outlook.trials_needed()) if outlook else None
        return self._wait(state, loss, None if needed is None else self._forecast.until_decided(needed))

    def _wait(
        self, state: str, loss: float | None, days: float | None = None, event: str = "A decision"
    ) -> Advice:
        if self._definition.state == "paused":
            until = "until then" + ", or its end" * bool(self._definition.ends_at)
            grounds = f"everyone gets {self._quoted(self._default)} {until}. {state[0].upper()}{state[1:]}"
            return Advice("wait", "Resume it to get an answer", grounds, expected_loss=loss)
        away = "" if days is None else f" {event} is about {in_words(max(days * DAY_SECONDS, 1))} away."
        return Advice("wait", "Wait", f"{state}{away}{self._main.traffic.words}", None, loss, days)

    def _keep_running(self, cause: str, more: str = "") -> Advice:
        keep = "Keep it running" if self._definition.traffic else "Raise `traffic` from 0"
        keep = "Resume it" if self._definition.state == "paused" else keep
        grounds = f"{cause}, so no one variant is the answer.{more}"
        if not self._definition.policy.kind.learns and not self._experiment.is_duel:
            grounds += " To serve each visitor what works best, set `policy` to `tuned_thompson`."
        return Advice("keep_running", keep, grounds)

    def _outlook(self) -> Outlook:
        main, fields = self._main, self._definition
        settings = fields.policy, fields.goal, fields.tolerated_loss, fields.planned_trials
        rule = StoppingRule(main.metric, self._roster.enabled, *settings)
        return Outlook(rule, main.test, main.estimate.rates, main.estimate.variances, main.leader)

    def _settled(self) -> Advice:
        served, named = self._quoted(self._default), self._main.winners.named
        harm = self._shipping.caught(self._default)
        gets, caught = f"{self._definition.everyone} gets {served}", f" {harm.sentence}" if harm else ""
        winner, is_doubtful = int(named.argmax()), bool(harm)
        if named[self._default]:
            grounds = f"{gets}. It is {self._findings.standing}.{self._findings.caveats}{caught}"
        elif not named.any():
            grounds = f"{gets}, which the test did not prove best.{caught}"
        elif hold := self._shipping.hold(winner):
            grounds = f"{gets}.{caught} {self._quoted(winner)} did better, but {hold.words}."
        else:
            grounds, is_doubtful = (
                f"{gets}.{caught} But {self._quoted(winner)} is {self._findings.standing}.",
                True,
            )
        return Advice("none", "Look again" if is_doubtful else "Done", grounds)

    def _alone(self, stopped: str) -> Advice:
        served, harm = self._quoted(self._default), self._shipping.caught(self._default)
        alone = f"everyone gets {served}, the only enabled variant."
        gets = alone + stopped
        if harm:
            return Advice("none", "Enable another variant", f"{alone} {harm.sentence}{stopped}")
        if not stopped and (better := self._main.test.beats[:, self._default]).any():
            return Advice(
                "none", "Look again", f"{gets} But it is proven worse than {listed(self._roster, better)}."
            )
        if any(each.retracted[~self._roster.enabled].any() for each in self._guardrails):
            return Advice("none", "Look again", gets)
        return Advice(
            "none",
            f"Keep {served}",
            f"it is the only enabled variant.{stopped} End the test, or add a variant.",
        )

    def _if_personalised(self) -> str:
        definition = self._definition
        if definition.state == "running" and definition.traffic and definition.policy.kind.learns:
            return " Each visitor already gets the one that suits them."
        return self._on_average()

    def _on_average(self) -> str:
        return f" On average, {self._findings.subject} is {self._findings.standing}."

    def _no_leader(self) -> str:
        if not self._shipping.progress.trials:
            return "no visitor has been enrolled yet."
        if not self._main.totals.counts.rewarded.any():
            return f"no reward has been counted for “{self._main.metric.name}” yet, so no variant is ahead."
        return "the rewards do not tell the variants apart yet."

    def _wide_range(self) -> str:
        return "" if (check := range_check(self._main)).ok else f" {check.message}"

    def _obstacle(self) -> str:
        """Returns a sentence on what keeps a proof away, other than a want of traffic. It may be empty."""
        main, definition, enabled = self._main, self._definition, self._roster.enabled
        if wide_range := self._wide_range():
            return wide_range
        if main.test.judged_trials and (is_new := enabled & (main.test.final_trials == 0)).any():
            return f" No visitor of {listed(self._roster, is_new)} has had their full time yet."
        if definition.planned_trials and main.test.judged_trials >= definition.planned_trials:
            return f" The planned look at {definition.planned_trials:,} visitors found no winner."
        has_floor = (
            policies.promised_share(definition.policy, definition.min_share) or definition.goal == "decide"
        )
        if definition.policy.kind.learns and not has_floor:
            return (
                f" `{definition.policy.name}` may leave a trailing variant too little traffic to compare."
                " Set `min_share`, or set `goal` to `decide`."
            )
        return ""


def _defined(value: np.ndarray) -> float | None:
    return max(float(value), 0) if math.isfinite(value) else None


def _share(loss: float) -> str:
    return "0.01% or less" if loss < 0.0001 else f"only {loss:.2%}"
