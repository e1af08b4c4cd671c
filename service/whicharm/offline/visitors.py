"""Simulated visitors, played against a running service."""

import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from whicharm.offline.rates import Rates
from whicharm.offline.remote import Remote
from whicharm.problems import Problem, unavailable

_BATCH_LIMIT = 1000
# An allocation serves for 3% of growth anyway, so batches of that size cost no learning.
_BATCH_GROWTH = 0.03
_WRITER_PATIENCE_SECONDS = 120


class Played(msgspec.Struct, frozen=True):
    name: str
    true_rate: float
    trials: int
    successes: int
    regret: float


class Run(msgspec.Struct, frozen=True):
    experiment: str
    decisions: int
    regret: float
    even_split_regret: float
    variants: list[Played]


def create_experiment(remote: Remote, source: str, rates: Rates, **fields: Any) -> str:
    # The suffix is not seeded, so that a repeated run never adds to an earlier one.
    words = ["drive", *re.findall(r"[A-Za-z0-9]+", source[:80]), secrets.token_hex(4)]
    name = "-".join(words)
    remote.call(
        "POST", "/admin/experiments", {"name": name, "variants": list(rates), "simulated": True} | fields
    )
    return name


def await_verdict(remote: Remote, run: Run, window_seconds: int) -> dict[str, Any]:
    deadline = time.monotonic() + window_seconds + _WRITER_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        verdict: dict[str, Any] = remote.call("GET", f"/admin/experiments/{run.experiment}/report")["verdict"]
        if verdict["matured_trials"] >= run.decisions:
            return verdict
        time.sleep(0.25)
    raise unavailable(f"The trials of {run.experiment} have not matured. Is the history writer running?")


def batch_sizes(decisions: int) -> Iterator[int]:
    done = 0
    while done < decisions:
        size = min(max(1, int(done * _BATCH_GROWTH)), _BATCH_LIMIT, decisions - done)
        done += size
        yield size


def play(
    remote: Remote,
    experiment: str,
    rates: Rates,
    decisions: int,
    generator: np.random.Generator,
    advance: Callable[[int], None],
) -> Run:
    """Like a real site, the visitors report their successes alone."""
    trials: Counter[str] = Counter()
    successes: Counter[str] = Counter()
    for size in batch_sizes(decisions):
        chosen = remote.batch("/choose/batch", [{"experiment": experiment}] * size)
        if not all(decision["counted"] and decision["variant"] in rates for decision in chosen):
            raise Problem(409, "interrupted", f"{experiment} was changed or stopped counting during the run.")
        luck = generator.random(size)
        converted = [one for one, draw in zip(chosen, luck, strict=True) if draw < rates[one["variant"]]]
        _reward(remote, converted)
        trials.update(decision["variant"] for decision in chosen)
        successes.update(decision["variant"] for decision in converted)
        advance(size)
    best = max(rates.values())
    variants = [
        Played(name, rate, trials[name], successes[name], (best - rate) * trials[name])
        for name, rate in rates.items()
    ]
    even_split_regret = decisions * sum(best - rate for rate in rates.values()) / len(rates)
    return Run(experiment, decisions, sum(one.regret for one in variants), even_split_regret, variants)


def _reward(remote: Remote, converted: list[dict[str, Any]]) -> None:
    if not converted:
        return
    for result in remote.batch("/reward/batch", [{"decision_id": one["decision_id"]} for one in converted]):
        if result["status"] != "counted":
            hint = " Give a longer --window." if result["status"] == "late" else ""
            raise Problem(409, "interrupted", f"A reward did not count: {result['message']}{hint}")
