"""The client, when the service is in trouble."""

import multiprocessing
import pickle
import socket
import subprocess
import sys
from contextlib import contextmanager
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted import DROP, Answer, scripted
from tests.support.servers import wait_for
from whicharm import Client, Decision, FakeClient, NoAnswer, Outcome, Problem
from whicharm.client.sending import Retries

KEY = "a-client-key-for-tests"
DECISION = {
    "decision_id": "d1",
    "experiment": "x",
    "variant": "new",
    "payload": None,
    "probability": 0.5,
    "reason": "policy",
    "counted": True,
}
CHOSEN, COUNTED = Answer(200, DECISION), Answer(200, {"status": "counted"})


def refusal(status, *headers):
    return Answer(status, {"status": status, "code": "some_code", "detail": "Some cause."}, headers)


@contextmanager
def client_of(*script, **limits):
    with scripted(*script) as (url, seen), Client(url, KEY, **{"choose_seconds": 5} | limits) as client:
        yield client, seen


def test_importing_the_client_loads_none_of_the_services_libraries():
    code = "import sys; from whicharm import Client; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "whicharm.client" in loaded
    assert not loaded & {"numpy", "scipy", "flask", "sqlalchemy", "redis", "click"}


@pytest.mark.parametrize(
    "trouble",
    [
        DROP,
        refusal(500),
        refusal(503),
        Answer(502, b"<html>\xff"),
        Answer(429, b""),
        CHOSEN._replace(after_seconds=2),
    ],
)
def test_an_unanswered_anonymous_choose_gives_the_default_and_is_not_repeated(trouble, caplog):
    with client_of(trouble, CHOSEN, choose_seconds=0.4) as (client, seen):
        decision = client.choose("x", default="old", default_payload=[1])
        assert (decision.variant, decision.payload, decision.reason) == ("old", [1], "default")
        assert (decision.is_default, decision.counted, decision.probability) == (True, False, None)
        assert client.reward(decision).status == client.reward(decision.decision_id).status == "ignored"
        assert client.reward_batch([{"decision_id": decision.decision_id}])[0].status == "ignored"
        assert client.expose(decision).status == client.expose_batch([decision])[0].status == "ignored"
    assert [each.body for each in seen] == [{"experiment": "x"}]
    assert "default 'old' of 'x'" in caplog.text
    assert KEY not in caplog.text


def test_with_nothing_listening_only_a_default_hides_it():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        client = Client(f"127.0.0.1:{unused.getsockname()[1]}", KEY, reward_seconds=0.2)
        assert client.choose("x", default="old").is_default
        first, second = client.choose_batch([{"experiment": "x", "default": "old"}, {"experiment": "x"}])
        assert (first.is_default, second.code) == (True, "unreachable")
        for call in (client.choose, client.reward):
            with pytest.raises(NoAnswer, match="Nothing answers"):
                call("x")


@pytest.mark.parametrize(
    "answer",
    [
        *map(refusal, (401, 403, 404, 422)),
        Answer(200, b"<html>"),
        Answer(307, b"", (("Location", "/moved"),)),
    ],
)
def test_a_wrong_call_is_raised_without_a_default_and_not_repeated(answer):
    with client_of(answer) as (client, seen):
        for call in (
            lambda: client.choose("x", "u1"),
            lambda: client.choose_batch([{"experiment": "x"}]),
            lambda: client.reward("d1"),
        ):
            with pytest.raises(Problem) as raised:
                call()
            assert (type(raised.value), raised.value.status) == (Problem, answer.status)
    assert len(seen) == 3


@pytest.mark.parametrize(
    "answer",
    [
        *map(refusal, (401, 403, 404, 422)),
        Answer(200, b"<html>"),
        Answer(200, b'{"results": [{"a": ' + b"[" * 100_000),
        Answer(200, {"results": []}),
        Answer(200, {"results": [{}, {"error": "no"}]}),
        Answer(307, b"", (("Location", "/moved"),)),
    ],
)
def test_a_pages_calls_log_an_error_in_place_of_raising(answer, caplog):
    with client_of(answer) as (client, seen):
        assert client.choose("x", "u1", default="old").is_default
        first, second = client.choose_batch([{"experiment": "x", "default": "old"}, {"experiment": "x"}])
        assert (first.is_default, type(second)) == (True, Problem)
        outcomes = [client.expose("d1"), client.identify("u1", "a1"), *client.expose_batch(["d1", "d2"])]
    assert outcomes == [Outcome("failed", second.detail)] * 4
    assert [record.levelname for record in caplog.records] == ["ERROR"] * len(seen) == ["ERROR"] * 5


