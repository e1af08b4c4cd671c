"""The way to Redis that decisions, rewards, exposures and links share.

It splits a batch by experiment, retries a part whose definition has changed, and runs the scripts that begin
with `_visitors.lua`.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

from whicharm.live import keys
from whicharm.live.batches import run_pipelined
from whicharm.live.calls import Argument, Call, Claim, Steps, Work, pages
from whicharm.live.confirming import Confirmer
from whicharm.live.definition_cache import LOADING, DefinitionCache, Reference
from whicharm.live.lua import Reply
from whicharm.live.store import Store, Unavailable
from whicharm.model import events
from whicharm.model.clock import Clock
from whicharm.model.experiment import Experiment, new_token
from whicharm.model.ids import Signer
from whicharm.model.requests import MAX_BATCH, Person
from whicharm.problems import Problem, unavailable

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_ATTEMPTS = 5


class _Changed(Exception):
    """The cached definition is stale: Redis holds another stamp for the experiment."""


class _Header:
    """The keys and arguments of `_visitors.lua` that stay the same until the experiment's stamp changes."""

    def __init__(self, experiment: Experiment) -> None:
        shard = keys.of_shard(experiment.shard)
        self.keys = shard.stamps, shard.events, *keys.of_experiment(experiment.id)
        self.arguments: dict[str, Argument] = {
            "name": experiment.name,
            "stamp": experiment.stamp,
            "disabled": listed(experiment.disabled),
            "rivals": bytes(stratum.rival for stratum in experiment.strata if stratum.rival is not None),
            "visitors_event": _visitors_event(experiment, ()),
            "exposure_window_ms": experiment.metric.window_ms,
            "is_running": int(experiment.definition.state == "running"),
        }


class Gateway:
    def __init__(
        self, definitions: DefinitionCache, confirmer: Confirmer, signer: Signer, clock: Clock
    ) -> None:
        self.definitions = definitions
        self.confirmer = confirmer
        self.signer = signer
        self.clock = clock
        self._headers: dict[str, _Header] = {}  # by stamp

    def by_experiment(
        self,
        items: Sequence[tuple[Reference, Item] | Problem],
        answer: Callable[[Experiment, list[Item]], Steps[Sequence[Answer | Problem]]],
        if_unavailable: Callable[[Reference, list[Item], Unavailable], Sequence[Answer | Problem]],
        *,
        most: int = MAX_BATCH,
        split_by: Callable[[Item], Hashable] | None = None,
    ) -> Work[list[Answer | Problem]]:
        """Groups the items by experiment, has `answer` answer each group, and returns the answers in order.

        A group has at most `most` items, which all give the same value of `split_by`.
        """
        answers: list[Any] = list(items)
        groups: list[tuple[Reference, dict[int, Item]]] = []
        latest: dict[Hashable, dict[int, Item]] = {}
        for place, addressed in enumerate(items):
            if not isinstance(addressed, Problem):
                reference, item = addressed
                key = (reference, split_by(item)) if split_by else reference
                if (group := latest.get(key)) is None or len(group) == most:
                    group = latest[key] = {}
                    groups.append((reference, group))
                group[place] = item

        def answer_group(reference: Reference, group: list[Item]) -> Steps[Sequence[Answer | Problem]]:
            try:
                experiment = self.definitions.latest(reference) or (
                    yield from self.definitions.fetch(reference)
                )
                for _ in range(_ATTEMPTS):
                    try:
                        return (yield from answer(experiment, group))
                    except _Changed:
                        experiment = yield from self.definitions.fetch(reference)
                raise Unavailable(LOADING)
            except Unavailable as error:
                return if_unavailable(reference, group, error)

        pieces = [answer_group(reference, list(group.values())) for reference, group in groups]
        for (_, group), result in zip(
            groups, (yield from run_pipelined(self.confirmer, pieces)), strict=True
        ):
            group_answers = [result] * len(group) if isinstance(result, Problem) else result
            for place, item_answer in zip(group, group_answers, strict=True):
                answers[place] = item_answer
        return answers

    def send(
        self,
        script: str,
        experiment: Experiment,
        arguments: dict[str, Argument],
        items: Sequence[Argument],
        people: Sequence[Person] = (),
    ) -> Steps[list[Any]]:
        """Runs a script and returns its reply. The caller gives the token and time, and confirms any claim.

        `people` has each item's ids, for SQL to store. It may be empty if no item can link or defer.
        """
        header = self._headers.get(experiment.stamp)
        if header is None:
            header = self._headers[experiment.stamp] = _Header(experiment)
        arguments = header.arguments | arguments
        if people:
            arguments["visitors_event"] = _visitors_event(experiment, people)
        reply: list[Any] = yield Call(script, header.keys, arguments, items, experiment.shard)
        if reply[0] == Reply.CHANGED:
            raise _Changed
        return reply

    def run(
        self,
        script: str,
        experiment: Experiment,
        arguments: dict[str, Argument],
        items: Sequence[Argument],
        people: Sequence[Person] = (),
    ) -> Steps[list[Any]]:
        """Like `send`, with a new token. It waits for the claim, and returns the rest of the reply."""
        arguments["token"] = self.confirmer.token(experiment.shard)
        _, claim, *rest = yield from self.send(script, experiment, arguments, items, people)
        if claim:
            yield Claim(experiment.shard, claim)
        return rest

    def prune(self) -> None:
        """Forgets the headers of definitions that have changed."""
        for stamp, header in self._headers.copy().items():
            latest = self.definitions.latest(str(header.arguments["name"]))
            if latest is None or latest.stamp != stamp:
                self._headers.pop(stamp, None)


def refuse(what: str) -> Callable[[Reference, object, Unavailable], NoReturn]:
    """Returns an `if_unavailable` that answers 503. `what` names the kind of request, such as "reward"."""

    def raise_problem(reference: Reference, items: object, error: Unavailable) -> NoReturn:
        raise unavailable(f"Redis cannot take the {what}: {error}. Sending it again is safe.") from error

    return raise_problem


def drop_deferred(store: Store, experiment: Experiment, now_ms: int, deferred: Sequence[bytes]) -> bool:
    """Has Redis forget these deferred decisions. Returns False if Redis lacks the current definition."""
    header = _Header(experiment)
    for page in pages(deferred):
        arguments = header.arguments | {"token": new_token(), "now_ms": now_ms}
        status, *_ = store.run("sweep", header.keys, arguments, page)
        if status != Reply.OK:
            return False
    return True


def listed(variants: Iterable[int]) -> str:
    """Returns variant ids as the text that `is_listed` searches in Lua."""
    return f" {' '.join(map(str, variants))} "


def _visitors_event(experiment: Experiment, people: Sequence[Person]) -> bytes:
    ids = [(person.user_id, person.device_id) for person in people]
    return events.encode(events.Visitors(experiment.id, ids, experiment.disabled))
