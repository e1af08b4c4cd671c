"""demo.py URL: plays a made-up shop against the service at URL, until it is stopped.

Its base rate rises and falls, one variant sells best, and another trips a guardrail.
"""

import math
import os
import sys
import time
from random import Random

from whicharm.cli.connection import connected
from whicharm.client import Client, Decision, RewardRequest
from whicharm.offline.drive import arrivals, create_experiment
from whicharm.runtime.settings import load

# Each variant's chances of a purchase and of a failed payment.
CHANCES = {"three-steps": (0.05, 0.03), "one-page": (0.075, 0.025), "express": (0.06, 0.09)}
FIELDS = {
    "description": "Made-up shoppers, whose mood swings twice a minute.",
    "variants": [{"name": name, "label": name.replace("-", " ").capitalize()} for name in CHANCES],
    "metric": "purchase",
    "metrics": [{"name": "failed_payment", "direction": "lower", "guardrail": {"tolerance": 0.1}}],
    "goal": "decide",
    "window_seconds": 2,
}
VISITORS, PER_SECOND, SWING_SECONDS = 1_000_000, 1000, 30


def play(client: Client, luck: Random) -> None:
    name, start = create_experiment(client, "checkout", FIELDS), time.monotonic()
    for size in arrivals(VISITORS, PER_SECOND):
        mood = 1 + 0.4 * math.sin(math.tau * (time.monotonic() - start) / SWING_SECONDS)
        rewards: list[RewardRequest] = []
        for decision in client.choose_batch([{"experiment": name}] * size):
            if not isinstance(decision, Decision):
                return  # someone has deleted the experiment
            purchase, failure = CHANCES.get(decision.variant, CHANCES["three-steps"])
            for metric, chance in (("purchase", mood * purchase), ("failed_payment", failure)):
                if luck.random() < chance:
                    rewards.append({"decision_id": decision.decision_id, "metric": metric})
        client.reward_batch(rewards)


if __name__ == "__main__":
    with connected(load(os.environ), sys.argv[1]) as connection:
        play(connection, Random(0))
