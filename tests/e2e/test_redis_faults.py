"""An outside Redis fails in each way, under load, and `serve` is never restarted."""

import json
import shutil
import socket
import statistics
import time
from contextlib import contextmanager

import pytest

from tests.support.engines import RedisNode
from tests.support.load import OUTAGE, USER_PREFIX, Load
from tests.support.servers import KEYS, serve, wait_for
from whicharm.live.topologies import TIMEOUT_SECONDS

PASSWORD = "a-password-for-tests"


@pytest.fixture(scope="module")
def redis():
    with RedisNode("appendonly yes", "appendfsync always", f"user service on >{PASSWORD} ~* +@all") as node:
        yield node


@pytest.fixture(scope="module")
def server(tmp_path_factory, redis):
    env = KEYS | {"WHICHARM_REDIS_URL": redis.url.replace("//", f"//service:{PASSWORD}@")}
    with serve(tmp_path_factory.mktemp("faults"), env=env) as server:
        yield server


@contextmanager
def stopped(redis):
    redis.kill()
    try:
        yield
    finally:
        redis.start()


frozen = RedisNode.frozen


@contextmanager
def read_only(redis):
    with socket.create_server(("127.0.0.1", 0)) as silent_primary:
        redis.client.replicaof(*silent_primary.getsockname())
        try:
            yield
        finally:
            redis.client.replicaof("NO", "ONE")


@contextmanager
def full(redis):
    redis.client.config_set("maxmemory", 1)
    try:
        yield
    finally:
        redis.client.config_set("maxmemory", 0)


@pytest.mark.parametrize("fault", [stopped, frozen, read_only, full])
def test_an_outage_gives_fallbacks_and_503_at_once_and_a_retry_counts_once(server, redis, fault):
    # No worker has served this one before the outage.
    name = f"concluded-{fault.__name__}"
    server.post("/admin/experiments", {"name": name, "variants": ["old", "new"]})
    server.request("PATCH", f"/admin/experiments/{name}", {"state": "concluded", "winner": "new"})
    with Load(server) as load:
        visitor = (load.names[0], f"{USER_PREFIX}patient")
        request = {"experiment": visitor[0], "user_id": visitor[1]}
        load.sent.add(visitor)
        load.trials[visitor] = server.post("/choose", request)
        reward = {"decision_id": load.trials[visitor]["decision_id"]}
        with fault(redis):
            seconds = []
            for user in (f"{USER_PREFIX}timed-{number}" for number in range(30)):
                load.sent.add((visitor[0], user))  # a frozen Redis runs it once it thaws
                started = time.monotonic()
                decision = server.post("/choose", {"experiment": visitor[0], "user_id": user})
                seconds.append(time.monotonic() - started)
                assert (decision["reason"], decision["variant"]) == ("fallback", "old")
            # By order of magnitude: waiting for Redis each time would cost its timeout.
            assert statistics.median(seconds) < TIMEOUT_SECONDS / 5
            assert max(seconds) < TIMEOUT_SECONDS * 5
            assert server.post("/choose", {"experiment": name})["variant"] == "new"
            assert server.request("POST", "/choose", {"experiment": "absent"}).status == 404
            refused = server.request("POST", "/reward", reward)
            assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
            assert [server.request("GET", path).status for path in ("/healthz", "/readyz")] == [200, 503]
            assert server.metrics()["whicharm_redis_ready"] == 0
        load.goes_on()
        assert server.post("/reward", {"decision_id": decision["decision_id"]})["status"] == "ignored"
    load.verify(server, OUTAGE)


def test_nobody_notices_a_flushed_script_cache(server, redis):
    with Load(server) as load:
        for _ in range(3):
            redis.client.script_flush()
            load.goes_on()
    load.verify(server)


def test_an_emptied_redis_is_rebuilt_unasked(server, redis):
    with Load(server) as load:
        before = wait_for(lambda: len(rows := load.stored(server)) > 50 and rows)
        redis.client.flushall()
        load.goes_on()
    load.verify(server, OUTAGE, surviving=before)


def test_a_redis_restored_from_an_old_backup_is_rebuilt_unasked(server, redis, tmp_path):
    files = redis.folder / "appendonlydir"
    with Load(server) as load:
        with frozen(redis):
            shutil.copytree(files, tmp_path / "backup")
            backed_up = len(load.sent)
        before = wait_for(lambda: len(rows := load.stored(server)) > backed_up + 100 and rows)
        with stopped(redis):
            shutil.rmtree(files)
            shutil.copytree(tmp_path / "backup", files)
        load.goes_on()
    load.verify(server, OUTAGE, surviving=before)


def test_logs_are_json_and_hold_no_key_password_or_user_id(server, redis):
    start = len(server.log.read_text())
    with Load(server) as load:
        path = f"/admin/experiments/{load.names[0]}/users/{USER_PREFIX}0-0"
        assert server.request("GET", path, key="a-wrong-key-for-tests").status == 401
        assert server.request("GET", path + "x" * 9000).status in (400, 414)
        with frozen(redis):
            load.meets("fallback")
        load.goes_on()
    text = server.log.read_text()
    entries = [json.loads(line) for line in text[start:].splitlines()]
    assert all(entry.keys() >= {"time", "level", "message"} for entry in entries)
    assert any(entry["message"].startswith("Redis does not answer") for entry in entries)
    assert not [each for each in (*KEYS.values(), "a-wrong-key", PASSWORD, USER_PREFIX) if each in text]
