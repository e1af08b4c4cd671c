"""Prometheus metrics. No label holds anything that a caller can make up."""

import mmap
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from http import HTTPStatus
from itertools import accumulate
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
    """A row of counters for each worker, in memory that they all inherit.

    prometheus-client would map files instead, and on a full disk that kills a worker with SIGBUS.
    """

    def __init__(self, rows: int = 1) -> None:
        self._table = np.frombuffer(mmap.mmap(-1, rows * _COUNTERS_A_WORKER * 8)).reshape(rows, -1)
        self.rows = rows
        self.own_row = 0  # set in each worker, which then counts on from the one that it replaces

    def own(self) -> memoryview:
        return memoryview(self._table[self.own_row])

    def totals(self) -> list[float]:
        return list(self._table.sum(0).tolist())


class Metrics(Collector):
    def __init__(self, stores: Collector, table: CounterTable) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._registry.register(stores)
        self._table = table
        self._own = table.own()
        self._lock = threading.Lock()
        self._routes: list[str] = []
        self._places: dict[object, int] = {}

    def name_routes(self, rules: Iterable[str]) -> None:
        """Gives each series its place in a row, which is the same in every worker."""
        self._routes = [*sorted(set(rules)), "unknown"]
        series = [
            "flask",
            *(("decisions", reason) for reason in _REASONS),
            *(("rewards", status) for status in _STATUSES),
            *(
                (route, part)
                for route in self._routes
                for part in (*_HTTP_STATUSES, "seconds", *map(str, _BUCKETS))
            ),
        ]
        self._places = {key: place for place, key in enumerate(series)}

    def count_request(self, route: str, status: int, seconds: float) -> None:
        own, sum_at = self._own, self._places[route, "seconds"]
        with self._lock:
            own[self._places[route, status]] += 1
            own[sum_at] += seconds  # type: ignore[call-overload]
            own[sum_at + 1 + bisect_left(_BUCKETS, seconds)] += 1

    def count_flask_request(self) -> None:
        self._count(["flask"])

    def count_decisions(self, answers: Iterable[Decision | Problem]) -> None:
        self._count(("decisions", each.reason) for each in answers if isinstance(each, Decision))

    def count_rewards(self, answers: Iterable[Outcome | Problem]) -> None:
        self._count(
            (
                "rewards",
                each.status
                if isinstance(each, Outcome)
                else "unavailable"
                if each.status == 503
                else "refused",
            )
            for each in answers
        )

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """A series that an alert reads is there from the start, or its first rise would not show."""
        totals = dict(zip(self._places, self._table.totals(), strict=False))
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
        yield CounterMetricFamily(
            "whicharm_fallbacks", "Decisions that Redis could not take", totals["decisions", "fallback"]
        )
        yield CounterMetricFamily(
            "whicharm_flask_requests", "Requests handed to Flask's threads", totals["flask"]
        )

    def _count(self, series: Iterable[object]) -> None:
        for key, count in Counter(series).items():
            with self._lock:
                self._own[self._places[key]] += count


class Stores(Collector):
    """Read at each scrape, so that a dead writer cannot leave a good figure standing."""

    def __init__(
        self, shards: Shards, sql_definitions: SqlDefinitionCache, reports: Reports, clock: Clock
    ) -> None:
        self._shards = shards
        self._sql_definitions = sql_definitions
        self._reports = reports
        self._clock = clock

    def collect(self) -> Iterator[Metric]:
        ready = database_up = False
        with suppress(Unavailable):
            backlog = sum(shard.peek().backlog for shard in self._shards.live)
            yield GaugeMetricFamily("whicharm_writer_backlog", "Batches of events not yet in SQL", backlog)
            lag_ms = max(shard.lag_ms(self._clock()) for shard in self._shards.live)
            yield GaugeMetricFamily("whicharm_writer_lag_seconds", "The age of the oldest", lag_ms / 1000)
            ready = self._shards.can_count()
        with suppress(DatabaseError):
            if self._sql_definitions.refresh(patience_seconds=2):
                yield GaugeMetricFamily(
                    "whicharm_set_aside", "Events that SQL refused", self._reports.dead_letters()
                )
                failing = GaugeMetricFamily(
                    "whicharm_failing_jobs", "Experiments whose job fails", labels=["job_name"]
                )
                for job, count in self._reports.failing_jobs().items():
                    failing.add_metric([job], count)
                yield failing
                database_up = True
        yield GaugeMetricFamily("whicharm_redis_ready", "Whether Redis can count decisions", ready)
        yield GaugeMetricFamily("whicharm_database_up", "Whether SQL answers", database_up)
