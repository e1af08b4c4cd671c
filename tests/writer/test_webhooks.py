import itertools
import socket
import ssl
import threading
import time
from email.utils import formatdate

import pytest

from tests.support.engines import self_signed
from tests.support.receivers import SECRET, Hook
from tests.support.servers import wait_for
from tests.support.traffic import play
from whicharm.history import outbox
from whicharm.model.clock import wall_clock
from whicharm.writer import ingest, posting
from whicharm.writer.jobs import judge
from whicharm.writer.webhooks import Receiver, Sender

DAY = 86_400


class Post:
    """A node's sender, on the real time since the verifier checks it, plus what the test skips."""

    def __init__(self, service, url):
        self.service, self.receiver, self.skipped_ms = service, Receiver(url, SECRET), 0
        self.sender = Sender(service.database, (self.receiver,), lambda: wall_clock() + self.skipped_ms)
        self.sender.register()

    def send(self):
        self.service.drain()
        while self.sender.send_next(self.receiver):
            pass


@pytest.fixture
def hook():
    with Hook() as hook:
        yield hook


@pytest.fixture
def post(service, hook):
    service.clock.now_ms = wall_clock()
    return Post(service, hook.url)


def actions(post, hook):
    post.send()
    return [message["data"]["action"] for message in hook.messages("recommendation_changed")]


@pytest.mark.storage
def test_a_test_tells_its_whole_story_once(service, hook, post):
    guardrail = {"name": "error", "direction": "lower", "guardrail": True}
    names = ["a", "b", "<!channel> & co"]
    service.create(
        variants=names, policy="uniform", window_seconds=10, auto_conclude=True, metrics=[guardrail]
    )
    errors = dict(zip(names, (0.1, 0.1, 0.5), strict=True))
    play(service, dict(zip(names, (0.1, 0.4, 0.6), strict=True)), 2000, metrics={"error": errors})
    service.choose_many(100, user_id="undefined")
    post.send()
    service.clock.advance(11)
    service.another_worker()
    post.send()
    messages = {message["type"].removeprefix("experiment."): message for message in hook.messages()}
    assert len(hook.messages()) == len(messages) == 5
    assert messages["changed"]["data"]["disabled"] == [names[2]]
    assert "guardrail “error”" in messages["changed"]["data"]["reason"]
    assert messages["health_failed"]["data"]["check"] == "placeholder_ids"
    tripped = messages["guardrail_tripped"]
    assert tripped["data"] == {"experiment": "test", "metric": "error", "variant": names[2], "disabled": True}
    assert "“&lt;!channel&gt; &amp; co”" in tripped["text"]
    assert [messages["recommendation_changed"]["data"][field] for field in ("action", "variant")] == [
        "ship",
        "b",
    ]
    assert [messages["state_changed"]["data"][field] for field in ("state", "winner")] == ["concluded", "b"]
    assert service.sql("SELECT * FROM outbox") == []


def test_a_recommendation_that_flickers_sends_one_and_a_lasting_return_another(service, hook, post):
    service.create(policy="uniform", window_seconds=10)
    play(service, {"a": 0.2, "b": 0.2}, 1000)
    service.clock.advance(11)
    for tolerated, action in [(0.5, "safe_to_ship"), (0, "wait")] * 4:
        service.patch(tolerated_loss=tolerated)
        service.clock.advance(8 * 3600)
        assert service.advice()[0] == action
    assert actions(post, hook) == ["safe_to_ship"]
    service.clock.advance(DAY)
    play(service, {"a": 0.2, "b": 0.2}, 100)
    assert actions(post, hook) == ["safe_to_ship", "wait"]


def test_a_check_that_keeps_failing_sends_one(service, hook, post):
    service.create()
    for _ in range(3):
        service.choose_many(5, user_id="null")
        post.send()
        service.clock.advance(2 * DAY)
    assert len(hook.messages("health_failed")) == 1


@pytest.mark.parametrize("status", [500, 307])
def test_a_refusal_is_retried_under_one_id_and_no_redirect_is_followed(service, hook, post, status, caplog):
    service.create(state="paused")
    service.patch(state="running")
    hook.status = status
    for _ in range(3):
        post.send()
        post.skipped_ms += 10_000
    service.clock.advance(20)
    assert "whicharm_webhooks_failing_seconds 20.0" in service.send("GET", "/metrics").text
    hook.status = 200
    post.send()
    post.skipped_ms += 60_000
    post.send()
    assert [path for path, _, _ in hook.requests] == ["/secret-path"] * 4
    assert len({message["id"] for message in hook.messages()}) == 1
    assert f"status {status}" in caplog.text and "secret-path" not in caplog.text


