"""Credits rewards to their trials."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter
from typing import cast, get_args

from msgspec import UNSET, Struct
from msgspec.structs import replace

from whicharm.live import keys
from whicharm.live.assignments import AssignmentLookup
from whicharm.live.calls import MAX_ARGUMENTS, Argument, Steps, Work
from whicharm.live.definition_cache import Reference
from whicharm.live.gateway import Gateway, refuse
from whicharm.live.visitors import WHY_NOT_EXPOSED, VisitorUpdater
from whicharm.model import events
from whicharm.model.access import Scope
from whicharm.model.clock import to_ms
from whicharm.model.events import RewardStatus
from whicharm.model.experiment import Experiment
from whicharm.model.metric import TIE, Metric
from whicharm.model.requests import (
    MAX_REWARDS,
    ExperimentOutcome,
    Outcome,
    Person,
    RewardRequest,
    Status,
    as_text,
)
from whicharm.model.trial import Assignment, is_defined
from whicharm.problems import Problem, describe, invalid, unavailable, unknown_decision

# With its offset, a time in the year 9999 can lie past the last that an export can give.
_LAST_MS = to_ms(datetime.max.replace(tzinfo=UTC))
_ARGUMENTS_A_REWARD = 4
_NOBODY = Person(None)


class _Credit(Struct, frozen=True, gc=False):
    """A reward request and its target: the assignment in its decision id, or else a person to look up."""

    request: RewardRequest
    scope: Scope
    assignment: Assignment | None = None  # None also if its decision drew no variant
    person: Person = _NOBODY
    hashes: bytes | None = None  # all of the person's, if their links have been followed already


_Item = tuple[Reference, Scope, _Credit] | Problem
_Answer = Outcome | Problem

_NOT_A_TRIAL = Outcome("ignored", "That decision was not a trial, so there is nothing to credit.")
_ARCHIVED = Outcome("ignored", "The experiment is archived.")
_DUPLICATE = "The decision has this reward already; the first one stands."
_NOT_SHOWN = "must be one of the two variants that this duel showed."
_TOO_MANY = f"is one too many: a decision takes at most {MAX_REWARDS:,} rewards."
_CHANGING = "The metric is being changed, and this reward cannot be judged until then. Send it again."
_NEEDS_EVENT_ID = Outcome(
    "duplicate",
    "The decision has an event with no id already. To count several, send each with an `event_id`.",
)
_NEEDS_OCCURRED_AT = Outcome(
    "late", "The trial's window has closed. Within `delivery_seconds`, a reward needs `occurred_at` to count."
)
_MESSAGES: dict[int, str] = {
    RewardStatus.SOLO: "That decision showed one variant alone, so there is no preference.",
    **WHY_NOT_EXPOSED,
    RewardStatus.DUPLICATE: _DUPLICATE,
    RewardStatus.REPEAT: _DUPLICATE,
    RewardStatus.EARLY: "It occurred before the decision, which cannot have caused it.",
    RewardStatus.NOT_COVERED: "The metric was added after this trial, and covers only later ones.",
    RewardStatus.LATE: "The trial's window has closed. Any reward that counted earlier stands.",
    RewardStatus.NOT_ENROLLED: "This user has no trial in this experiment.",
    RewardStatus.UNEXPOSED: "This user's decision is deferred. Expose it first, or reward it by its id.",
}
_OUTCOMES: dict[int, _Answer] = {
    **{code: Outcome(status, _MESSAGES.get(code)) for code, status in events.STATUSES.items()},
    RewardStatus.TOO_MANY: invalid("event_id", _TOO_MANY),
    RewardStatus.NOT_SHOWN: invalid("preferred", _NOT_SHOWN),
    RewardStatus.CHANGING: unavailable(_CHANGING),
}


@dataclass
class Rewarder:
    gateway: Gateway
    assignments: AssignmentLookup
    visitors: VisitorUpdater

    def reward(
        self, requests: Sequence[RewardRequest | Problem], scopes: Sequence[Scope], is_public: bool
    ) -> Work[list[_Answer]]:
        items = [
            item if isinstance(item, Problem) else self._addressed(item, scope)
            for item, scope in zip(requests, scopes, strict=True)
        ]
        metrics = {item.request.metric for item in items if isinstance(item, _Credit)}
        if not metrics:
            return (yield from self._reward_each(cast(list[_Item], items), is_public))

        def has_metric(experiment: Experiment) -> bool:
            return not metrics.isdisjoint(experiment.metrics_by_name)

        answers: list[_Answer] = []
        for some in self.assignments.slices(items, has_metric):
            copies = yield from self._spread(some, has_metric)
            flat = [copy for by_name in copies for copy in by_name.values()]
            own = iter((yield from self._reward_each(flat, is_public)))
            answers += [
                _combined(dict(zip(by_name, own, strict=False))) if isinstance(item, _Credit) else next(own)
                for item, by_name in zip(some, copies, strict=True)
            ]
            yield ()
        return answers

    def _addressed(self, request: RewardRequest, scope: Scope) -> _Item | _Credit:
        """Returns (experiment's name or id, scope, credit), or a bare credit if no experiment is named."""
        try:
            has_ids = request.user_id is not None or request.anonymous_id is not None
            if request.decision_id is not None and request.experiment is None and not has_ids:
                experiment_id, assignment = self.gateway.signer.read(request.decision_id)
                return experiment_id, scope, _Credit(request, scope, assignment)
            person = Person.of(request)
        except Problem as problem:
            return problem
        if request.decision_id is None and has_ids and (request.experiment or request.metric):
            credit = _Credit(request, scope, None, person)
            return (request.experiment, scope, credit) if request.experiment else credit
        return invalid("decision_id", "must be given alone, or else `user_id` with `experiment` or `metric`.")

    def _spread(
        self, items: Sequence[_Item | _Credit], has_metric: Callable[[Experiment], bool]
    ) -> Work[list[dict[str, _Item]]]:
        """Copies each bare credit to each experiment in its scope with its metric and its person's decision.

        Returns each item's copies by experiment name. The key "" holds any other item, or a Problem.
        """
        copies: list[dict[str, _Item]] = [{} if isinstance(item, _Credit) else {"": item} for item in items]
        credits = [(item, own) for item, own in zip(items, copies, strict=True) if isinstance(item, _Credit)]
        try:
            resolved, found = yield from self.assignments.enrolments(
                [each.person for each, _ in credits], has_metric
            )
        except Problem as problem:
            return [own or {"": problem} for own in copies]
        if resolved.at:
            pairs = zip(credits, resolved.identities, strict=True)
            credits = [(replace(credit, hashes=each.hashes), own) for (credit, own), each in pairs]
        for index, experiment in found:
            credit, own = credits[index]
            if credit.request.metric in experiment.metrics_by_name and credit.scope.has(experiment.name):
                own[experiment.name] = experiment.name, credit.scope, credit
        return copies

    def _reward_each(self, items: Sequence[_Item], is_public: bool) -> Work[list[_Answer]]:
        return self.gateway.by_experiment(
            items,
            partial(self._reward_in, is_public),
            refuse("reward"),
            most=MAX_ARGUMENTS // _ARGUMENTS_A_REWARD,
            split_by=attrgetter("request.metric"),
        )

    def _reward_in(
        self, is_public: bool, experiment: Experiment, credits: list[_Credit]
    ) -> Steps[list[_Answer]]:
        """Credits rewards that are all for one metric."""
        metric = _metric(experiment, credits[0].request.metric, is_public)
        if isinstance(metric, Problem):
            yield from self.gateway.run(
                "expose", experiment, {}, ()
            )  # with no items, it only checks the stamp
            return [metric] * len(credits)
        event = events.Rewards(experiment.id, self.gateway.clock(), [], [], metric.position, 0, {}, {})
        answers: list[_Answer | None] = []  # None where Redis decides
        valid: list[tuple[int, _Credit, float | None, int | None, str]] = []
        for credit in credits:
            request = credit.request
            try:
                if experiment.is_duel:
                    amount, preferred = _preference(experiment, request)
                else:
                    amount, preferred = _amount(metric, request), None
                event_id = _event_id(metric, request)
            except Problem as problem:
                answers.append(problem)
                continue
            valid.append((len(answers), credit, amount, preferred, event_id))
            answers.append(None)
        resolved_at, targets = yield from self._targets(experiment, [each[1] for each in valid])
        items: list[Argument] = []
        for (place, credit, amount, preferred, event_id), target in zip(valid, targets, strict=True):
            request = credit.request
            answer = (
                _without_redis(experiment, credit)
                if target is not None
                else _OUTCOMES[RewardStatus.WITHDRAWN]
            )
            if answer or target is None:
                answers[place] = answer
                event.ignored += isinstance(answer, Outcome)
                continue
            if preferred is not None:
                event.preferred[len(event.rewards)] = preferred
            occurred_at_ms: Argument = b""
            if request.occurred_at is not None:
                occurred_at_ms = min(to_ms(request.occurred_at), _LAST_MS)
                event.occurred_at_ms[len(event.rewards)] = occurred_at_ms
            event.rewards.append(amount)
            event.event_ids.append(event_id)
            sent_amount = b"" if amount is None else amount
            items += (target, sent_amount, occurred_at_ms, keys.event_mark(metric, event_id))
        arguments: dict[str, Argument] = {
            "now_ms": event.rewarded_at_ms,
            "resolved_at": resolved_at,
            "event": events.encode(event) if items or event.ignored else b"",
            "preferences": bytes(event.preferred.values()),
            "longest_mark_ms": experiment.longest_mark_ms,
            "metric": metric.position,
            "since_ms": metric.since_ms,
            "window_ms": metric.window_ms,
            "delivery_ms": metric.delivery_ms,
            "mark_ms": metric.mark_ms,
            "low": metric.low,
            "high": metric.high,
            "missing_reward": metric.missing_reward,
            "sign": metric.sign,
            "adds_up": int(metric.adds_up),
            "is_mean": int(metric.is_mean),
        }
        reply = yield from self.gateway.run("reward", experiment, arguments, items)
        statuses = iter(events.reward_statuses(reply[0]))
        if metric.is_mean or metric.delivery_ms:
            pairs = zip(answers, credits, strict=True)
            return [answer or _with_advice(next(statuses), metric, each.request) for answer, each in pairs]
        return [answer or _OUTCOMES[next(statuses)] for answer in answers]

    def _targets(
        self, experiment: Experiment, credits: list[_Credit]
    ) -> Steps[tuple[bytes, list[bytes | None]]]:
        """Returns `resolved_at` and the targets for `reward.lua`. `VisitorUpdater.targets` explains None."""
        people = [each.person for each in credits if not each.assignment and each.hashes is None]
        resolved_at, identities = yield from self.gateway.links.resolve(people)
        decisions = [each.assignment for each in credits if each.assignment]
        by_id = iter((yield from self.visitors.targets(experiment, decisions, is_linking=bool(resolved_at))))
        by_user = (each.hashes for each in identities)
        return resolved_at, [
            next(by_id) if each.assignment else next(by_user) if each.hashes is None else each.hashes
            for each in credits
        ]


def _with_advice(status: int, metric: Metric, request: RewardRequest) -> _Answer:
    """Returns the answer for a RewardStatus, naming any field whose absence kept the reward from counting."""
    if status == RewardStatus.REPEAT and metric.is_mean and request.event_id is None:
        return _NEEDS_EVENT_ID
    if status == RewardStatus.LATE and metric.delivery_ms and request.occurred_at is None:
        return _NEEDS_OCCURRED_AT
    return _OUTCOMES[status]


def _without_redis(experiment: Experiment, credit: _Credit) -> _Answer | None:
    """Returns the answer to a reward that has no trial to go to, and None if Redis must decide."""
    assignment = credit.assignment
    if credit.request.decision_id and assignment is None:
        return _NOT_A_TRIAL
    if experiment.definition.state == "archived":
        return _ARCHIVED
    if assignment and not is_defined(experiment, assignment.stratum, assignment.variant):
        return unknown_decision()
    return None


def _metric(experiment: Experiment, name: str | None, is_public: bool) -> Metric | Problem:
    if is_public and not experiment.definition.public:
        return unknown_decision()
    if (metric := experiment.metric if name is None else experiment.metrics_by_name.get(name)) is None:
        return invalid("metric", f"must name a metric of this experiment; {name!r} is none.")
    if is_public and not metric.is_public:
        return Problem(403, "forbidden", "A public key may report only metrics with `public` set.", "metric")
    return metric


def _combined(answers: dict[str, _Answer]) -> _Answer:
    """Merges one reward's answers, keyed by experiment name, into a single answer. Any 5xx Problem wins."""
    results = []
    for name, answer in answers.items():
        if isinstance(answer, Outcome):
            if answer.status != "not_enrolled":  # their decision there is deferred
                results.append(ExperimentOutcome(name, answer.status, answer.message))
        elif answer.status >= 500:
            return answer
        else:
            results.append(ExperimentOutcome(name, "ignored", answer.detail, describe(answer)))
    if not results:
        return Outcome("not_enrolled", "This user has no trial in an experiment with this metric.", [])
    first = min(results, key=lambda result: get_args(Status).index(result.status))
    return Outcome(first.status, first.message, results)


def _amount(metric: Metric, request: RewardRequest) -> float:
    low, high = metric.low, metric.high
    if request.preferred is not None or request.tie:
        raise invalid("tie" if request.tie else "preferred", "is for duels. Send `reward` instead.")
    if request.reward is UNSET:
        if (low, high) == (0, 1):
            return 1.0
        raise invalid("reward", f"is required, since this metric's range is {low:g} to {high:g}.")
    if not (low <= request.reward <= high or metric.clips):
        raise invalid(
            "reward", f"must lie from {low:g} to {high:g}. Widen `reward_range`, or set `clip_rewards`."
        )
    return float(request.reward)


def _preference(experiment: Experiment, request: RewardRequest) -> tuple[float | None, int | None]:
    """Reads a duel's answer as (amount, preferred variant's id): `(TIE, None)` or `(None, id)`."""
    if request.reward is not UNSET:
        raise invalid("reward", "does not apply to a duel. Send `preferred`, or `tie`.")
    if (request.preferred is not None) == request.tie:
        raise invalid("preferred", 'or `"tie": true` is required in a duel, and not both.')
    if request.preferred is None:
        return TIE, None
    if (preferred := experiment.id_of(request.preferred)) is None:
        raise invalid("preferred", _NOT_SHOWN)
    return None, preferred


def _event_id(metric: Metric, request: RewardRequest) -> str:
    if not metric.adds_up or (metric.is_mean and request.event_id is None):
        return ""
    if (event_id := as_text(request.event_id, "event_id")) is None:
        raise invalid("event_id", "is required where rewards add up, so that one sent twice counts once.")
    return event_id
