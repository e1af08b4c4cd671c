"""The log of changes: who did what, with the values before and after."""

import json
from random import Random

import pytest

from tests.support.pages import page_of, words
from tests.support.service import KEYS
from whicharm.history import changes


def pages(service, path, **options):
    found, cursor = [], ""
    while cursor is not None:
        page = service.ok("GET", f"{path}&cursor={cursor}", **options)
        found.append(page["changes"])
        cursor = page["next"]
    return found


@pytest.mark.storage
def test_it_has_who_and_what_and_outlives_the_experiment_but_has_no_user_id(service):
    ana = service.key("ana")
    service.create(overrides={"private-1": "a"}, traffic=0.5)
    patch = {"traffic": 0.25, "overrides": {"private-1": "b", "private-2": "a"}}
    service.ok("PATCH", "/admin/experiments/test", patch, key=ana)
    service.ok("POST", "/admin/apply?dry_run=true", {"name": "test", "traffic": 1}, key=ana)
    service.ok("POST", "/admin/erasures", {"user_id": "private-2"}, key=ana)
    service.send("DELETE", "/admin/experiments/test", key=ana)
    service.send("DELETE", "/admin/keys/ana")
    service.create()
    service.restore_redis({})
    service.drain()
    assert service.sql("SELECT * FROM deletions") == service.sql("SELECT * FROM last_changes") == []
    log = service.ok("GET", "/admin/changes", key=KEYS.viewer[0])["changes"][::-1]
    unnamed = f"admin key {log[0]['key_fingerprint']}"
    assert [(each["actor"], each["action"], each["experiment"]) for each in log] == [
        (unnamed, "key_created", None),
        (unnamed, "created", "test"),
        ("ana", "updated", "test"),
        ("ana", "user_erased", None),
        ("ana", "updated", "test"),
        ("ana", "deleted", "test"),
        (unnamed, "key_revoked", None),
        (unnamed, "created", "test"),
    ]
    settings = {"name": "ana", "role": "admin", "experiments": None, "expires_at": None}
    assert log[0]["after"] == log[6]["before"] == settings
    assert [log[2][side] for side in ("before", "after")] == [
        {"overrides": 1, "traffic": 0.5},
        {"overrides": 2, "traffic": 0.25},
    ]
    assert (log[5]["before"], log[5]["after"]) == (log[1]["after"] | {"traffic": 0.25}, {})
    assert "private" not in repr(service.sql_contents()) + page_of(service, "/changes")
    assert len(service.ok("GET", "/admin/changes?experiment=test")["changes"]) == 5
    assert len(service.read("changes")["changes"]) == 1


def test_each_value_before_is_the_one_that_the_definition_had(service):
    random, definition = Random(5), service.create(variants=["a", "b", "c"], metrics=["m"])
    for number in range(40):
        variant = random.choice(definition["variants"][2:] or [None])
        options = [
            {"traffic": random.random(), "description": str(number)},
            {"variants": [f"v{number}"]},
            {"metrics": [{"name": "m", "reward_range": [0, 2 + number]}, f"m{number // 4}"]},
            {"variants": [{"name": "b", "label": str(number)}]},
        ]
        options += [{"variants": [{"name": variant["name"], "retired": True}]}] if variant else []
        old, definition = definition, service.patch(**random.choice(options))
        (change,) = service.ok("GET", "/admin/changes?limit=1")["changes"]
        assert (
            change["before"].keys()
            == change["after"].keys()
            == {each for each in old if old[each] != definition[each]}
        )
        for field, before in change["before"].items():
            is_list = field in ("variants", "metrics")
            assert before == (
                [each for each in old[field] if each not in definition[field]] if is_list else old[field]
            )