def pause(service, *names):
    """Makes one message for each name."""
    for name in names or ["test"]:
        service.create(name)
        service.patch(name, state="paused")


def waiting(service):
    return len(service.sql("SELECT * FROM outbox"))


def test_a_message_is_given_up_after_three_days_and_so_is_a_receiver_that_no_node_has(service, hook, post):
    Post(service, f"{hook.url}/removed")
    pause(service)
    hook.status, ((created_ms,),) = 500, service.sql("SELECT DISTINCT created_at_ms FROM outbox")
    while rows := service.sql(f"SELECT due_at_ms FROM outbox WHERE receiver = '{post.receiver.id}'"):
        post.skipped_ms = rows[0][0] - wall_clock() + 1
        assert post.sender.send_next(post.receiver)
        assert len(hook.requests) < 100
    assert 3 * DAY <= (wall_clock() + post.skipped_ms - created_ms) / 1000 < 3 * DAY + 3700
    assert waiting(service) == 1
    for _ in range(2):
        post.sender.register()
    assert waiting(service) == 0


@pytest.mark.storage
@pytest.mark.parametrize("step", ["created", "claimed", "rescheduled", "asked to wait"])
def test_a_clock_that_was_a_day_ahead_delays_no_message(service, hook, post, step):
    service.clock.advance(DAY if step == "created" else 0)
    pause(service)
    post.skipped_ms = DAY * 1000
    if step == "claimed":  # by a node that then died
        with service.database.writing() as connection:
            ahead_ms = wall_clock() + post.skipped_ms
            message = outbox.next_due(connection, post.receiver.id, ahead_ms)
            assert outbox.claim(connection, message, ahead_ms, 15_000)
    elif step != "created":
        hook.status, hook.headers = 503, {"Retry-After": "60"} if step == "asked to wait" else {}
        assert post.sender.send_next(post.receiver)
    hook.status, hook.requests, post.skipped_ms = 204, [], 0
    assert post.sender.send_next(post.receiver)
    assert (len(hook.messages()), waiting(service)) == (1, 0)


def test_a_clock_that_is_a_day_ahead_drops_no_message_and_no_receiver(service, hook, post):
    Post(service, f"{hook.url}/of-a-node-that-is-down")
    pause(service)
    hook.status = 500
    for days in (2.5, 3.5, 2.5):
        post.skipped_ms = round(days * DAY * 1000)
        post.sender.register()
        assert post.sender.send_next(post.receiver)
    assert waiting(service) == 2


def test_a_message_made_while_the_clock_was_ahead_still_shows_as_failing(service, hook, post):
    service.clock.advance(DAY)
    pause(service)
    hook.status = 500
    assert post.sender.send_next(post.receiver)
    with service.database.reading() as connection:
        assert outbox.failing_for_ms(connection, wall_clock() + 20_000) >= 20_000


@pytest.mark.parametrize(
    ("retry_after", "seconds"),
    [("600", 600), ("date", 600), ("9" * 30, 3600)],
    ids=["seconds", "date", "huge"],
)
def test_retry_after_holds_back_all_that_receivers_messages(service, hook, post, retry_after, seconds):
    pause(service, "first", "second")
    header = formatdate(time.time() + seconds, usegmt=True) if retry_after == "date" else retry_after
    hook.status, hook.headers = 429, {"Retry-After": header}
    post.send()
    hook.status, post.skipped_ms = 204, (seconds - 120) * 1000
    post.send()
    assert len(hook.requests) == 1
    other_node = Post(service, hook.url)
    other_node.skipped_ms = post.skipped_ms
    other_node.send()
    assert waiting(service) == 1
    post.skipped_ms = (seconds + 1) * 1000
    post.send()
    assert (len(hook.requests), waiting(service)) == (3, 0)


@pytest.mark.parametrize(
    "retry_after", ["soon", "-5", "9" * 5000, "Mon, 01 Jan 99999999999 00:00:00 GMT", "ä"]
)
def test_a_retry_after_that_makes_no_sense_is_ignored(hook, retry_after):
    hook.status, hook.headers = 503, {"Retry-After": retry_after}
    assert posting.post(hook.url, {}, b"{}") == (503, 0)


