"""Splits a batch by experiment, runs the parts side by side, and puts the answers back in order."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from whicharm.live.calls import Steps
from whicharm.live.catalogue import Reference
from whicharm.live.store import Store, Unavailable
from whicharm.problems import Problem

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def by_experiment(
    store: Store,
    items: Sequence[tuple[Reference, Item] | Problem],
    answer: Callable[[Reference, list[Item]], Steps[Sequence[Answer | Problem]]],
) -> list[Answer | Problem]:
    answers: list[Any] = list(items)
    groups: defaultdict[Reference, dict[int, Item]] = defaultdict(dict)
    for place, item in enumerate(items):
        if not isinstance(item, Problem):
            groups[item[0]][place] = item[1]
    running = [(answer(reference, list(group.values())), group) for reference, group in groups.items()]
    replies: list[Any] = [None] * len(running)
    while running:
        calls, unfinished = [], []
        for (steps, group), reply in zip(running, replies, strict=True):
            try:
                calls.append(steps.throw(reply) if isinstance(reply, Unavailable) else steps.send(reply))
                unfinished.append((steps, group))
            except StopIteration as finished:
                for place, each in zip(group, finished.value, strict=True):
                    answers[place] = each
            except Problem as problem:
                for place in group:
                    answers[place] = problem
        running, replies = unfinished, store.run_all(calls)
    return answers
