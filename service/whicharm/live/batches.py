"""Splits a batch by experiment, and puts the answers back in order."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from whicharm.live.catalogue import Reference
from whicharm.problems import Problem

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def by_experiment(
    items: Sequence[tuple[Reference, Item] | Problem],
    answer: Callable[[Reference, list[Item]], Sequence[Answer | Problem]],
) -> list[Answer | Problem]:
    answers: dict[int, Answer | Problem] = {}
    groups: defaultdict[Reference, dict[int, Item]] = defaultdict(dict)
    for place, item in enumerate(items):
        if isinstance(item, Problem):
            answers[place] = item
        else:
            groups[item[0]][place] = item[1]
    for reference, group in groups.items():
        try:
            answers.update(zip(group, answer(reference, list(group.values())), strict=True))
        except Problem as problem:
            answers.update(dict.fromkeys(group, problem))
    return [answers[place] for place in range(len(items))]
