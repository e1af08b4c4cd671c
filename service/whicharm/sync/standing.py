"""What every experiment serves one user as things stand, with nothing drawn and nothing counted."""

from typing import Any, NamedTuple

from whicharm.history.mirror import Mirror
from whicharm.live import keys
from whicharm.live.calls import Call
from whicharm.live.choosing import assigned, stopped_reason, uncounted
from whicharm.live.store import Store, Unavailable
from whicharm.model.decisions import Decision, Reason
from whicharm.model.experiment import SHARDS, Experiment
from whicharm.model.ids import ASSIGNMENT, Signer
from whicharm.problems import unavailable


class _Shard(NamedTuple):
    """All that is the same for every user, kept until the shard's revision changes."""

    revision: str
    running: list[Experiment]
    script_keys: list[bytes]
    decisions: dict[str, Decision]


class Standing:
    def __init__(self, store: Store, mirror: Mirror, signer: Signer) -> None:
        self._store = store
        self._mirror = mirror
        self._signer = signer
        self._shards: dict[int, _Shard] = {}

    def decisions(self, user_id: str | None) -> list[Decision]:
        """By name. SQL is asked only when Redis shows that a definition has changed, or cannot say."""
        if not self._mirror.revisions:
            self._mirror.refresh(0)
        found = self._recall(user_id)
        is_current = all(reply and reply[0].decode() == shard.revision for shard, reply in found)
        if not is_current and self._mirror.catch_up():
            found = self._recall(user_id)
        decisions: dict[str, Decision] = {}
        for shard, reply in found:
            decisions |= shard.decisions
            if not reply:
                decisions |= {each.name: self._default(each, "fallback") for each in shard.running}
            for place, assignment in zip(reply[1::2], reply[2::2], strict=True):
                decisions[shard.running[place].name] = self._own(shard.running[place], assignment)
        return [decisions[name] for name in sorted(decisions)]

    def _recall(self, user_id: str | None) -> list[tuple[_Shard, list[Any]]]:
        """A reply is empty where Redis cannot say."""
        shards = [self._shard(number) for number in range(SHARDS)]
        user = b"" if user_id is None else self._signer.user_hash(user_id)
        replies = self._store.run_all(
            [Call("recall", each.script_keys if user else each.script_keys[:1], (user,)) for each in shards]
        )
        return [
            (shard, [] if isinstance(reply, Unavailable) else reply)
            for shard, reply in zip(shards, replies, strict=True)
        ]

    def _shard(self, number: int) -> _Shard:
        revision = self._mirror.revisions.get(number)
        if revision is None:
            raise unavailable("The experiments have not been read from the database yet. Try again shortly.")
        if number not in self._shards or self._shards[number].revision != revision:
            experiments = self._mirror.in_shard(number)
            running = [each for each in experiments if each.definition.state == "running"]
            self._shards[number] = _Shard(
                revision,
                running,
                [keys.of_shard(number).status, *(keys.of_experiment(each.id).users for each in running)],
                {each.name: self._default(each, _without_trial(each)) for each in experiments},
            )
        return self._shards[number]

    def _own(self, experiment: Experiment, assignment: bytes) -> Decision:
        position = ASSIGNMENT.unpack(assignment)[0]
        # While SQL is away, Redis can know of a variant that this copy lacks.
        if position < len(experiment.enabled) and experiment.enabled[position]:
            return assigned(experiment, self._signer, assignment, "sticky")
        return self._default(experiment, "unavailable")

    def _default(self, experiment: Experiment, reason: Reason) -> Decision:
        return uncounted(experiment, self._signer, experiment.default, reason)


def _without_trial(experiment: Experiment) -> Reason:
    return "excluded" if experiment.definition.state == "running" else stopped_reason(experiment)
