"""Enrols one experiment's visits, draws their variants, and has Redis count the trials."""

from random import Random
from typing import cast

import msgspec
from msgspec import Struct

from whicharm.live.calls import Argument, Claim, Steps
from whicharm.live.epochs import Epoch, Sampler
from whicharm.live.gateway import Gateway, listed
from whicharm.live.keys import as_fields
from whicharm.live.lua import Had, Reply
from whicharm.live.rate_limit import RateLimit
from whicharm.model import events
from whicharm.model.enrolment import Ruling, default, enrol
from whicharm.model.events import VisitStatus
from whicharm.model.experiment import Experiment
from whicharm.model.requests import Offer, Reason, Visit
from whicharm.model.trial import WITH_USER, WITHOUT_USER, Assignment, encode_allocation

_REASONS: dict[int, Reason] = {
    Had.TRIAL: "sticky",
    Had.DEFERRED: "deferred",
    Had.DEFERRED_NOW_EXPOSED: "policy",
}
# Python 3.11 is slow to look up an enum's member.
_NEW_TRIAL = VisitStatus.NEW_TRIAL
_DEFERRED = VisitStatus.DEFERRED
# Renewing an epoch takes about a millisecond, so more than this many would be a noticeable load.
_MANY_EPOCHS = 100
# Arguments of `choose.lua` that propose nothing and skip the check of the epoch.
_NO_PROPOSAL: dict[str, Argument] = {"ends_at_trials": "", "revision": "", "event": "", "statuses": ""}


class Assigned(Struct, gc=False):
    """A variant that was drawn for a visit, now or earlier."""

    assignment: Assignment
    reason: Reason


class _Visitor(Struct, gc=False):
    """The state of one visit while `Drawer.draw` handles it."""

    visit: Visit
    hashes: bytes
    ruling: Ruling | None  # None if it may start a trial
    proposal: Assignment | None = None
    earlier: Assigned | None = None  # the decision that its user already had
    is_new: bool = False  # whether Redis took the proposal


