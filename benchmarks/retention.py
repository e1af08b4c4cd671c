"""The database's size over a year of steady anonymous traffic, with 30 days' retention and without any.

The service's own code makes the year on a moved clock, for one experiment of each of five kinds.
PostgreSQL is vacuumed each day, since a day passes too quickly for autovacuum.

Usage: python -m benchmarks.retention [--postgres] [--trials-a-day N] [--days N]
"""

import argparse
import time
from contextlib import ExitStack, closing, contextmanager
from tempfile import TemporaryDirectory

from tests.support.engines import Postgres
from tests.support.servers import redis_server
from tests.support.service import Service
from tests.support.weeks import KINDS, Visitors
from whicharm.live.store import connect

RETAIN_DAYS = 30
# By then the oldest trials are being pruned, and the rollups' first growth is over.
SETTLED_DAY = 90


@contextmanager
def fresh_service(on_postgres):
    with ExitStack() as stack:
        if on_postgres:
            url = stack.enter_context(Postgres("fsync=off")).url()
        else:
            url = f"sqlite:///{stack.enter_context(TemporaryDirectory())}/history.db"
        store = stack.enter_context(closing(connect(stack.enter_context(redis_server()))))
        yield stack.enter_context(closing(Service(url, store)))


def megabytes(service):
    if service.database.engine.name == "sqlite":
        return (
            service.sql("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")[0][0] / 1e6
        )
    with closing(service.database.engine.raw_connection()) as pooled:
        pooled.driver_connection.autocommit = True
        pooled.driver_connection.execute("VACUUM ANALYZE")
        pooled.detach()
    own = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
    return float(service.sql(own)[0][0]) / 1e6


def sizes_by_day(service, days, trials_a_day):
    visitors, sizes = Visitors(service, *KINDS).create(window_seconds=7 * 86_400), {}
    for day in range(1, days + 1):
        visitors.play(1, trials_a_day // len(KINDS), user_share=0)
        sizes[day] = megabytes(service)
        if day % 30 == 0 or day == days:
            print(f"  day {day}: {sizes[day]:.2f} MB", flush=True)
    assert service.audit().faults == []
    return sizes


def growth_a_day(sizes, first_day):
    return (sizes[max(sizes)] - sizes[first_day]) / (max(sizes) - first_day)


def prune_backlog(service):
    """Turns retention on, checks that no report moves, and prints how fast the trials go."""
    before, rows = [service.report(name) for name in KINDS], service.sql("SELECT count(*) FROM trials")[0][0]
    started = time.perf_counter()
    service.retain(RETAIN_DAYS)
    seconds = time.perf_counter() - started
    pruned = rows - service.sql("SELECT count(*) FROM trials")[0][0]
    assert pruned and [service.report(name) for name in KINDS] == before
    print(
        f"  turning it on pruned {pruned:,} trials, {pruned / seconds:,.0f} a second, and changed no report"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--trials-a-day", type=int, default=5000)
    parser.add_argument("--days", type=int, default=365, help=f"more than {SETTLED_DAY}")
    options = parser.parse_args()
    print("Without retention")
    with fresh_service(options.postgres) as service:
        unbounded = growth_a_day(sizes_by_day(service, 2 * RETAIN_DAYS, options.trials_a_day), RETAIN_DAYS)
        prune_backlog(service)
    print(f"With {RETAIN_DAYS} days' retention")
    with fresh_service(options.postgres) as service:
        service.retain(RETAIN_DAYS)
        bounded = growth_a_day(sizes_by_day(service, options.days, options.trials_a_day), SETTLED_DAY)
    print(f"From day {SETTLED_DAY} it grows by {1000 * bounded:.1f} kB a day,", end=" ")
    print(f"which is {bounded / unbounded:.2%} of the {1000 * unbounded:,.0f} kB without retention.")


if __name__ == "__main__":
    main()
