"""Through a real nginx, with the docs' block and with its defaults."""

import json
import os
import signal
import sqlite3
from contextlib import closing, contextmanager

import pytest
import urllib3

from tests.support.load import settle
from tests.support.proxies import nginx
from tests.support.servers import child, descendants, serve

PUBLIC = "a-public-key-for-tests"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    env = {"WHICHARM_PUBLIC_KEYS": PUBLIC, "WHICHARM_PUBLIC_RATE_LIMIT": "3"}
    with serve(tmp_path_factory.mktemp("nginx"), workers=1, env=env) as running:
        for name in ("page", "long"):
            running.post("/admin/experiments", {"name": name, "variants": ["a", "b"], "public": True})
        for _ in range(100):
            running.post("/choose/batch", {"requests": [{"experiment": "long"}] * 1000})
        settle(running)
        yield running


@contextmanager
def through_nginx(server, documented, source="127.0.0.1"):
    with nginx(server.url, documented=documented) as (url, certificate):
        options = {"ca_certs": certificate} if documented else {}
        with urllib3.PoolManager(retries=False, timeout=60, source_address=(source, 0), **options) as pool:

            def send(method, path, body=None, key=server.keys.admin[0], headers=(), **options):
                headers = {"Authorization": f"Bearer {key}", **dict(headers)}
                return pool.request(method, url + path, json=body, headers=headers, **options)

            yield url, send


def test_on_pooled_connections_only_admin_calls_reach_flask(server):
    before = server.metrics()["whicharm_flask_requests_total"]
    with through_nginx(server, documented=True) as (_, send):
        for number in range(10):
            assert send("GET", "/admin/experiments/page").status == 200
            decision = send("POST", "/choose", {"experiment": "page", "user_id": number}).json()
            assert (
                send("POST", "/reward", {"decision_id": decision["decision_id"]}).json()["status"]
                == "counted"
            )
            assert (
                send("POST", "/ofrep/v1/evaluate/flags/page", {"context": {"targetingKey": "u"}}).status
                == 200
            )
        variants = [{"name": f"v{n}", "payload": "x" * 16_000} for n in range(100)]
        assert send("POST", "/admin/experiments", {"name": "large", "variants": variants}).status == 201
    assert server.metrics()["whicharm_flask_requests_total"] == before + 12  # with this scrape


def test_each_visitor_behind_the_proxy_has_a_rate_limit_of_their_own(server):
    def reasons(address):
        batch = {"requests": [{"experiment": "page"}] * 4}
        reply = send("POST", "/choose/batch", batch, PUBLIC, {"X-Forwarded-For": address, "Origin": url})
        return [each["reason"] for each in reply.json()["results"]]

    # This test is on loopback, so it stands for a load balancer in front of nginx.
    with through_nginx(server, documented=True) as (url, send):
        assert reasons("203.0.113.1") == reasons("203.0.113.2") == ["policy"] * 3 + ["limited"]


def test_the_services_own_origin_is_known_though_nginx_rewrites_the_host(server):
    with through_nginx(server, documented=False) as (url, send):
        statuses = [
            send(
                "POST", "/choose", {"experiment": "page"}, PUBLIC, {"Origin": url, "Sec-Fetch-Site": site}
            ).status
            for site in ("same-origin", "cross-site")
        ]
    assert statuses == [200, 403]


@contextmanager
def sql_fault(server):
    with closing(sqlite3.connect(server.data_dir / "history.db", timeout=30)) as connection:
        connection.execute("ALTER TABLE allocations RENAME TO away")
        try:
            yield
        finally:
            connection.execute("ALTER TABLE away RENAME TO allocations")


@contextmanager
def worker_killed(server):
    (worker,) = descendants(child(server, "web server"))
    os.kill(worker, signal.SIGKILL)
    yield


@pytest.mark.parametrize("documented", [True, False], ids=["documented", "defaults"])
def test_an_export_is_whole_or_visibly_cut(server, documented):
    path = "/admin/experiments/long/history?format=jsonl"
    with through_nginx(server, documented) as (_, send):
        assert len([json.loads(line) for line in send("GET", path).data.splitlines()]) == 100_000
        for fault in (sql_fault, worker_killed):
            reply = send("GET", path, preload_content=False)
            assert reply.status == 200
            with fault(server), pytest.raises(urllib3.exceptions.ProtocolError):
                reply.read()
