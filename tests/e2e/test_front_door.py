"""The server keeps to its limits, no connection starves another, and Flask gives the same answers."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPResponse, parse_headers
from urllib.parse import urlsplit

import pytest

from tests.support.servers import descendants, serve
from whicharm.runtime import settings, wiring
from whicharm.web import app

COMPARED_HEADERS = ("Content-Type", "Cache-Control", "X-Content-Type-Options", "WWW-Authenticate")
SHOP = "https://shop.example"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("door"), workers=1, env={"WHICHARM_CORS_ORIGINS": SHOP}) as running:
        variants = [{"name": "ä", "payload": {"x": [1]}}, {"name": "b", "enabled": False}]
        running.post("/admin/experiments", {"name": "x", "variants": variants})
        variants = [{"name": name, "payload": name * 16_000} for name in "ab"]
        running.post("/admin/experiments", {"name": "heavy", "variants": variants})
        yield running


def connect(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=10)


def raw(server, body, path="/choose", extra="", length=None, key=None):
    head = (
        f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key or server.keys.client[0]}\r\n{extra}"
    )
    return f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode()


def read(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


@pytest.fixture
def by_each_way(server):
    """Gives a function that sends one call to the server, and then through Flask on the same stores."""

    def send(path, body, key):
        headers = {"Authorization": f"Bearer {key or server.keys.client[0]}"}
        ours = server.http.request("POST", server.url + path, body=body, headers=headers)
        flasks = client.post(path, data=body, headers=headers)
        return [
            (status, [reply.headers.get(name) for name in COMPARED_HEADERS], reply.data)
            for status, reply in ((ours.status, ours), (flasks.status_code, flasks))
        ]

    with wiring.connected(settings.load(server.env, server.data_dir), server.redis_url) as parts:
        client = app.create(parts.services(server.keys)).test_client()
        yield send


def test_the_server_and_flask_give_the_same_answer(server, by_each_way):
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
    cases += [
        (f"/ofrep/v1/evaluate/flags{key}", '{"context": {"targetingKey": "u"}}')
        for key in ("", "/x", "/%C3%A4")
    ]
    statuses = set()
    for path, body in cases:
        for key in (None, server.keys.viewer[0], "wrong"):
            ours, flask = by_each_way(path, body, key)
            assert ours == flask, (path, body)
            statuses.add(flask[0])
    assert statuses == {200, 400, 401, 403, 404, 422}


def test_a_request_in_pieces_and_a_refusal_keep_the_connection(server):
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


def test_no_decision_reaches_flask_whatever_came_before_on_its_connection(server):
    before = server.metrics()["whicharm_flask_requests_total"]
    with closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:

        def status(method, path, body=None, **headers):
            connection.request(
                method, path, body, {"Authorization": f"Bearer {server.keys.admin[0]}"} | headers
            )
            response = connection.getresponse()
            response.read()
            assert not response.will_close
            return response.status

        for method, path in [("GET", "/admin/experiments/x/history"), ("HEAD", "/docs"), ("GET", "/none")]:
            assert status(method, path) in (200, 404)
            assert status("POST", "/choose", '{"experiment": "x"}', Origin=SHOP) == 200
            assert status("POST", "/choose", iter([b'{"experi', b'ment": "x"}'])) == 200
            assert status("POST", "/ofrep/v1/evaluate/flags/x", '{"context": {"targetingKey": "u"}}') == 200
            assert status("POST", "/reward/batch", "{") == 400
            assert status("OPTIONS", "/reward", Origin=SHOP) == 204
    assert server.metrics()["whicharm_flask_requests_total"] == before + 4  # with this scrape


def test_a_head_seen_before_frames_its_body_as_it_did_then(server):
    first, second = (raw(server, json.dumps({"experiment": "x", "user_id": user})) for user in "pq")
    with connect(server) as connection, connection.makefile("rb") as replies:
        for pieces, answers in [
            ([first], 1),
            ([second], 1),
            ([first + second], 2),
            ([second[:-3], second[-3:]], 1),
        ]:
            for piece in pieces:
                connection.sendall(piece)
                time.sleep(0.05)
            for _ in range(answers):
                assert replies.readline().startswith(b"HTTP/1.1 200")
                body = replies.read(int(parse_headers(replies)["Content-Length"]))
    assert json.loads(body) == server.get("/admin/experiments/x/users/q")


def test_a_request_sent_as_soon_as_flask_has_answered_is_read(server):
    with closing(HTTPConnection(urlsplit(server.url).netloc, timeout=10)) as connection:
        for _ in range(300):
            for method, path in [("GET", "/healthz"), ("POST", "/choose"), ("POST", "/choose")]:
                connection.request(method, path, headers={"Authorization": f"Bearer {server.keys.client[0]}"})
                assert connection.getresponse().read()


def test_large_batches_back_to_back_on_one_connection_are_all_answered(server):
    with closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:
        for batch in range(30):
            requests = [{"experiment": "x", "user_id": f"{batch}-{n}".zfill(36)} for n in range(1000)]
            headers = {"Authorization": f"Bearer {server.keys.client[0]}"}
            connection.request("POST", "/choose/batch", json.dumps({"requests": requests}), headers)
            assert sum(each["counted"] for each in json.load(connection.getresponse())["results"]) == 1000


@pytest.mark.parametrize(
    "option", ["--http2", "--http1.0", "-HExpect: 100-continue", "-HTransfer-Encoding: chunked"]
)
def test_curl_is_answered_however_it_frames_a_call(server, option):
    key = f"Authorization: Bearer {server.keys.admin[0]}"
    for path, body, field in [
        ("/choose", '{"experiment": "x"}', "decision_id"),
        ("/admin/erasures", '{"user_id": "nobody"}', "status"),
    ]:
        command = ["curl", "-sf", "--expect100-timeout", "99", "-m", "20", option, "-H", key, "-d", body]
        assert field in json.loads(subprocess.check_output([*command, server.url + path]))


@pytest.mark.parametrize(
    ("path", "key", "length", "status"),
    [
        ("/choose", "wrong", 2**20, 401),
        ("/choose", "wrong", 20, 401),
        ("/ofrep/v1/evaluate/flags/x", "viewer", 2**20, 403),
        ("/admin/experiments", "wrong", 2**20, 401),
        ("/admin/experiments", "client", 2**20, 403),
        ("/sign-in", "wrong", 2**20, 413),
        ("/nowhere", "wrong", 2**20, 413),
        ("/choose/batch", "admin", 2**20 + 1, 413),
        ("/admin/experiments", "admin", 2 * 10**9, 413),
    ],
)
@pytest.mark.parametrize("extra", ["", "Expect: 100-continue\r\n"])
def test_the_key_and_the_declared_size_are_checked_before_the_body(server, path, key, length, status, extra):
    with connect(server) as connection:
        connection.sendall(raw(server, "", path, extra, length, getattr(server.keys, key, [key])[0]))
        assert connection.recv(12) == b"HTTP/1.1 %d" % status


def test_a_refusal_reaches_a_caller_that_sends_its_whole_body_first(server):
    for body in ("x" * 5_000_000, iter([b"x" * 100_000] * 50)):
        with closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:
            headers = {"Authorization": f"Bearer {server.keys.client[0]}", "Origin": SHOP}
            connection.request("POST", "/choose", body, headers)
            response = connection.getresponse()
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (413, SHOP)


@pytest.mark.parametrize(
    ("start", "status"),
    [
        (b"GET /" + b"x" * 9000, 414),
        (b"GET / HTTP/1.1\r\nX: " + b"x" * 70_000, 431),
        (b"\r\n" * 40_000, 431),
        (b"GET / HTTP/1.1\r\n" + b"".join(b"h%d:\r\n" % n for n in range(200)), 431),
    ],
    ids=["path", "header", "blank lines", "many headers"],
)
def test_an_endless_head_is_refused(server, start, status):
    with connect(server) as connection:
        connection.sendall(start)
        assert read(connection)[0] == status


def test_unfinished_bodies_use_up_only_their_own_roles_memory(server):
    body = json.dumps({"requests": [{"experiment": "x"}] * 1000})
    with ExitStack() as stack:
        stalled = [stack.enter_context(connect(server)) for _ in range(40)]
        for connection in stalled:
            connection.sendall(raw(server, " " * (2**20 - 1), "/choose/batch", length=2**20))
        time.sleep(0.5)
        assert server.request("POST", "/choose", {"experiment": "x"}, server.keys.client[0]).status == 200
        assert server.request("POST", "/choose/batch", json.loads(body)).status == 200
        for connection in stalled:
            connection.sendall(b" ")
        statuses = [read(connection)[0] for connection in stalled]
    assert set(statuses) == {400, 503} and statuses.count(400) <= 32
    assert server.request("POST", "/choose/batch", json.loads(body), server.keys.client[0]).status == 200


def test_replies_that_are_left_unread_are_not_held_in_memory(server):
    def resident_mib():
        worker = max(pid for pid, words in descendants(server.process.pid).items() if "web server" in words)
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(worker)])) / 1024

    body, before = json.dumps({"requests": [{"experiment": "heavy"}] * 1000}), resident_mib()
    with ExitStack() as stack:
        unread = [stack.enter_context(connect(server)) for _ in range(30)]
        for connection in unread:
            connection.sendall(raw(server, body, "/choose/batch"))
        for connection in unread:
            assert connection.recv(1, socket.MSG_PEEK)
        assert resident_mib() - before < 60  # the replies are 460 MiB
        results = json.loads(read(unread[-1])[1])["results"]
        assert len(results) == 1000 and all(each["payload"] == each["variant"] * 16_000 for each in results)
