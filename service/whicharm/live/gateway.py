"""The code that /choose, /reward and /expose share to call their Lua scripts.

It splits a batch by experiment, retries a group whose definition or links have changed, and supplies the
keys and arguments of `_visitors.lua`, with which each of those scripts begins.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from whicharm.live import keys
from whicharm.live.batches import run_pipelined
from whicharm.live.calls import Argument, Call, Claim, Steps, Work, pages
from whicharm.live.confirming import Confirmer
from whicharm.live.definition_cache import LOADING, DefinitionCache, Reference
from whicharm.live.links import NEEDLESS, Identity, Resolver, split_hashes
from whicharm.live.lua import Reply
from whicharm.live.store import Store, Unavailable
from whicharm.model import events
from whicharm.model.access import Scope
from whicharm.model.clock import Clock
from whicharm.model.enrolment import Chance, Ruling, enrol
from whicharm.model.experiment import Experiment, new_token
from whicharm.model.ids import Signer
from whicharm.model.requests import MAX_BATCH, Person, Visit
from whicharm.problems import Problem, unavailable, unknown_decision

Item = TypeVar("Item")
Answer = TypeVar("Answer")
_Header = tuple[Sequence[bytes], dict[str, Argument]]

_ATTEMPTS = 5


class _Changed(Exception):
    """The cached definition is stale: Redis holds another stamp for the experiment."""


class _Unresolved(Exception):
    """There may be links that the call did not follow."""


@dataclass
class Gateway:
    definitions: DefinitionCache
    confirmer: Confirmer
    signer: Signer
    clock: Clock
    links: Resolver

    def by_experiment(
        self,
        items: Sequence[tuple[Reference, Scope, Item] | Problem],
        answer: Callable[[Experiment, list[Item]], Steps[Sequence[Answer | Problem]]],
        if_unavailable: Callable[[Reference, list[Item], Unavailable], Sequence[Answer | Problem]],
        *,
        most: int = MAX_BATCH,
        split_by: Callable[[Item], Hashable] | None = None,
    ) -> Work[list[Answer | Problem]]:
        """Calls `answer` on each experiment's items, or `if_unavailable` if Redis fails. Keeps their order.

        An item comes with its caller's scope, and is refused if its experiment is outside that.
        One call gets at most `most` items, which all give the same value of `split_by`.
        """
        answers: list[Any] = list(items)
        groups: list[tuple[Reference, Scope, dict[int, Item]]] = []
        latest: dict[Hashable, dict[int, Item]] = {}
        for place, addressed in enumerate(items):
            if not isinstance(addressed, Problem):
                reference, scope, item = addressed
                key = reference, scope, split_by and split_by(item)
                if (group := latest.get(key)) is None or len(group) == most:
                    group = latest[key] = {}
                    groups.append((reference, scope, group))
                group[place] = item

        def answer_group(
            reference: Reference, scope: Scope, group: list[Item]
        ) -> Steps[Sequence[Answer | Problem]]:
            if isinstance(reference, str):
                scope.require(reference)
            try:
                experiment = self.definitions.latest(reference)
                if experiment is None:
                    experiment = yield from self.definitions.fetch(reference)
                if not scope.has(experiment.name):  # refused as if deleted, so as not to tell that it exists
                    raise unknown_decision()
                for _ in range(_ATTEMPTS):
                    try:
                        return (yield from answer(experiment, group))
                    except _Changed:
                        experiment = yield from self.definitions.fetch(reference)
                    except _Unresolved:
                        self.links.are_in_use = True
                raise Unavailable(LOADING)
            except Unavailable as error:
                return if_unavailable(reference, group, error)

        pieces = [answer_group(reference, scope, list(group.values())) for reference, scope, group in groups]
        results = yield from run_pipelined(self.confirmer, pieces)
        for (_, _, group), result in zip(groups, results, strict=True):
            group_answers = [result] * len(group) if isinstance(result, Problem) else result
            for place, item_answer in zip(group, group_answers, strict=True):
                answers[place] = item_answer
        return answers

    def enrol(self, experiment: Experiment, visit: Visit, person: Identity, chance: Chance) -> Ruling | None:
        """Applies the enrolment rules to a visit whose links have been followed."""
        if person.has_met_links and experiment.definition.overrides:
            cache: dict[str, dict[bytes, int]] = vars(experiment)  # as `cached_property` does
            if "overrides_by_hash" not in cache:
                cache["overrides_by_hash"] = {
                    self.signer.user_hash(user_id): experiment.variant_ids[name]
                    for user_id, name in experiment.definition.overrides.items()
                }
            by_hash = cache["overrides_by_hash"]
            found = (by_hash[each] for each in split_hashes(person.hashes) if each in by_hash)
            visit = replace(visit, linked_override=next(found, None))
        return enrol(experiment, visit, person.anchor, chance)

    def run(
        self, script: str, experiment: Experiment, arguments: dict[str, Argument], items: Sequence[Argument]
    ) -> Steps[list[Any]]:
        """Runs a script and waits for its claim to be confirmed. Returns the reply less status and claim."""
        if "now_ms" not in arguments:
            arguments["now_ms"] = self.clock()
        arguments["token"] = self.confirmer.token(experiment.shard)
        _, claim, *rest = yield from send(script, experiment, arguments, items)
        if claim:
            yield Claim(experiment.shard, claim)
        return rest


def send(
    script: str, experiment: Experiment, arguments: dict[str, Argument], items: Sequence[Argument]
) -> Steps[list[Any]]:
    """Runs a script and returns its reply. The caller gives the token and time, and confirms any claim."""
    script_keys, header = _header(experiment)
    reply: list[Any] = yield Call(script, script_keys, header | arguments, items, experiment.shard)
    if reply[0] == Reply.CHANGED:
        raise _Changed
    if reply[0] == Reply.UNRESOLVED:
        raise _Unresolved
    return reply


def refuse(what: str) -> Callable[[Reference, object, Unavailable], NoReturn]:
    """Returns an `if_unavailable` that answers 503. `what` names the kind of request, such as "reward"."""

    def raise_problem(reference: Reference, items: object, error: Unavailable) -> NoReturn:
        raise unavailable(f"Redis cannot take the {what}: {error}. Sending it again is safe.") from error

    return raise_problem


def drop_deferred(store: Store, experiment: Experiment, now_ms: int, deferred: Sequence[bytes]) -> bool:
    """Has Redis forget these deferred decisions. Returns False if Redis lacks the current definition."""
    script_keys, header = _header(experiment)
    for page in pages(deferred):
        arguments = header | {"token": new_token(), "now_ms": now_ms}
        status, *_ = store.run("sweep", script_keys, arguments, page)
        if status != Reply.OK:
            return False
    return True


def listed(variants: Iterable[int]) -> str:
    """Formats variant ids as " 1 4 ", for `is_listed` in `_visitors.lua`."""
    return f" {' '.join(map(str, variants))} "


def visitors_event(experiment: Experiment, people: Sequence[Person]) -> bytes:
    """Encodes a `Visitors` event with the people's raw ids, which SQL needs to store deferrals."""
    ids = [person.user_id for person in people]
    return events.encode(events.Visitors(experiment.id, ids, *experiment.disabled))


def _header(experiment: Experiment) -> _Header:
    """Returns the keys and arguments of `_visitors.lua` that depend only on the experiment."""
    cache: dict[str, _Header] = vars(experiment)  # as `cached_property` does
    if "header" not in cache:
        shard = keys.of_shard(experiment.shard)
        arguments: dict[str, Argument] = {
            "name": experiment.name,
            "stamp": experiment.stamp,
            "resolved_at": NEEDLESS,
            "disabled": "all but" * experiment.disabled.is_all_but + listed(experiment.disabled.ids),
            "rivals": bytes(stratum.rival for stratum in experiment.strata if stratum.rival is not None),
            "visitors_event": visitors_event(experiment, ()),
            "exposure_window_ms": experiment.metric.window_ms,
            "is_running": int(experiment.definition.state == "running"),
        }
        script_keys = shard.stamps, shard.events, shard.has_links, *keys.of_experiment(experiment.id)
        cache["header"] = script_keys, arguments
    return cache["header"]
