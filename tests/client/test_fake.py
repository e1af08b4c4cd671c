"""FakeClient, as a user's tests meet it."""

import inspect
from decimal import Decimal
from enum import Enum

import pytest

from whicharm import Call, Client, FakeClient, NoAnswer, Problem


def test_every_public_method_is_the_real_clients_own():
    methods = [name for name, _ in inspect.getmembers(Client, inspect.isfunction) if name[0] != "_"]
    assert {"choose", "expose", "identify", "reward"} <= set(methods)
    assert all(getattr(FakeClient, name) is getattr(Client, name) for name in methods)


def test_it_serves_what_it_is_told_to():
    with FakeClient({"x": "new"}, payloads={("x", "new"): {"colour": "green"}}) as fake:
        first = fake.choose("x", default="old")
        assert (first.variant, first.payload, first.counted) == ("new", {"colour": "green"}, True)
        fake.variants["x"] = "bold"
        second = fake.choose("x", defer=True)
        assert (second.variant, second.payload, second.reason, second.counted) == (
            "bold",
            None,
            "deferred",
            False,
        )
        assert first.decision_id != second.decision_id
        assert fake.choose("x", force="new").payload == first.payload
        assert fake.choose("x", eligible=["old", "bold"]).variant == "bold"
        assert fake.choose("x", eligible=["old", "new"]).variant == "old"


@pytest.mark.parametrize(
    ("mistake", "code"),
    [
        ({"experiment": "y"}, "unknown_experiment"),
        ({"experiment": "x", "eligible": []}, "invalid_field"),
        ({"experiment": "x", "user_id": object()}, "invalid_json"),
    ],
)
def test_a_mistake_fails_as_with_a_service(mistake, code):
    fake = FakeClient({"x": "new"})
    with pytest.raises(Problem) as raised:
        fake.choose(**mistake)
    assert raised.value.code == code
    default, problem, right = fake.choose_batch([mistake | {"default": "old"}, mistake, {"experiment": "x"}])
    assert (default.is_default, problem.code, right.variant) == (True, code, "new")


def test_it_records_calls_in_order_and_batches_item_by_item():
    fake = FakeClient({"x": "new"})
    decision = fake.choose("x", anonymous_id="a1", defer=True)
    outcomes = [
        *fake.expose_batch([decision]),
        fake.identify(7, "a1"),
        fake.reward(decision, 0.5),
        *fake.reward_batch([{"user_id": 7, "metric": "signup"}]),
    ]
    assert [each.status for each in outcomes] == ["counted", "linked", "counted", "counted"]
    assert fake.calls == [
        Call("choose", {"experiment": "x", "anonymous_id": "a1", "defer": True}),
        Call("expose", {"decision_id": decision.decision_id}),
        Call("identify", {"user_id": 7, "anonymous_id": "a1"}),
        Call("reward", {"decision_id": decision.decision_id, "reward": 0.5}),
        Call("reward", {"user_id": 7, "metric": "signup"}),
    ]
    assert fake.sent("reward") == [call.fields for call in fake.calls[3:]]


def test_an_outage_is_met_at_once_and_can_end():
    fake = FakeClient({"x": "new"}, down=True)
    assert fake.choose("x", default="old").is_default
    assert fake.identify(7, "a1").status == "failed"
    with pytest.raises(NoAnswer):
        fake.reward("d1")
    assert [call.name for call in fake.calls] == ["choose", "identify", "reward"]
    fake.down = False
    assert fake.choose("x", default="old").variant == "new"


def test_admin_changes_are_recorded_and_reads_say_that_there_is_nothing():
    fake, definition = FakeClient(), {"name": "v1.2", "variants": ["a", "b"]}
    assert fake.admin.create(definition) == definition
    fake.admin.update("v1.2", {"traffic": 0.5})
    fake.admin.delete("v1.2")
    fake.admin.erase(7)
    assert fake.calls == [
        Call("admin.create", definition),
        Call("admin.update", {"name": "v1.2", "traffic": 0.5}),
        Call("admin.delete", {"name": "v1.2"}),
        Call("admin.erase", {"user_id": 7}),
    ]
    for read in (fake.admin.summary, lambda: list(fake.admin.history("v1.2"))):
        with pytest.raises(Problem, match="Read its `calls`"):
            read()


def test_it_serves_a_duel_and_records_context_and_applying():
    fake = FakeClient({"x": "a"}, payloads={("x", "b"): 2}, rivals={"x": "b"})
    duel = fake.choose(
        "x", context={"device": "phone", "basket": float("nan"), "visits": 3, "cart": [float("nan")]}
    )
    assert (duel.rival, duel.rival_payload) == ("b", 2)
    assert fake.sent("choose")[0]["context"].keys() == {"device", "visits"}
    assert [fake.choose("x", eligible=[name]).rival for name in "ab"] == [None, None]
    fake.reward(duel, preferred="b")
    assert fake.sent("reward") == [{"decision_id": duel.decision_id, "preferred": "b"}]
    fake.admin.apply({"name": "x", "variants": ["a", "b"]}, dry_run=True)
    assert fake.calls[-1].name == "admin.apply"


def test_no_value_of_a_context_fails_a_call_or_makes_it_large():
    class Device(str, Enum):  # noqa: UP042
        PHONE = "phone"

    fake = FakeClient({"x": "new"})
    unreadable = {"object": object(), "half": "\ud83d", "nan": Decimal("NaN"), "huge": 10**5000, ("a", 1): 1}
    context = {
        "page": "é" * 2_000_000 + ".pdf",
        "device": Device.PHONE,
        "basket": Decimal("1.5"),
        **unreadable,
    }
    assert fake.choose("x", context=context).counted
    assert fake.choose_batch([{"experiment": "x", "context": context}])[0].counted
    sent = {"page": "é" * 508 + ".pdf", "device": "phone", "basket": 1.5}
    assert [call["context"] for call in fake.sent("choose")] == [sent, sent]
