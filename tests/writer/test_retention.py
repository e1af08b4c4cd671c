"""What pruning deletes, and what outlasts it."""

from contextlib import closing
from itertools import islice
from random import Random

import pytest
from click.testing import CliRunner

from tests.history.test_result_views import assert_trials_are_as_exported, select
from tests.support.differences import differences
from tests.support.pages import page_of, words
from tests.support.service import Service, lose_redis
from tests.support.weeks import DAY, KINDS, Visitors
from whicharm.cli.main import main
from whicharm.history import pruning, trials
from whicharm.history.progress import Progress
from whicharm.history.tables import metadata
from whicharm.problems import Problem
from whicharm.reports import export
from whicharm.runtime import wiring
from whicharm.writer import predicting

OF_TRIALS = ("trials", "all_rewards", "contexts", "predictions", "allocations")
on_both_databases = pytest.mark.parametrize("engines", ["single-sqlite", "cluster-postgres"])


def count(service, table):
    return service.sql(f"SELECT count(*) FROM {table}")[0][0]


def figures(service, *names):
    service.drain()
    paths = [f"experiments/{name}/{part}" for name in names for part in ("report", "regret", "retired")]
    return {path: service.ok("GET", f"/admin/{path}") for path in (*paths, "summary")}


def assert_sound(service):
    service.drain()
    assert service.audit().faults == []
    assert service.sql("SELECT * FROM set_aside") == []


def with_and_without_pruning(service, visitors, story):
    """Plays `story` twice from the present, first with two days' retention. Returns both reports."""
    contents, now_ms, results = service.sql_contents(), service.clock(), []
    for days in (2, None):
        service.restore_sql(contents)
        service.restore_redis({})
        service.clock.now_ms = now_ms
        with closing(Service(service.database_url, service.store, service.clock, seed=99)) as twin:
            twin.retain(days)
            assert (count(twin, "pruned_totals") > 0) == bool(days)
            again = Visitors(twin, *visitors.kinds, seed=1)
            again.users = visitors.users
            story(twin, again)
            again.wait(DAY)
            results.append(twin.report(*visitors.kinds))
            assert_sound(twin)
    return results


@on_both_databases
def test_reports_are_the_same_before_and_after_pruning(service, monkeypatch):
    monkeypatch.setattr(pruning, "_ROWS_AT_ONCE", 150)
    visitors = Visitors(service, *KINDS).create()
    visitors.play(1, count=300, days_apart=3)
    service.patch("slot", variants=["d", {"name": "c", "retired": True}])
    visitors.play(1, count=300, days_apart=2)
    service.choose_many(500, "features", context={"device": "desk", "basket": 1})
    visitors.play(1, count=50)
    before, rows = figures(service, *KINDS), {table: count(service, table) for table in OF_TRIALS}

    service.retain(2)
    assert figures(service, *KINDS) == before
    assert all(0 < count(service, table) < rows[table] for table in OF_TRIALS if table != "predictions")
    assert_sound(service)

    service.retain(None)
    service.patch("features", state="paused")
    service.patch("clicks", state="concluded", winner="a")
    visitors.wait(5 * DAY)
    before = figures(service, *KINDS)
    service.retain(2)
    assert figures(service, *KINDS) == before
    assert rows["predictions"] and [count(service, table) for table in OF_TRIALS] == [0] * len(OF_TRIALS)
    lose_redis(service)
    assert figures(service, *KINDS) == before
    assert_sound(service)


def test_a_trial_goes_once_it_has_been_final_in_every_metric_for_so_many_days(service):
    service.create(
        window_seconds=DAY, metrics=[{"name": "refund", "window_seconds": DAY, "delivery_seconds": DAY}]
    )
    service.reward(service.choose())
    service.retain(3)
    for seconds, left in ((5 * DAY, 1), (3600, 0)):
        service.clock.advance(seconds)
        assert len(service.history()) == left


def test_nothing_goes_unless_retention_is_set(service):
    service.create()
    service.choose()
    service.clock.advance(1000 * DAY)
    assert len(service.history()) == 1
    assert "Whicharm-Trials-Since" not in service.send("GET", "/admin/experiments/test/history").headers


def test_under_steady_anonymous_traffic_the_database_stops_growing(service):
    def sizes_after(steps):
        visitors.play(steps, count=300, user_share=0, days_apart=10)
        return service.sql("PRAGMA page_count")[0][0], {
            name: count(service, name) for name in metadata.tables
        }

    service.retain(30)
    visitors = Visitors(service, "amounts").create()
    (pages, rows), (later_pages, later_rows) = sizes_after(8), sizes_after(29)
    assert later_pages < 1.15 * pages
    assert {name for name in rows if later_rows[name] > 1.25 * rows[name]} <= {"curve"}
    assert service.audit().faults == []  # so Redis, too, has forgotten the exposures


