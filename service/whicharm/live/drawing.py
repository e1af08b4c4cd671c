"""Draws variants for one experiment's visits, and has Redis count them."""

from random import Random
from typing import Any

from whicharm.live import keys
from whicharm.live.calls import Argument, Call, Claim, Steps
from whicharm.live.confirming import Confirmer
from whicharm.live.definition_cache import Changed, DefinitionCache
from whicharm.live.epochs import Epoch, Sampler
from whicharm.live.keys import as_fields
from whicharm.live.rate_limit import RateLimit
from whicharm.model import events
from whicharm.model.clock import Clock
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer, enrolment_hash
from whicharm.model.requests import Offer, Visit
from whicharm.model.trial import ASSIGNMENT

# In place of an assignment, for a visit that gets no new trial.
EXCLUDED, LIMITED, PLACEHOLDER = b"", bytes([events.LIMITED]), bytes([events.PLACEHOLDER])
# What was drawn for a visit, and what its user had before (or empty).
Draw = tuple[bytes, bytes]


class Drawer:
    def __init__(
        self, signer: Signer, confirmer: Confirmer, rate_limit: RateLimit, clock: Clock, random: Random
    ) -> None:
        self._signer = signer
        self._confirmer = confirmer
        self._rate_limit = rate_limit
        self._clock = clock
        self._random = random
        self._epochs: dict[str, Epoch] = {}

    def draw(self, experiment: Experiment, visits: list[Visit]) -> Steps[list[Draw]]:
        if not visits:
            yield from _run(experiment, "", "")  # the stamp still has to be checked
            return []
        token, epoch = self._confirmer.token(experiment.shard), self._epochs.get(experiment.name)
        users = [self._signer.person(visit.user_id) for visit in visits]
        barred = [self._barred(experiment, *pair) for pair in zip(visits, users, strict=True)]
        draws: list[Draw] = []
        try:
            if epoch and epoch.experiment.stamp == experiment.stamp and len(visits) <= epoch.decisions:
                assignments, proposal = yield from self._propose(epoch, visits, users, barred)
                checks = epoch.ends_at_trials, epoch.evidence_needed(self._clock())
                status, *reply = yield from _run(experiment, *checks, token, *proposal)
            else:
                status, *reply = yield from _run(experiment, 0, "")
            if status == b"stale":
                epoch = Epoch(experiment, as_fields(reply[0]), len(visits), self._clock(), epoch)
                self._epochs[experiment.name] = epoch
                assignments, proposal = yield from self._propose(epoch, visits, users, barred)
                # The epoch is new, so skip its check, which concurrent traffic could fail for ever.
                _, *reply = yield from _run(experiment, "", "", token, *proposal)
            draws = list(zip(assignments, reply[0], strict=True))
        finally:
            # Only a new trial counts towards the rate limit.
            for place, visit in enumerate(visits):
                if visit.address is not None and barred[place] is None and (not draws or draws[place][1]):
                    self._rate_limit.give_back(visit.address, experiment.id)
        if cursor := reply[1]:
            yield Claim(experiment.shard, cursor)
        return draws

    def prune(self, definitions: DefinitionCache) -> None:
        for name, epoch in self._epochs.copy().items():
            if (latest := definitions.latest(name)) is None or latest.stamp != epoch.experiment.stamp:
                self._epochs.pop(name, None)

    def _barred(self, experiment: Experiment, visit: Visit, user: bytes) -> bytes | None:
        """Returns why the visit may not start a trial, if it may not."""
        if visit.user_id is not None and not user:
            return PLACEHOLDER
        traffic = experiment.definition.traffic
        if (
            traffic < 1
            and (enrolment_hash(experiment.id, user) if user else self._random.random()) >= traffic
        ):
            return EXCLUDED
        if visit.address is not None and not self._rate_limit.take(visit.address, experiment.id):
            return LIMITED
        return None

    def _propose(
        self, epoch: Epoch, visits: list[Visit], users: list[bytes], barred: list[bytes | None]
    ) -> Steps[tuple[list[bytes], list[Argument]]]:
        """Returns each visit's assignment, and the script's arguments that propose them."""
        random = self._random
        samplers: dict[Offer, Sampler] = {}
        for visit, reason in zip(visits, barred, strict=True):
            if reason is None and visit.offer not in samplers:
                if samplers:
                    yield None  # each `eligible` list can take milliseconds
                samplers[visit.offer] = epoch.sampler(visit.offer, random)
        allocations = {sampler.id: sampler.probabilities for sampler in samplers.values()}
        event, now_ms = events.Trials(epoch.experiment.id, allocations, [], b"", []), self._clock()
        assignments: list[bytes] = []
        drawn: list[bytes] = []
        pairs: list[Argument] = []
        for visit, user, assignment in zip(visits, users, barred, strict=True):
            if assignment is None:
                sampler = samplers[visit.offer]
                variant, probability = sampler.draw(random)
                assignment = ASSIGNMENT.pack(
                    variant, visit.offer.segment, now_ms, random.getrandbits(63), probability
                )
                drawn.append(assignment)
                event.allocation_ids.append(sampler.id)
                event.user_ids.append(visit.user_id)
            assignments.append(assignment)
            pairs += (user, assignment)
        event.assignments = b"".join(drawn)
        return assignments, [events.encode(event), *pairs]


def _run(experiment: Experiment, *arguments: Argument) -> Steps[list[Any]]:
    shard, experiment_keys = keys.of_shard(experiment.shard), keys.of_experiment(experiment.id)
    script_keys = shard.stamps, shard.events, experiment_keys.counts, experiment_keys.users
    arguments = experiment.name, experiment.stamp, *arguments
    reply: list[Any] = yield Call("choose", script_keys, arguments, experiment.shard)
    if reply[0] == b"changed":
        raise Changed
    return reply
