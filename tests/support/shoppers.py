"""Plays the simulator's made-up visitors against a service."""

import numpy as np


def shop_at(post, audience, count, rng, name="test", batch=500, between=lambda: None):
    """`post` sends a body to a path. Returns the regret against the best variant for each visitor."""
    regret = 0
    for _ in range(count // batch):
        contexts, chances = audience.draw(batch, rng)
        requests = [
            {"experiment": name, "context": dict(zip(audience.features, contexts[at], strict=True))}
            for at in range(batch)
        ]
        decisions = post("/choose/batch", {"requests": requests})["results"]
        served = chances[np.arange(batch), [audience.variants.index(each["variant"]) for each in decisions]]
        regret += (chances.max(1) - served).sum()
        if won := [
            {"decision_id": decisions[at]["decision_id"]} for at in np.flatnonzero(rng.random(batch) < served)
        ]:
            post("/reward/batch", {"requests": won})
        between()
    return regret
