"""What a slot costs in its first month and after three years, if five of its 20 variants change every day.

Two installations run the same slot through the service's own code, on a moved clock. Then they take turns
day by day, so that the machine's mood affects both alike. The control never retires, which costs most.
"""

import time
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from random import Random
from statistics import median

import msgspec

from benchmarks.speed.rig import ratio
from tests.support.pages import sign_in
from tests.support.servers import redis_server
from tests.support.service import KEYS, Service
from whicharm.live.store import connect
from whicharm.model.access import EVERYTHING
from whicharm.model.experiment import Experiment
from whicharm.model.requests import Choice, ChooseRequest, RewardRequest

LIVE, NEW_A_DAY = 20, 5
YOUNG_DAYS, OLD_DAYS, MEASURED_DAYS = 15, 3 * 365 - 15, 15
# A hundredth of a real slot's visitors, at ten times its rate of clicks.
VISITS_A_DAY, RATE = 200, 0.14
LIMITED = "decision", "report", "writer"


class Slot:
    def __init__(self, service):
        self.service, self.luck, self.rates, self.live = service, Random(0), {}, []
        self.seconds = defaultdict(list)  # of CPU in this process, and in Redis
        service.create(variants=self._new(LIVE))
        self.live.pop(0)  # the control

    def _new(self, count):
        names = [f"item-{len(self.rates) + number}" for number in range(count)]
        self.rates |= {name: RATE * self.luck.lognormvariate(0, 0.27) for name in names}
        self.live += names
        return [{"name": name, "payload": {"url": f"/stories/{name}", "teaser": "x" * 400}} for name in names]

    @contextmanager
    def timed(self, what):
        start = time.process_time() + self._redis_seconds()
        yield
        self.seconds[what].append(time.process_time() + self._redis_seconds() - start)

    def _redis_seconds(self):
        (info,) = self.service.store.on_each_primary(lambda server: server.info("cpu"))
        return info["used_cpu_sys"] + info["used_cpu_user"]

    def play_day(self, batch):
        service, parts = self.service, self.service.parts
        leaving = [{"name": self.live.pop(0), "retired": True} for _ in range(NEW_A_DAY)]
        with self.timed("PATCH"):
            service.patch(variants=leaving + self._new(NEW_A_DAY))
        choices, chosen = [Choice(ChooseRequest("test"))] * batch, []
        with self.timed("decision"):
            while len(chosen) < VISITS_A_DAY:
                chosen += parts.confirmer.finish(parts.chooser.choose(choices, [EVERYTHING] * len(choices)))
        service.clock.advance(30)
        won = [each for each in chosen if self.luck.random() < self.rates[each.variant]]
        rewards = [RewardRequest(each.decision_id) for each in won]
        parts.confirmer.finish(parts.rewarder.reward(rewards, [EVERYTHING] * len(rewards), is_public=False))
        service.clock.advance(86_400 - 30)
        with self.timed("writer"):
            service.drain()

    def measure_day(self):
        service = self.service
        self.play_day(batch=1)
        with self.timed("report"):
            service.ok("GET", "/admin/experiments/test/report")
        with self.timed("list of experiments"):
            service.ok("GET", "/admin/experiments")
        sign_in(service.client, KEYS.admin[0])
        with self.timed("dashboard's page"):
            assert service.client.get("/experiments/test").status_code == 200
        encoded = msgspec.json.encode(service.parts.reports.experiment("test"))
        with self.timed("100 loads of the definition"):
            for _ in range(100):
                assert len(msgspec.json.decode(encoded, type=Experiment).roster) == LIVE

    def measure_reload(self):
        self.service.restore_redis({})
        with self.timed("reload of Redis"):
            self.service.drain()

    def stored(self):
        """Returns the bytes in SQL's pages, and the number of trials."""
        sizes = (
            self.service.sql(f"PRAGMA {each}")[0][0] for each in ("page_count", "freelist_count", "page_size")
        )
        pages, free, page_bytes = sizes
        return (pages - free) * page_bytes, self.service.sql("SELECT trials FROM progress")[0][0]


def slot(folder):
    with ExitStack() as stack:
        slots = []
        for days in (YOUNG_DAYS, OLD_DAYS):
            store = connect(stack.enter_context(redis_server()))
            slots.append(Slot(stack.enter_context(closing(Service(f"sqlite:///{folder}/{days}.db", store)))))
            for _ in range(days):
                slots[-1].play_day(batch=VISITS_A_DAY)
            slots[-1].seconds.clear()
        before = [each.stored() for each in slots]
        for _ in range(MEASURED_DAYS):
            for each in slots:
                each.measure_day()
        for each, (bytes_before, trials_before) in zip(slots, before, strict=True):
            size, trials = each.stored()
            each.measure_reload()
            report = each.service.report()
            assert each.service.audit().ok and not each.service.failing_checks()
            each_trial = (size - bytes_before) / (trials - trials_before)
            retired = report["retired"]["variants"]
            print(f"  {retired:,} retired, {trials:,} trials, {each_trial:.0f} bytes for each new one")
            print(f"  {report['gain']}")
        for what in slots[0].seconds:
            young, old = (median(each.seconds[what]) for each in slots)
            print(f"  {what}: {young * 1000:.1f} ms in the first month, {old * 1000:.1f} ms at the end")
            if what in LIMITED:
                ratio(f"{what} after three years to the first month", old / young, at_most=2)