@on_both_databases
def test_users_keep_their_variants_and_decision_ids_even_after_redis_is_emptied(service, monkeypatch):
    monkeypatch.setattr(trials, "PAGE_TRIALS", 7)
    visitors = Visitors(service, "clicks", "duel").create()
    played = visitors.play(2, count=60, user_share=0.7, days_apart=2) + visitors.play(1, count=20)
    service.retain(1)
    requests = [sent | {"defer": False} for sent, it in played if sent["user_id"] and not sent["defer"]]
    assert count(service, "sticky_users") > 50 and count(service, "trials") > 0
    first = [it for sent, it in played if sent["user_id"] and not sent["defer"]]
    lose_redis(service)
    again = service.ok("POST", "/choose/batch", {"requests": requests})["results"]
    assert again == [each | {"reason": "sticky", "counted": False} for each in first]
    looked_up = service.ok("GET", f"/admin/experiments/clicks/users/{requests[0]['user_id']}")
    assert looked_up["decision_id"] == first[0]["decision_id"]
    assert_sound(service)


def prune_all(service):
    service.clock.advance(30 * DAY)
    service.retain(1)
    assert count(service, "trials") == 0


@pytest.mark.parametrize(("engines", "aggregate"), [("single-sqlite", "first"), ("cluster-postgres", "sum")])
def test_no_reward_or_exposure_counts_for_a_pruned_trial(service, aggregate):
    service.create(aggregate=aggregate)
    decisions = [
        service.choose(user_id=user, defer=defer) for user in (None, "ann") for defer in (False, True)
    ]
    decisions[3] = service.choose(user_id="bob", defer=True)
    assert service.reward_many(decisions, event_id=1) == ["counted"] * 4
    decisions.append(service.choose())
    prune_all(service)
    before = service.report()
    for _ in range(2):
        for event_id in (1, 2):
            assert service.reward_many(decisions, event_id=event_id) == ["late"] * 5
        assert service.reward(experiment="test", user_id="ann", event_id=3) == "late"
        exposures = [
            service.ok("POST", "/expose", {"decision_id": decisions[at]["decision_id"]}) for at in (1, 3)
        ]
        assert [each["status"] for each in exposures] == ["late", "duplicate"]
        lose_redis(service)
    assert service.report()["variants"] == before["variants"]
    assert count(service, "all_rewards") == 0
    assert_sound(service)


def test_a_clock_that_was_far_ahead_lets_no_reward_count_twice(service):
    service.create()
    decision = service.choose()
    service.reward(decision)
    prune_all(service)
    service.clock.advance(-30 * DAY + 60)
    lose_redis(service)
    service.reward(decision)
    assert (sum(service.column("trials")), sum(service.column("successes"))) == (1, 1)
    assert service.redis_counts().rewarded.sum() == 1
    assert_sound(service)


@on_both_databases
def test_links_and_erasures_reach_pruned_trials(service):
    service.create(policy="uniform", attributes=["plan"])
    first = {
        each: service.choose(anonymous_id=each, context={"plan": "<gold>"})
        for each in (f"<device{number}>" for number in range(12))
    }
    phone = "<device0>"
    laptop = next(each for each in first if first[each]["variant"] != first[phone]["variant"])
    service.reward(service.choose(user_id="<exposed>", defer=True))
    prune_all(service)

    for device in (phone, laptop):
        service.ok("POST", "/identify", {"user_id": "<ann>", "anonymous_id": device})
    assert service.report()["crossed_users"] == 1
    lose_redis(service)
    assert service.choose(user_id="<ann>")["decision_id"] == first[phone]["decision_id"]
    assert service.ok("GET", "/admin/experiments/test/users/<ann>")["variant"] == first[phone]["variant"]

    for user_id in ("<ann>", "<exposed>"):
        service.ok("POST", "/admin/erasures", {"user_id": user_id})
    assert_sound(service)
    lose_redis(service)
    held, user_hash = (
        repr(service.sql_contents()).encode() + service.redis_bytes(),
        service.parts.gateway.signer.user_hash,
    )
    gone = ("<ann>", "<exposed>", phone, laptop, "<gold>")
    assert [each for each in gone if each.encode() in held or user_hash(each)[:8] in held] == []
    assert service.choose(user_id="<ann>")["reason"] == "policy"
    assert service.report()["trials"] == 14
    assert_sound(service)


