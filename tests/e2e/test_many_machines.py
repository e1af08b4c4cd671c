"""Two nodes, Cluster and TLS."""

import os
import signal
from contextlib import ExitStack, closing

import pytest

from tests.support.callers import at_once
from tests.support.engines import Cluster, Postgres, RedisNode, free_port, self_signed
from tests.support.load import OUTAGE, Load
from tests.support.servers import KEYS, descendants, refusal, serve, wait_for
from whicharm.live import keys
from whicharm.live.store import Unavailable, connect
from whicharm.model.experiment import shard_of_name


def test_two_nodes_start_and_migrate_together_and_one_outlives_the_other(tmp_path):
    with Postgres("fsync=off") as postgres, RedisNode() as redis, ExitStack() as stack:
        env = KEYS | {"WHICHARM_REDIS_URL": redis.url, "WHICHARM_DATABASE_URL": postgres.url()}
        one, other = at_once(lambda name: stack.enter_context(serve(tmp_path / name, 1, env)), "ab")
        with Load(one, other) as load:
            assert load.answers.keys() == {"policy", "counted"}
            for pid in (one.process.pid, *descendants(one.process.pid)):
                os.kill(pid, signal.SIGKILL)
            load.meets("cut off")
            load.servers = [other]
            load.goes_on()
        load.verify(other, allowing=["cut off"])


def test_a_cluster_with_one_primary_down_counts_on_the_others(tmp_path):
    with Cluster() as redis, serve(tmp_path, 1, KEYS | {"WHICHARM_REDIS_URL": redis.url}) as server:
        names = {}
        for name in (f"test-{number}" for number in range(40)):
            key = keys.of_shard(shard_of_name(name)).status
            names[redis.nodes[0].client.execute_command("CLUSTER", "KEYSLOT", key) * 3 // 16384] = name
        with Load(server, names=[names[number] for number in range(3)]) as load:
            redis.nodes[0].kill()
            load.meets("fallback")
            reasons = [server.post("/choose", {"experiment": name, "user_id": "u"}) for name in load.names]
            assert [each["reason"] for each in reasons] == ["fallback", "policy", "policy"]
            load.sent |= {(name, "u") for name in load.names}
            path = f"/admin/experiments/{names[1]}/history?format=jsonl"
            wait_for(lambda: reasons[1]["decision_id"] in server.request("GET", path).text)
            redis.nodes[0].start()
            wait_for(lambda: server.request("GET", "/readyz").status == 200)
            load.goes_on()
        load.verify(server, OUTAGE)


def test_no_caller_waits_while_a_cluster_client_asks_frozen_servers_for_the_layout(monkeypatch):
    # On a busy machine a refused call can seem slow, and the open breaker would then answer every later one.
    monkeypatch.setattr("whicharm.live.store._SLOW_SECONDS", 60)
    with Cluster() as redis, closing(connect(redis.url)) as store:
        assert store.command("GET", "b") is None  # on the first primary
        redis.nodes[0].kill()
        for node in redis.nodes[1:]:
            node.process.send_signal(signal.SIGSTOP)

        def gives_up_waiting():
            with pytest.raises(Unavailable) as failure:
                store.command("GET", "b")
            return "asking the Cluster for its layout" in str(failure.value)

        wait_for(gives_up_waiting, seconds=15)


def test_rediss_works_and_checks_the_certificate(tmp_path):
    (certificate, key), port = self_signed(tmp_path), free_port()
    tls = [f"tls-port {port}", f"tls-cert-file {certificate}", f"tls-key-file {key}", "tls-auth-clients no"]
    with RedisNode(*tls):
        url = f"rediss://127.0.0.1:{port}"
        assert "certificate verify failed" in refusal(tmp_path / "x", env=KEYS | {"WHICHARM_REDIS_URL": url})
        with serve(tmp_path, 1, KEYS | {"WHICHARM_REDIS_URL": f"{url}?ssl_ca_certs={certificate}"}) as server:
            with Load(server) as load:
                load.goes_on()
            load.verify(server)
