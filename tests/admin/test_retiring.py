"""A retired variant leaves the definition for good, and its trials stay."""

import re
from collections import Counter
from random import Random

import pytest

from tests.support.logs import answer
from tests.support.pages import Inputs, page_of, words
from tests.support.traffic import play
from whicharm.live import keys
from whicharm.live.epochs import Epoch
from whicharm.model import retirement
from whicharm.model.experiment import Disabled
from whicharm.model.requests import Offer
from whicharm.model.trial import decode_allocation
from whicharm.policies import epoch_length

PATH = "/admin/experiments/test"


def names(definition):
    return [variant["name"] for variant in definition["variants"]]


def refusal(service, method, path, body):
    before, reply = service.ok("GET", PATH), service.send(method, path, body)
    assert service.ok("GET", PATH) == before
    return reply.status_code, reply.json["field"]


def of(decisions, variant):
    return [each for each in decisions if each["variant"] == variant]


@pytest.mark.storage
def test_it_is_never_served_and_its_trials_still_take_rewards(service):
    variants = [{"name": name, "payload": name.upper()} for name in "abc"]
    service.create(variants=variants, policy="uniform", reward_range=[0, 100], metrics=["saved"])
    stored = of(service.choose_many(60, users="u"), "a")
    service.reward(stored[0], reward=10)
    service.drain()
    in_flight = of(service.choose_many(60), "a")
    definition = service.patch(variants=[{"name": "a", "retired": True}, "d"])
    assert (names(definition), definition["control"]) == (["b", "c", "d"], "b")
    assert {each["variant"] for each in service.choose_many(60)} == {"b", "c", "d"}
    assert service.reward(stored[0], reward=10) == "duplicate"
    assert service.reward(in_flight[0], reward=90) == service.reward(stored[1], metric="saved") == "counted"

    trials = len(stored) + len(in_flight)
    (listed,) = service.read("retired")["variants"]
    assert (listed["name"], listed["payload"], listed["trials"], listed["rewarded"]) == ("a", "A", trials, 2)
    assert listed["observed_rate"] == pytest.approx(100 / trials)
    assert listed["metrics"] == [
        {"name": "saved", "trials": trials, "rewarded": 1, "observed_rate": 1 / trials}
    ]
    assert service.report()["retired"] == {"variants": 1, "trials": trials, "rewarded": 2}
    assert sum(service.column("trials")) == 180 - trials
    rows = of(service.history(), "a")
    assert (len(rows), list(rows[0]["allocation"])) == (trials, ["a", "b", "c"])
    held = service.ok("GET", f"{PATH}/users/{next(row['user_id'] for row in rows if row['user_id'])}")
    assert (held["variant"], held["payload"]) == ("a", "A")
    assert (service.audit().faults, service.failing_checks()) == ([], [])

    service.restore_redis({})
    service.drain()
    assert service.reward(in_flight[0], reward=90) == "duplicate"
    assert service.audit().faults == []


def test_redis_forgets_its_counts_and_the_log_its_payload(service):
    service.create(variants=[{"name": "a", "payload": "secret"}, "b", "c"], policy="uniform")
    service.reward_many(service.choose_many(30))
    service.retire("a")
    experiment = service.parts.reports.experiment("test")
    fields = service.store.command("HKEYS", keys.of_experiment(experiment.id).counts)
    assert {field[1:3] for field in fields if field[:1] == keys.Count.TRIALS} == {b"\0\1", b"\0\2"}
    assert service.read("changes")["changes"][-1]["fields"] == {
        "variants": [{"name": "a", "retired": True}],
        "control": "b",
    }


def test_requests_that_name_it_and_users_who_hold_it(service):
    service.create(variants=["a", "b", "c"], policy="uniform")
    service.choose(user_id="sticky", eligible=["b"])
    deferred = [service.choose(user_id=user, defer=True, eligible=["b"]) for user in ("waiting", None)]
    kept = service.choose(defer=True, eligible=["c"])
    service.retire("b")
    for user in ("sticky", "waiting"):
        decision = service.choose(user_id=user)
        assert (decision["variant"], decision["reason"]) == ("a", "unavailable")
    exposed = [
        service.ok("POST", "/expose", {"decision_id": each["decision_id"]}) for each in (*deferred, kept)
    ]
    assert [each["status"] for each in exposed] == ["ignored", "ignored", "counted"]
    assert service.reward(experiment="test", user_id="sticky") == "counted"
    assert service.choose(eligible=["b", "c"])["variant"] == "c"
    for field, value in (("force", "b"), ("eligible", ["b"]), ("eligible", ["c", "typo"])):
        assert refusal(service, "POST", "/choose", {"experiment": "test", field: value}) == (422, field)


