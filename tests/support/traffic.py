"""Seeded visitors for an in-process service."""

import numpy as np


def play(service, rates, decisions, seed=0, experiment="test", reward=1, batch=100, **fields):
    rng = np.random.default_rng(seed)
    for _ in range(decisions // batch):
        chosen = service.choose_many(batch, experiment, **fields)
        service.reward_many([each for each in chosen if rng.random() < rates[each["variant"]]], reward=reward)
        service.clock.advance(0.01)