def test_expose_and_identify_do_not_wait_for_a_service_that_is_down(caplog):
    with client_of(refusal(503), reward_seconds=0.1) as (client, _):
        outcomes = [client.expose("d2"), client.identify("u1", "a1")]
        outcomes += client.expose_batch(["d2", "d3", Decision(**DECISION)])
        assert {record.levelname for record in caplog.records} == {"WARNING"}
    assert outcomes == [Outcome("failed", "Some cause.")] * 5
    assert "Dropped 2 of the queued" in caplog.text, "Each that may make a trial was kept once, until the end"


@pytest.mark.parametrize("visitor", [{"user_id": 0}, {"anonymous_id": 0}])
def test_a_known_visitors_choose_survives_a_dropped_connection(visitor):
    with client_of(DROP, CHOSEN) as (client, _):
        assert client.choose("x", **visitor, default="old") == Decision(**DECISION)


def test_expose_and_identify_survive_a_dropped_connection():
    batch = Answer(200, {"results": [COUNTED.body, {"error": refusal(404).body}]})
    with client_of(DROP, COUNTED, DROP, Answer(200, {"status": "linked"}), DROP, batch) as (client, seen):
        assert (client.expose("d1").status, client.identify("u1", "a1").status) == ("counted", "linked")
        outcomes = client.expose_batch([Decision(**DECISION), "default", "d2"])
    assert [each.status for each in outcomes] == ["counted", "ignored", "failed"]
    assert seen[-1].body == {"requests": [{"decision_id": "d1"}, {"decision_id": "d2"}]}


def test_an_unsendable_item_does_not_cost_the_rest_of_a_batch_their_decisions():
    wrong = {"experiment": "x", "user_id": object()}
    with client_of(Answer(200, {"results": [DECISION]})) as (client, seen):
        first, second, third = client.choose_batch([wrong | {"default": "old"}, {"experiment": "x"}, wrong])
    assert (first.is_default, second, third.code) == (True, Decision(**DECISION), "invalid_json")
    assert [each.body for each in seen] == [{"requests": [{"experiment": "x"}]}]


def test_a_field_that_an_older_service_would_refuse_is_sent_only_if_given():
    with client_of(CHOSEN, Answer(200, {"results": [DECISION]}), COUNTED) as (client, seen):
        client.choose("x", "u1")
        client.choose_batch([{"experiment": "x", "anonymous_id": None, "defer": False}])
        client.reward("d1")
    assert [each.body for each in seen] == [
        {"experiment": "x", "user_id": "u1"},
        {"requests": [{"experiment": "x"}]},
        {"decision_id": "d1"},
    ]


def test_an_unknown_status_is_passed_on():
    novel = {"status": "queued", "results": [{"experiment": "x", "status": "held"}]}
    with client_of(Answer(200, novel), Answer(200, {"results": [novel]})) as (client, _):
        for outcome in (client.reward("d1"), *client.reward_batch([{"decision_id": "d1"}])):
            assert (outcome.status, outcome.results[0].status) == ("queued", "held")


def test_a_large_batch_is_given_the_time_that_the_service_may_hold_it():
    held = Answer(200, {"results": [DECISION] * 100}, after_seconds=0.3)
    with client_of(held, choose_seconds=0.1) as (client, _):
        assert client.choose_batch([{"experiment": "x"}] * 100) == [Decision(**DECISION)] * 100


def test_a_reward_is_sent_again_no_sooner_than_retry_after():
    with client_of(DROP, refusal(503, ("Retry-After", "1")), COUNTED) as (client, seen):
        assert client.reward("d1", 0) == Outcome("counted")
    assert [each.body for each in seen] == [{"decision_id": "d1", "reward": 0}] * 3
    assert seen[2].at_seconds - seen[1].at_seconds >= 1


def test_a_reward_gives_up_when_retry_after_is_past_its_limit():
    with client_of(refusal(503, ("Retry-After", "3600"))) as (client, seen), pytest.raises(NoAnswer):
        client.reward("d1")
    assert len(seen) == 1


def test_a_batch_of_rewards_sends_only_the_unanswered_again():
    first = Answer(
        200, {"results": [COUNTED.body, {"error": refusal(503).body}, {"error": refusal(404).body}]}
    )
    with client_of(first, Answer(200, {"results": [{"status": "late"}]})) as (client, seen):
        results = client.reward_batch({"decision_id": each} for each in ("a", "default", "b", "c"))
    assert [each.status for each in results] == ["counted", "ignored", "late", 404]
    assert seen[1].body == {"requests": [{"decision_id": "b"}]}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.floats(0.2, 600), st.floats(0, 20), st.floats(0, 1))
def test_retries_end_within_their_limit(total_seconds, retry_after_seconds, share_of_timeout):
    spent = []
    retries = Retries(total_seconds, lambda: sum(spent), spent.append, Random(0).random)
    spent.append(retries.timeout_seconds() * share_of_timeout)
    while retries.wait(retry_after_seconds):
        assert spent[-1] >= retry_after_seconds
        spent.append(retries.timeout_seconds() * share_of_timeout)
    assert sum(spent) <= total_seconds + 1e-9
    assert len(spent) < 30


