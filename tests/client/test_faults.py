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
from whicharm import Client, Decision, NoAnswer, Outcome, Problem
from whicharm.client.decisions import Retries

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
def test_a_wrong_call_is_raised_and_not_repeated(answer):
    with client_of(answer) as (client, seen):
        for call in (
            lambda: client.choose("x", "u1", default="old"),
            lambda: client.choose_batch([{"experiment": "x", "default": "old"}]),
            lambda: client.reward("d1"),
        ):
            with pytest.raises(Problem) as raised:
                call()
            assert (type(raised.value), raised.value.status) == (Problem, answer.status)
    assert len(seen) == 3


def test_a_users_choose_survives_a_dropped_connection():
    with client_of(DROP, CHOSEN) as (client, _):
        assert client.choose("x", 0, default="old") == Decision(**DECISION)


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
