"""Credits rewards to their trials."""

from collections.abc import Sequence
from random import Random

from msgspec import UNSET

from whicharm.live import keys
from whicharm.live.batches import by_experiment
from whicharm.live.catalogue import Catalogue, Changed, Reference
from whicharm.live.store import Argument, Store, Unavailable
from whicharm.model import events
from whicharm.model.clock import Clock
from whicharm.model.decisions import Outcome, RewardRequest, as_text
from whicharm.model.experiment import Experiment
from whicharm.model.ids import NOT_A_TRIAL, Signer
from whicharm.problems import Problem, invalid, unavailable

# A request, with its trial or else its user's hash.
_Claim = tuple[RewardRequest, bytes]

_NOT_A_TRIAL = Outcome("ignored", "That decision was not a trial, so there is nothing to credit.")
_ARCHIVED = Outcome("ignored", "The experiment is archived.")
_DUPLICATE = Outcome("duplicate", "The decision has its reward already; the first one stands.")
_OUTCOMES = {
    events.COUNTED: Outcome("counted"),
    events.DUPLICATE: _DUPLICATE,
    events.DUPLICATE_BY_USER: _DUPLICATE,
    events.LATE: Outcome("late", "The trial's window has closed, so nothing is learned from this reward."),
    events.NOT_ENROLLED: Outcome("not_enrolled", "This user has no trial in this experiment."),
}


class Rewarder:
    def __init__(
        self, store: Store, catalogue: Catalogue, signer: Signer, clock: Clock, random: Random
    ) -> None:
        self._store = store
        self._catalogue = catalogue
        self._signer = signer
        self._clock = clock
        self._random = random

    def reward(self, requests: Sequence[RewardRequest | Problem]) -> list[Outcome | Problem]:
        items = [each if isinstance(each, Problem) else self._claim(each) for each in requests]
        return by_experiment(items, self._reward_in)

    def _claim(self, request: RewardRequest) -> tuple[Reference, _Claim] | Problem:
        try:
            user_id = as_text(request.user_id, "user_id")
            if request.decision_id is None and request.experiment is not None and user_id is not None:
                return request.experiment, (request, self._signer.user_hash(user_id))
            if request.decision_id is None or request.experiment is not None or user_id is not None:
                return invalid("decision_id", "must be given alone, or else `experiment` and `user_id`.")
            experiment_id, trial = self._signer.read(request.decision_id)
        except Problem as problem:
            return problem
        return experiment_id, (request, trial)

    def _reward_in(self, reference: Reference, claims: list[_Claim]) -> list[Outcome | Problem]:
        try:
            return self._catalogue.with_current(
                reference, lambda experiment: self._credit(experiment, claims)
            )
        except Unavailable as error:
            raise unavailable(f"Redis cannot take the reward: {error}. Sending it again is safe.") from error

    def _credit(self, experiment: Experiment, claims: list[_Claim]) -> list[Outcome | Problem]:
        answers: list[Outcome | Problem | None] = []
        rewards: list[float] = []
        items: list[Argument] = []
        for request, target in claims:
            reward = _amount(experiment, request)
            if isinstance(reward, Problem):
                answers.append(reward)
            elif target == NOT_A_TRIAL:
                answers.append(_NOT_A_TRIAL)
            elif experiment.definition.state == "archived":
                answers.append(_ARCHIVED)
            else:
                answers.append(None)
                rewards.append(reward)
                items += (target, experiment.rescale(reward))
        statuses = iter(self._run(experiment, rewards, items)[:: events.REWARD_NOTE.size])
        return [answer or _OUTCOMES[next(statuses)] for answer in answers]

    def _run(self, experiment: Experiment, rewards: list[float], items: list[Argument]) -> bytes:
        shard, now_ms = keys.of_shard(experiment.shard), self._clock()
        times = (now_ms, experiment.window_ms, experiment.mark_ms)
        event = events.encode(events.Rewards(experiment.id, now_ms, rewards))
        reply: list[bytes] = self._store.run(
            "reward",
            (shard.stamps, shard.events, *keys.of_experiment(experiment.id)),
            (experiment.name, experiment.stamp, *times, self._random.getrandbits(63), event, *items),
        )
        if reply[0] == b"changed":
            raise Changed
        return reply[1]


def _amount(experiment: Experiment, request: RewardRequest) -> float | Problem:
    low, high = experiment.definition.reward_range
    if request.reward is UNSET:
        if (low, high) == (0, 1):
            return 1.0
        return invalid("reward", f"is required, since this experiment's range is {low:g} to {high:g}.")
    if not low <= request.reward <= high:
        return invalid("reward", f"must lie in this experiment's `reward_range`, from {low:g} to {high:g}.")
    return float(request.reward)
