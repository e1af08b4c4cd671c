import threading

import pytest

from tests.support.receivers import SECRET, Hook
from tests.support.servers import wait_for
from tests.support.traffic import play
from whicharm.model.clock import wall_clock
from whicharm.writer import ingest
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
        self.service.sql(f"UPDATE outbox SET due_at_ms = created_at_ms - {10**12} WHERE attempts = 0")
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
    assert len(hook.messages()) == len(messages) == 4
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


def test_a_message_is_given_up_after_three_days_and_so_is_a_receiver_that_no_node_has(service, hook, post):
    service.create()
    Post(service, f"{hook.url}/removed")
    service.patch(state="paused")
    hook.status, post.skipped_ms = 500, (3 * DAY + 60) * 1000
    post.send()
    assert (len(hook.requests), len(service.sql("SELECT * FROM outbox"))) == (1, 1)
    post.sender.register()
    assert service.sql("SELECT * FROM outbox") == []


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
    assert (path, headers["authorization"]) == ("/secret-path", "Basic dXNlcjpwQHNz")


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
