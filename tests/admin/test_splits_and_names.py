"""Weights, labels, layers, and names that look alike."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.traffic import play

PATH = "/admin/experiments"
NINETY_TEN = [{"name": "a", "weight": 9}, "b"]


def refusal(service, method, body, name=""):
    reply = service.send(method, f"{PATH}/{name}".rstrip("/"), body)
    return reply.status_code, reply.json.get("field")


def in_layer(name, start, end, layer="checkout"):
    return {"name": name, "variants": ["a", "b"], "layer": {"name": layer, "from": start, "to": end}}


def test_weights_set_the_shares_and_changing_them_moves_nobody_and_fools_no_verdict(service):
    service.create(variants=NINETY_TEN, policy="uniform", window_seconds=10)
    first = service.choose_many(1000, users="u")
    assert {(each["variant"], each["probability"]) for each in first} == {("a", 0.9), ("b", 0.1)}
    assert 70 < Counter(each["variant"] for each in first)["b"] < 130
    play(service, {"a": 0.05, "b": 0.05}, 4000)
    service.patch(variants=[{"name": "b", "weight": 81}])
    assert [each["variant"] for each in service.choose_many(1000, users="u")] == [
        each["variant"] for each in first
    ]
    play(service, {"a": 0.4, "b": 0.4}, 4000)
    service.clock.advance(11)
    assert service.column("allocation") == pytest.approx([0.1, 0.9])
    assert (service.report()["verdict"]["contenders"], service.failing_checks()) == (["a", "b"], [])


def test_weights_apply_among_the_eligible_and_give_way_to_a_floor(service):
    service.create(variants=[*NINETY_TEN, {"name": "c", "weight": 3}], policy="uniform")
    assert {each["probability"] for each in service.choose_many(50, eligible=["b", "c"])} == {0.25, 0.75}
    service.patch(min_share=0.05)
    assert service.column("allocation") == pytest.approx([9 / 13, 1 / 13, 3 / 13])
    service.patch(min_share=0.2, variants=[{"name": "c", "enabled": False}])
    assert service.column("allocation") == pytest.approx([0.8, 0.2, 0])


def test_a_weight_needs_a_fixed_split(service):
    assert refusal(service, "POST", {"name": "t", "variants": NINETY_TEN}) == (422, "variants[0].weight")
    body = {"name": "t", "policy": "uniform", "variants": ["a", {"name": "b", "weight": 0}]}
    assert refusal(service, "POST", body) == (422, "variants[1].weight")


def test_a_label_can_change_at_any_time(service):
    service.create(variants=[{"name": "a", "label": "Grey button"}, "b"])
    service.choose()
    service.patch(variants=[{"name": "a", "label": None}, {"name": "b", "label": "Green button"}])
    assert service.column("label") == [None, "Green button"]


def test_a_layer_gives_each_person_to_one_experiment_by_their_device(service):
    def enrolled(name, users):
        requests = [
            {"experiment": name, "anonymous_id": f"d{n}", "user_id": users and f"u{n}"} for n in range(1000)
        ]
        results = service.ok("POST", "/choose/batch", {"requests": requests})["results"]
        return {number for number, each in enumerate(results) if each["reason"] != "excluded"}

    for body in (in_layer("left", 0, 0.3), in_layer("right", 0.3, 0.9), in_layer("apart", 0, 0.5, "search")):
        service.ok("POST", PATH, body)
    left, right, apart = enrolled("left", None), enrolled("right", True), enrolled("apart", None)
    assert not left & right
    assert [len(left), len(right), len(left & apart)] == pytest.approx([300, 600, 150], abs=60)
    service.patch("right", layer=in_layer("right", 0.3, 1)["layer"])
    assert enrolled("right", True) == set(range(1000)) - left
    assert service.send("POST", "/choose", {"experiment": "left"}).json["field"] == "user_id"
    # An existing trial wins, on any device.
    assert (
        service.choose("right", user_id=f"u{min(right)}", anonymous_id=f"d{min(left)}")["reason"] == "sticky"
    )


def test_traffic_goes_by_the_device_too(service):
    service.create(traffic=0.5)
    before = [service.choose(anonymous_id=f"d{n}", defer=True)["reason"] == "excluded" for n in range(60)]
    after = [service.choose(anonymous_id=f"d{n}", user_id=f"u{n}")["reason"] == "excluded" for n in range(60)]
    assert before == after and 15 < sum(after) < 45


def test_a_range_only_widens_after_the_first_trial_and_is_held_until_archived(service):
    service.ok("POST", PATH, in_layer("first", 0, 1))
    service.patch("first", layer=in_layer("first", 0, 0.5)["layer"])
    service.choose_many(20, "first", users="u")
    for layer in (None, in_layer("", 0, 0.4)["layer"], in_layer("", 0, 0.5, "other")["layer"]):
        assert refusal(service, "PATCH", {"layer": layer}, "first") == (409, "layer")
    service.ok("POST", PATH, in_layer("second", 0.5, 1))
    service.patch("first", state="concluded", winner="a")
    widen = {"layer": in_layer("", 0.4, 1)["layer"]}
    assert (
        refusal(service, "PATCH", widen, "second")
        == refusal(service, "POST", in_layer("third", 0.1, 0.2))
        == (409, "layer")
    )
    assert refusal(service, "POST", in_layer("third", 0.2, 0.2)) == (422, "layer")
    service.patch("first", state="archived")
    assert service.patch("second", **widen)["layer"]["from"] == 0.4


@pytest.mark.storage
def test_of_experiments_that_race_for_a_range_one_gets_it(service):
    workers = [service.another_worker() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda n: workers[n].send("POST", PATH, in_layer(f"racer{n}", 0, 0.6)), range(4))
        assert sorted(reply.status_code for reply in replies) == [201, 409, 409, 409]


@pytest.mark.parametrize(
    "twin", ["café ", " café", "cafe\u0301", "ca\u200bfé", "café\u00a0", " ", "\u200b", "\u3164"]
)
def test_a_name_that_looks_like_another_or_like_nothing_is_refused(service, twin):
    assert refusal(service, "POST", {"name": "t", "variants": ["café", twin]}) == (422, "variants")
    assert refusal(service, "POST", {"name": "t", "variants": ["a", "A"], "segments": ["café", twin]}) == (
        422,
        "segments",
    )
    service.create(variants=["old", "café"])
    assert refusal(service, "PATCH", {"variants": [{"name": twin, "enabled": False}]}, "test") == (
        422,
        "variants",
    )
    assert service.column("name") == ["old", "café"]


def test_stored_twins_still_open_and_change(service):
    service.create(variants=["new", "twin"])
    twins = """replace(definition, '"twin"', '"new "')"""
    service.sql(f"UPDATE experiments SET definition = {twins}, original = {twins}, version = 1")
    assert service.send("POST", PATH, {"name": "test", "variants": ["new", "new "]}).status_code == 200
    changed = service.patch(variants=[{"name": "new ", "enabled": False}, "third"])
    assert [each["enabled"] for each in changed["variants"]] == [True, False, True]
