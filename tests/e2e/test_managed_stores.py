"""Redis and PostgreSQL as managed services run them: behind names that move, and with commands refused."""

import re
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg
import pytest

from tests.support.docs import code_blocks
from tests.support.engines import (
    Cluster,
    Postgres,
    RedisNode,
    cluster_with_replica,
    free_port,
    replica_of,
    wait_until_replicated,
)
from tests.support.load import OUTAGE, Load
from tests.support.proxies import MovingAddress
from tests.support.servers import KEYS, run_whicharm, serve, wait_for
from whicharm.live import servers
from whicharm.live.store import connect

QUICK_SYNC = "repl-diskless-sync-delay 0"


def test_a_redis_that_fails_over_behind_its_name_is_followed(tmp_path):
    with (
        RedisNode(QUICK_SYNC) as old,
        replica_of(old, QUICK_SYNC) as new,
        MovingAddress(old.port) as name,
        serve(tmp_path, 2, KEYS | {"WHICHARM_REDIS_URL": f"redis://127.0.0.1:{name.port}"}) as server,
    ):
        with Load(server) as load:
            for _ in range(2):
                old.client.execute_command("FAILOVER", "TO", "127.0.0.1", new.port)
                wait_for(lambda new=new: new.client.info()["role"] == "master")
                name.target_port, old, new = new.port, new, old
                wait_until_replicated(old)
                load.goes_on()
        load.verify(server, OUTAGE)


def test_a_cluster_whose_nodes_all_come_back_elsewhere_is_found_by_its_name(tmp_path):
    with Cluster() as cluster, MovingAddress(cluster.nodes[0].port) as name:
        env = KEYS | {"WHICHARM_REDIS_URL": f"redis+cluster://127.0.0.1:{name.port}"}
        with serve(tmp_path, 1, env) as server:
            with Load(server) as load:
                for node in cluster.nodes:
                    node.kill()
                for node in cluster.nodes:
                    node.move(free_port())
                name.target_port = cluster.nodes[0].port
                load.goes_on()
            load.verify(server, OUTAGE)


def test_a_standby_is_passed_over_and_a_read_only_database_is_an_outage(tmp_path):
    def set_read_only(value):
        with psycopg.connect(
            primary.url(), autocommit=True, options="-c default_transaction_read_only=off"
        ) as admin:
            admin.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            admin.execute("SELECT pg_reload_conf()")
        wait_for(lambda: server.metrics()["whicharm_database_up"] == (value == "off"))

    with Postgres("fsync=off") as standby, Postgres("fsync=off") as primary:
        standby.stop()
        Path(standby.folder, "standby.signal").touch()
        standby.start()
        url = f"postgresql://tester@127.0.0.1:{standby.port},127.0.0.1:{primary.port}/postgres"
        with serve(tmp_path, 1, KEYS | {"WHICHARM_DATABASE_URL": url}) as server:
            with Load(server) as load:
                set_read_only("on")
                path = f"/admin/experiments/{load.names[0]}"
                assert server.request("PATCH", path, {"description": "new"}).status == 503
                load.goes_on()
                report = run_whicharm("report", load.names[0], env={"WHICHARM_DATABASE_URL": primary.url()})
                assert report.returncode == 0, report.stderr
                set_read_only("off")
            load.verify(server)


def test_the_documented_acl_is_enough_and_no_answer_waits_for_sql(tmp_path):
    rules = re.search(r"ACL SETUSER (.*)", code_blocks("docs/operations/deploying.md", "redis")[0])[1]
    durable = "appendonly yes", "appendfsync always", f"user {rules}"
    with ExitStack() as stack:
        url, primary, _ = stack.enter_context(cluster_with_replica(*durable))
        url = url.replace("//", "//whicharm:PASSWORD@")
        database = stack.enter_context(Postgres("fsync=off"))
        env = KEYS | {"WHICHARM_REDIS_URL": url, "WHICHARM_DATABASE_URL": database.url()}
        server = stack.enter_context(serve(tmp_path, 1, env))
        with Load(server) as load, database.frozen():
            load.goes_on()
        load.verify(server, OUTAGE)
        assert primary.client.acl_log() == []
        with closing(connect(url)) as store:
            assert servers.inspect(store) == ([], [])


@pytest.mark.parametrize(
    ("denied", "words"), [("config", "`appendfsync` is unknown"), ("wait", "refuses WAIT")]
)
def test_a_refusal_that_costs_safety_or_speed_is_named_at_the_start(denied, words):
    lines = "appendonly yes", "appendfsync always", f"user service on >word ~* +@all -{denied}"
    with RedisNode(*lines) as redis:
        with closing(connect(redis.url.replace("//", "//service:word@"))) as store:
            (warning,) = servers.inspect(store).warnings
        with closing(connect(redis.url)) as store:
            assert servers.inspect(store) == ([], [])
    assert words in warning


def test_a_clean_stop_logs_no_outage(tmp_path):
    for _ in range(3):
        with serve(tmp_path, workers=1) as server:
            server.post("/admin/experiments", {"name": "test", "variants": ["a", "b"]})
        assert '"warning"' not in server.log.read_text() and '"error"' not in server.log.read_text()
