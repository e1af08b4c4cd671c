"""Decides which variant each visitor gets."""

from collections.abc import Sequence
from random import Random

from whicharm.live import keys
from whicharm.live.batches import by_experiment
from whicharm.live.catalogue import Catalogue, Changed, Reference
from whicharm.live.counts import as_fields
from whicharm.live.epochs import Epoch
from whicharm.live.store import Argument, Store, Unavailable
from whicharm.model import events
from whicharm.model.clock import Clock
from whicharm.model.decisions import ChooseRequest, Decision, Reason, as_text
from whicharm.model.experiment import Experiment
from whicharm.model.ids import ASSIGNMENT, NOT_A_TRIAL, TRIAL, Signer
from whicharm.problems import Problem, invalid


class Chooser:
    def __init__(
        self, store: Store, catalogue: Catalogue, signer: Signer, clock: Clock, random: Random
    ) -> None:
        self._store = store
        self._catalogue = catalogue
        self._signer = signer
        self._clock = clock
        self._random = random
        self._epochs: dict[str, Epoch] = {}

    def choose(self, requests: Sequence[ChooseRequest | Problem]) -> list[Decision | Problem]:
        items = [each if isinstance(each, Problem) else (each.experiment, each) for each in requests]
        return by_experiment(items, self._choose_in)

    def _choose_in(self, name: Reference, requests: list[ChooseRequest]) -> list[Decision | Problem]:
        try:
            return self._catalogue.with_current(name, lambda experiment: self._decide(experiment, requests))
        except Unavailable:
            return self.fall_back(name, requests)

    def fall_back(self, name: Reference, requests: list[ChooseRequest]) -> list[Decision | Problem]:
        experiment = self._catalogue.without_redis(name)
        fallback = self._uncounted(experiment, experiment.default, "fallback")
        answers: list[Decision | Problem] = []
        for request in requests:
            try:
                answers.append(self._forced(experiment, request) or fallback)
            except Problem as problem:
                answers.append(problem)
        return answers

    def _decide(self, experiment: Experiment, requests: list[ChooseRequest]) -> list[Decision | Problem]:
        answers: list[Decision | Problem | None] = []
        user_ids = []
        for request in requests:
            try:
                user_id = as_text(request.user_id, "user_id")
                answers.append(self._without_drawing(experiment, request))
            except Problem as problem:
                answers.append(problem)
            if answers[-1] is None:
                user_ids.append(user_id)
        drawn = iter(self._draw(experiment, user_ids))
        return [answer or next(drawn) for answer in answers]

    def _forced(self, experiment: Experiment, request: ChooseRequest) -> Decision | None:
        if request.force is None:
            return None
        if request.force not in experiment.positions:
            raise invalid("force", f"must name a variant of this experiment; {request.force!r} is none.")
        return self._uncounted(experiment, experiment.positions[request.force], "forced")

    def _without_drawing(self, experiment: Experiment, request: ChooseRequest) -> Decision | None:
        if forced := self._forced(experiment, request):
            return forced
        if experiment.definition.state != "running":
            reason: Reason = "paused" if experiment.definition.winner is None else "winner"
            return self._uncounted(experiment, experiment.default, reason)
        return None

    def _draw(self, experiment: Experiment, user_ids: list[str | None]) -> list[Decision]:
        if not user_ids:
            self._run(experiment, "", "")  # the stamp still has to be checked
            return []
        now_ms = self._clock()
        epoch = self._epochs.get(experiment.name)
        if epoch and epoch.stamp == experiment.stamp and len(user_ids) <= epoch.decisions:
            assignments, proposal = self._propose(experiment, epoch, user_ids, now_ms)
            status, reply = self._run(
                experiment, epoch.ends_at_trials, epoch.revision_needed(now_ms), *proposal
            )
        else:
            status, reply = self._run(experiment, 0, "")
        if status == b"stale":
            fields = as_fields(reply)
            epoch = self._epochs[experiment.name] = Epoch(
                experiment, fields, len(user_ids), now_ms, self._random
            )
            assignments, proposal = self._propose(experiment, epoch, user_ids, now_ms)
            # Unchecked: under a race the check could fail for ever, and this epoch is new.
            _, reply = self._run(experiment, "", "", *proposal)
        return [
            self._repeat(experiment, earlier)
            if earlier
            else assigned(experiment, self._signer, new, "policy")
            for new, earlier in zip(assignments, reply, strict=True)
        ]

    def _propose(
        self, experiment: Experiment, epoch: Epoch, user_ids: list[str | None], now_ms: int
    ) -> tuple[list[bytes], list[Argument]]:
        assignments = [
            ASSIGNMENT.pack(variant, 0, now_ms, self._random.getrandbits(63), probability)
            for variant, probability in epoch.draw(len(user_ids), self._random)
        ]
        event = events.Trials(experiment.id, epoch.allocation, b"".join(assignments), user_ids)
        arguments: list[Argument] = [self._random.getrandbits(63), events.encode(event)]
        for user_id, assignment in zip(user_ids, assignments, strict=True):
            arguments += (b"" if user_id is None else self._signer.user_hash(user_id), assignment)
        return assignments, arguments

    def _run(self, experiment: Experiment, *arguments: Argument) -> tuple[bytes, list[bytes]]:
        shard, own = keys.of_shard(experiment.shard), keys.of_experiment(experiment.id)
        reply = self._store.run(
            "choose",
            (shard.stamps, shard.events, own.counts, own.users),
            (experiment.name, experiment.stamp, *arguments),
        )
        if reply[0] == b"changed":
            raise Changed
        return reply[0], reply[1]

    def _repeat(self, experiment: Experiment, assignment: bytes) -> Decision:
        if experiment.enabled[ASSIGNMENT.unpack(assignment)[0]]:
            return assigned(experiment, self._signer, assignment, "sticky")
        return self._uncounted(experiment, experiment.control, "unavailable")

    def _uncounted(self, experiment: Experiment, position: int, reason: Reason) -> Decision:
        variant = experiment.definition.variants[position]
        decision_id = self._signer.decision_id(experiment.id, NOT_A_TRIAL)
        return Decision(decision_id, experiment.name, variant.name, variant.payload, None, reason, False)


def assigned(experiment: Experiment, signer: Signer, assignment: bytes, reason: Reason) -> Decision:
    position, *_, probability = ASSIGNMENT.unpack(assignment)
    variant = experiment.definition.variants[position]
    decision_id = signer.decision_id(experiment.id, assignment[: TRIAL.size])
    return Decision(
        decision_id, experiment.name, variant.name, variant.payload, probability, reason, reason == "policy"
    )
