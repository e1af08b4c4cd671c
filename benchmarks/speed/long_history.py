"""Reports on 1M and on 10M trials, made by the service's own code over 90 days of a moved clock."""

import time
from contextlib import closing
from random import Random
from statistics import median

from benchmarks.speed.rig import ratio
from tests.support.servers import redis_server
from tests.support.service import Service
from whicharm.live.store import connect
from whicharm.model.access import EVERYTHING
from whicharm.model.requests import Choice, ChooseRequest, RewardRequest

STEPS = 1000
RATES = {"a": 0.04, "b": 0.04, "c": 0.045, "d": 0.05}
SIZES = {"short": 1_000_000, "long": 10_000_000}


def long_history(folder):
    luck = Random(0)
    with redis_server() as url, closing(Service(f"sqlite:///{folder}/history.db", connect(url))) as service:
        finish = service.parts.confirmer.finish
        for name in SIZES:
            service.create(name, list(RATES))
        for _ in range(STEPS):
            for name, trials in SIZES.items():
                for _ in range(trials // STEPS // 1000):
                    chosen = finish(
                        service.parts.chooser.choose(
                            [Choice(ChooseRequest(name))] * 1000, [EVERYTHING] * 1000
                        )
                    )
                    won = [
                        RewardRequest(each.decision_id)
                        for each in chosen
                        if luck.random() < RATES[each.variant]
                    ]
                    finish(service.parts.rewarder.reward(won, [EVERYTHING] * len(won), is_public=False))
            service.drain()
            service.clock.advance(90 * 86_400 / STEPS)
        assert {name: service.report(name)["trials"] for name in SIZES} == SIZES
        for part in ("report", "regret"):
            rounds = [[seconds(service, name, part) for name in SIZES] for _ in range(21)]
            short, long = map(median, zip(*rounds, strict=True))
            print(f"  {part}: {short * 1000:.1f} ms at 1M, {long * 1000:.1f} ms at 10M")
            ratio(f"{part} at 10M to 1M", long / short, at_most=3)


def seconds(service, name, part):
    start = time.perf_counter()
    service.ok("GET", f"/admin/experiments/{name}/{part}")
    return time.perf_counter() - start
