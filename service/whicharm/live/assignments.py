"""Looks users up in every experiment, without drawing a variant or counting a trial."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from whicharm.live import keys
from whicharm.live.batches import run_pipelined
from whicharm.live.calls import Argument, Call, Claim, Steps, Work, pages
from whicharm.live.choosing import decision
from whicharm.live.gateway import Gateway
from whicharm.live.keys import as_fields
from whicharm.live.links import Identity, Resolved, starting_with
from whicharm.live.lua import Reply
from whicharm.live.store import Unavailable
from whicharm.model.access import Scope
from whicharm.model.enrolment import Ruling, enrol, is_personal
from whicharm.model.experiment import SHARDS, Experiment
from whicharm.model.requests import Decision, Offer, Person, Reason, Visit
from whicharm.model.trial import Assignment
from whicharm.problems import Problem, unavailable

_Decisions = dict[str, Decision]  # by experiment
T = TypeVar("T")

_ENROLMENTS_AT_ONCE = 20_000
_ANYONE = Visit(Person(None), Offer(), forced=None, address=None)


class Found(NamedTuple):
    """A decision that Redis holds under one of a person's ids."""

    person: int  # an index into the people who were looked up
    experiment: Experiment
    assignment: bytes
    is_trial: bool  # or else it is deferred, and may have expired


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
        self._gateway = gateway
        self._definitions = gateway.definitions
        self._confirmer = gateway.confirmer
        self._signer = gateway.signer
        self._links = gateway.links
        self._shards: dict[int, _Shard] = {}

    def decisions(self, visits: Sequence[Visit], scopes: Sequence[Scope]) -> Work[Iterator[list[Decision]]]:
        """Returns the decisions for each visit's person within its scope, by the experiments' names."""
        people = [each.person for each in visits]
        try:
            resolved, by_shard = yield from self._in_every_shard(people, self._look_up)
            identities = resolved.identities
        except Problem:  # the links cannot be read
            by_shard = [(self._shard(number, b"", []), []) for number in range(SHARDS)]
            identities = list(map(self._links.as_sent, people))
        common: _Decisions = {}
        by_user: list[_Decisions] = [{} for _ in people]
        for shard, found in by_shard:
            common |= shard.decisions
            for each in reversed(found):  # so that the id that takes precedence has the last word
                by_user[each.person][each.experiment.name] = self._sticky(each.experiment, each.assignment)
            for experiment in shard.personal:
                for visit, identity, own in zip(visits, identities, by_user, strict=True):
                    ruling = self._gateway.enrol(experiment, visit, identity, lambda: 0.0)
                    if ruling and (ruling.with_trial or not ruling.keeps_trial):
                        ruling = (experiment.name in own and ruling.with_trial) or ruling
                        own[experiment.name] = decision(
                            experiment, self._signer, ruling.variant, ruling.reason
                        )
        every_name = sorted(common)
        names = {scope: list(filter(scope.has, every_name)) for scope in set(scopes)}
        return (
            [decisions.get(name) or common[name] for name in names[scope]]
            for decisions, scope in zip(by_user, scopes, strict=True)
        )

    def slices(self, items: Sequence[T], is_wanted: Callable[[Experiment], bool]) -> list[Sequence[T]]:
        """Splits a batch so that a slice's items times the wanted experiments fit `_ENROLMENTS_AT_ONCE`."""
        experiments = sum(map(is_wanted, self._definitions.in_sql())) if len(items) > 1 else 1
        return pages(items, max(1, _ENROLMENTS_AT_ONCE // max(experiments, 1)))

    def enrolments(
        self, people: Sequence[Person], is_wanted: Callable[[Experiment], bool]
    ) -> Work[tuple[Resolved, list[tuple[int, Experiment]]]]:
        """Resolves people, and lists (index, experiment) for their decisions in the wanted experiments.

        The list is sorted by index. Raises a Problem if Redis cannot answer.
        """
        look_up = partial(self._held_in, is_wanted=is_wanted)
        resolved, by_shard = yield from self._in_every_shard(people, look_up)
        found = {(each.person, each.experiment.name): each.experiment for own in by_shard for each in own}
        return resolved, [(index, found[index, name]) for index, name in sorted(found)]

    def in_layer(self, name: str, people: list[Identity], resolved_at: bytes) -> Work[list[Found] | None]:
        """Returns the people's decisions in a layer's experiments, or None if Redis cannot tell.

        With `resolved_at`, those experiments then refuse a call that was resolved without the same anchor.
        """

        def is_member(experiment: Experiment) -> bool:
            layer = experiment.definition.layer
            return layer is not None and layer.name == name and experiment.definition.state != "archived"

        users = [starting_with(each.anchor, each.hashes) for each in people]
        # Every shard is asked, since SQL's copy may lack a new member. Only those of known ones must answer.
        lookups = [self._held_in(shard, users, is_member, resolved_at) for shard in range(SHARDS)]
        found = []
        for shard, result in enumerate((yield from run_pipelined(self._confirmer, lookups))):
            if not isinstance(result, Problem):
                found += result
            elif any(each.shard == shard and is_member(each) for each in self._definitions.in_sql()):
                return None
        return found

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

    def _in_every_shard(
        self, people: Sequence[Person], look_up: Callable[[int, list[bytes]], Steps[T]]
    ) -> Work[tuple[Resolved, list[T]]]:
        """Resolves the people, and then gives `look_up` each shard's number and their hashes."""
        while True:
            (resolved,) = yield from self._run_all([self._links.resolve_or_refuse(people)])
            users = [each.hashes for each in resolved.identities]
            results = yield from self._run_all([look_up(shard, users) for shard in range(SHARDS)])
            if resolved.at or not self._links.are_in_use:  # or else a shard has just told of links
                return resolved, results

    def _look_up(self, number: int, users: list[bytes]) -> Steps[tuple[_Shard, list[Found]]]:
        """Returns shard `number` and the users' trials in it, or its fallbacks if Redis cannot answer."""
        try:
            return (yield from self._recall(number, users, lambda shard: shard.sticky))
        except Unavailable:
            return self._shard(number, b"", []), []

    def _held_in(
        self,
        number: int,
        users: list[bytes],
        is_wanted: Callable[[Experiment], bool],
        resolved_at: bytes = b"",
    ) -> Steps[list[Found]]:
        def wanted(experiments: list[Experiment]) -> list[Experiment]:
            return [each for each in experiments if each.definition.state != "archived" and is_wanted(each)]

        try:
            shard, found = yield from self._recall(
                number, users, lambda it: wanted(it.served), with_deferred=True, resolved_at=resolved_at
            )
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
        self,
        number: int,
        users: list[bytes],
        among: _Picker | None,
        with_deferred: bool = False,
        resolved_at: bytes = b"",
    ) -> Steps[tuple[_Shard, list[Found]]]:
        """Returns shard `number`, refreshed, and the users' trials in the experiments `among(shard)`.

        With `resolved_at`, it also adds the users to those experiments' `aliases`.
        """
        token = self._confirmer.token(number) if among else ""
        shard, shard_keys = self._shards.get(number, _UNREAD), keys.of_shard(number)
        revision = shard.revision
        while True:
            experiments = among(shard) if among else []
            own_keys = [keys.of_experiment(experiment.id) for experiment in experiments]
            looked_in = [own.users for own in own_keys] + [own.draws for own in own_keys if with_deferred]
            alias_sets = [own.aliases for own in own_keys if resolved_at]
            script_keys = (
                shard_keys.status,
                shard_keys.stamps,
                shard_keys.events,
                shard_keys.has_links,
                *looked_in,
                *alias_sets,
            )
            arguments: dict[str, Argument] = {
                "known_revision": revision,
                "token": token,
                "resolved_at": resolved_at,
                "alias_sets": len(alias_sets),
            }
            status, *reply = yield Call("recall", script_keys, arguments, users, number if token else None)
            if status != Reply.STALE:
                break
            new_revision, stamps = reply
            shard = yield from self._read(number, new_revision, as_fields(stamps))
            revision = b""  # any will do now, or a shard that keeps changing would never be read
        claim, expects_links, found = reply
        self._links.are_in_use |= bool(expects_links)
        if claim:
            yield Claim(number, claim)
        count = len(experiments)
        return shard, [Found(user, experiments[key % count], held, key < count) for user, key, held in found]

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
