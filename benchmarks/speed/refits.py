"""A refit on 1M and on 10M trials. The service makes the latest, and the older ones are copies in SQL."""

import time
from contextlib import closing
from functools import partial
from statistics import median

import numpy as np

from benchmarks.speed.rig import ratio
from tests.support.servers import redis_server
from tests.support.service import Service
from tests.support.shoppers import shop_at
from whicharm.history import tables
from whicharm.learners.context.learning import MAX_TRIALS
from whicharm.live.store import connect
from whicharm.offline.simulation import audiences
from whicharm.writer.fitting import Fitter

DAY_MS = 86_400_000


def refits(folder):
    audience, seconds = audiences.shop("category"), {}
    with redis_server() as url, closing(Service(f"sqlite:///{folder}/history.db", connect(url))) as service:
        service.create(variants=audience.variants, features=audience.features)
        post, rng = partial(service.ok, "POST"), np.random.default_rng(0)
        for _ in range(10):
            shop_at(post, audience, MAX_TRIALS // 10, rng, between=partial(service.clock.advance, 1))
            service.drain()
        ((first_ms,),), days = service.sql("SELECT min(decided_at_ms) FROM trials"), 1
        for trials in (1_000_000, 10_000_000):
            for day in range(days, days := trials // MAX_TRIALS):
                for table in (tables.trials, tables.contexts, tables.rewards):
                    copy_back(service, table, first_ms, day * DAY_MS)
            service.sql(f"UPDATE progress SET trials = {trials}")
            assert service.sql("SELECT count(*) FROM contexts") == [(trials,)]
            seconds[trials] = median(refit_seconds(service) for _ in range(3))
            print(f"  {trials:,} trials: {seconds[trials]:.2f} s", flush=True)
    ratio("a refit at 10M to 1M", seconds[10_000_000] / seconds[1_000_000], at_most=1.2)


def copy_back(service, table, first_ms, shift_ms):
    names = [column.name for column in table.c]
    shifted = ", ".join(f"{name} - {shift_ms}" if name == "decided_at_ms" else name for name in names)
    latest = f"experiment_id = {service.parts.reports.experiment('test').id} AND decided_at_ms >= {first_ms}"
    target = f"{table.name} ({', '.join(names)})"
    service.sql(f"INSERT INTO {target} SELECT {shifted} FROM {table.name} WHERE {latest}")


def refit_seconds(service):
    service.sql("UPDATE models SET inputs = '', due_trials = 0, rests_until_ms = 0")
    start = time.process_time()
    Fitter(service.database, service.store, service.clock).round()
    assert service.sql("SELECT count(*) FROM models WHERE inputs = ''") == [(0,)]
    return time.process_time() - start
