"""What was acknowledged outlives the primary, however far behind its replica is."""

import sqlite3
import time
from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.support.engines import RedisNode, Sentinels, free_port, replica_of, wait_until_replicated
from tests.support.load import OUTAGE, Load
from tests.support.servers import KEYS, serve, wait_for


@contextmanager
def cut_off(replica, primary):
    with replica.frozen():
        primary.client.execute_command("CLIENT", "KILL", "TYPE", "replica")
        yield


@contextmanager
def locked(server):
    with closing(sqlite3.connect(server.data_dir / "history.db", timeout=30)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        yield


def test_a_failover_to_a_lagging_replica_loses_nothing(tmp_path):
    with Sentinels() as redis, serve(tmp_path, 2, KEYS | {"WHICHARM_REDIS_URL": redis.url}) as server:
        with Load(server) as load:
            with cut_off(redis.replica, redis.primary):
                load.meets("counted", 200)
                redis.primary.kill()
            load.meets("fallback")
            load.goes_on()
        assert redis.replica.client.info()["role"] == "master"
        load.verify(server, OUTAGE)


def test_with_sql_away_a_failover_loses_nothing_that_the_replica_confirmed(tmp_path):
    with Sentinels() as redis, serve(tmp_path, 1, KEYS | {"WHICHARM_REDIS_URL": redis.url}) as server:
        with Load(server) as load:
            with locked(server):
                load.goes_on()
                redis.primary.kill()
                wait_for(lambda: redis.replica.client.info()["role"] == "master")
            load.goes_on()
        load.verify(server, OUTAGE)


@contextmanager
def plain():
    with RedisNode("repl-diskless-sync-delay 0") as primary, replica_of(primary) as replica:
        yield primary.url, primary, replica


@contextmanager
def cluster():
    with ExitStack() as stack:
        buses = [free_port() for _ in range(2)]
        lines = ("cluster-enabled yes", "repl-diskless-sync-delay 0")
        primary, replica = (stack.enter_context(RedisNode(*lines, f"cluster-port {bus}")) for bus in buses)
        primary.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        replica.client.execute_command("CLUSTER", "MEET", "127.0.0.1", primary.port, buses[0])
        own_id = primary.client.execute_command("CLUSTER", "MYID")
        wait_for(lambda: own_id in replica.client.execute_command("CLUSTER", "NODES"))
        replica.client.execute_command("CLUSTER", "REPLICATE", own_id)
        wait_for(lambda: b"cluster_state:ok" in primary.client.execute_command("CLUSTER", "INFO"))
        wait_until_replicated(primary)
        yield primary.url.replace("redis:", "redis+cluster:"), primary, replica


@pytest.mark.parametrize("topology", [plain, cluster])
def test_nothing_is_vouched_for_while_the_replica_and_sql_are_both_away(tmp_path, topology):
    def reason(user):
        return server.post("/choose", {"experiment": "test", "user_id": user})["reason"]

    def reward_status():
        return server.request("POST", "/reward", {"experiment": "test", "user_id": "first"}).status

    with (
        topology() as (url, primary, replica),
        serve(tmp_path, 1, KEYS | {"WHICHARM_REDIS_URL": url}) as server,
    ):
        server.post("/admin/experiments", {"name": "test", "variants": ["a", "b"]})
        with locked(server):
            wait_for(lambda: reason("first") == "sticky" and reward_status() == 200)
        with cut_off(replica, primary):
            wait_for(lambda: reason("second") == "sticky")
            with locked(server):
                assert (reason("first"), reward_status()) == ("fallback", 503)
                time.sleep(0.2)
                assert {reason(f"unseen-{n}") for n in range(50)} == {"fallback"}
            wait_for(lambda: reason("first") == "sticky")
            # Those who were shown the fallback meanwhile have not been counted.
            assert server.get("/admin/experiments/test/report")["trials"] == 2
