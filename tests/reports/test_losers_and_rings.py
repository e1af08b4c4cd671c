"""When no one variant is the answer: some visitors would lose, or a duel's preferences form a ring."""

from itertools import permutations

import numpy as np
import pytest

from tests.support.traffic import play
from whicharm.reports.duels import ring


@pytest.mark.parametrize(("elsewhere", "advice"), [(0.3, ("ship", "b")), (0.15, ("keep_running", None))])
def test_a_winner_is_held_back_only_where_someone_would_lose(service, elsewhere, advice):
    service.create(features=["country"], policy="uniform", window_seconds=1)
    for seed in range(10):
        play(service, {"a": 0.2, "b": 0.7}, 100, seed, context={"country": "DE"})
        play(service, {"a": 0.3, "b": elsewhere}, 200, 100 + seed, context={"country": "FR"})
    service.drain()
    service.clock.advance(60)
    assert service.advice() == advice
    words = "“a” is clearly better than “b” where “country” is FR"
    assert (words in service.report()["recommendation"]["message"]) == (elsewhere < 0.3)


def test_a_ring_is_a_shortest_cycle_where_every_enabled_variant_is_beaten():
    rng, rings = np.random.default_rng(0), 0
    for _ in range(200):
        is_ahead, is_decided = np.triu(rng.random((2, 5, 5)) < [[[0.5]], [[0.85]]], 1)
        beats, enabled = (is_decided & is_ahead) | (is_decided & ~is_ahead).T, rng.random(5) < 0.9
        slots, found = np.flatnonzero(enabled).tolist(), ring(beats, enabled)
        if not slots or not beats[enabled].any(0)[enabled].all():
            assert found == []
            continue
        orders = (list(order) for size in (3, 4, 5) for order in permutations(slots, size))
        cycles = [order for order in orders if beats[order, np.roll(order, -1)].all()]
        assert found in cycles and len(found) == len(cycles[0])
        rings += 1
    assert rings > 20


def test_no_variant_of_a_ring_is_likely_to_be_best(service):
    service.create(variants=["a", "b", "c"], kind="duel", policy="uniform")
    duels = service.choose_many(300)
    answers = [
        {
            "decision_id": each["decision_id"],
            "preferred": each[
                "variant" if each["variant"] + each["rival"] in ("ab", "bc", "ca") else "rival"
            ],
        }
        for each in duels
    ]
    service.ok("POST", "/reward/batch", {"requests": answers})
    assert max(service.column("probability_best")) < 0.01
