"""Looks up what every experiment currently serves a user, without drawing a variant or counting a trial."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from whicharm.live import keys
from whicharm.live.batches import run_pipelined
from whicharm.live.calls import Call, Claim, Steps, Work
from whicharm.live.choosing import assigned, stopped_reason, uncounted
from whicharm.live.confirming import Confirmer
from whicharm.live.definition_cache import DefinitionCache
from whicharm.live.keys import as_fields
from whicharm.live.store import Unavailable
from whicharm.model.experiment import SHARDS, Experiment
from whicharm.model.ids import Signer
from whicharm.model.requests import Decision, Reason
from whicharm.model.trial import ASSIGNMENT
from whicharm.problems import Problem

_Decisions = dict[str, Decision]  # by experiment
_Sticky = list[tuple[int, Decision]]  # each with its user's index


class _Shard(NamedTuple):
    """The part of a shard's answer that all users share, cached until the shard's revision changes."""

    revision: bytes
    running: list[Experiment]
    users_keys: list[bytes]
    decisions: _Decisions


_UNREAD = _Shard(b"unread", [], [], {})


class AssignmentLookup:
    def __init__(self, definitions: DefinitionCache, confirmer: Confirmer, signer: Signer) -> None:
        self._definitions = definitions
        self._confirmer = confirmer
        self._signer = signer
        self._shards: dict[int, _Shard] = {}

    def decisions(self, user_ids: Sequence[str | None]) -> Work[Iterator[list[Decision]]]:
        """Returns each user's decisions, in the order of the experiments' names."""
        users = [b"" if user_id is None else self._signer.user_hash(user_id) for user_id in user_ids]
        common: _Decisions = {}
        by_user: list[_Decisions] = [{} for _ in users]
        lookups = [self._look_up(shard, users) for shard in range(SHARDS)]
        for result in (yield from run_pipelined(self._confirmer, lookups)):
            if isinstance(result, Problem):
                raise result
            common |= result[0]
            for user, decision in result[1]:
                by_user[user][decision.experiment] = decision
        names = sorted(common)
        return ([decisions.get(name) or common[name] for name in names] for decisions in by_user)

    def prune(self, revisions: dict[int, str]) -> None:
        for number, shard in self._shards.copy().items():
            if shard.revision.decode() != revisions.get(number):
                self._shards.pop(number, None)

    def _look_up(self, number: int, users: list[bytes]) -> Steps[tuple[_Decisions, _Sticky]]:
        """Returns what a user without a trial gets, and the decisions of the users who have one."""
        shard, shard_keys = self._shards.get(number, _UNREAD), keys.of_shard(number)
        fixed = shard_keys.status, shard_keys.stamps, shard_keys.events
        try:
            token = self._confirmer.token(number)
            call = Call("recall", (*fixed, *shard.users_keys), (shard.revision, token, *users), number)
            status, *reply = yield call
            if status == b"stale":
                shard = yield from self._read(number, reply[0], as_fields(reply[1]))
                _, *reply = yield Call("recall", (*fixed, *shard.users_keys), ("", token, *users), number)
            if cursor := reply[0]:
                yield Claim(number, cursor)
        except Unavailable:
            return self._fallbacks(number), []
        return shard.decisions, [
            (user, self._sticky(shard.running[place], assignment)) for user, place, assignment in reply[1]
        ]

    def _read(self, number: int, revision: bytes, stamps: dict[bytes, bytes]) -> Steps[_Shard]:
        """Builds a shard's shared decisions. While it has no revision, unserved experiments fall back."""
        served = []
        for name, stamp in ((name.decode(), stamp.decode()) for name, stamp in stamps.items() if stamp):
            cached = self._definitions.latest(name)
            with suppress(Problem):  # it has just been deleted
                current = cached if cached and cached.stamp == stamp else None
                served.append(current or (yield from self._definitions.fetch(name)))
        running = [experiment for experiment in served if experiment.definition.state == "running"]
        decisions = {} if revision else self._fallbacks(number)
        decisions |= {experiment.name: self._default(experiment, "excluded") for experiment in served}
        users_keys = [keys.of_experiment(experiment.id).users for experiment in running]
        shard = _Shard(revision, running, users_keys, decisions)
        if revision:
            self._shards[number] = shard
        return shard

    def _fallbacks(self, number: int) -> _Decisions:
        experiments = self._definitions.all_without_redis(number)
        return {experiment.name: self._default(experiment, "fallback") for experiment in experiments}

    def _sticky(self, experiment: Experiment, assignment: bytes) -> Decision:
        position = ASSIGNMENT.unpack(assignment)[0]
        # A variant can have been added since the stamps were read.
        if position < len(experiment.enabled) and experiment.enabled[position]:
            return assigned(experiment, self._signer, assignment, "sticky")
        return self._default(experiment, "unavailable")

    def _default(self, experiment: Experiment, if_running: Reason) -> Decision:
        reason = if_running if experiment.definition.state == "running" else stopped_reason(experiment)
        return uncounted(experiment, self._signer, experiment.default, reason)
