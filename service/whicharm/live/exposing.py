"""Makes deferred decisions trials, once they have been seen."""

from collections.abc import Sequence
from functools import partial

from whicharm.live import visitors
from whicharm.live.batches import by_experiment
from whicharm.live.calls import Claim, Steps, Work
from whicharm.live.confirming import Confirmer
from whicharm.live.definition_cache import DefinitionCache
from whicharm.live.store import Unavailable
from whicharm.model import events
from whicharm.model.clock import Clock
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer
from whicharm.model.requests import ExposeRequest, Outcome
from whicharm.model.trial import DRAW, NOT_A_TRIAL
from whicharm.problems import Problem, unavailable, unknown_decision

WHY_NOT_EXPOSED = {
    events.EXPIRED: "The deferred decision's window closed before it was exposed.",
    events.NOT_SERVED: "The experiment is not running with this deferred decision's variant enabled.",
    events.WITHDRAWN: "The deferred decision's user has another by now, or has been erased.",
}
_OUTCOMES = {
    events.COUNTED: Outcome("counted"),
    events.DUPLICATE: Outcome("duplicate", "The decision is a trial already."),
    **{code: Outcome(events.STATUSES[code], message) for code, message in WHY_NOT_EXPOSED.items()},
}
_NOT_DRAWN = Outcome("ignored", "No variant was drawn for that decision, so it cannot become a trial.")


class Exposer:
    def __init__(
        self, definitions: DefinitionCache, confirmer: Confirmer, signer: Signer, clock: Clock
    ) -> None:
        self._definitions = definitions
        self._confirmer = confirmer
        self._signer = signer
        self._clock = clock

    def expose(
        self, requests: Sequence[ExposeRequest | Problem], is_public: bool
    ) -> Work[list[Outcome | Problem]]:
        items = [item if isinstance(item, Problem) else self._read(item) for item in requests]
        return by_experiment(self._confirmer, items, partial(self._expose_in, is_public))

    def _read(self, request: ExposeRequest) -> tuple[int, bytes] | Problem:
        try:
            return self._signer.read(request.decision_id)
        except Problem as problem:
            return problem

    def _expose_in(
        self, is_public: bool, experiment_id: int, trials: list[bytes]
    ) -> Steps[list[Outcome | Problem]]:
        try:
            return (
                yield from self._definitions.with_current(
                    experiment_id, partial(self._run, is_public, trials)
                )
            )
        except Unavailable as error:
            raise unavailable(
                f"Redis cannot take the exposure: {error}. Sending it again is safe."
            ) from error

    def _run(
        self, is_public: bool, trials: list[bytes], experiment: Experiment
    ) -> Steps[list[Outcome | Problem]]:
        answers = [_without_redis(experiment, trial, is_public) for trial in trials]
        draws = [trial for trial, answer in zip(trials, answers, strict=True) if answer is None]
        token = self._confirmer.token(experiment.shard)
        _, codes, cursor = yield from visitors.run("expose", experiment, token, self._clock(), (), *draws)
        if cursor:
            yield Claim(experiment.shard, cursor)
        statuses = iter(codes)
        return [answer or _OUTCOMES[next(statuses)] for answer in answers]


def _without_redis(experiment: Experiment, trial: bytes, is_public: bool) -> Outcome | Problem | None:
    """Returns the answer, if the id alone tells it."""
    if is_public and not experiment.definition.public:
        return unknown_decision()
    if trial == NOT_A_TRIAL:
        return _NOT_DRAWN
    if not visitors.fits(experiment, trial):
        return unknown_decision()
    return None if len(trial) == DRAW.size else _OUTCOMES[events.DUPLICATE]
