"""Credits rewards to their trials."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, get_args

from msgspec import UNSET

from whicharm.live import visitors
from whicharm.live.assignments import AssignmentLookup
from whicharm.live.batches import by_experiment
from whicharm.live.calls import MAX_ARGUMENTS, Argument, Claim, Steps, Work
from whicharm.live.confirming import Confirmer
from whicharm.live.definition_cache import DefinitionCache, Reference
from whicharm.live.exposing import WHY_NOT_EXPOSED
from whicharm.live.store import Unavailable
from whicharm.model import events
from whicharm.model.clock import Clock, to_ms
from whicharm.model.experiment import Experiment
from whicharm.model.ids import HASH_BYTES, Signer, event_hash
from whicharm.model.metric import Metric
from whicharm.model.requests import (
    MAX_REWARDS,
    ExperimentOutcome,
    Outcome,
    Person,
    RewardRequest,
    Status,
    as_text,
)
from whicharm.model.trial import NOT_A_TRIAL
from whicharm.problems import Problem, describe, invalid, unavailable, unknown_decision

# A decision id proves that its decision came first, so an earlier `occurred_at` is mostly a slow clock.
_CLOCK_ERROR_MS = 300_000
_ARGUMENTS_A_REWARD = 4
_NOBODY = bytes(HASH_BYTES)  # a user hash that has no trial


class _Credit(NamedTuple):
    request: RewardRequest
    target: bytes  # its trial, or else the hashes of its user and device
    person: Person = Person(None)


_Address = tuple[Reference | None, str | None]  # an experiment, or None for all, and a metric's name
_Item = tuple[_Address, _Credit] | Problem
_Answer = Outcome | Problem

_NOT_A_TRIAL = Outcome("ignored", "That decision was not a trial, so there is nothing to credit.")
_ARCHIVED = Outcome("ignored", "The experiment is archived.")
_DUPLICATE = "The decision has this reward already; the first one stands."
_NOT_SHOWN = "must be one of the two variants that this duel showed."
_MESSAGES = {
    events.SOLO: "That decision showed one variant alone, so there is no preference.",
    **WHY_NOT_EXPOSED,
    events.DUPLICATE: _DUPLICATE,
    events.REPEAT: _DUPLICATE,
    events.EARLY: "It occurred before the decision, which cannot have caused it.",
    events.NOT_COVERED: "The metric was added after this trial, and covers only later ones.",
    events.LATE: "The trial's window has closed. Any reward that counted earlier stands.",
    events.NOT_ENROLLED: "This user has no trial in this experiment.",
}
_OUTCOMES: dict[int, _Answer] = {
    **{code: Outcome(status, _MESSAGES.get(code)) for code, status in events.STATUSES.items()},
    events.TOO_MANY: invalid(
        "event_id", f"is one too many: a decision takes at most {MAX_REWARDS:,} rewards."
    ),
    events.NOT_SHOWN: invalid("preferred", _NOT_SHOWN),
    events.WIDENING: unavailable(
        "The window is being widened to reach this decision. Send the reward again."
    ),
}


class Rewarder:
    def __init__(
        self,
        definitions: DefinitionCache,
        assignments: AssignmentLookup,
        confirmer: Confirmer,
        signer: Signer,
        clock: Clock,
    ) -> None:
        self._definitions = definitions
        self._assignments = assignments
        self._confirmer = confirmer
        self._signer = signer
        self._clock = clock

    def reward(self, requests: Sequence[RewardRequest | Problem], is_public: bool) -> Work[list[_Answer]]:
        items = [item if isinstance(item, Problem) else self._addressed(item) for item in requests]
        # The metrics of the rewards that name no experiment.
        metrics = {item[0][1] for item in items if not isinstance(item, Problem) and item[0][0] is None}
        if not metrics:
            return (yield from self._reward_each(items, is_public))

        def has_metric(experiment: Experiment) -> bool:
            return not metrics.isdisjoint(experiment.metrics_by_name)

        answers: list[_Answer] = []
        for some in self._assignments.slices(items, has_metric):
            spread = yield from self._spread(some, has_metric)
            copies = [
                copy for place, item in enumerate(some) for copy in spread.get(place, {"": item}).values()
            ]
            own = iter((yield from self._reward_each(copies, is_public)))
            answers += [
                _combined(dict(zip(spread[place], own, strict=False))) if place in spread else next(own)
                for place in range(len(some))
            ]
            yield ()
        return answers

    def _reward_each(self, items: Sequence[_Item], is_public: bool) -> Work[list[_Answer]]:
        reward_in = partial(self._reward_in, is_public=is_public)
        return by_experiment(self._confirmer, items, reward_in, most=MAX_ARGUMENTS // _ARGUMENTS_A_REWARD)

    def _addressed(self, request: RewardRequest) -> _Item:
        try:
            person = Person.of(request)
            user_id = person.user_id
            if request.decision_id is None and user_id is not None and (request.experiment or request.metric):
                credit = _Credit(request, self._signer.hashes(person) or _NOBODY, person)
                return (request.experiment, request.metric), credit
            if request.decision_id is None or request.experiment is not None or user_id is not None:
                complaint = "must be given alone, or else `user_id` with `experiment` or `metric`."
                return invalid("decision_id", complaint)
            experiment_id, trial = self._signer.read(request.decision_id)
        except Problem as problem:
            return problem
        return (experiment_id, request.metric), _Credit(request, trial)

    def _spread(
        self, items: Sequence[_Item], has_metric: Callable[[Experiment], bool]
    ) -> Work[dict[int, dict[str, _Item]]]:
        """Returns, by place and experiment, a copy of each reward that names none for each of its trials."""
        credits = [
            (place, item[1])
            for place, item in enumerate(items)
            if not isinstance(item, Problem) and item[0][0] is None
        ]
        try:
            found = yield from self._assignments.enrolments(
                [credit.target for _, credit in credits], has_metric
            )
        except Problem as problem:
            return {place: {"": problem} for place, _ in credits}
        spread: dict[int, dict[str, _Item]] = {place: {} for place, _ in credits}
        for index, experiment in found:
            place, credit = credits[index]
            if credit.request.metric in experiment.metrics_by_name:
                spread[place][experiment.name] = (experiment.name, credit.request.metric), credit
        return spread

    def _reward_in(self, address: _Address, credits: list[_Credit], is_public: bool) -> Steps[list[_Answer]]:
        reference, metric_name = address
        assert reference is not None
        credit = partial(self._credit, metric_name, credits, is_public)
        try:
            return (yield from self._definitions.with_current(reference, credit))
        except Unavailable as error:
            raise unavailable(f"Redis cannot take the reward: {error}. Sending it again is safe.") from error

    def _credit(
        self, metric_name: str | None, credits: list[_Credit], is_public: bool, experiment: Experiment
    ) -> Steps[list[_Answer]]:
        if isinstance(metric := _metric(experiment, metric_name, is_public), Problem):
            yield from self._run(experiment, experiment.metric, None, [], [])  # to check the stamp
            return [metric] * len(credits)
        answers: list[_Answer | None] = []
        event = events.Rewards(
            experiment.id, self._clock(), [], [], metric.position, is_duel=experiment.is_duel
        )
        items: list[Argument] = []
        people = []
        for request, target, person in credits:
            try:
                reward = _preference(experiment, request) if experiment.is_duel else _amount(metric, request)
                event_id = _event_id(metric, request)
            except Problem as problem:
                answers.append(problem)
                continue
            if target == NOT_A_TRIAL or experiment.definition.state == "archived":
                answers.append(_NOT_A_TRIAL if target == NOT_A_TRIAL else _ARCHIVED)
                event.ignored += 1
            elif request.decision_id and not visitors.fits(experiment, target):
                answers.append(unknown_decision())
            else:
                answers.append(None)
                event.rewards.append(reward)
                event.event_ids.append(event_id)
                people.append(person)
                items += (target, reward, _occurred_by_ms(request), event_hash(event_id))
        note = yield from self._run(
            experiment, metric, event if items or event.ignored else None, items, people
        )
        statuses = iter(note[:: events.REWARD_NOTE.size])
        return [answer or _OUTCOMES[next(statuses)] for answer in answers]

    def _run(
        self,
        experiment: Experiment,
        metric: Metric,
        event: events.Rewards | None,
        items: list[Argument],
        people: list[Person],
    ) -> Steps[bytes]:
        token, now_ms = self._confirmer.token(experiment.shard), event.rewarded_at_ms if event else 0
        limits = experiment.longest_mark_ms, MAX_REWARDS
        rules = metric.position, metric.since_ms, metric.window_ms, metric.mark_ms, metric.worst, metric.best
        arguments = events.encode(event) if event else "", *limits, *rules, *items
        linking = people if any(person.device_id for person in people) else []
        reply: list[bytes] = yield from visitors.run("reward", experiment, token, now_ms, linking, *arguments)
        if cursor := reply[2]:
            yield Claim(experiment.shard, cursor)
        return reply[1]


def _metric(experiment: Experiment, name: str | None, is_public: bool) -> Metric | Problem:
    if is_public and not experiment.definition.public:
        return unknown_decision()
    if (metric := experiment.metric if name is None else experiment.metrics_by_name.get(name)) is None:
        return invalid("metric", f"must name a metric of this experiment; {name!r} is none.")
    if is_public and not metric.is_public:
        return Problem(403, "forbidden", "A public key may report only metrics with `public` set.", "metric")
    return metric


def _combined(answers: dict[str, _Answer]) -> _Answer:
    """Returns the one reply to a reward that went to these experiments."""
    results = []
    for name, answer in answers.items():
        if isinstance(answer, Outcome):
            if answer.status != "not_enrolled":  # the device's trial is another account's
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


def _preference(experiment: Experiment, request: RewardRequest) -> float:
    """Returns the preferred variant's position, which Redis and the writer turn into a reward."""
    if request.reward is not UNSET:
        raise invalid("reward", "does not apply to a duel. Send `preferred`, or `tie`.")
    if (request.preferred is not None) == request.tie:
        raise invalid("preferred", 'or `"tie": true` is required in a duel, and not both.')
    if request.preferred is None:
        return events.NO_PREFERENCE
    if request.preferred not in experiment.variant_ids:
        raise invalid("preferred", _NOT_SHOWN)
    return experiment.variant_ids[request.preferred]


def _event_id(metric: Metric, request: RewardRequest) -> str:
    if metric.aggregate == "first":
        return ""
    if (event_id := as_text(request.event_id, "event_id")) is None:
        raise invalid("event_id", "is required where rewards add up, so that one sent twice counts once.")
    return event_id


def _occurred_by_ms(request: RewardRequest) -> Argument:
    """Returns the latest time at which the reward can have occurred: whole seconds may be truncated."""
    if (moment := request.occurred_at) is None:
        return b""
    return (
        to_ms(moment) + (0 if moment.microsecond else 999) + (_CLOCK_ERROR_MS if request.decision_id else 0)
    )
