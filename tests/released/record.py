"""Records what a released version stores, and what it says of that, for test_upgrades.py.

Run it with the release's own code, from a checkout of that commit:

    PYTHONPATH=. .venv/bin/python path/to/record.py path/to/tests/released/COMMIT
"""

import base64
import gzip
import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from tests.support.engines import Postgres, postgres_program
from tests.support.servers import redis_server
from tests.support.service import Service
from whicharm.live.store import connect

PAYLOADS = [
    {"name": "ä", "payload": {"b": [1, 2.5, None], "a": "ü"}, "prior": {"alpha": 3, "beta": 9}},
    {"name": "=b", "payload": "text"},
    {"name": "off", "enabled": False},
]
REVENUE = {"reward_range": [0, 100], "clip_rewards": True}
EXPERIMENTS = {
    "default": {},
    "payloads": {"variants": PAYLOADS, "description": "Größe"},
    **{policy: {"policy": policy} for policy in ("thompson", "ucb1", "kl_ucb", "uniform")},
    "ucb": {"policy": {"name": "ucb", "horizon": 1000}, "min_share": 0.1},
    "decide": {"goal": "decide"},
    "revenue": REVENUE | {"missing_reward": 5},
    "sum": REVENUE | {"aggregate": "sum"},
    "fading": {"half_life_seconds": 600},
    "segments": {"segments": ["eu", "us"]},
    "eligible": {"variants": [f"v{n}" for n in range(40)]},
    "ramp": {"traffic": 0.5, "simulated": True, "ends_at": "2040-01-01T00:00:00Z"},
    "automatic": {"auto_conclude": True, "policy": "uniform", "archive_after_seconds": 10**6},
    **{name: {} for name in ("widened", "grown", "paused", "concluded", "archived")},
}
CHANGES = {
    "widened": {"window_seconds": 200, "reward_range": [0, 2]},
    "grown": {"variants": ["c"]},
    "paused": {"state": "paused"},
    "concluded": {"state": "concluded", "winner": "b"},
    "archived": {"state": "archived"},
}


def visit(service, random, name, wave, count):
    requests = []
    for number in range(count):
        request = {"experiment": name, "user_id": f"{wave}-{number}" if number % 2 else None}
        if name == "segments":
            request["segment"] = random.choice(["eu", "us"])
        if name == "eligible":
            request["eligible"] = [f"v{n}" for n in random.sample(range(6), 3)]
        requests.append(request)
    decisions = service.ok("POST", "/choose/batch", {"requests": requests})["results"]
    rates = {"a": 0.05, "b": 0.9} if name == "automatic" else {"b": 0.4}
    reward(service, name, [each for each in decisions if random.random() < rates.get(each["variant"], 0.2)])
    return decisions


def reward(service, name, decisions, event_id="order"):
    amount = 70 if name in ("revenue", "sum") else 1
    service.reward_many(decisions, reward=amount, event_id=event_id)
    if name == "sum":
        service.reward_many(decisions[::2], reward=amount, event_id=f"second {event_id}")


def play(service):
    """Leaves matured trials, open ones, and events of each kind that SQL does not have yet."""
    random, bodies, first = Random(0), {}, {}
    for name, fields in EXPERIMENTS.items():
        bodies[name] = {"name": name, "variants": ["a", "b"], "window_seconds": 100} | fields
        service.ok("POST", "/admin/experiments", bodies[name])
        first[name] = visit(service, random, name, "matured", 150 if name == "automatic" else 40)
    service.clock.advance(110)
    service.drain()
    for name in EXPERIMENTS:
        reward(service, name, first[name][:8], "late")
        visit(service, random, name, "open", 16)
    for name, change in CHANGES.items():
        service.patch(name, **change)
    service.ok("POST", "/admin/erasures", {"user_id": "matured-1"})
    service.clock.advance(2)
    service.drain()
    for name in EXPERIMENTS:
        visit(service, random, name, "undrained", 16)
    experiment = service.parts.history.experiment("default")
    user_hash = service.parts.history.signer.user_hash("open-1")
    service.parts.shards.live[experiment.shard].erase([experiment.id], "open-1", user_hash)
    return bodies


def record(database_url, dump):
    with redis_server() as redis_url, closing(connect(redis_url)) as store:
        service = Service(database_url, store)
        bodies = play(service)
        redis = {
            key.decode(): base64.b64encode(value).decode() for key, value in service.redis_contents().items()
        }
        stored = {"now_ms": service.clock(), "bodies": bodies, "sql": dump(), "redis": redis}
        said = {
            name: {part: service.read(part, name) for part in ("report", "changes")}
            | {
                "definition": service.ok("GET", f"/admin/experiments/{name}"),
                "history": service.history(name),
            }
            for name in bodies
        }
        service.close()
        return stored | {"said": said}


def dump_sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        return "\n".join(connection.iterdump())


def dump_postgres(url):
    text = subprocess.check_output([postgres_program("pg_dump"), "--inserts", "--no-owner", url], text=True)
    return "\n".join(line for line in text.split("\n") if not line.startswith(("--", "\\")))


if __name__ == "__main__":
    with TemporaryDirectory() as folder, Postgres() as postgres:
        recorded = {
            "sqlite": record(f"sqlite:///{folder}/history.db", lambda: dump_sqlite(f"{folder}/history.db")),
            "postgres": record(postgres.url(), lambda: dump_postgres(postgres.url())),
        }
    for engine, contents in recorded.items():
        packed = gzip.compress(json.dumps(contents).encode(), mtime=0)
        Path(f"{sys.argv[1]}-{engine}.json.gz").write_bytes(packed)
