"""Prometheus metrics. Every label has a fixed set of values, so callers cannot create new series."""

import mmap
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from itertools import accumulate, product
from typing import get_args

import numpy as np
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from whicharm.history.database import DatabaseError
from whicharm.history.definition_cache import SqlDefinitionCache
from whicharm.live.store import Unavailable
from whicharm.model.clock import Clock
from whicharm.model.requests import Decision, Outcome, Reason, Status
from whicharm.problems import Problem
from whicharm.reports.reader import Reports
from whicharm.writer.shards import Shards

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, float("inf"))
_REASONS, _STATUSES = get_args(Reason), (*get_args(Status), "unavailable", "refused")
_HTTP_STATUSES = [status.value for status in HTTPStatus]
_COUNTERS_A_WORKER = 8192


class CounterTable:
    """A row of counters for each worker, in shared memory that the workers inherit at the fork.

    It replaces prometheus-client's multiprocess mode, where a full disk would kill a worker with SIGBUS.
    """

    def __init__(self, rows: int = 1) -> None:
        self._table = np.frombuffer(mmap.mmap(-1, rows * _COUNTERS_A_WORKER * 8)).reshape(rows, -1)
        self.rows = rows
        self.own_row = 0  # set before each fork; a new worker continues the counts of the one it replaces

    def own_counters(self) -> memoryview:
        return memoryview(self._table[self.own_row])

    def totals(self) -> list[float]:
        return list(self._table.sum(0).tolist())


class Metrics(Collector):
    def __init__(self, stores: Collector, table: CounterTable) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._registry.register(stores)
        self._table = table
        self._counters = table.own_counters()
        self._lock = threading.Lock()
        self._routes: list[str] = []
        self._columns: dict[object, int] = {}

    def name_routes(self, rules: Iterable[str]) -> None:
        """Takes Flask's URL rules, and gives each series a counter column, the same in every worker."""
        self._routes = [*sorted(set(rules)), "unknown"]
        route_parts = (*_HTTP_STATUSES, "seconds", *map(str, _BUCKETS))
        series = [
            "flask",
            *(("decisions", reason) for reason in _REASONS),
            *(("rewards", status) for status in _STATUSES),
            *product(self._routes, route_parts),
        ]
        self._columns = {key: column for column, key in enumerate(series)}

    def count_request(self, route: str, status: int, seconds: float) -> None:
        counters, sum_at = self._counters, self._columns[route, "seconds"]
        with self._lock:
            counters[self._columns[route, status]] += 1
            counters[sum_at] += seconds  # type: ignore[call-overload]
            counters[sum_at + 1 + bisect_left(_BUCKETS, seconds)] += 1

    def count_flask_request(self) -> None:
        self._count(["flask"])

    def count_decisions(self, answers: Iterable[Decision | Problem]) -> None:
        self._count(("decisions", answer.reason) for answer in answers if isinstance(answer, Decision))

    def count_rewards(self, answers: Iterable[Outcome | Problem]) -> None:
        self._count(("rewards", _reward_status(answer)) for answer in answers)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yields the totals of all workers. Series used in alerts appear even at 0, for `rate()` to work."""
        totals = dict(zip(self._columns, self._table.totals(), strict=False))
        requests = CounterMetricFamily("whicharm_requests", "HTTP requests", labels=["route", "status"])
        seconds = HistogramMetricFamily("whicharm_request_seconds", "Time to answer", labels=["route"])
        for route in self._routes:
            for status in _HTTP_STATUSES:
                if totals[route, status] or status == 500:
                    requests.add_metric([route, str(status)], totals[route, status])
            counts = list(accumulate(totals[route, str(bound)] for bound in _BUCKETS))
            if counts[-1] or route == "/choose":
                bounds = map(floatToGoString, _BUCKETS)
                seconds.add_metric([route], list(zip(bounds, counts, strict=True)), totals[route, "seconds"])
        yield from (requests, seconds)
        for name, label, values, meaning in (
            ("decisions", "reason", _REASONS, "Decisions given"),
            ("rewards", "status", _STATUSES, "Rewards answered"),
        ):
            family = CounterMetricFamily(f"whicharm_{name}", meaning, labels=[label])
            for value in values:
                family.add_metric([value], totals[name, value])
            yield family
        fallbacks, to_flask = totals["decisions", "fallback"], totals["flask"]
        yield CounterMetricFamily("whicharm_fallbacks", "Decisions that Redis could not take", fallbacks)
        yield CounterMetricFamily("whicharm_flask_requests", "Requests handed to Flask's threads", to_flask)

    def _count(self, series: Iterable[object]) -> None:
        for key, count in Counter(series).items():
            with self._lock:
                self._counters[self._columns[key]] += count


def _reward_status(answer: Outcome | Problem) -> str:
    if isinstance(answer, Outcome):
        return answer.status
    return "unavailable" if answer.status == 503 else "refused"


@dataclass(eq=False)
class StoreGauges(Collector):
    """Gauges of Redis and SQL, read at each scrape so that a dead writer cannot leave stale values."""

    shards: Shards
    sql_definitions: SqlDefinitionCache
    reports: Reports
    clock: Clock

    def collect(self) -> Iterator[Metric]:
        ready = database_up = False
        with suppress(Unavailable):
            backlog = sum(shard.peek().backlog for shard in self.shards.live)
            yield GaugeMetricFamily("whicharm_writer_backlog", "Batches of events not yet in SQL", backlog)
            lag_ms = max(shard.lag_ms(self.clock()) for shard in self.shards.live)
            yield GaugeMetricFamily("whicharm_writer_lag_seconds", "The age of the oldest", lag_ms / 1000)
            ready = self.shards.can_count()
        with suppress(DatabaseError):
            if self.sql_definitions.refresh(patience_seconds=2):
                dead_letters = self.reports.dead_letters()
                yield GaugeMetricFamily("whicharm_set_aside", "Events that SQL refused", dead_letters)
                meaning = "Experiments whose job fails"
                failing = GaugeMetricFamily("whicharm_failing_jobs", meaning, labels=["job_name"])
                for job, count in self.reports.failing_jobs().items():
                    failing.add_metric([job], count)
                yield failing
                meaning = "The age of the oldest undelivered"
                seconds = self.reports.webhooks_failing_ms() / 1000
                yield GaugeMetricFamily("whicharm_webhooks_failing_seconds", meaning, seconds)
                database_up = True
        yield GaugeMetricFamily("whicharm_redis_ready", "Whether Redis can count decisions", ready)
        yield GaugeMetricFamily("whicharm_database_up", "Whether SQL answers", database_up)