@pytest.mark.storage
def test_a_receiver_that_is_gone_gets_nothing_more_until_a_restart(service, hook, post, caplog):
    pause(service, "first", "second")
    hook.status = 410
    post.send()
    post.sender.register()
    pause(service, "third")
    post.send()
    assert (len(hook.requests), waiting(service)) == (1, 0)
    assert "410 Gone" in caplog.text and "secret-path" not in caplog.text
    hook.status, restarted = 204, Post(service, hook.url)
    pause(service, "fourth")
    restarted.send()
    assert [message["data"]["experiment"] for message in hook.messages()] == ["first", "fourth"]


def test_a_receiver_that_trickles_its_headers_is_cut_off(hook, monkeypatch):
    def trickle():
        yield b"HTTP/1.1 200 OK\r\nX: "
        for _ in range(600):
            time.sleep(0.05)
            yield b"x"
        yield b"\r\n\r\n"

    monkeypatch.setattr(posting, "TIMEOUT_SECONDS", 1)
    hook.pieces = trickle()
    with pytest.raises(TimeoutError):
        posting.post(hook.url, {}, b"{}")


def test_a_look_up_that_hangs_is_not_waited_for(monkeypatch):
    released, ended = threading.Event(), []
    monkeypatch.setattr(posting, "TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: ended.append(released.wait(30)) or [])
    with pytest.raises(TimeoutError):
        posting.post("http://localhost:9", {}, b"{}")
    assert not ended
    released.set()


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        (b"HTTP/1.1 200 OK\r\nX: ", b"x" * 50),
        (b"HTTP/1.1 200 OK\r\n", b"X: " + b"x" * 50 + b"\r\n"),
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
        (b"", b""),
        (b"220 mail\r\n", b""),
    ],
    ids=["one header", "many headers", "interim replies", "nothing", "not HTTP"],
)
def test_a_reply_that_is_too_long_or_not_http_is_a_failure(hook, start, repeated):
    hook.pieces = [start, repeated * 5000, b"\r\n\r\n"]
    with pytest.raises(posting.BadAnswer):
        posting.post(hook.url, {}, b"{}")


def test_an_interim_reply_is_skipped_and_the_body_is_not_read(hook):
    head = b"HTTP/1.1 103 Early Hints\r\nLink: </x>\r\n\r\nHTTP/1.0 202\nServer: old\n\n"
    hook.pieces = itertools.chain([head], itertools.repeat(b"x" * 1000, 10_000))
    assert posting.post(f"{hook.url}/ä?x=1", {}, b"{}").status == 202
    ((path, headers, body),) = hook.requests
    assert (path, headers["Host"], body) == ("/secret-path/%C3%A4?x=1", hook.url.split("/")[2], b"{}")


def test_https_needs_a_trusted_certificate_for_that_host(tmp_path, monkeypatch):
    certificate, key = self_signed(tmp_path)
    context, hook = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Hook()
    context.load_cert_chain(certificate, key)
    hook.socket, url = context.wrap_socket(hook.socket, server_side=True), hook.url.replace("http", "https")
    with hook:
        with pytest.raises(ssl.SSLCertVerificationError):
            posting.post(url, {}, b"{}")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with pytest.raises(ssl.SSLCertVerificationError):
            posting.post(url.replace("127.0.0.1", "localhost"), {}, b"{}")
        assert posting.post(url, {}, b"{}").status == 204
    assert len(hook.requests) == 1


@pytest.mark.parametrize(("module", "function"), [(posting, "post"), (outbox, "next_due")])
def test_the_sender_outlives_an_unexpected_error(service, hook, post, monkeypatch, caplog, module, function):
    def fail_once(*_):
        monkeypatch.undo()
        raise TypeError("unforeseen")

    pause(service)
    monkeypatch.setattr(module, function, fail_once)
    post.sender.start(stop := threading.Event())
    try:
        wait_for(lambda: not waiting(service))
    finally:
        stop.set()
    assert len(hook.messages()) == 1 and "unforeseen" in caplog.text


