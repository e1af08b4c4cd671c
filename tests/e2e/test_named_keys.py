"""Named keys on two real nodes, and from the command line."""

import json
import os
import re
import signal
import socket
import time
from contextlib import ExitStack, closing
from http.client import HTTPResponse
from urllib.parse import urlencode, urlsplit

import pytest
from click.testing import CliRunner

from tests.support.callers import at_once
from tests.support.engines import Postgres, RedisNode
from tests.support.servers import KEYS, child, descendants, serve, wait_for
from whicharm.cli.main import main
from whicharm.client import Client

CHOICE = {"experiment": "growth-1"}


@pytest.fixture(scope="module")
def postgres():
    with Postgres("fsync=off") as server:
        yield server


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, postgres):
    folder = tmp_path_factory.mktemp("nodes")
    with RedisNode() as redis, ExitStack() as stack:
        env = KEYS | {"WHICHARM_REDIS_URL": redis.url, "WHICHARM_DATABASE_URL": postgres.url()}
        servers = at_once(lambda name: stack.enter_context(serve(folder / name, 1, env)), "ab")
        servers[0].post("/admin/experiments", {"name": "growth-1", "variants": ["a", "b"]})
        yield servers


def new_key(server, name, role="admin"):
    return server.post("/admin/keys", {"name": name, "role": role, "experiments": ["growth-*"]})["key"]


def cookie_of(server, key):
    form = server.http.request("GET", f"{server.url}/sign-in")
    body = urlencode({"key": key, "csrf": re.search(r'name="csrf" value="(\w+)"', form.data.decode())[1]})
    headers = {
        "Cookie": form.headers["Set-Cookie"].split(";")[0],
        "Content-Type": "application/x-www-form-urlencoded",
    }
    return (
        server.http.request("POST", f"{server.url}/sign-in", body=body, headers=headers)
        .headers["Set-Cookie"]
        .split(";")[0]
    )


class Kept:
    """One connection, which sends the same request each time, in one piece as a pooled client does."""

    def __init__(self, server, line, header, body=""):
        self.socket = socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=30)
        self.request = (
            f"{line} HTTP/1.1\r\nHost: x\r\n{header}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )

    def status(self, start=0):
        self.socket.sendall(self.request[start:])
        reply = HTTPResponse(self.socket)
        reply.begin()
        reply.read()
        return reply.status

    def close(self):
        self.socket.close()


def test_a_revoked_key_fails_on_both_nodes_within_two_seconds(nodes):
    key = new_key(nodes[0], "leaver")
    bearer, cookie = f"Authorization: Bearer {key}", f"Cookie: {cookie_of(nodes[1], key)}"
    requests = (
        ("POST /choose", bearer, json.dumps(CHOICE)),
        ("POST /ofrep/v1/evaluate/flags", f"X-API-Key: {key}", "{}"),
        ("GET /admin/summary", bearer),
        ("GET /", cookie),
    )
    with ExitStack() as stack:
        kept = [stack.enter_context(closing(Kept(node, *each))) for node in nodes for each in requests]
        assert {each.status() for each in kept * 3} == {200}
        unfinished = stack.enter_context(closing(Kept(nodes[1], *requests[0])))
        unfinished.socket.sendall(unfinished.request[:-1])
        assert nodes[0].request("DELETE", "/admin/keys/leaver").status == 204
        time.sleep(2)
        assert [each.status() for each in kept] == [401, 401, 401, 303] * 2
        assert unfinished.status(start=-1) == 401


def test_the_commands_make_list_and_revoke_keys_and_show_the_log(nodes, tmp_path):
    def run(*words, key=nodes[0].keys.admin[0], code=0):
        result = CliRunner().invoke(
            main,
            [*words, "--url", nodes[0].url],
            env={"WHICHARM_KEY": key, "WHICHARM_DATA_DIR": str(tmp_path)},
        )
        assert result.exit_code == code, result.output
        return result.stderr if code else result.stdout

    options = "--role", "admin", "--experiments", "growth-*, home", "--expires-at", "2999-01-31"
    (key,) = run("keys", "create", "ana", *options).split()
    run("experiments", "update", "growth-1", "--traffic", "0.995", key=key)
    assert "needs a key with no scope" in run("keys", "list", key=key, code=1)
    assert "--expires-at" in run("keys", "create", "bo", "--role", "admin", "--expires-at", "soon", code=1)
    assert "after `list`" in run("keys", "--data-dir", str(tmp_path), "list", code=2)
    wait_for(lambda: re.search(r"ana +admin +growth-\*,home +2999-01-31 00:00 +20", run("keys", "list")))
    assert run("keys", "revoke", "ana") == "Revoked ana.\n"
    assert "No key is named 'ana'" in run("keys", "revoke", "ana", code=1)
    revoked, updated = run("changes", "--limit", "2").splitlines()
    assert revoked.endswith("Revoked the admin key “ana”, for growth-*, home, until 2999-01-31 00:00 UTC")
    assert updated.endswith("UTC  ana  growth-1: “Share of visitors in the test” set to 99.5% (was 100%)")
    with Client(nodes[1].url, nodes[1].keys.admin[0]) as client:
        log = list(client.admin.log("growth-1"))
        assert [each["after"] for each in client.admin.changes("growth-1")] == [
            each["after"] for each in log[::-1]
        ]
    assert json.loads(run("changes", "growth-1", "--json")) == {"changes": log}


def test_a_worker_that_starts_while_sql_is_down_takes_named_keys(nodes, postgres):
    key, node = new_key(nodes[0], "shop", "client"), nodes[1]
    (worker,) = descendants(master := child(node, "web server"))
    postgres.stop()
    try:
        os.kill(worker, signal.SIGKILL)
        wait_for(lambda: descendants(master).keys() - {worker})
        node.http.clear()
        assert [each.request("POST", "/choose", CHOICE, key).status for each in nodes] == [200, 200]
        assert node.request("POST", "/choose", {"experiment": "other"}, key).status == 403
    finally:
        postgres.start()
