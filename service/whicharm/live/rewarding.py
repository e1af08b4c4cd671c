"""Credits rewards to their trials."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec import UNSET

from whicharm.live import keys
from whicharm.live.batches import by_experiment
from whicharm.live.calls import Argument, Call, Claim, Steps, Work
from whicharm.live.confirming import Confirmer
from whicharm.live.definition_cache import Changed, DefinitionCache, Reference
from whicharm.live.store import Unavailable
from whicharm.model import events
from whicharm.model.clock import Clock, to_ms
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer, event_hash
from whicharm.model.metric import Metric
from whicharm.model.requests import MAX_REWARDS, Outcome, RewardRequest, as_text
from whicharm.model.trial import NOT_A_TRIAL, TRIAL
from whicharm.problems import Problem, invalid, unavailable, unknown_decision


class _Credit(NamedTuple):
    request: RewardRequest
    target: bytes  # its trial, or else its user's hash


_NOT_A_TRIAL = Outcome("ignored", "That decision was not a trial, so there is nothing to credit.")
_ARCHIVED = Outcome("ignored", "The experiment is archived.")
_DUPLICATE = Outcome("duplicate", "The decision has this reward already; the first one stands.")
_OUTCOMES: dict[int, Outcome | Problem] = {
    events.COUNTED: Outcome("counted"),
    events.DUPLICATE: _DUPLICATE,
    events.REPEAT: _DUPLICATE,
    events.EARLY: Outcome("ignored", "It occurred before the decision, which cannot have caused it."),
    events.LATE: Outcome("late", "The trial's window has closed. Any reward that counted earlier stands."),
    events.NOT_ENROLLED: Outcome("not_enrolled", "This user has no trial in this experiment."),
    events.TOO_MANY: invalid(
        "event_id", f"is one too many: a decision takes at most {MAX_REWARDS:,} rewards."
    ),
    events.WIDENING: unavailable(
        "The window is being widened to reach this decision. Send the reward again."
    ),
}


class Rewarder:
    def __init__(
        self, definitions: DefinitionCache, confirmer: Confirmer, signer: Signer, clock: Clock
    ) -> None:
        self._definitions = definitions
        self._confirmer = confirmer
        self._signer = signer
        self._clock = clock

    def reward(
        self, requests: Sequence[RewardRequest | Problem], is_public: bool
    ) -> Work[list[Outcome | Problem]]:
        items = [item if isinstance(item, Problem) else self._addressed(item) for item in requests]
        return by_experiment(self._confirmer, items, partial(self._reward_in, is_public=is_public))

    def _addressed(self, request: RewardRequest) -> tuple[Reference, _Credit] | Problem:
        try:
            user_id = as_text(request.user_id, "user_id")
            if request.decision_id is None and request.experiment is not None and user_id is not None:
                return request.experiment, _Credit(request, self._signer.user_hash(user_id))
            if request.decision_id is None or request.experiment is not None or user_id is not None:
                return invalid("decision_id", "must be given alone, or else `experiment` and `user_id`.")
            experiment_id, trial = self._signer.read(request.decision_id)
        except Problem as problem:
            return problem
        return experiment_id, _Credit(request, trial)

    def _reward_in(
        self, reference: Reference, credits: list[_Credit], is_public: bool
    ) -> Steps[list[Outcome | Problem]]:
        credit = partial(self._credit, credits, is_public)
        try:
            return (yield from self._definitions.with_current(reference, credit))
        except Unavailable as error:
            raise unavailable(f"Redis cannot take the reward: {error}. Sending it again is safe.") from error

    def _credit(
        self, credits: list[_Credit], is_public: bool, experiment: Experiment
    ) -> Steps[list[Outcome | Problem]]:
        answers: list[Outcome | Problem | None] = []
        event = events.Rewards(experiment.id, self._clock(), [], [])
        items: list[Argument] = []
        for request, target in credits:
            if is_public and not experiment.admits_public_keys:
                answers.append(unknown_decision())
                continue
            try:
                reward, event_id = _amount(experiment.metric, request), _event_id(experiment.metric, request)
            except Problem as problem:
                answers.append(problem)
                continue
            if target == NOT_A_TRIAL:
                answers.append(_NOT_A_TRIAL)
            elif experiment.definition.state == "archived":
                answers.append(_ARCHIVED)
            elif request.decision_id and not _fits(experiment, target):
                answers.append(unknown_decision())
            else:
                answers.append(None)
                event.rewards.append(reward)
                event.event_ids.append(event_id)
                items += (target, reward, _occurred_by_ms(request), event_hash(event_id))
        note = yield from self._run(experiment, event, items)
        statuses = iter(note[:: events.REWARD_NOTE.size])
        return [answer or _OUTCOMES[next(statuses)] for answer in answers]

    def _run(self, experiment: Experiment, event: events.Rewards, items: list[Argument]) -> Steps[bytes]:
        shard, metric = keys.of_shard(experiment.shard), experiment.metric
        script_keys = shard.stamps, shard.events, *keys.of_experiment(experiment.id)
        rules = metric.window_ms, metric.mark_ms, *experiment.definition.reward_range, MAX_REWARDS
        entry = self._confirmer.token(experiment.shard), events.encode(event)
        arguments = experiment.name, experiment.stamp, event.rewarded_at_ms, *rules, *entry, *items
        reply: list[bytes] = yield Call("reward", script_keys, arguments, experiment.shard)
        if reply[0] == b"changed":
            raise Changed
        if cursor := reply[2]:
            yield Claim(experiment.shard, cursor)
        return reply[1]


def _fits(experiment: Experiment, trial: bytes) -> bool:
    """Returns whether the trial's variant and segment exist. After a restore from backup, they may not."""
    variant, segment, _, _ = TRIAL.unpack(trial)
    return bool(segment < experiment.shape[0] and variant < experiment.shape[1])


def _amount(metric: Metric, request: RewardRequest) -> float:
    low, high = metric.low, metric.high
    if request.reward is UNSET:
        if (low, high) == (0, 1):
            return 1.0
        raise invalid("reward", f"is required, since this experiment's range is {low:g} to {high:g}.")
    if not (low <= request.reward <= high or metric.clips):
        raise invalid(
            "reward", f"must lie from {low:g} to {high:g}. Widen `reward_range`, or set `clip_rewards`."
        )
    return float(request.reward)


def _event_id(metric: Metric, request: RewardRequest) -> str:
    if metric.aggregate == "first":
        return ""
    if (event_id := as_text(request.event_id, "event_id")) is None:
        raise invalid("event_id", "is required where rewards add up, so that one sent twice counts once.")
    return event_id


def _occurred_by_ms(request: RewardRequest) -> Argument:
    """Returns the latest time at which the reward can have occurred: whole seconds may be truncated."""
    moment = request.occurred_at
    return b"" if moment is None else to_ms(moment) + (0 if moment.microsecond else 999)
