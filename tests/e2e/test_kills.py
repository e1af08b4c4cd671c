"""Signals to each process under load, and an exact count afterwards."""

import json
import os
import signal
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from tests.support.load import OUTAGE, Load
from tests.support.servers import child, descendants, processes, serve, wait_for


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("kills")) as server:
        yield server


def test_killed_workers_are_replaced_and_lose_nothing(server):
    master = child(server, "web server")
    with Load(server) as load:
        for worker in wait_for(lambda: len(descendants(master)) == 2 and descendants(master)):
            os.kill(worker, signal.SIGKILL)
            load.goes_on()
    wait_for(lambda: len(descendants(master)) == 2)
    load.verify(server, allowing=["cut off"])


@pytest.mark.parametrize(
    ("word", "allowing"),
    [("web server", ["cut off"]), ("history writer", []), ("-server", OUTAGE)],
    ids=["gunicorn", "writer", "redis"],
)
def test_a_killed_child_starts_again_and_loses_nothing(server, word, allowing):
    with Load(server) as load:
        pid = child(server, word)
        family = {pid, *descendants(pid)}
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not family & processes().keys())
        wait_for(lambda: any(word in words for words in descendants(server.process.pid).values()))
        load.goes_on()
    load.verify(server, allowing)
    assert "ended with signal 9, and starts again" in server.log.read_text()


def test_a_new_serve_on_the_same_port_copes_with_one_killed_alone_or_with_all_its_children(tmp_path):
    with ExitStack() as stack:
        server = stack.enter_context(serve(tmp_path, workers=1))
        with Load(server) as load:
            for with_children in (False, True):
                family = descendants(server.process.pid)
                for pid in (server.process.pid, *(family if with_children else ())):
                    os.kill(pid, signal.SIGKILL)
                server.process.wait()
                server = stack.enter_context(serve(tmp_path, workers=1, port=urlsplit(server.url).port))
                load.goes_on()
                assert not family.keys() & processes().keys()
        load.verify(server, allowing=["cut off", *OUTAGE])


def test_sigterm_lets_a_request_in_flight_finish_and_completes_the_history(tmp_path):
    with serve(tmp_path, workers=1) as server, Load(server) as load:
        (name,), address = load.names, urlsplit(server.url)
        body = json.dumps({"experiment": name, "user_id": "slow"}).encode()
        head = (
            f"POST /choose HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer {server.keys.client[0]}\r\n"
            f"Expect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        with socket.create_connection((address.hostname, address.port), timeout=30) as slow:
            slow.sendall(head.encode())
            assert b"100 Continue" in slow.recv(1000)
            server.process.terminate()
            load.meets("cut off")
            slow.sendall(body)
            with slow.makefile("rb") as reply:
                assert b'"counted":true' in reply.read()
        assert server.process.wait() == 0
    rows = server.run("export", name, "--format", "jsonl").stdout.splitlines()
    stored = {row["user_id"]: row for row in map(json.loads, rows)}
    # Exactly: an orderly stop counts nothing that it does not answer.
    assert stored.keys() == {"slow", *(user for _, user in load.trials)}
    assert {row["decision_id"] for row in stored.values() if row["reward"]} == load.rewarded
    assert load.answers.keys() == {"policy", "counted", "cut off"}
