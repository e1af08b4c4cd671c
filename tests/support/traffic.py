"""Seeded visitors for an in-process service."""

import numpy as np


def play(service, rates, decisions, seed=0, experiment="test", reward=1, batch=100, metrics=None, **fields):
    """`metrics` has the rates of further metrics, by name."""
    rng = np.random.default_rng(seed)
    for _ in range(decisions // batch):
        chosen = service.choose_many(batch, experiment, **fields)
        service.reward_many([each for each in chosen if rng.random() < rates[each["variant"]]], reward=reward)
        for name, own in (metrics or {}).items():
            service.reward_many(
                [each for each in chosen if rng.random() < own[each["variant"]]], metric=name, reward=1
            )
        service.clock.advance(0.01)


def play_members(service, rounds):
    """`c` is the worst, but is offered only to visitors who are ten times as keen."""
    for seed in range(rounds):
        play(service, {"a": 0.05, "b": 0.05}, 200, seed, eligible=["a", "b"])
        play(service, {"a": 0.6, "b": 0.6, "c": 0.4}, 100, seed)
        service.clock.advance(2)
        service.drain()


def play_rise(service):
    """`new` is 40% better, but `old` is served five times as often once the base rate has trebled."""
    for seed in range(40):
        factor, is_late = (1, False) if seed < 20 else (3, True)
        rates = {"old": 0.075 * factor, "new": 0.105 * factor}
        play(service, rates, 100, seed)
        play(service, rates, 200, 100 + seed, eligible=["old" if is_late else "new"])
        service.clock.advance(600)
