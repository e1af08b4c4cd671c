"""Answers /choose: enrols each visit, draws its variant, and has Redis count the trial."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from random import Random
from typing import cast

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from whicharm.live.calls import Argument, Claim, Steps, Work
from whicharm.live.definition_cache import Reference
from whicharm.live.epochs import Epoch, Sampler
from whicharm.live.gateway import Gateway, listed, send, visitors_event
from whicharm.live.keys import as_fields
from whicharm.live.links import Identity
from whicharm.live.lua import Had, Reply
from whicharm.live.rate_limit import RateLimit
from whicharm.live.unavailable import UnavailableTally
from whicharm.model import events, payloads
from whicharm.model.access import Scope
from whicharm.model.definition import Variant
from whicharm.model.enrolment import Ruling, default
from whicharm.model.events import VisitStatus
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer
from whicharm.model.requests import Choice, Decision, Offer, Person, Reason, Visit, visit
from whicharm.model.trial import WITH_USER, WITHOUT_USER, Assignment, encode_allocation
from whicharm.problems import Problem

_REASONS: dict[int, Reason] = {
    Had.TRIAL: "sticky",
    Had.DEFERRED: "deferred",
    Had.DEFERRED_NOW_EXPOSED: "policy",
}
# Python 3.11 is slow to look up an enum's member.
_NEW_TRIAL = VisitStatus.NEW_TRIAL
_DEFERRED = VisitStatus.DEFERRED
_NO_NAMES = msgspec.Raw(b"[]")
# Arguments of `choose.lua` that propose nothing and skip the check of the epoch.
_NO_PROPOSAL: dict[str, Argument] = {"ends_at_trials": "", "revision": "", "event": "", "statuses": ""}


class _Visitor(Struct, gc=False):
    """The state of one visit while it is being answered."""

    visit: Visit
    identity: Identity
    ruling: Ruling | None  # None if the visit may start a trial
    assignment: Assignment | None = None  # the one that its user had, or else the one drawn for it
    earlier_reason: Reason | None = None  # the reason to give, if its user had an assignment
    is_elsewhere: bool = False  # whether its person belongs to another experiment of the layer


@dataclass
class Chooser:
    gateway: Gateway
    rate_limit: RateLimit
    random: Random
    find_elsewhere: Callable[
        [Experiment, list[Identity], bytes], Steps[list[bool]]
    ]  # `Layers.find_elsewhere`
    unavailable: UnavailableTally = field(default_factory=UnavailableTally)
    _epochs: dict[str, Epoch] = field(default_factory=dict)
    # By the name of an experiment with an audience: the `returning` of its next event.
    _returning: dict[str, int] = field(default_factory=dict)

    def choose(
        self, choices: Sequence[Choice | Problem], scopes: Sequence[Scope]
    ) -> Work[list[Decision | Problem]]:
        items = [
            item if isinstance(item, Problem) else (item.request.experiment, scope, item)
            for item, scope in zip(choices, scopes, strict=True)
        ]
        return self.gateway.by_experiment(items, self._choose_in, self._fall_back_in)

    def fall_back(self, choice: Choice, scope: Scope) -> Decision | Problem:
        """Answers a request without asking Redis."""
        try:
            scope.require(choice.request.experiment)
            return self._fall_back_in(choice.request.experiment, [choice])[0]
        except Problem as problem:
            return problem

    def prune(self) -> None:
        """Forgets the epochs of definitions that have changed."""
        for name, epoch in self._epochs.copy().items():
            latest = self.gateway.definitions.latest(name)
            if latest is None or latest.stamp != epoch.experiment.stamp:
                self._epochs.pop(name, None)
                self._returning.pop(name, None)

    def _fall_back_in(
        self, name: Reference, choices: list[Choice], error: Exception | None = None
    ) -> list[Decision | Problem]:
        experiment = self.gateway.definitions.without_redis(name)
        return [self._fallback(experiment, choice) for choice in choices]

    def _fallback(self, experiment: Experiment, choice: Choice) -> Decision | Problem:
        try:
            checked = visit(experiment, choice)
        except Problem as problem:
            return problem
        signer = self.gateway.signer
        ruling = self.gateway.enrol(
            experiment, checked, self.gateway.links.as_sent(checked.person), lambda: 0.0
        )
        ruling = ruling or default(experiment, checked, "fallback")
        reason: Reason = "forced" if ruling.reason == "forced" else "fallback"
        answer = decision(experiment, signer, ruling.variant, reason)
        if reason == "fallback" and checked.person.user_id is not None:
            keeps_variant = ruling.keeps_trial and not ruling.with_trial
            answer.still_served = experiment.enabled_names_json if keeps_variant else _NO_NAMES
        return answer

    def _choose_in(self, experiment: Experiment, choices: list[Choice]) -> Steps[list[Decision | Problem]]:
        signer = self.gateway.signer
        visits: list[Visit | Problem] = []
        for choice in choices:
            try:
                visits.append(visit(experiment, choice))
            except Problem as problem:
                visits.append(problem)
        people = [each.person for each in visits if isinstance(each, Visit)]
        resolved_at, found = yield from self.gateway.links.resolve(people)
        identities = iter(found)
        visitors: list[_Visitor | Problem] = []
        to_look_up = []
        for checked in visits:
            if isinstance(checked, Problem):
                visitors.append(checked)
                continue
            identity = next(identities)
            ruling = self.gateway.enrol(experiment, checked, identity, self.random.random)
            if identity.stand_in:
                checked = replace(checked, person=Person(identity.stand_in))
            visitor = _Visitor(checked, identity, ruling)
            visitors.append(visitor)
            if visitor.ruling is None or visitor.ruling.keeps_trial:
                to_look_up.append(visitor)
        if to_look_up:
            if experiment.definition.layer and experiment.definition.state == "running":
                yield from self._keep_to_one_experiment(experiment, resolved_at, to_look_up)
            token = self.gateway.confirmer.token(experiment.shard)
            charged = self._limit(experiment, to_look_up)
            claim = None
            try:
                claim = yield from self._count(experiment, token, resolved_at, to_look_up)
            finally:
                for address, visitor in charged:
                    if claim is None or visitor.earlier_reason:
                        self.rate_limit.give_back(address, experiment.id)
            if claim:
                yield Claim(experiment.shard, claim)
        else:  # Redis still checks the stamp
            yield from send(
                "choose", experiment, dict(_NO_PROPOSAL, token="", now_ms=0, resolved_at=resolved_at), ()
            )
        answers = [
            each if isinstance(each, Problem) else _answer(experiment, signer, each) for each in visitors
        ]
        self.unavailable.add(experiment, answers)
        return answers

    def _keep_to_one_experiment(
        self, experiment: Experiment, resolved_at: bytes, visitors: list[_Visitor]
    ) -> Steps[None]:
        """Rules out the visitors who belong to another experiment of the layer."""
        found = yield from self.find_elsewhere(experiment, [each.identity for each in visitors], resolved_at)
        for visitor in compress(visitors, found):
            visitor.is_elsewhere = True
            visitor.ruling = visitor.ruling or default(experiment, visitor.visit, "excluded")

    def _limit(self, experiment: Experiment, visitors: list[_Visitor]) -> list[tuple[bytes, _Visitor]]:
        """Rules out visitors over the rate limit. Returns (address, visitor) for each one that it charged."""
        charged = []
        for visitor in visitors:
            address = visitor.visit.address
            if address is not None and visitor.ruling is None:
                if self.rate_limit.take(address, experiment.id):
                    charged.append((address, visitor))
                else:
                    visitor.ruling = default(experiment, visitor.visit, "limited")
        return charged

    def _count(
        self, experiment: Experiment, token: str, resolved_at: bytes, visitors: list[_Visitor]
    ) -> Steps[bytes]:
        """Has Redis look the visitors up and count the new trials. Returns the claim's cursor, if any."""
        now_ms = self.gateway.clock()
        arguments = dict(_NO_PROPOSAL, token=token, now_ms=now_ms, resolved_at=resolved_at)
        if any(each.visit.defers for each in visitors):
            arguments["visitors_event"] = visitors_event(experiment, [each.visit.person for each in visitors])
        items: list[Argument] = []
        epoch = self._epochs.get(experiment.name)
        if epoch and epoch.experiment.stamp == experiment.stamp and len(visitors) <= epoch.decisions:
            arguments["event"], arguments["statuses"], items = yield from self._propose(epoch, visitors)
            arguments["ends_at_trials"], arguments["revision"] = epoch.limits(now_ms)
        else:
            arguments["ends_at_trials"] = 0  # so that Redis answers with the counts for a new epoch
        status, claim, *rest = yield from send("choose", experiment, arguments, items)
        if status == Reply.STALE:
            epoch = Epoch(experiment, as_fields(rest[0]), len(visitors), self.gateway.clock(), epoch)
            self._epochs[experiment.name] = epoch
            arguments["event"], arguments["statuses"], items = yield from self._propose(epoch, visitors)
            # The epoch is new, so skip its check, which concurrent traffic could fail for ever.
            arguments["ends_at_trials"] = ""
            _, claim, *rest = yield from send("choose", experiment, arguments, items)
        had, earlier = rest
        if earlier:
            assignments = map(Assignment.decode, earlier)
            for visitor, what in zip(visitors, had, strict=True):
                if what in _REASONS:
                    assignment = next(assignments)
                    if not visitor.is_elsewhere or what == Had.TRIAL:
                        visitor.assignment, visitor.earlier_reason = assignment, _REASONS[what]
        if experiment.audience:
            self._count_returning(experiment, visitors)
        return cast(bytes, claim)

    def _count_returning(self, experiment: Experiment, visitors: list[_Visitor]) -> None:
        """Keeps count of the calls of users who have a decision, which make no event of their own.

        An excluded user is counted at each call, so without these the excluded would seem too many.
        """
        new = [each.ruling for each in visitors if each.earlier_reason is None]
        was_logged = any(ruling is None or _status(ruling) != VisitStatus.EXCLUDED for ruling in new)
        unlogged = 0 if was_logged else self._returning.get(experiment.name, 0)
        self._returning[experiment.name] = unlogged + len(visitors) - len(new)

    def _propose(self, epoch: Epoch, visitors: list[_Visitor]) -> Steps[tuple[bytes, bytes, list[Argument]]]:
        """Draws each enrolled visitor's variant. Returns the event, statuses and items for `choose.lua`."""
        random = self.random
        enrolled = [each.visit for each in visitors if each.ruling is None]
        samplers: dict[Offer, Sampler] = {}
        for each in enrolled:
            if each.offer not in samplers:
                if samplers:
                    yield None  # each `eligible` list can take milliseconds
                samplers[each.offer] = epoch.sampler(each.offer, random)
        allocations = {sampler.id: sampler.probabilities for sampler in samplers.values()}
        event = events.Trials(epoch.experiment.id, allocations, [], b"", [])
        event.returning = self._returning.get(epoch.experiment.name, 0)
        now_ms = self.gateway.clock()
        picks = None
        if enrolled and enrolled[0].context:
            picked, own_allocations = epoch.draw_by_context(
                [each.context for each in enrolled], [samplers[each.offer] for each in enrolled], random
            )
            picks = iter(picked)
            event.contexts = [
                (
                    msgspec.json.encode(each.stored_context).decode(),
                    encode_allocation(allocation, epoch.experiment.roster),
                )
                for each, allocation in zip(enrolled, own_allocations, strict=True)
            ]
        elif epoch.experiment.attributes:
            event.contexts = [(msgspec.json.encode(each.stored_context).decode(), b"") for each in enrolled]
        logged: list[bytes] = []
        statuses = bytearray()
        items: list[Argument] = []
        for visitor in visitors:
            visit, hashes = visitor.visit, visitor.identity.hashes
            proposal = b""
            if visitor.ruling:
                statuses.append(_status(visitor.ruling))
                for name in visitor.ruling.lacked or ():
                    event.lacked[name] = event.lacked.get(name, 0) + 1
            else:
                sampler = samplers[visit.offer]
                variant, stratum, probability = next(picks) if picks else sampler.draw(random)
                assignment = Assignment(variant, stratum, now_ms, random.getrandbits(63), probability)
                proposal = assignment.encode()
                if visitor.identity.stand_in:
                    event.beside_placeholder.append(len(logged))
                logged.append(proposal)
                event.allocation_ids.append(sampler.id)
                event.user_ids.append(None if visit.defers else visit.person.user_id)
                if visit.defers:
                    assignment.allocation_id = sampler.id
                    assignment.deferred = WITH_USER if hashes else WITHOUT_USER
                    proposal = assignment.encode()
                statuses.append(_DEFERRED if visit.defers else _NEW_TRIAL)
                visitor.assignment = assignment
            # The visit exposes its user's deferred decision only if its variant is among these (None: any).
            exposable = None
            if hashes:
                exposable = () if visit.defers or visitor.is_elsewhere else visit.offer.eligible
            items += (hashes, proposal, b"" if exposable is None else listed(exposable))
        event.assignments = b"".join(logged)
        return events.encode(event), bytes(statuses), items


