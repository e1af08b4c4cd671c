"""Simulated visitors, played against a running service."""

import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from typing import Any, TypeVar

import msgspec
import numpy as np

from whicharm.client import Client
from whicharm.client.messages import Decision
from whicharm.offline.files.rates import Rates
from whicharm.problems import Problem, unavailable

T = TypeVar("T")

_BATCH_LIMIT = 1000
# An allocation is reused until the trials grow by 3%, so batches of that size do not slow learning.
_BATCH_GROWTH = 0.03
_PACED_BATCHES_A_SECOND = 10
_WRITER_PATIENCE_SECONDS = 120


class Played(msgspec.Struct, frozen=True):
    name: str
    true_rate: float
    trials: int
    successes: int
    regret: float


class DriveResult(msgspec.Struct, frozen=True):
    experiment: str
    decisions: int
    regret: float
    even_split_regret: float
    variants: list[Played]


def create_experiment(client: Client, source: str, fields: dict[str, Any]) -> str:
    # The suffix is not seeded, so that a repeated run never adds to an earlier one.
    name = "-".join(["drive", *re.findall(r"[A-Za-z0-9]+", source[:80]), secrets.token_hex(4)])
    client.admin.create({"name": name, "simulated": True} | fields)
    return name


def await_verdict(client: Client, run: DriveResult, window_seconds: int) -> dict[str, Any]:
    deadline = time.monotonic() + window_seconds + _WRITER_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        verdict: dict[str, Any] = client.admin.report(run.experiment)["verdict"]
        if verdict["matured_trials"] >= run.decisions:
            return verdict
        time.sleep(0.25)
    raise unavailable(f"The trials of {run.experiment} have not matured. Is the history writer running?")


def arrivals(
    decisions: int,
    per_second: int | None = None,
    seconds: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
) -> Iterator[int]:
    """Yields batch sizes that add up to `decisions`. With `per_second`, it sleeps to keep to that pace."""
    limit = min(per_second // _PACED_BATCHES_A_SECOND, _BATCH_LIMIT) if per_second else _BATCH_LIMIT
    sent, due = 0, seconds()
    while sent < decisions:
        size = max(1, min(int(sent * _BATCH_GROWTH), limit, decisions - sent))
        if per_second:
            # Time lost to a stall is not made up in a burst.
            due = max(due + size / per_second, seconds())
            sleep(max(0, due - seconds()))
        sent += size
        yield size


def play(
    client: Client,
    experiment: str,
    rates: Rates,
    batches: Iterable[int],
    decisions: int,
    generator: np.random.Generator,
    advance: Callable[[int], None],
) -> DriveResult:
    """Plays simulated visitors against the service, rewarding those who convert, and returns the totals."""
    places = {name: place for place, name in enumerate(rates.names)}
    totals = np.zeros((3, len(places)))  # each variant's trials, successes and regret
    even_split_regret, sent = 0.0, 0
    for size in batches:
        chosen = list(_succeeded(client.choose_batch({"experiment": experiment} for _ in range(size))))
        if not all(decision.counted and decision.variant in places for decision in chosen):
            raise Problem(409, "interrupted", f"{experiment} was changed or stopped counting during the run.")
        served = np.array([places[decision.variant] for decision in chosen])
        chances = rates.at((sent + np.arange(size)) / decisions)
        own, best = chances[np.arange(size), served], chances.max(-1)
        converts = generator.random(size) < own
        _reward(client, list(compress(chosen, converts)))
        totals += [np.bincount(served, amounts, len(places)) for amounts in (None, converts, best - own)]
        even_split_regret += float((best - chances.mean(-1)).sum())
        sent += size
        advance(size)
    variants = [
        Played(name, rate, int(trials), int(successes), regret)
        for name, rate, (trials, successes, regret) in zip(
            rates.names, rates.overall.tolist(), totals.T.tolist(), strict=True
        )
    ]
    return DriveResult(
        experiment, sent, sum(played.regret for played in variants), even_split_regret, variants
    )


def _reward(client: Client, converted: list[Decision]) -> None:
    outcomes = client.reward_batch({"decision_id": decision.decision_id} for decision in converted)
    for outcome in _succeeded(outcomes):
        # A duplicate is a retry whose first try counted.
        if outcome.status not in ("counted", "duplicate"):
            hint = " Give a longer --window." if outcome.status == "late" else ""
            raise Problem(409, "interrupted", f"A reward did not count: {outcome.message}{hint}")


def _succeeded(results: list[T | Problem]) -> Iterator[T]:
    for result in results:
        if isinstance(result, Problem):
            raise result
        yield result