@pytest.mark.storage
def test_both_lists_are_paged_by_number_and_by_size(service, monkeypatch):
    service.create()
    for number in range(6):
        service.patch(description=f"{number}" * 1000)
    whole = service.read("changes")["changes"]
    assert all(each.pop("fields") == each["after"] for each in whole)
    latest_first = pages(service, "/admin/changes?limit=3")
    assert latest_first == [whole[::-1][start : start + 3] for start in (0, 3, 6)]
    monkeypatch.setattr(changes, "_PAGE_BYTES", 4500)
    in_order = pages(service, "/admin/experiments/test/changes?limit=7")
    assert list(map(len, in_order)) == [3, 2, 2]
    assert [each["after"] for page in in_order for each in page] == [each["after"] for each in whole]
    monkeypatch.setattr(changes, "_PAGE_BYTES", 1)
    assert len(pages(service, "/admin/changes?limit=7")) == 7
    for cursor in ("7", "x", "9" * 30):
        assert service.send("GET", f"/admin/changes?cursor={cursor}").json["field"] == "cursor"


def test_a_fields_last_change_is_not_taken_from_a_payload_that_names_it(service):
    service.create()
    service.patch(traffic=0.5)
    changed_ms = service.clock()
    service.clock.advance(60)
    service.patch(variants=[{"name": "c", "payload": {"traffic": 1}}])
    experiment = service.parts.reports.experiment("test")
    with service.database.reading() as connection:
        assert changes.last_change_ms(connection, experiment, "traffic", 0) == changed_ms
        assert changes.last_change_ms(connection, experiment, "attributes", 7) == 7


def test_the_dashboard_gives_each_value_before_and_after_unrounded(service):
    service.create(reward_range=[0, 100], metrics=["m"])
    said = {
        "“Share of visitors in the test” set to 12.3456789% (was 100%)": {"traffic": 0.123456789},
        "“Wait for a reward” set to 604801 seconds (was 7 days)": {"window_seconds": 604_801},
        "“Range of a reward” set to 0 to 1234567.891 (was 0 to 100)": {"reward_range": [0, 1234567.891]},
        "“End (UTC)” set to 2999-01-01 00:00:30 UTC (was none)": {"ends_at": "2999-01-01T00:00:30Z"},
        "“Description” set to “<b>x</b>” (was none)": {"description": "<b>x</b>"},
        "Added “c”, payload: 12345678901234567890123, share of traffic: 2": {
            "variants": [{"name": "c", "payload": 12345678901234567890123, "weight": 2}]
        },
        "“Label” of “b” set to “Bold” (was none)": {"variants": [{"name": "b", "label": "Bold"}]},
        "“Guardrail” of the metric “m” set to tolerance 2.5% (was none)": {
            "metrics": [{"name": "m", "guardrail": {"tolerance": 0.025}}]
        },
        "Added the metric “n”, several rewards for one visitor: “Take the average for each event”,"
        " wait for a reward: 1 hour": {
            "metrics": [{"name": "n", "aggregate": "mean", "window_seconds": 3600}]
        },
        "“Layer” set to name “l”, from 0%, to 50% (was none)": {"layer": {"name": "l", "from": 0, "to": 0.5}},
        "Retired “c”": {"variants": [{"name": "c", "retired": True}]},
        "Ended on “a” (was running)": {"state": "concluded", "winner": "a"},
        "“Variant for everyone” set to “b” (was “a”)": {"winner": "b"},
        "Set running (was ended on “b”)": {"state": "running"},
    }
    key = service.key("ana", "admin", "test")
    service.patch(policy="uniform")
    for patch in said.values():
        service.ok("PATCH", "/admin/experiments/test", patch, key=key)
    service.send("DELETE", "/admin/experiments/test")
    page = page_of(service, "/changes")
    others = (
        "by ana",
        "test: Deleted",
        "Created the admin key “ana”, for test",
        "“How traffic is shared” set to “A fixed split” (was “Towards what works”)",
    )
    assert [each for each in (*said, *others) if each not in words(page)] == [], words(page)
    assert "<b>" not in page and json.dumps("Bold") in words(page)


def test_the_dashboard_pages_back_through_one_experiments_changes(service):
    service.create("other")
    service.create()
    for number in range(100):
        service.patch(description=str(number))
    first = page_of(service, "/changes?experiment=test")
    cursor = service.ok("GET", "/admin/changes?experiment=test")["next"]
    assert f"/changes?experiment=test&amp;cursor={cursor}" in first and "Created with" not in first
    last = words(page_of(service, f"/changes?experiment=test&cursor={cursor}"))
    assert last.count("Created with 2 variants") == 1 and "Earlier changes" not in last
