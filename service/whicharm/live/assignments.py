"""Looks users up in every experiment, without drawing a variant or counting a trial."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from whicharm.live import keys
from whicharm.live.batches import run_pipelined
from whicharm.live.calls import Argument, Call, Claim, Steps, Work, pages
from whicharm.live.choosing import decision
from whicharm.live.gateway import Gateway
from whicharm.live.keys import as_fields
from whicharm.live.lua import Reply
from whicharm.live.store import Unavailable
from whicharm.model.enrolment import Ruling, enrol, is_personal
from whicharm.model.experiment import SHARDS, Experiment
from whicharm.model.ids import USER_HASH_BYTES
from whicharm.model.requests import Decision, Offer, Person, Reason, Visit
from whicharm.model.trial import Assignment
from whicharm.problems import Problem, unavailable

_Decisions = dict[str, Decision]  # by experiment
_Own = dict[tuple[int, str], Decision]  # by a user's index and the experiment
Asker = tuple[str | None, dict[str, Any] | None]  # a user's id and context
_Found = tuple[int, Experiment, bytes]  # a user's index, an experiment, and what Redis holds for them in it
T = TypeVar("T")

_ENROLMENTS_AT_ONCE = 20_000
_ANYONE = Visit(Person(None), Offer(), forced=None, address=None)


class _Shard(NamedTuple):
    """A shard's experiments and their default decisions, cached until the shard's revision changes."""

    revision: bytes
    served: list[Experiment]
    sticky: list[Experiment]  # those in which it matters whether a user has a trial
    decisions: _Decisions  # for a user who has no trial
    personal: list[Experiment]  # those whose rules must be asked for each user


_UNREAD = _Shard(b"unread", [], [], {}, [])
_Picker = Callable[[_Shard], list[Experiment]]


class AssignmentLookup:
    def __init__(self, gateway: Gateway) -> None:
        self._definitions = gateway.definitions
        self._confirmer = gateway.confirmer
        self._signer = gateway.signer
        self._shards: dict[int, _Shard] = {}

    def decisions(self, askers: Sequence[Asker]) -> Work[Iterator[list[Decision]]]:
        """Returns each user's decisions, in the order of the experiments' names."""
        visits = [Visit(Person(user), Offer(), None, None, sent_context=context) for user, context in askers]
        users = [self._signer.hashes(each.person) for each in visits]
        common: _Decisions = {}
        by_user: list[_Decisions] = [{} for _ in users]
        lookups = [self._look_up(shard, visits, users) for shard in range(SHARDS)]
        for shared, own in (yield from self._run_all(lookups)):
            common |= shared
            for (user, name), answer in own.items():
                by_user[user][name] = answer
        names = sorted(common)
        return ([decisions.get(name) or common[name] for name in names] for decisions in by_user)

    def slices(self, items: Sequence[T], is_wanted: Callable[[Experiment], bool]) -> list[Sequence[T]]:
        """Splits a batch so that a slice's items times the wanted experiments fit `_ENROLMENTS_AT_ONCE`."""
        experiments = sum(map(is_wanted, self._definitions.in_sql())) if len(items) > 1 else 1
        return pages(items, max(1, _ENROLMENTS_AT_ONCE // max(experiments, 1)))

    def enrolments(
        self, people: list[bytes], is_wanted: Callable[[Experiment], bool], with_deferred: bool = False
    ) -> Work[list[tuple[int, Experiment]]]:
        """Returns (index in `people`, experiment) for each wanted experiment in which a person has a trial.

        Each of `people` is a user's hash followed by any device's; a trial under either counts. So does a
        deferred decision, if `with_deferred`. Sorted by index. Raises a Problem if Redis cannot answer.
        """
        ids = [
            (index, hashes[start : start + USER_HASH_BYTES])
            for index, hashes in enumerate(people)
            for start in range(0, len(hashes), USER_HASH_BYTES)
        ]
        lookups = [
            self._enrolments_in(shard, [each for _, each in ids], is_wanted, with_deferred)
            for shard in range(SHARDS)
        ]
        found: dict[tuple[int, str], Experiment] = {}
        for result in (yield from self._run_all(lookups)):
            found |= {(ids[place][0], experiment.name): experiment for place, experiment, _ in result}
        return [(index, found[index, name]) for index, name in sorted(found)]

    def public_experiments(self) -> Work[list[str]]:
        """Returns the names of the experiments that are marked `public`, in order."""
        by_shard = yield from self._run_all([self._public_in(shard) for shard in range(SHARDS)])
        return sorted(name for names in by_shard for name in names)

    def prune(self, revisions: dict[int, str]) -> None:
        """Forgets what is cached for each shard whose revision has changed."""
        for number, shard in self._shards.copy().items():
            if shard.revision.decode() != revisions.get(number):
                self._shards.pop(number, None)

    def _run_all(self, lookups: list[Steps[T]]) -> Work[list[T]]:
        """Runs the lookups side by side and returns their results, or raises the first Problem among them."""
        results = []
        for result in (yield from run_pipelined(self._confirmer, lookups)):
            if isinstance(result, Problem):
                raise result
            results.append(result)
        return results

    def _look_up(
        self, number: int, visits: list[Visit], users: list[bytes]
    ) -> Steps[tuple[_Decisions, _Own]]:
        """Returns shard `number`'s decisions for users at large, and those that are a user's own."""
        try:
            shard, found = yield from self._recall(number, users, lambda shard: shard.sticky)
        except Unavailable:
            shard, found = self._shard(number, b"", []), []
        own = {(user, experiment.name): self._sticky(experiment, held) for user, experiment, held in found}
        for experiment in shard.personal:
            for user, (visit, hashes) in enumerate(zip(visits, users, strict=True)):
                ruling = enrol(experiment, visit, hashes, lambda: 0.0)
                if ruling and (ruling.with_trial or not ruling.keeps_trial):
                    key = user, experiment.name
                    ruling = ruling.with_trial if ruling.with_trial and key in own else ruling
                    own[key] = decision(experiment, self._signer, ruling.variant, ruling.reason)
        return shard.decisions, own

    def _enrolments_in(
        self, number: int, users: list[bytes], is_wanted: Callable[[Experiment], bool], with_deferred: bool
    ) -> Steps[list[_Found]]:
        def wanted(experiments: list[Experiment]) -> list[Experiment]:
            return [each for each in experiments if each.definition.state != "archived" and is_wanted(each)]

        try:
            shard, found = yield from self._recall(number, users, lambda it: wanted(it.served), with_deferred)
            if not shard.revision:
                known = wanted(self._definitions.all_without_redis(number))
                if {each.id for each in known} - {each.id for each in shard.served}:
                    raise Unavailable("an experiment is being loaded from the history")
        except Unavailable as error:
            raise unavailable(f"Redis cannot look the user up: {error}. Sending it again is safe.") from error
        return found

    def _public_in(self, number: int) -> Steps[list[str]]:
        shard = _UNREAD
        with suppress(Unavailable):
            shard, _ = yield from self._recall(number, [], None)
        # The experiments that Redis does not serve get a fallback, so they are listed too.
        known = [] if shard.revision and shard is not _UNREAD else self._definitions.all_without_redis(number)
        latest = {experiment.name: experiment for experiment in (*known, *shard.served)}
        return [name for name, experiment in latest.items() if experiment.definition.public]

    def _recall(
        self, number: int, users: list[bytes], among: _Picker | None, with_deferred: bool = False
    ) -> Steps[tuple[_Shard, list[_Found]]]:
        """Returns shard `number`, refreshed, and the users' trials in the experiments `among(shard)`."""
        token = self._confirmer.token(number) if among else ""
        shard, shard_keys = self._shards.get(number, _UNREAD), keys.of_shard(number)
        revision = shard.revision
        while True:
            experiments = among(shard) if among else []
            own_keys = [keys.of_experiment(experiment.id) for experiment in experiments]
            looked_in = [own.users for own in own_keys] + [own.draws for own in own_keys if with_deferred]
            script_keys = shard_keys.status, shard_keys.stamps, shard_keys.events, *looked_in
            arguments: dict[str, Argument] = {"known_revision": revision, "token": token}
            status, *reply = yield Call("recall", script_keys, arguments, users, number if token else None)
            if status != Reply.STALE:
                break
            new_revision, stamps = reply
            shard = yield from self._read(number, new_revision, as_fields(stamps))
            revision = b""  # any will do now, or a shard that keeps changing would never be read
        claim, found = reply
        if claim:
            yield Claim(number, claim)
        return shard, [(user, experiments[key % len(experiments)], held) for user, key, held in found]

    def _read(self, number: int, revision: bytes, stamps: dict[bytes, bytes]) -> Steps[_Shard]:
        """Builds a `_Shard` from its stamps. An empty `revision` means that the shard is still being loaded.

        The experiments that Redis lacks then get fallbacks, and the result is not cached.
        """
        served = []
        for name, stamp in ((name.decode(), stamp.decode()) for name, stamp in stamps.items() if stamp):
            cached = self._definitions.latest(name)
            with suppress(Problem):  # it has just been deleted
                current = cached if cached and cached.stamp == stamp else None
                served.append(current or (yield from self._definitions.fetch(name)))
        shard = self._shard(number, revision, served)
        if revision:
            self._shards[number] = shard
        return shard

    def _shard(self, number: int, revision: bytes, served: list[Experiment]) -> _Shard:
        known = [] if revision else self._definitions.all_without_redis(number)
        decisions = {experiment.name: self._default(experiment, "fallback") for experiment in known}
        decisions |= {experiment.name: self._default(experiment, "excluded") for experiment in served}
        sticky = [
            each
            for each in served
            if _ruling_for_all(each) is None or (each.audience and each.definition.state == "concluded")
        ]
        latest = {experiment.name: experiment for experiment in (*known, *served)}
        return _Shard(revision, served, sticky, decisions, list(filter(is_personal, latest.values())))

    def _sticky(self, experiment: Experiment, encoded: bytes) -> Decision:
        assignment = Assignment.decode(encoded)
        if _ANYONE.offer.allows(experiment, assignment):
            return decision(experiment, self._signer, assignment, "sticky")
        return self._default(experiment, "unavailable")

    def _default(self, experiment: Experiment, reason: Reason) -> Decision:
        if ruling := _ruling_for_all(experiment):
            return decision(experiment, self._signer, ruling.variant, ruling.reason)
        return decision(experiment, self._signer, experiment.default, reason)


def _ruling_for_all(experiment: Experiment) -> Ruling | None:
    """Returns the ruling that holds even for users who have a trial, as in a pause, if there is one."""
    ruling = enrol(experiment, _ANYONE, b"", lambda: 0.0)
    return ruling if ruling and not ruling.keeps_trial else None