def test_a_change_to_what_visitors_get_is_announced_once(service, hook, post):
    def changes(**patch):
        hook.requests.clear()
        service.patch(**patch)
        post.send()
        return hook.messages(".changed")

    service.create(variants=["a", "b", "c"])
    unchanged = {"experiment": "test", "state": "running", "enabled": [], "disabled": [], "control": "a"}
    unchanged |= {"retired": []}
    unchanged |= dict.fromkeys(("winner", "previous_winner", "reason"))
    (message,) = changes(variants=[{"name": "c", "enabled": False}, "d"])
    assert message["data"] == unchanged | {"enabled": ["d"], "disabled": ["c"]}
    assert message["text"] == "test: “d” is enabled. “c” is disabled."
    assert (
        changes(description="x", variants=[{"name": "a", "label": "A"}, {"name": "e", "enabled": False}])
        == []
    )
    (message,) = changes(variants=[{"name": "e", "retired": True}])
    assert (message["data"], message["text"]) == (unchanged | {"retired": ["e"]}, "test: “e” is retired.")
    assert changes(state="concluded", winner="a") == []
    (message,) = changes(winner="b")
    assert message["data"] == unchanged | {"state": "concluded", "winner": "b", "previous_winner": "a"}
    assert changes(winner="b") == []


@pytest.mark.storage
def test_a_hanging_receiver_holds_no_lock_and_no_other_node_sends_meanwhile(service, hook, post):
    service.create()
    service.patch(state="paused")
    hook.answering.clear()
    (sending := threading.Thread(target=post.send)).start()
    wait_for(lambda: hook.requests)
    assert not Post(service.another_worker(), hook.url).sender.send_next(post.receiver)
    service.patch(description="changed while it hangs")
    hook.answering.set()
    sending.join()
    assert len(hook.requests) == 1


def test_credentials_in_a_url_are_sent_as_basic_authentication(service, hook):
    service.clock.now_ms = wall_clock()
    post = Post(service, hook.url.replace("//", "//user:p%40ss@"))
    service.create()
    service.patch(state="paused")
    post.send()
    ((path, headers, _),) = hook.requests
    assert (path, headers["Authorization"]) == ("/secret-path", "Basic dXNlcjpwQHNz")


def test_nothing_is_stored_for_simulated_experiments_or_without_a_receiver(service, hook):
    def finish(name, **fields):
        service.create(name, window_seconds=1, auto_conclude=True, policy="uniform", **fields)
        play(service, {"a": 0.1, "b": 0.6}, 500, experiment=name)
        service.clock.advance(2)
        assert service.report(name)["state"] == "concluded"

    finish("real")
    Post(service, hook.url)
    finish("pretend", simulated=True)
    assert service.sql("SELECT * FROM outbox") == service.sql("SELECT * FROM announcements") == []


def test_a_test_that_is_being_judged_again_announces_nothing_meanwhile(service, hook, monkeypatch):
    service.clock.now_ms = wall_clock()
    service.create(policy="uniform", window_seconds=10)
    play(service, {"a": 0.5, "b": 0.1}, 500)
    play(service, {"a": 0.1, "b": 0.6}, 2500)
    service.clock.advance(12)
    service.drain()
    post = Post(service, hook.url)
    monkeypatch.setattr(judge, "_TRIALS_AT_ONCE", 400)
    service.patch(window_seconds=11)
    post.send()
    assert [(message["data"]["action"], message["data"]["variant"]) for message in hook.messages()] == [
        ("ship", "b")
    ]


def test_rewards_in_a_backlog_are_not_announced_as_stopped(service, hook, post, monkeypatch):
    service.create(policy="uniform")
    service.drain()
    waiting = []
    for _ in range(60):
        waiting.append(service.choose_many(200))
        service.clock.advance(60)
        service.reward_many(waiting.pop(0)[::3] if len(waiting) > 10 else [])
    monkeypatch.setattr(ingest, "_BYTES_AT_ONCE", 20_000)
    post.send()
    assert hook.messages() == []


def test_a_variant_caught_after_the_end_is_announced_again_when_a_rerun_disables_it(service, hook, post):
    service.create(
        policy="uniform",
        window_seconds=10,
        metrics=[{"name": "error", "direction": "lower", "guardrail": True}],
    )
    play(service, {"a": 0.1, "b": 0.1}, 1000, metrics={"error": {"a": 0.1, "b": 0.6}})
    for patch in ({"state": "concluded", "winner": "b"}, {"state": "running"}):
        service.patch(**patch)
        service.clock.advance(11)
        post.send()
    assert [message["data"]["disabled"] for message in hook.messages("guardrail_tripped")] == [False, True]


def test_a_new_control_is_announced_unless_a_winner_is_served_in_its_place(service, post, hook):
    service.create()
    service.patch(control="b")
    service.patch(state="concluded", winner="b")
    service.patch(control="a")
    post.send()
    (message,) = hook.messages(".changed")
    assert (message["data"]["control"], message["text"]) == ("b", "test: The control is now “b”.")
