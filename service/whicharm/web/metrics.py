"""Prometheus metrics. No label holds anything that a caller can make up."""

import os
from collections import Counter as Tally
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from sqlalchemy.exc import SQLAlchemyError

from whicharm.history.mirror import Mirror
from whicharm.history.reader import History
from whicharm.live.store import Unavailable
from whicharm.model.clock import Clock
from whicharm.model.decisions import Decision, Outcome
from whicharm.problems import Problem
from whicharm.sync.shards import Shards

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10)


class Metrics:
    def __init__(self, stores: Collector) -> None:
        # In a worker the values live in files, which any worker can add up.
        self._registry = CollectorRegistry()
        shared = FOLDER_VARIABLE in os.environ
        own = None if shared else self._registry
        if shared:
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
        self._registry.register(stores)
        self._requests = Counter("whicharm_requests", "HTTP requests", ["route", "status"], registry=own)
        self._seconds = Histogram(
            "whicharm_request_seconds", "Time to answer", ["route"], buckets=_BUCKETS, registry=own
        )
        self._decisions = Counter("whicharm_decisions", "Decisions given", ["reason"], registry=own)
        self._fallbacks = Counter("whicharm_fallbacks", "Decisions that Redis could not take", registry=own)
        self._rewards = Counter("whicharm_rewards", "Rewards answered", ["status"], registry=own)
        # Finding a series by its labels costs more than counting in it.
        self._series = cache(
            lambda route, status: (self._requests.labels(route, status), self._seconds.labels(route))
        )

    def count_request(self, route: str, status: int, seconds: float) -> None:
        requests, latency = self._series(route, status)
        requests.inc()
        latency.observe(seconds)

    def count_decisions(self, answers: Iterable[Decision | Problem]) -> None:
        for reason, count in Tally(each.reason for each in answers if isinstance(each, Decision)).items():
            self._decisions.labels(reason).inc(count)
            if reason == "fallback":
                self._fallbacks.inc(count)

    def count_rewards(self, answers: Iterable[Outcome | Problem]) -> None:
        statuses = (
            each.status if isinstance(each, Outcome) else "unavailable" if each.status == 503 else "refused"
            for each in answers
        )
        for status, count in Tally(statuses).items():
            self._rewards.labels(status).inc(count)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class Stores(Collector):
    """Read at each scrape, so that a dead writer cannot leave a good figure standing."""

    def __init__(self, shards: Shards, mirror: Mirror, history: History, clock: Clock) -> None:
        self._shards = shards
        self._mirror = mirror
        self._history = history
        self._clock = clock

    def collect(self) -> Iterator[Metric]:
        ready = database_up = False
        with suppress(Unavailable):
            backlog = sum(shard.peek().backlog for shard in self._shards.live)
            yield GaugeMetricFamily("whicharm_writer_backlog", "Batches of events not yet in SQL", backlog)
            lag_ms = max(shard.lag_ms(self._clock()) for shard in self._shards.live)
            yield GaugeMetricFamily("whicharm_writer_lag_seconds", "The age of the oldest", lag_ms / 1000)
            ready = self._shards.can_count()
        with suppress(SQLAlchemyError):
            if self._mirror.refresh(0, patience_seconds=2):
                yield GaugeMetricFamily(
                    "whicharm_set_aside", "Events that SQL refused", self._history.set_aside()
                )
                failing = GaugeMetricFamily(
                    "whicharm_failing_jobs", "Experiments whose job fails", labels=["job_name"]
                )
                for job, count in self._history.failing_jobs().items():
                    failing.add_metric([job], count)
                yield failing
                database_up = True
        yield GaugeMetricFamily("whicharm_redis_ready", "Whether Redis can count decisions", ready)
        yield GaugeMetricFamily("whicharm_database_up", "Whether SQL answers", database_up)
