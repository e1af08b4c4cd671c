"""The dashboard's overview among 10,000 experiments, against 100."""

import re
import time
from contextlib import closing
from statistics import median

from benchmarks.speed.rig import ratio
from tests.support.servers import redis_server
from tests.support.service import KEYS, Service
from whicharm.history import experiments
from whicharm.history.changes import Author
from whicharm.live.store import connect
from whicharm.model.definition import define
from whicharm.model.experiment import Experiment, new_id


def overview(folder):
    with redis_server() as url, closing(Service(f"sqlite:///{folder}/history.db", connect(url))) as service:
        token = re.search(r'name="csrf" value="(\w+)"', service.client.get("/sign-in").text)[1]
        service.client.post("/sign-in", data={"key": KEYS.viewer[0], "csrf": token})
        few, many = (seconds_after_adding(service, numbers) for numbers in (range(100), range(100, 10_000)))
    print(f"  a page with a search: {few * 1000:.0f} ms among 100, {many * 1000:.0f} ms among 10,000")
    ratio("10,000 experiments to 100", many / few, at_most=3)


def seconds_after_adding(service, numbers):
    names = [f"story-{number}" for number in numbers]
    with service.database.writing() as connection:
        for name in names:
            definition = define({"name": name, "variants": list("abcd")})
            experiments.add(connection, Experiment(new_id(name), 1, 1, definition, service.clock()), Author())
    service.drain()
    for name in names:
        service.choose_many(10, name)
    service.drain()
    rounds = []
    for _ in range(11):
        start = time.perf_counter()
        assert service.client.get("/?q=story").text.count('scope="row"') == 25
        rounds.append(time.perf_counter() - start)
    return median(rounds)
