"""Draws variants for one experiment's visits, and has Redis count them."""

from random import Random
from typing import Any

from whicharm.live import keys
from whicharm.live.calls import Argument, Call, Steps
from whicharm.live.catalogue import Changed
from whicharm.live.counts import as_fields
from whicharm.live.epochs import Epoch
from whicharm.model import events
from whicharm.model.clock import Clock
from whicharm.model.experiment import Experiment
from whicharm.model.ids import ASSIGNMENT, Signer, place_in_line
from whicharm.model.visits import Visit

# What was drawn for a visit (empty if it is outside the traffic), and what its user had before (or empty).
Draw = tuple[bytes, bytes]


class Drawer:
    def __init__(self, signer: Signer, clock: Clock, random: Random) -> None:
        self._signer = signer
        self._clock = clock
        self._random = random
        self._epochs: dict[str, Epoch] = {}

    def draw(self, experiment: Experiment, visits: list[Visit]) -> Steps[list[Draw]]:
        if not visits:
            yield from _run(experiment, "", "")  # the stamp still has to be checked
            return []
        now_ms, epoch = self._clock(), self._epochs.get(experiment.name)
        if epoch and epoch.experiment.stamp == experiment.stamp and len(visits) <= epoch.decisions:
            assignments, proposal = self._propose(epoch, visits, now_ms)
            status, reply = yield from _run(
                experiment, epoch.ends_at_trials, epoch.evidence_needed(now_ms), *proposal
            )
        else:
            status, reply = yield from _run(experiment, 0, "")
        if status == b"stale":
            epoch = self._epochs[experiment.name] = Epoch(experiment, as_fields(reply), len(visits), now_ms)
            assignments, proposal = self._propose(epoch, visits, now_ms)
            # Unchecked: under a race the check could fail for ever, and this epoch is new.
            _, reply = yield from _run(experiment, "", "", *proposal)
        return list(zip(assignments, reply, strict=True))

    def _propose(self, epoch: Epoch, visits: list[Visit], now_ms: int) -> tuple[list[bytes], list[Argument]]:
        experiment, random, traffic = epoch.experiment, self._random, epoch.experiment.definition.traffic
        event = events.Trials(experiment.id, {}, [], b"", [])
        assignments: list[bytes] = []
        pairs: list[Argument] = []
        for user_id, offer, _ in visits:
            user, assignment = b"" if user_id is None else self._signer.user_hash(user_id), b""
            if traffic == 1 or (place_in_line(experiment.id, user) if user else random.random()) < traffic:
                wheel = epoch.wheel(offer, random)
                variant, probability = wheel.draw(random)
                assignment = ASSIGNMENT.pack(
                    variant, offer.segment, now_ms, random.getrandbits(63), probability
                )
                event.allocations[wheel.id] = wheel.probabilities
                event.allocation_ids.append(wheel.id)
                event.user_ids.append(user_id)
            assignments.append(assignment)
            pairs += (user, assignment)
        event.assignments = b"".join(assignments)
        return assignments, [random.getrandbits(63), events.encode(event), *pairs]


def _run(experiment: Experiment, *arguments: Argument) -> Steps[list[Any]]:
    shard, own = keys.of_shard(experiment.shard), keys.of_experiment(experiment.id)
    script_keys = shard.stamps, shard.events, own.counts, own.users
    reply: list[Any] = yield Call("choose", script_keys, (experiment.name, experiment.stamp, *arguments))
    if reply[0] == b"changed":
        raise Changed
    return reply