@pytest.mark.storage
def test_a_wider_range_uncaps_its_rewards_too(service):
    service.create(variants=["a", "b", "c"], reward_range=[0, 10], clip_rewards=True)
    service.reward(service.choose(eligible=["a"]), reward=70)
    service.drain()
    service.retire("a")
    service.patch(reward_range=[0, 100])
    service.drain()
    assert service.read("retired")["variants"][0]["observed_rate"] == 70
    assert service.audit().faults == []


def test_its_trials_do_not_lengthen_epochs(service):
    service.create(variants=["a", "b", "c"])
    service.choose_many(1000, eligible=["a"])
    service.retire("a")
    experiment = service.parts.reports.experiment("test")
    fields = service.store.command("HGETALL", keys.of_experiment(experiment.id).counts)
    epoch = Epoch(experiment, fields, 1, service.clock(), None)
    assert epoch.limits(service.clock())[0] == 1000 + epoch_length(0) < 1000 + epoch_length(1000)


@pytest.mark.parametrize(("earlier", "disabled"), [("", Disabled((0,))), ("xyz", Disabled((1, 2), True))])
def test_exposures_after_a_retirement_match_the_logged_probabilities(service, earlier, disabled):
    service.create(variants=["a", "b", "c", *earlier], policy="uniform")
    service.retire(*earlier)
    drawn = service.choose_many(900, defer=True)
    service.retire("a")
    assert service.parts.reports.experiment("test").disabled == disabled
    service.reward_many(drawn)
    assert sum(service.column("trials")) == 900 - len(of(drawn, "a"))
    assert "allocation_match" not in service.failing_checks()


def test_changes_that_are_refused(service):
    service.create(variants=["a", "b", "c", {"name": "d", "enabled": False}, "gone"])
    service.retire("gone")
    assert service.retire("gone") == service.ok("GET", PATH)

    def retiring(*variants, **fields):
        return {"variants": [{"name": each, "retired": True} for each in variants], **fields}

    for patch, expected in (
        ({"variants": ["gone"]}, (409, "variants")),
        ({"variants": [{"name": "gone", "retired": False}]}, (409, "variants")),
        ({"control": "gone"}, (422, "control")),
        (retiring("b", control="b"), (422, "control")),
        (retiring("typo"), (422, "variants")),
        (retiring("b", "c", "d"), (422, "variants")),
        (retiring("a", "b", "c") | {"state": "paused"}, (422, "variants")),
        (retiring("b", policy="uniform", planned_trials=100), (422, "variants")),
        (retiring("b", state="concluded", winner="b"), (422, "winner")),
    ):
        assert refusal(service, "PATCH", PATH, patch) == expected, patch
    service.patch(state="concluded", winner="b")
    assert refusal(service, "PATCH", PATH, retiring("b")) == (422, "winner")
    service.patch(state="archived")
    assert refusal(service, "PATCH", PATH, retiring("c")) == (409, "state")


def test_a_deploy_may_repeat_its_file(service):
    file = {
        "name": "test",
        "control": "a",
        "variants": [{"name": "a", "payload": {"x": 1, "y": 2}}, "b", "c"],
    }
    service.ok("POST", "/admin/experiments", file)
    service.retire("a")
    assert service.send("POST", "/admin/experiments", file).status_code == 200
    assert service.ok("POST", "/admin/apply", file)["action"] == "unchanged"
    for again in ({"name": "a", "payload": "another item"}, {"name": "a", "retired": False}):
        assert refusal(service, "POST", "/admin/apply", file | {"variants": [again, "b"]}) == (
            409,
            "variants",
        )
    later = {"variants": [{"name": "b", "retired": True}, "c", "d"]}
    for name, first in (("test", "updated"), ("fresh", "created")):
        applied = [service.ok("POST", "/admin/apply", later | {"name": name}) for _ in range(2)]
        assert [(each["action"], names(each["after"])) for each in applied] == [
            (first, ["c", "d"]),
            ("unchanged", ["c", "d"]),
        ]


@pytest.mark.parametrize(
    ("most", "fields"),
    [
        (1000, {}),
        (50, {"features": ["kind"]}),
        (20, {"kind": "duel"}),
        (141, {"segments": [f"s{n}" for n in range(100)]}),
        (4, {"min_share": 0.25}),
    ],
)
def test_it_counts_towards_no_limit(service, most, fields):
    service.create(variants=[f"v{n}" for n in range(most)], **fields)
    assert refusal(service, "PATCH", PATH, {"variants": ["new"]})[0] == 422
    assert len(service.patch(variants=[{"name": "v1", "retired": True}, "new"])["variants"]) == most