def test_a_user_with_a_pruned_trial_gets_no_second_one(service):
    service.create()
    service.choose(user_id="ann")
    prune_all(service)
    service.on_each_key(lambda server, key: key.endswith(b":users") and server.delete(key))
    service.choose(user_id="ann")
    assert service.report()["trials"] == 1
    assert service.sql("SELECT reason FROM set_aside") == [("its user has a pruned trial",)]


def test_a_trial_that_is_older_than_a_pruned_one_is_set_aside(service):
    service.create()
    service.choose()
    prune_all(service)
    service.clock.advance(-31 * DAY)
    service.choose(user_id="ann")
    service.clock.advance(31 * DAY)
    assert service.report()["trials"] == service.redis_counts().trials.sum() == 1
    assert service.sql("SELECT reason, user_id FROM set_aside") == [
        ("the trials of its time have been pruned", None)
    ]


def test_an_archived_experiment_keeps_its_report_and_nothing_of_its_users(service):
    visitors = Visitors(service, "clicks", "amounts", "features").create()
    visitors.play(1, count=300, days_apart=4)
    service.retain(1)
    assert count(service, "sticky_users")
    service.retain(None)
    service.choose("amounts", user_id="last")
    for name in visitors.kinds:
        service.patch(name, state="archived")
    visitors.wait(5 * DAY)
    before = figures(service, *visitors.kinds)
    service.retain(1)
    assert figures(service, *visitors.kinds) == before
    assert not any(count(service, table) for table in (*OF_TRIALS, "sticky_users", "draws"))
    assert service.sql("SELECT DISTINCT prune_at_ms FROM progress") == [(None,)]
    reply = service.send("GET", "/admin/experiments/amounts/users/last")
    assert reply.status_code == 404 and "pruned" in reply.json["detail"]
    assert_sound(service)


def go_on(service, visitors):
    visitors.play(2)


def add_a_metric_and_a_variant(service, visitors):
    service.patch("clicks", metrics=[{"name": "share"}], variants=["d"])
    visitors.play(1)
    service.patch("clicks", metrics=[{"name": "share", "window_seconds": 2 * DAY}])
    visitors.play(1)


def add_an_attribute(service, visitors):
    service.patch("amounts", attributes=["device", "basket", "plan"])
    visitors.play(3, count=300)


def change_ranges_and_retire(service, visitors):
    service.patch("clicks", reward_range=[0, 2], metrics=[{"name": "spend", "reward_range": [0, 300]}])
    service.retire("c", name="clicks")
    visitors.play(1)


def store_a_reward_after_its_trial_has_matured(service, visitors):
    decision = service.choose("clicks", segment="desk")
    visitors.wait(DAY + 60)
    service.clock.advance(-120)
    assert service.reward(decision) == "counted"


def run_a_clock_ahead(service, visitors):
    service.reward_many(service.choose_many(50, "clicks", segment="desk")[::3])
    visitors.wait(DAY)
    service.clock.advance(-DAY + 60)
    visitors.play(1)


@pytest.mark.parametrize(
    ("kind", "story"),
    [
        ("amounts", go_on),
        ("amounts", add_an_attribute),
        ("clicks", add_a_metric_and_a_variant),
        ("clicks", change_ranges_and_retire),
        ("clicks", store_a_reward_after_its_trial_has_matured),
        ("clicks", run_a_clock_ahead),
    ],
)
def test_a_pruned_experiment_goes_on_like_one_that_has_all_its_trials(service, kind, story, monkeypatch):
    monkeypatch.setattr(predicting, "sample_size", lambda _: 100)  # so that both learn from the same trials
    visitors = Visitors(service, kind).create()
    visitors.play(2, count=300)
    visitors.wait(3 * DAY)
    visitors.play(1)
    pruned, whole = with_and_without_pruning(service, visitors, story)
    if story is add_an_attribute:  # which starts them again
        assert pruned.pop("breakdowns")[0]["since"] and not whole.pop("breakdowns")[0]["since"]
    # A ledger that goes on from the pruned trials has other checkpoints.
    (low, high), gain = whole.pop("gain")["interval"], pruned.pop("gain")
    assert gain["interval"] == pytest.approx([low, high], abs=0.01 * (high - low))
    assert differences(pruned, whole, rel=1e-6) == []


