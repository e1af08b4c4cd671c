"""The shortcut, the ASGI lane and Flask give the same answers, and no connection starves another."""

import json
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPResponse
from urllib.parse import urlsplit

import pytest

from tests.support.servers import serve

COMPARED_HEADERS = (
    "Content-Type",
    "Content-Length",
    "Cache-Control",
    "X-Content-Type-Options",
    "WWW-Authenticate",
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("lane"), workers=1) as running:
        variants = [{"name": "ä", "payload": {"x": [1]}}, {"name": "b", "enabled": False}]
        running.post("/admin/experiments", {"name": "x", "variants": variants})
        yield running


def connect(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=10)


def raw(server, body, path="/choose", extra=""):
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.keys.client[0]}\r\n{extra}"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def read(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def by_each_way(server, path, body, key=None):
    # `Connection: close` leaves the shortcut, and `Origin` leaves the lane.
    for extra in ({}, {"Connection": "close"}, {"Origin": "http://127.0.0.1"}):
        with closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:
            connection.request(
                "POST", path, body, {"Authorization": f"Bearer {key or server.keys.client[0]}"} | extra
            )
            response = connection.getresponse()
            yield response.status, [response.headers[name] for name in COMPARED_HEADERS], response.read()


def test_every_way_in_gives_the_same_answer(server):
    decision = server.post("/choose", {"experiment": "x", "user_id": "u"})
    server.post("/reward", {"decision_id": decision["decision_id"]})
    chooses = [
        {"user_id": "u"},
        {"force": "b"},
        {"force": "z"},
        {"experiment": "y"},
        {"user_id": ""},
        {"user_id": 10**300},
    ]
    chooses += [
        {"user_id": "\0"},
        {"user_id": "\ud800"},
        {"user_id": 1.5},
        {"other": 1},
        {"eligible": []},
        {"segment": "s"},
    ]
    chooses = [{"experiment": "x"} | each for each in chooses] + [[], None, {}]
    rewards = [
        {},
        {"reward": True},
        {"reward": 2},
        {"reward": "1"},
        {"occurred_at": "2001-01-01T00:00:00Z"},
        {"decision_id": "a"},
    ]
    rewards = [{"decision_id": decision["decision_id"]} | each for each in rewards] + [
        {"experiment": "x", "user_id": "no"}
    ]
    cases = [("/choose", "{"), ("/choose", '{"experiment": "y", "experiment": "x", "user_id": "u"}')]
    for path, bodies in (("/choose", chooses), ("/reward", rewards)):
        cases += [(path, json.dumps(body)) for body in bodies]
        cases += [(f"{path}/batch", json.dumps({"requests": each})) for each in ([], bodies[:3], bodies)]
    statuses = set()
    for path, body in cases:
        for key in (None, server.keys.viewer[0], "wrong"):
            shortcut, lane, flask = by_each_way(server, path, body, key)
            assert shortcut == lane == flask, (path, body)
            statuses.add(flask[0])
    assert statuses == {200, 400, 401, 403, 404, 422}


def test_a_request_in_pieces_and_a_change_of_way_keep_the_connection(server):
    plain = raw(server, '{"experiment": "x", "user_id": "pieces"}')
    with connect(server) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in plain:
            connection.sendall(bytes([byte]))
        assert json.loads(read(connection)[1])["reason"] == "policy"
        for request, status in ((plain, 200), (raw(server, "{}"), 422), (plain, 200)):
            connection.sendall(request)
            assert read(connection)[0] == status


def test_pipelined_requests_are_answered_in_order(server):
    bodies = ['{"experiment": "x"}', '{"experiment": "y"}', "{}", '{"experiment": "x"}']
    with connect(server) as connection:
        connection.sendall(
            b"".join(raw(server, body) for body in bodies[:3])
            + raw(server, bodies[3], extra="Connection: close\r\n")
        )
        replies = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [int(reply[:3]) for reply in replies] == [200, 404, 422, 200]


@pytest.mark.parametrize(
    "extra", ["Content-Length: 3\r\n", "Transfer-Encoding: chunked\r\n", "Bad Name: 1\r\n"]
)
def test_a_request_with_doubtful_framing_is_refused(server, extra):
    with connect(server) as connection:
        connection.sendall(raw(server, '{"experiment": "x"}', extra=extra))
        assert read(connection)[0] == 400


def test_idle_and_slow_connections_leave_room_for_others(server):
    request = raw(server, '{"experiment": "x"}')
    admin = request.replace(b"/choose", b"/admin/experiments")
    with ExitStack() as stack:
        for start in (b"", request[:30], request[:-5], admin[:-5]) * 50:
            stack.enter_context(connect(server)).sendall(start)
        assert server.post("/choose", {"experiment": "x"})["counted"]
        assert server.get("/admin/experiments/x")["name"] == "x"
