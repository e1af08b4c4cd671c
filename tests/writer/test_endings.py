import pytest

from tests.support.traffic import play

pytestmark = pytest.mark.storage


def state(service):
    service.drain()
    definition = service.ok("GET", "/admin/experiments/test")
    return definition["state"], definition["winner"]


def reasons(service):
    return [each["reason"] for each in service.read("changes")["changes"] if each["key_fingerprint"] is None]


def test_an_experiment_ends_on_its_leader_and_is_archived_once_with_two_nodes(service):
    fields = {"ends_at": "2027-01-15T09:00:00Z", "archive_after_seconds": 600}
    service.create(**fields)
    other = service.another_worker()
    play(service, {"a": 0.1, "b": 0.3}, 500)
    service.clock.advance(3590)
    assert state(service) == ("running", None)
    service.clock.advance(10)
    assert state(other) == state(service) == ("concluded", "b")
    assert service.choose()["reason"] == "winner"
    assert service.create(**fields | {"ends_at": "2027-01-15T10:00:00+01:00"})["state"] == "concluded"
    service.clock.advance(600)
    assert state(service) == state(other) == ("archived", "b")
    assert [reason.split("`")[1] for reason in reasons(service)] == ["ends_at", "archive_after_seconds"]


def test_with_no_leader_the_control_stays(service):
    service.create(ends_at="2027-01-15T08:00:01Z")
    service.choose_many(10)
    service.clock.advance(1)
    assert state(service) == ("concluded", "a")


def test_auto_conclude_waits_for_the_verdict_and_a_resumed_experiment_stays_running(service):
    service.create(auto_conclude=True, goal="decide", window_seconds=10, ends_at="2027-01-15T08:01:00Z")
    play(service, {"a": 0.1, "b": 0.4}, 1500)
    assert state(service) == ("running", None)
    service.clock.advance(11)
    assert state(service) == ("concluded", "b")
    service.clock.advance(60)
    service.patch(state="running")
    assert state(service) == ("running", None)
    service.patch(auto_conclude=True)
    assert state(service) == ("concluded", "b")
    assert reasons(service) == ["`auto_conclude`: this variant was proven best."] * 2


@pytest.mark.parametrize(("rewards", "winner"), [(1, "a"), (8, "b")])
def test_ends_at_ships_only_a_leader_that_is_likely_to_beat_the_control(service, rewards, winner):
    service.create(policy="uniform", ends_at="2027-01-15T08:00:01Z")
    service.reward_many([each for each in service.choose_many(40) if each["variant"] == "b"][:rewards])
    assert service.report()["verdict"]["leader"] == "b"
    service.clock.advance(1)
    assert state(service) == ("concluded", winner)
