"""Work whose size a caller sets, beside a bystander. Each case prepares, yields, and then does its worst."""

import sqlite3
import time
from contextlib import closing
from random import Random

from benchmarks.speed.isolation import watched
from benchmarks.speed.rig import KEYS, ratio
from tests.support.load import settle
from tests.support.servers import serve, wait_for


def _create(server, count, **fields):
    names = ["big", *(f"big{number}" for number in range(1, count))]
    for name in names:
        server.post("/admin/experiments", {"name": name, "variants": ["a", "b"]} | fields)
    return names


def _batch(server, path, requests):
    return server.post(f"{path}/batch", {"requests": requests})["results"]


def _rows(server, query):
    with closing(sqlite3.connect(server.data_dir / "history.db")) as history:
        return history.execute(query).fetchone()[0]


def erasure(server):
    """An account with 5,000 devices, most of which have a trial of their own in each of 30 experiments."""
    for name in _create(server, 30):
        for start in range(0, 5000, 1000):
            devices = (f"device-{number}" for number in range(start, start + 1000))
            _batch(
                server,
                "/choose",
                [{"experiment": name, "user_id": "account", "anonymous_id": each} for each in devices],
            )
    yield
    assert _rows(server, "SELECT count(*) FROM links") == 5000
    started = time.monotonic()
    server.post("/admin/erasures", {"user_id": "account"})
    ratio("    the erasure, in seconds", time.monotonic() - started, at_most=2)
    assert _rows(server, "SELECT count(*) FROM links") == 0


def rewards_everywhere(server):
    """1,000 rewards by user and metric in one batch, each user in 250 experiments."""
    for name in _create(server, 250, metric="order"):
        _batch(server, "/choose", [{"experiment": name, "user_id": user} for user in range(1000)])
    yield
    started = time.monotonic()
    results = _batch(server, "/reward", [{"user_id": user, "metric": "order"} for user in range(1000)])
    print(f"    the batch: {time.monotonic() - started:.1f} s")
    assert [each["status"] for result in results for each in result["results"]] == ["counted"] * 250_000


def distinct_features(server):
    """100,000 trials of 32 features, each value 256 characters long and never seen again."""
    features, random = [f"f{number}" for number in range(32)], Random(0)
    _create(server, 1, features=features, window_seconds=1)
    yield
    for _ in range(1000):
        contexts = ({name: random.randbytes(128).hex() for name in features} for _ in range(100))
        decisions = _batch(server, "/choose", [{"experiment": "big", "context": each} for each in contexts])
        server.post("/reward", {"decision_id": decisions[0]["decision_id"]})
    wait_for(lambda: time.sleep(0.5) or _rows(server, "SELECT due_trials FROM models") > 100_000)


def expired_draws(server):
    """300,000 deferred decisions that expire together, after their experiment has stopped."""
    _create(server, 1, window_seconds=30)
    for start in range(0, 300_000, 1000):
        _batch(
            server,
            "/choose",
            [{"experiment": "big", "user_id": start + n, "defer": True} for n in range(1000)],
        )
    server.request("PATCH", "/admin/experiments/big", {"state": "paused"})
    yield
    wait_for(lambda: time.sleep(0.5) or not _rows(server, "SELECT count(*) FROM draws"))


def stalls(folder):
    for case in (erasure, rewards_everywhere, distinct_features, expired_draws):
        with serve(folder / case.__name__, env=KEYS) as server:
            next(steps := case(server))
            settle(server)
            with watched(server, case.__name__):
                next(steps, None)
            assert server.run("check").returncode == 0