def test_a_duel_is_answered_after_its_variants_retire_and_serves_up_to_its_last_id(service):
    service.create(variants=["a", "b", "c"], kind="duel", policy="uniform")
    duel = service.choose(eligible=["a", "b"])
    live = ["a", "b", "c"]
    for start in range(3, 255, 18):
        new = [f"v{n}" for n in range(start, start + 18)]
        service.patch(variants=[*({"name": each, "retired": True} for each in live), *new])
        live = new
    assert refusal(service, "PATCH", PATH, {"variants": ["one too many"]}) == (422, "variants")
    last = service.choose(eligible=["v253", "v254"])
    assert (
        service.reward(duel, preferred=duel["rival"]) == service.reward(last, preferred="v254") == "counted"
    )
    assert {(row["variant"], row["rival"]) for row in service.history()} == {
        (each["variant"], each["rival"]) for each in (duel, last)
    }
    pages, query = [], ""
    while query is not None:
        page = service.ok("GET", f"{PATH}/retired{query}")
        pages.append(names(page))
        query = page["next"] and f"?cursor={page['next']}"
    assert list(map(len, pages)) == [100, 100, 37]
    assert (pages[0][0], pages[-1][-1]) == ("v236", "a")


def test_an_experiment_that_has_used_every_id_takes_no_more_variants(service, monkeypatch):
    monkeypatch.setattr(retirement, "MAX_IDS", 4)
    service.create(variants=["a", "b", "c"])
    service.patch(variants=[{"name": "a", "retired": True}, "d"])
    assert refusal(service, "PATCH", PATH, {"variants": ["e"]}) == (422, "variants")


@pytest.mark.parametrize("lost", ["sql", "redis"])
def test_a_backup_from_before_the_retirement_is_restored(service, lost):
    service.create(variants=["a", "b", "c"], policy="uniform")
    service.reward_many(service.choose_many(30))
    service.drain()
    sql, redis = service.sql_contents(), service.redis_contents()
    service.retire("a")
    service.restore_sql(sql) if lost == "sql" else service.restore_redis(redis)
    service.drain()
    service.drain()
    served = {each["variant"] for each in service.choose_many(30)}
    assert served == set("abc" if lost == "sql" else "bc")
    assert (service.report()["trials"], service.audit().faults) == (60, [])


def test_the_commands_read_its_trials_in_an_export(service, tmp_path):
    service.create(variants=["a", "b", "c"], policy="uniform", window_seconds=5)
    play(service, {"a": 0.8, "b": 0.2, "c": 0.2}, 300)
    service.retire("a")
    play(service, {"b": 0.2, "c": 0.2}, 200)
    service.clock.advance(60)
    trials = Counter(row["variant"] for row in service.history())
    for format in ("csv", "jsonl"):
        (tmp_path / f"export.{format}").write_text(
            service.send("GET", f"{PATH}/history?format={format}").text
        )
    analyzed = answer("analyze", tmp_path / "export.csv")["variants"]
    assert {each["name"]: each["trials"] for each in analyzed} == trials
    (estimate,) = answer("evaluate", tmp_path / "export.jsonl", "--policy", "uniform")["policies"]
    # An even split of what was on offer is what was played, before the retirement and after it.
    assert (estimate["rows"], estimate["effective_sample_size"]) == (500, pytest.approx(500))


def test_a_worker_takes_no_snapshot_that_has_other_slots_than_its_definition(service):
    service.create(variants=["a", "b", "c"], window_seconds=5)
    play(service, {"a": 0.05, "b": 0.05, "c": 0.8}, 500)
    service.clock.advance(60)
    service.drain()
    before = service.parts.reports.experiment("test")
    counts = keys.of_experiment(before.id).counts
    fields = service.store.command("HGETALL", counts)
    service.retire("a")
    fields[b"advice"] = service.store.command("HGET", counts, "advice")
    sampler = Epoch(before, fields, 1, service.clock(), None).sampler(Offer(), Random(0))
    assert decode_allocation(sampler.probabilities)[2] > 0.85


def test_the_dashboard_asks_before_it_retires_and_then_lists_it(service):
    service.create(variants=["<i>a</i>", "b", "c"], policy="uniform")
    service.reward_many(service.choose_many(300)[::3])
    link = re.search(r'href="([^"]*/retire[^"]*)" aria-label="Retire &lt;i&gt;a', page_of(service))[1]
    question = page_of(service, link)
    assert "“b” will be the control" in words(question)
    assert len(service.ok("GET", PATH)["variants"]) == 3
    assert service.client.post(link, data=Inputs(question).values).status_code == 303
    page, trials = page_of(service), service.report()["retired"]["trials"]
    assert f"1 in all, with {trials} visitors" in words(page) and "Retired “<i>a</i>”" in words(page)
    assert "<i>" not in page and "/retire" not in page
    for path in ("conclude", "archive", "edit"):
        assert service.client.get(f"/experiments/test/{path}").status_code == 200