class Drawer:
    def __init__(self, gateway: Gateway, rate_limit: RateLimit, random: Random) -> None:
        self._gateway = gateway
        self._rate_limit = rate_limit
        self._random = random
        self._epochs: dict[str, Epoch] = {}

    def draw(self, experiment: Experiment, visits: list[Visit]) -> Steps[list[Assigned | Ruling]]:
        """Returns what each visit is served."""
        gateway = self._gateway
        token = ""

        def chance() -> float:
            nonlocal token  # a seeded run expects the token to be drawn before any other number
            token = token or gateway.confirmer.token(experiment.shard)
            return self._random.random()

        visitors = []
        to_look_up = []
        for visit in visits:
            hashes = gateway.signer.hashes(visit.person)
            ruling = enrol(experiment, visit, hashes, chance)
            visitors.append(_Visitor(visit, hashes, ruling))
            if ruling is None or ruling.keeps_trial:
                to_look_up.append(visitors[-1])
        if not to_look_up:  # Redis still checks the stamp
            yield from gateway.send("choose", experiment, dict(_NO_PROPOSAL, token="", now_ms=0), ())
            return [_served(experiment, visitor) for visitor in visitors]

        token = token or gateway.confirmer.token(experiment.shard)
        charged = self._limit(experiment, to_look_up)
        try:
            claim = yield from self._count(experiment, token, to_look_up)
        finally:
            for address, visitor in charged:
                if not visitor.is_new:
                    self._rate_limit.give_back(address, experiment.id)
        if claim:
            yield Claim(experiment.shard, claim)
        return [_served(experiment, visitor) for visitor in visitors]

    def prune(self) -> None:
        """Forgets the epochs of definitions that have changed."""
        for name, epoch in self._epochs.copy().items():
            latest = self._gateway.definitions.latest(name)
            if latest is None or latest.stamp != epoch.experiment.stamp:
                self._epochs.pop(name, None)

    def _limit(self, experiment: Experiment, visitors: list[_Visitor]) -> list[tuple[bytes, _Visitor]]:
        """Applies the rate limit. Returns each visitor who used up a trial, with their address."""
        charged = []
        for visitor in visitors:
            address = visitor.visit.address
            if address is not None and visitor.ruling is None:
                if self._rate_limit.take(address, experiment.id):
                    charged.append((address, visitor))
                else:
                    visitor.ruling = default(experiment, visitor.visit, "limited")
        return charged

    def _count(self, experiment: Experiment, token: str, visitors: list[_Visitor]) -> Steps[bytes]:
        """Has Redis look the visitors up and count the new trials. Returns the claim's cursor, if any."""
        gateway = self._gateway
        now_ms = gateway.clock()
        stores_ids = any(each.visit.defers or each.visit.person.device_id for each in visitors)
        people = [each.visit.person for each in visitors] if stores_ids else ()
        arguments = dict(_NO_PROPOSAL, token=token, now_ms=now_ms)
        items: list[Argument] = []
        epoch = self._epochs.get(experiment.name)
        if epoch and epoch.experiment.stamp == experiment.stamp and len(visitors) <= epoch.decisions:
            arguments["event"], arguments["statuses"], items = yield from self._propose(epoch, visitors)
            is_one_of_many = len(self._epochs) > _MANY_EPOCHS
            arguments["ends_at_trials"], arguments["revision"] = epoch.limits(now_ms, is_one_of_many)
        else:
            arguments["ends_at_trials"] = 0  # so that Redis answers with the counts for a new epoch
        status, claim, *rest = yield from gateway.send("choose", experiment, arguments, items, people)
        if status == Reply.STALE:
            epoch = Epoch(experiment, as_fields(rest[0]), len(visitors), gateway.clock(), epoch)
            self._epochs[experiment.name] = epoch
            arguments["event"], arguments["statuses"], items = yield from self._propose(epoch, visitors)
            # The epoch is new, so skip its check, which concurrent traffic could fail for ever.
            arguments["ends_at_trials"] = ""
            _, claim, *rest = yield from gateway.send("choose", experiment, arguments, items, people)
        had, earlier = rest
        assignments = map(Assignment.decode, earlier)
        for visitor, what in zip(visitors, had, strict=True):
            if what in _REASONS:
                visitor.earlier = Assigned(next(assignments), _REASONS[what])
            else:
                visitor.is_new = True
        return cast(bytes, claim)

    def _propose(self, epoch: Epoch, visitors: list[_Visitor]) -> Steps[tuple[bytes, bytes, list[Argument]]]:
        """Draws each enrolled visitor's variant. Returns the event, statuses and items for `choose.lua`."""
        random = self._random
        enrolled = [each for each in visitors if each.ruling is None]
        samplers: dict[Offer, Sampler] = {}
        for visitor in enrolled:
            if visitor.visit.offer not in samplers:
                if samplers:
                    yield None  # each `eligible` list can take milliseconds
                samplers[visitor.visit.offer] = epoch.sampler(visitor.visit.offer, random)
        allocations = {sampler.id: sampler.probabilities for sampler in samplers.values()}
        event = events.Trials(epoch.experiment.id, allocations, [], b"", [], [])
        now_ms = self._gateway.clock()
        picks = None
        if enrolled and enrolled[0].visit.context:
            visits = [each.visit for each in enrolled]
            picked, own_allocations = epoch.draw_by_context(
                [visit.context for visit in visits], [samplers[visit.offer] for visit in visits], random
            )
            picks = iter(picked)
            event.contexts = [
                (msgspec.json.encode(visit.stored_context).decode(), encode_allocation(allocation))
                for visit, allocation in zip(visits, own_allocations, strict=True)
            ]
        logged: list[bytes] = []
        statuses = bytearray()
        items: list[Argument] = []
        for visitor in visitors:
            visit = visitor.visit
            proposal = b""
            if visitor.ruling:
                statuses.append(_status(visitor.ruling))
            else:
                sampler = samplers[visit.offer]
                variant, stratum, probability = next(picks) if picks else sampler.draw(random)
                assignment = Assignment(variant, stratum, now_ms, random.getrandbits(63), probability)
                proposal = assignment.encode()
                logged.append(proposal)
                event.allocation_ids.append(sampler.id)
                event.user_ids.append(None if visit.defers else visit.person.user_id)
                if visit.defers:
                    assignment.allocation_id = sampler.id
                    assignment.deferred = WITH_USER if visitor.hashes else WITHOUT_USER
                    proposal = assignment.encode()
                statuses.append(_DEFERRED if visit.defers else _NEW_TRIAL)
                visitor.proposal = assignment
            # The variants for which this visit exposes its user's deferred decision. None stands for all.
            exposable = None
            if visitor.hashes:
                exposable = () if visit.defers else visit.offer.eligible
            items += (visitor.hashes, proposal, b"" if exposable is None else listed(exposable))
        event.assignments = b"".join(logged)
        return events.encode(event), bytes(statuses), items


def _status(ruling: Ruling) -> VisitStatus:
    if ruling.reason == "limited":
        return VisitStatus.LIMITED
    return VisitStatus.PLACEHOLDER if ruling.has_placeholder_id else VisitStatus.EXCLUDED


def _served(experiment: Experiment, visitor: _Visitor) -> Assigned | Ruling:
    if visitor.earlier:
        if visitor.visit.offer.allows(experiment, visitor.earlier.assignment):
            return visitor.earlier
        return default(experiment, visitor.visit, "unavailable")
    if visitor.ruling:
        return visitor.ruling
    assert visitor.proposal
    return Assigned(visitor.proposal, "deferred" if visitor.visit.defers else "policy")