def test_a_clock_that_ran_ahead_leaves_the_adjusted_sums_as_a_rebuild_has_them(service, monkeypatch):
    visitors = Visitors(service, "amounts").create()
    visitors.play(2, count=300)
    service.choose_many(100, "amounts", context={"device": "phone"})
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "has_pruned", lambda *_: True)
        visitors.wait(DAY)
        service.clock.advance(-DAY + 60)
        visitors.play(1)
    stepped_back = service.report("amounts")
    assert stepped_back["variance_removed"] > 0
    service.sql("UPDATE sequential_tests SET compared_at_ms = 0")
    service.patch("amounts", description="so that the job `compare` runs")
    assert differences(service.report("amounts")["verdict"], stepped_back["verdict"], rel=1e-6) == []


def test_people_get_the_same_answers_whenever_their_trials_are_pruned(service):
    def story(twin, visitors):
        luck, said = Random(0), []
        for _ in range(60):
            user, device = f"user{luck.randrange(5)}", f"device{luck.randrange(9)}"
            ids = luck.choice(
                [{"user_id": user}, {"anonymous_id": device}] * 2
                + [{"user_id": user, "anonymous_id": device}]
            )
            said.append(twin.choose("slot", defer=luck.random() < 0.3, **ids))
            said.append(twin.reward(luck.choice(said[::2])))
            if (chance := luck.random()) < 0.15:
                visitors.wait(4 * DAY)
            elif chance < 0.2:
                twin.ok("POST", "/admin/erasures", {"user_id": luck.choice([user, device])})
            elif chance < 0.25:
                lose_redis(twin)
        twin.drain()
        found = [twin.send("GET", f"/admin/experiments/slot/users/user{each}").json for each in range(5)]
        answers.append((said, found))

    visitors, answers = Visitors(service, "slot").create(policy="uniform"), []
    visitors.play(1, count=10, user_share=0, days_apart=4)
    pruned, whole = with_and_without_pruning(service, visitors, story)
    assert answers[0] == answers[1]
    assert (pruned["variants"], pruned["crossed_users"]) == (whole["variants"], whole["crossed_users"])


def test_a_test_keeps_its_trials_when_it_grows_too_wide_for_ages_and_narrow_again(service, monkeypatch):
    def story(twin, visitors):
        twin.patch("slot", variants=["d"])
        visitors.play(1)
        twin.retire("d", name="slot")
        visitors.play(1)

    monkeypatch.setattr("whicharm.inference.ages.MAX_PAIRS_BY_AGE", 9)
    visitors = Visitors(service, "slot").create()
    visitors.play(2, days_apart=2)
    pruned, whole = with_and_without_pruning(service, visitors, story)
    assert differences(pruned["verdict"], whole["verdict"], rel=1e-6) == []


def test_pruning_waits_for_the_planned_look(service):
    service.retain(1)
    visitors = Visitors(service, "slot").create(planned_trials=420, policy="uniform")
    visitors.play(4)
    assert count(service, "trials") == service.report("slot")["trials"]
    visitors.play(2)
    assert count(service, "looks") == 1 and count(service, "trials") < 300
    assert_sound(service)


@pytest.mark.parametrize(
    ("patch", "field"),
    [
        ({"window_seconds": 8 * DAY}, "window_seconds"),
        ({"window_seconds": DAY}, "window_seconds"),
        ({"delivery_seconds": 60}, "delivery_seconds"),
        ({"reward_range": [0, 59]}, "reward_range"),
        ({"metrics": [{"name": "spend", "reward_range": [0, 1000]}]}, "metrics[0].reward_range"),
    ],
)
def test_a_change_that_needs_the_pruned_rewards_is_refused(service, patch, field):
    spend = {"name": "spend", "reward_range": [0, 10], "clip_rewards": True}
    definition, decision = service.create(reward_range=[0, 100], metrics=[spend]), service.choose()
    service.reward(decision, reward=60)
    service.reward(decision, reward=60, metric="spend")
    prune_all(service)
    reply = service.send("PATCH", "/admin/experiments/test", patch)
    assert (reply.status_code, reply.json["code"], reply.json["field"]) == (409, "pruned", field)
    assert "the trials up to 2027-01-15 08:00 UTC have been pruned" in reply.json["detail"]
    assert service.ok("GET", "/admin/experiments/test") == definition


def test_checks_that_read_the_latest_rows_say_the_same_without_them(service):
    service.create(attributes=["plan"], policy="uniform", window_seconds=60)
    tardy = service.choose_many(600, context={"Plan": "pro"})
    service.clock.advance(100)
    service.reward_many(tardy[:300])
    assert "late_rewards" in service.failing_checks() and service.advice()[0] == "fix_setup"
    service.reward_many(service.choose_many(600, context={"Plan": "pro"})[:300])
    service.clock.advance(30 * DAY)
    before = service.report()
    assert service.advice()[0] != "fix_setup" and "attribute_values" in service.failing_checks()
    service.retain(1)
    assert count(service, "trials") == 0 and service.report() == before


