import pytest

from tests.support.traffic import play

CLICKS, ERRORS = {"a": 0.1, "b": 0.3}, {"error": {"a": 0.1, "b": 0.3}}


def guarded(service, tolerance=0, **fields):
    guardrail = {
        "name": "error",
        "direction": "lower",
        "window_seconds": 10,
        "guardrail": {"tolerance": tolerance},
    }
    service.create(**{"metrics": [guardrail]} | fields)


def outcome(service):
    service.clock.advance(11)
    (error,) = service.report()["metrics"]
    return service.column("enabled")[1], error["harmed"], error["cleared"]


def reasons(service):
    return [change["reason"] for change in service.read("changes")["changes"] if change["reason"]]


@pytest.mark.storage
def test_a_harmful_leader_is_disabled_once_with_two_nodes_until_a_person_overrules_it(service):
    guarded(service)
    other = service.another_worker()
    play(service, CLICKS, 3000, metrics=ERRORS)
    assert service.column("allocation") == pytest.approx([0.2, 0.8], abs=0.001)
    assert min(each["probability"] for each in service.choose_many(200)) >= 0.2
    assert outcome(other) == outcome(service) == (False, ["b"], [])
    assert {each["variant"] for each in other.choose_many(50)} == {"a"}
    assert reasons(service) == ["The guardrail “error” showed “b” to be worse than “a”."]
    assert "“error” stopped “b”" in service.report()["recommendation"]["message"]

    service.patch(variants=[{"name": "b", "enabled": True}])
    play(service, CLICKS, 2000, metrics=ERRORS)
    service.patch(metrics=[{"name": "error", "window_seconds": 11}])
    assert (outcome(service), len(reasons(service))) == ((True, ["b"], []), 1)


@pytest.mark.parametrize(
    ("tolerance", "result"), [(0.3, (False, ["b"], [])), (1, (True, [], [])), (2.5, (True, [], ["b"]))]
)
def test_the_tolerance_is_a_share_of_the_controls_rate(service, tolerance, result):
    guarded(service, tolerance, policy="uniform")
    play(service, CLICKS, 6000, metrics={"error": {"a": 0.2, "b": 0.4}})
    assert outcome(service) == result


@pytest.mark.parametrize(("tolerance", "result"), [(0.1, (False, ["b"], [])), (0.5, (True, [], ["b"]))])
def test_the_share_is_in_the_users_units_where_the_range_leaves_out_zero(service, tolerance, result):
    stars = {
        "name": "stars",
        "reward_range": [1, 5],
        "missing_reward": 5,
        "guardrail": {"tolerance": tolerance},
    }
    service.create(policy="uniform", window_seconds=10, metrics=[stars])
    play(service, CLICKS, 4000, metrics={"stars": {"a": 0.25, "b": 0.5}})  # 4 against 3
    assert outcome(service) == result


def test_it_comes_before_auto_conclude(service):
    guarded(service, auto_conclude=True, window_seconds=10)
    play(service, CLICKS, 3000, metrics=ERRORS)
    assert (outcome(service)[0], service.report()["state"]) == (False, "running")


def test_after_a_conclusion_it_only_alerts_until_the_test_is_resumed(service):
    guarded(service)
    play(service, CLICKS, 3000, metrics=ERRORS)
    service.patch(state="concluded", winner="b")
    assert (outcome(service), service.choose()["variant"]) == ((True, ["b"], []), "b")
    assert "harms “error”" in service.report()["recommendation"]["message"]
    service.patch(state="running")
    assert outcome(service)[0] is False


def test_a_metric_can_become_a_guardrail_later(service):
    service.create(policy="uniform", window_seconds=10, metrics=[{"name": "error", "direction": "lower"}])
    play(service, CLICKS, 2000, metrics=ERRORS)
    service.clock.advance(11)
    assert "harmed" not in service.report()["metrics"][0]
    service.patch(metrics=[{"name": "error", "guardrail": True}])
    assert outcome(service) == (False, ["b"], [])


def test_the_recommendation_says_when_a_guardrail_is_not_cleared(service):
    guarded(service, window_seconds=10)
    play(service, CLICKS, 3000, metrics={"error": {"a": 0.1, "b": 0.1}})
    assert (outcome(service), service.advice()) == ((True, [], []), ("ship", "b"))
    assert "harm to “error” is not ruled out" in service.report()["recommendation"]["message"]
