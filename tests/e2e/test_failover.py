"""What was acknowledged outlives the primary, however far behind its replica is."""

import re
import sqlite3
import time
from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.support.engines import (
    RedisNode,
    Sentinels,
    cluster_with_replica,
    replica_of,
)
from tests.support.load import OUTAGE, Load
from tests.support.proxies import MovingAddress
from tests.support.servers import KEYS, serve, wait_for
from tests.support.service import Service
from whicharm.live.store import connect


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


@pytest.mark.parametrize("topology", [plain, cluster_with_replica])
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


@contextmanager
def behind_a_name(tmp_path):
    """Gives a service in this process, and a block in which the replica lags and then takes over."""

    @contextmanager
    def lagging():
        with cut_off(replica, primary):
            yield
            primary.kill()
        replica.client.replicaof("NO", "ONE")
        name.target_port = replica.port
        stack.enter_context(replica_of(replica))

    with ExitStack() as stack:
        _, primary, replica = stack.enter_context(plain())
        replica.client.config_set("repl-diskless-sync-delay", 0)
        name = stack.enter_context(MovingAddress(primary.port))
        store = stack.enter_context(closing(connect(f"redis://127.0.0.1:{name.port}")))
        service = stack.enter_context(closing(Service(f"sqlite:///{tmp_path}/history.db", store)))
        service.create(features=["plan"])
        yield service, lagging


def test_events_that_a_lagging_replica_still_holds_do_not_undo_an_erasure(tmp_path):
    with behind_a_name(tmp_path) as (service, lagging):
        service.choose(anonymous_id="phone")
        service.choose(user_id="account", anonymous_id="phone")
        service.choose(user_id="lurker", defer=True, context={"plan": "secret"})
        service.store.command("WAIT", 1, 1000)
        with lagging():
            for user_id in ("phone", "lurker"):
                service.ok("POST", "/admin/erasures", {"user_id": user_id})
        assert (service.report()["trials"], service.audit().faults) == (1, [])
        assert not re.findall('phone|account|lurker|secret"', str(list(service.sql_contents().values())))


def test_a_new_primary_that_lacks_a_trial_does_not_vouch_that_there_is_none(tmp_path):
    with behind_a_name(tmp_path) as (service, lagging):
        with lagging():
            service.choose(anonymous_id="phone")
            assert service.report()["trials"] == 1
        link = service.send("POST", "/identify", {"user_id": "account", "anonymous_id": "phone"})
        reward = service.send("POST", "/reward", {"anonymous_id": "phone", "metric": "reward"})
        assert (link.status_code, reward.status_code) == (503, 503)


def test_what_a_lagging_primary_drew_in_vain_does_not_displace_a_deferred_decision(tmp_path):
    with behind_a_name(tmp_path) as (service, lagging):
        with lagging():
            service.choose(user_id="u", defer=True)
            service.drain()
            ((drawn_at_ms,),) = service.sql("SELECT decided_at_ms FROM draws")
        service.clock.advance(1)
        wait_for(lambda: not service.choose(user_id="u")["counted"] and service.redis_counts().trials.any())
        assert (service.report()["trials"], service.audit().faults) == (0, [])
        assert service.sql("SELECT decided_at_ms FROM draws") == [(drawn_at_ms,)]