def test_a_model_outlasts_its_trials_until_there_are_enough_new_ones(service):
    visitors = Visitors(service, "features").create()
    visitors.play(2, count=600)
    service.patch("features", state="paused")
    visitors.wait(2 * DAY)
    learned = service.column("rate", "features")
    prune_all(service)
    service.patch("features", state="running")
    visitors.play(1, count=50)
    assert service.column("rate", "features") == learned
    visitors.play(1, count=800)
    visitors.wait(60)
    assert service.column("rate", "features") != learned


def test_breakdowns_that_start_again_say_from_when(service):
    visitors = Visitors(service, "amounts").create()
    visitors.play(4)
    service.retain(1)
    assert service.report("amounts")["breakdowns"][0]["since"] is None
    service.patch("amounts", control="b")
    visitors.wait(60)
    device, rows = service.report("amounts")["breakdowns"][0], service.history("amounts")
    assert sum(group["trials"] for group in device["groups"]) == len(rows)
    assert device["since"] == "2027-01-16T08:00:00.001000Z"
    assert "It covers the visitors since 2027-01-16." in words(page_of(service, "/experiments/amounts"))


def test_whatever_reads_single_trials_says_from_when_it_has_them(service, single, monkeypatch):
    monkeypatch.setattr(wiring, "wall_clock", service.clock)
    Visitors(service, "slot").create().play(4)
    service.retain(1)
    note = "The records up to 2027-01-16 08:00 UTC have been pruned."
    reply = service.send("GET", "/admin/experiments/slot/history")
    assert reply.headers["Whicharm-Trials-Since"] == "2027-01-16T08:00:00.001000Z"
    assert {row["decided_at"][:10] for row in service.history("slot")} == {"2027-01-17", "2027-01-18"}
    assert note in words(page_of(service, "/experiments/slot"))
    stores = {"WHICHARM_DATABASE_URL": service.database_url, "WHICHARM_REDIS_URL": single}
    commands = "export slot", "report slot", "evaluate --experiment slot --policy uniform", "check"
    for command in commands:
        result = CliRunner().invoke(main, command, env=stores, catch_exceptions=False)
        assert result.exit_code == 0 and note in result.output, result.output
        assert (note in result.stderr) == command.startswith("e")


@pytest.mark.parametrize("pages_read", [0, 1])
def test_an_export_that_pruning_overtakes_fails(service, monkeypatch, pages_read):
    monkeypatch.setattr(export, "PAGE_CELLS", 150)
    Visitors(service, "slot").create().play(4, count=20)
    pages = service.parts.reports.export("slot", "jsonl")
    assert len(list(islice(pages, pages_read))) == pages_read
    service.retain(1)
    with pytest.raises(Problem, match="pruned while they were being exported"):
        list(pages)


@on_both_databases
def test_the_views_follow_pruning_and_a_deletion_leaves_no_row(service):
    def in_view():
        rows = (row for name in visitors.kinds for row in select(service, "variant_results", name))
        return {(row["experiment"], row["variant"], row["metric"]): row | {"as_of": None} for row in rows}

    visitors = Visitors(service, "clicks", "amounts").create()
    visitors.play(1, user_share=1, days_apart=3)
    visitors.play(1, count=30, user_share=1)
    before = in_view()
    service.retain(1)
    assert count(service, "pruned_totals") and before
    service.sql("UPDATE recaps SET due_at_ms = 0")
    service.drain()
    assert in_view() == before
    for name in visitors.kinds:
        assert_trials_are_as_exported(service, name)
        service.patch(name, state="archived")
        assert service.send("DELETE", f"/admin/experiments/{name}").status_code == 204
    service.drain()
    own = [name for name, table in metadata.tables.items() if "experiment_id" in table.c]
    assert [name for name in own if count(service, name)] == ["changes"]


def test_late_rewards_of_retired_variants_are_still_noticed_once_they_are_pruned(service):
    service.create(variants=["a", "b", "c"], policy="uniform", window_seconds=60)
    tardy = [each for each in service.choose_many(900) if each["variant"] == "c"]
    service.clock.advance(100)
    service.retire("c")
    assert set(service.reward_many(tardy)) == {"late"}
    service.clock.advance(30 * DAY)
    before = service.report()
    assert "late_rewards" in service.failing_checks()
    service.retain(1)
    assert count(service, "trials") == 0 and service.report() == before