def test_a_connection_is_reused_but_not_by_a_forked_child():
    with client_of(CHOSEN) as (client, seen):
        client.choose("x")
        child = multiprocessing.get_context("fork").Process(target=client.choose, args=("x",))
        child.start()
        child.join()
        client.choose("x")
    assert child.exitcode == 0
    assert seen[0].port == seen[2].port != seen[1].port


def test_a_path_prefix_is_kept():
    with scripted(CHOSEN) as (url, seen), Client(f"{url}/ab/", KEY, choose_seconds=5) as client:
        client.choose("x")
    assert seen[0].path == "/ab/choose"


@pytest.mark.parametrize("wrong", [{"key": None}, {"key": f"{KEY}\n"}, {"url": ""}, {"choose_seconds": 0}])
def test_a_wrong_argument_is_named_without_the_key(wrong):
    with pytest.raises(Problem, match=next(iter(wrong))) as raised:
        Client(**{"url": "127.0.0.1:8000", "key": KEY} | wrong)
    assert KEY not in str(raised.value)


def test_a_failure_survives_the_way_back_from_another_process():
    sent = NoAnswer(503, "unavailable", "Try again.", "reward")
    sent.retry_after_seconds = 2
    received = pickle.loads(pickle.dumps(sent))
    assert (type(received), str(received), vars(received)) == (NoAnswer, "Try again.", vars(sent))


def test_a_forked_child_sends_its_own_queued_rewards_and_not_its_parents():
    unavailable = refusal(503, ("Retry-After", "3600"))
    with client_of(unavailable, Answer(200, {"results": [COUNTED.body]})) as (client, seen):
        client.reward_later("parent")
        wait_for(lambda: seen)
        child = multiprocessing.get_context("fork").Process(target=client.reward_later, args=("child",))
        child.start()
        child.join()
    sent = [[each["decision_id"] for each in call.body["requests"]] for call in seen]
    assert sent == [["parent"], ["child"], ["parent"]]
    assert seen[0].body == seen[2].body, "It keeps the time of the call"


def test_reward_later_logs_what_cannot_be_sent(caplog):
    with client_of(COUNTED) as (client, seen):
        client.reward_later("d1", float("nan"))
    assert ([record.levelname for record in caplog.records], seen) == (["ERROR"], [])


def test_a_client_can_be_pickled_for_another_process():
    with client_of(CHOSEN) as (client, _):
        assert client.choose("x", "u1") == pickle.loads(pickle.dumps(client)).choose("x", "u1")
    fake = pickle.loads(pickle.dumps(FakeClient()))
    fake.reward_later("d1")
    assert len(fake.calls) == 1


def test_a_queued_reward_by_user_does_not_overtake_an_exposure(monkeypatch):
    monkeypatch.setattr("whicharm.client.queue._GATHER_SECONDS", 3600)  # Only `flush` starts the first round.
    monkeypatch.setattr("whicharm.client.queue._LONGEST_WAIT_SECONDS", 0.01)
    with client_of(refusal(503), refusal(503), Answer(200, {"results": [COUNTED.body]})) as (client, seen):
        client.expose("d1")
        client.reward_later(experiment="x", user_id="u1")
        client.reward_later("d2")
        assert client.flush()
    sent = [(call.path, call.body["requests"][0].get("decision_id")) for call in seen[2:]]
    assert sent == [("/reward/batch", "d2"), ("/expose/batch", "d1"), ("/reward/batch", None)]


def test_an_exit_handler_can_choose_and_queue_a_reward():
    code = """
import asyncio, atexit, sys
async def last():
    ab.reward_later(await ab.choose("x", default="old"))
atexit.register(lambda: asyncio.run(last()))
from whicharm import AsyncClient
ab = AsyncClient(*sys.argv[1:], choose_seconds=30, reward_seconds=30)
"""
    with scripted(*(Answer(200, {"results": [each]}) for each in (DECISION, COUNTED.body))) as (url, seen):
        subprocess.run([sys.executable, "-c", code, url, KEY], check=True)
    assert [call.path for call in seen] == ["/choose/batch", "/reward/batch"]


def test_closing_logs_all_that_a_full_queue_turned_away(caplog, monkeypatch):
    monkeypatch.setattr("whicharm.client.queue.Queue._start", lambda _: None)  # as if a round never ended
    with client_of(COUNTED, queue_size=1, reward_seconds=0.01) as (client, _):
        for decision_id in "abcde":
            client.reward_later(decision_id)
    assert [record.args[0] for record in caplog.records] == [1, 3, 1]