def _status(ruling: Ruling) -> VisitStatus:
    if ruling.reason == "limited":
        return VisitStatus.LIMITED
    if ruling.lacked is not None:
        return VisitStatus.OUTSIDE_AUDIENCE
    return VisitStatus.PLACEHOLDER if ruling.has_placeholder_id else VisitStatus.EXCLUDED


def _answer(experiment: Experiment, signer: Signer, visitor: _Visitor) -> Decision:
    assignment = visitor.assignment
    if visitor.ruling and visitor.ruling.with_trial:
        ruling = visitor.ruling.with_trial if visitor.earlier_reason == "sticky" else visitor.ruling
        return decision(experiment, signer, ruling.variant, ruling.reason)
    if assignment is None:
        assert visitor.ruling
        return decision(experiment, signer, visitor.ruling.variant, visitor.ruling.reason)
    if visitor.earlier_reason is None:
        return decision(experiment, signer, assignment, "deferred" if visitor.visit.defers else "policy")
    if visitor.visit.offer.allows(experiment, assignment):
        return decision(experiment, signer, assignment, visitor.earlier_reason)
    return decision(experiment, signer, visitor.visit.offer.or_first(experiment.default), "unavailable")


def decision(
    experiment: Experiment,
    signer: Signer,
    served: Assignment | int,
    reason: Reason,
    retired: Mapping[int, Variant] | None = None,
) -> Decision:
    """Builds the answer to a visit. `served` is the assignment, or just a variant's id if none was drawn.

    `retired` has, by id, any retired variants that the assignment holds.
    """
    variants = {**experiment.variants, **retired} if retired else experiment.variants
    if isinstance(served, Assignment):
        drawn = served
        variant = variants[served.variant]
    else:
        drawn = None
        variant = variants[served]
    decision_id = signer.decision_id(experiment.id, drawn)
    probability = drawn.probability if drawn else None
    answer = Decision(
        decision_id, experiment.name, variant.name, variant.payload, probability, reason, reason == "policy"
    )
    if experiment.is_duel:
        rival = experiment.rival(drawn.variant, drawn.stratum) if drawn else None
        answer.rival = None if rival is None else variants[rival].name
        answer.rival_payload = payloads.NULL if rival is None else variants[rival].payload
    return answer
