"""What a release stored opens whole. tests/released/record.py made each file with that release's code."""

import base64
import hashlib
import json
from collections import Counter
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
from standardwebhooks import Webhook

from tests.history.plain_sums import assert_sums_are_of_the_rows
from tests.history.released import RECORDS, read_record, run_script
from tests.support.differences import differences
from tests.support.receivers import SECRET, Hook
from tests.support.service import KEYS, Clock, Service, client_of, lose_redis
from whicharm.history import cohorts as stored_cohorts
from whicharm.history import experiments, progress, totals
from whicharm.history.cohorts import read_cohorts
from whicharm.live.store import connect
from whicharm.writer.webhooks import Receiver, Sender

pytestmark = pytest.mark.storage


COUNTS = ("name", "enabled", "trials", "successes", "failures", "pending", "effective_trials")
COMPARED = ["difference", "interval", "lift", "lift_interval"]
# Less of the prior now counts towards these, and the default policy has been tuned again.
CERTAINTIES = ["interval", "posterior", "probability_best", "allocation"]
REGRETS = ["estimate", "at_most", "even_split", "gap", "regret"]
# Estimates now go by the rewards seen and not by the range, and are pooled differently among many variants.
ESTIMATED_ANEW = {"revenue", "sum", "recounting", "widened", "eligible"}
# In these a variant was disabled or added, which now starts a phase.
ESTIMATED_ANEW |= {"tripped", "grown"}
# The releases' words for why there is no gain, and today's.
REWORDED = {
    "The matured trials hold too few successes, or too few failures.": (
        "The results so far are too few, or too alike."
    ),
    "Too few trials and rewards have matured.": "Too few visitors have had their time.",
    "Too few trials have matured.": "Too few visitors have had their time.",
    "the log cannot say what an even split would have earned": (
        "nothing says how an even split would have done"
    ),
    "No experiment's log supports a gain yet.": "No experiment has enough results yet.",
    "or use `tuned_thompson`": "or set `policy` to `tuned_thompson`",
}


def on(records):
    names = [path.name.partition(".")[0] for path in records]
    return pytest.mark.parametrize("upgraded", records, ids=names, indirect=True)


every_release = on(RECORDS)
first_release = on([path for path in RECORDS if path.name.startswith("affbcd7")])
later_releases = on([path for path in RECORDS if not path.name.startswith("affbcd7")])


@pytest.fixture
def hook():
    with Hook() as hook:
        yield hook


@pytest.fixture
def edits():
    """SQL to run on the release's database before it is upgraded. A test may parametrise it."""
    return ""


@pytest.fixture
def upgraded(request, single, hook, edits):
    """The service on a release's stores, and the record of them."""
    record = read_record(request.param)
    if "receiver" in record:  # The release stored this hash of its receiver's URL, which has a port in it.
        ours = hashlib.sha256(hook.url.encode()).hexdigest()[:32]
        record["sql"] = record["sql"].replace(record["receiver"], ours)
    url = request.getfixturevalue("sqlite" if "sqlite" in request.param.name else "postgres")
    run_script(url, record["sql"])
    if edits:
        run_script(url, edits)
    with closing(connect(single)) as store:
        clock = Clock()
        clock.now_ms = record["now_ms"]
        with closing(Service(url, store, clock, seed=1, drain=False)) as service:
            service.restore_redis({key: base64.b64decode(value) for key, value in record["redis"].items()})
            service.parts.binding.verify()
            service.parts.shards.upgrade()
            yield service, record


def without(said, *fields):
    if isinstance(said, dict):
        return {field: without(value, *fields) for field, value in said.items() if field not in fields}
    return [without(each, *fields) for each in said] if isinstance(said, list) else said


def in_todays_words(reason):
    for then, now in REWORDED.items():
        reason = reason and reason.replace(then, now)
    return reason


def assert_rates_are_near(variants, released, name):
    for now, then in zip(variants, released, strict=True):
        if then["interval"]:
            (low, high), slack = then["interval"], 1e-3 * np.ptp(then["interval"])
            assert low - slack <= now["rate"] <= high + slack, name


def assert_estimates_stand(report, regret, said, name):
    """Each rate and regret is the release's, and each rate's interval holds the release's."""
    for now, then in zip(report["variants"], said["report"]["variants"], strict=True):
        assert differences(now["rate"], then["rate"], name) == []
        if then["interval"]:
            (low, high), slack = then["interval"], 1e-9 * np.ptp(then["interval"])
            assert now["interval"][0] - slack <= low and high <= now["interval"][1] + slack, name
            assert np.ptp(now["interval"]) < 1.5 * (high - low), name
    assert differences(regret, without(said["regret"], "reason"), name) == []


def assert_gain_is_near(gain, released, name):
    """Its variance no longer comes from the declared range, and it may cover a few more trials."""
    assert gain["reason"] == in_todays_words(released["reason"]), name
    if not gain["reason"]:
        margin = released["interval"][1] - released["estimate"]
        assert gain["estimate"] == pytest.approx(released["estimate"], abs=0.1 * margin), name
        assert gain["interval"] == pytest.approx(released["interval"], abs=0.4 * margin), name


def assert_verdict_stands(verdict, released, name):
    """Comparisons are now by age. Another test checks their sums."""
    free = ["message", "judged_trials", *COMPARED]
    if name in ESTIMATED_ANEW and verdict["leader"] != released["leader"]:
        free += ["leader", "comparisons"]  # an unproven leader goes by the estimates
    if name == "duel":  # its boundary is now tighter on few answers, so it may have proven more
        free += ["contenders", "beats"]
        assert set(verdict["contenders"]) <= set(released["contenders"])
        pairs = zip(verdict["comparisons"], released["comparisons"], strict=True)
        assert all(now["beats"] >= then["beats"] for now, then in pairs)
    assert differences(verdict, without(released, *free), name) == []
    assert released["judged_trials"] <= verdict["judged_trials"] <= verdict["matured_trials"], name


def assert_reads_as(service, readings):
    """Holds every figure and export to the release's. Advice and its wording are free to improve."""
    for name, said in readings.items():
        now = {part: service.read(part, name) for part in ("report", "regret", "changes")}
        now["definition"] = service.ok("GET", f"/admin/experiments/{name}")
        now |= {"history": service.history(name), "csv": service.history(name, "csv")[-len(said["csv"]) :]}
        report, released = now["report"], said["report"]
        assert_verdict_stands(report["verdict"], released["verdict"], name)
        assert_gain_is_near(report["gain"], released["gain"], name)
        for part, then in zip([report, *report["metrics"]], [released, *released["metrics"]], strict=True):
            assert_rates_are_near(part["variants"], then["variants"], name)
        for part, then in zip(report["segments"], released["segments"], strict=True):
            assert_rates_are_near(part["variants"], then["variants"], name)
        if name not in ESTIMATED_ANEW:
            assert_estimates_stand(report, now["regret"], said, name)
        # The forecast that it subtracts no longer comes from the declared range.
        if personalisation := without(released["personalisation"], "message"):
            personalisation["reason"] = in_todays_words(personalisation["reason"])
        assert differences(report["personalisation"], personalisation, name, rel=1e-6) == []
        # It rests on 100 random draws, which in the release depended on the processor.
        matters = [[each["matters"] for each in part["features"]] for part in (report, released)]
        assert matters[0] == pytest.approx(matters[1], abs=0.02), name
        free = ["recommendation", "health", "message", "verdict", "gain", "metrics", "personalisation"]
        free += ["rate", "matters", *CERTAINTIES]
        metrics = without(released["metrics"], "message", "rate", *COMPARED)
        if report["verdict"]["leader"] != released["verdict"]["leader"]:
            metrics = without(metrics, "comparisons")  # they are with the leader, as in the verdict
        regret = without(said["regret"], "reason", *REGRETS)
        then = said | {"report": without(released, *free) | {"metrics": metrics}, "regret": regret}
        assert differences(now, then, name) == []
    assert service.audit().faults == []
    assert service.sql("SELECT * FROM set_aside") == []


@first_release
def test_definitions_histories_counts_and_verdicts_are_as_the_release_gave_them(upgraded):
    service, record = upgraded
    assert service.sql("SELECT count(*) FROM trials")[0][0] < sum(
        len(said["history"]) for said in record["said"].values()
    )
    for name, said in record["said"].items():
        report = service.report(name)
        assert differences(service.history(name), said["history"], name) == []
        assert differences(service.read("changes", name), said["changes"], name) == []
        assert differences(service.ok("GET", f"/admin/experiments/{name}"), said["definition"], name) == []
        for part in ("state", "trials", "late_rewards", "delay"):
            assert differences(report[part], without(said["report"][part], "message"), f"{name}.{part}") == []
        assert_verdict_stands(report["verdict"], said["report"]["verdict"], name)
        assert_gain_is_near(report["gain"], said["report"]["gain"], name)
        counts = [{field: each[field] for field in COUNTS} for each in said["report"]["variants"]]
        assert differences(report["variants"], counts, name) == []
        assert service.send("POST", "/admin/experiments", record["bodies"][name]).status_code == 200, name
    assert service.audit().faults == []
    assert service.sql("SELECT * FROM set_aside") == []


@first_release
def test_the_counts_behind_the_health_checks_and_lift_cover_the_stored_history(upgraded):
    service, record = upgraded
    for name, said in record["said"].items():
        report, rows, (low, high) = service.report(name), said["history"], said["definition"]["reward_range"]
        window_ms = 1000 * said["definition"]["window_seconds"]
        own = f"experiment_id = (SELECT id FROM experiments WHERE name = '{name}')"
        delays = [
            delay
            for (delay,) in service.sql(f"SELECT rewarded_at_ms - decided_at_ms FROM rewards WHERE {own}")
        ]
        late = sum(delay > window_ms for delay in delays)
        capped = sum(not low <= row["reward"] <= high for row in rows if row["reward"] is not None)
        stored = service.sql(
            f"SELECT SUM(counted_rewards), SUM(late_rewards), SUM(capped) FROM totals WHERE {own}"
        )
        assert [each or 0 for each in stored[0]] == [len(delays) - late, late, capped], name
        assert report["reward_statuses"]["counted"] == len(delays) - late, name
        observed = {each["name"]: each["observed_rate"] for each in report["variants"]}
        for pair in report["verdict"]["comparisons"]:
            if pair["lift"] and report["verdict"]["judged_trials"] > 300:
                assert pair["difference"] / pair["lift"] == pytest.approx(
                    observed[pair["versus"]], rel=0.5
                ), name


def assert_cohorts_match_the_history(service, name):
    by_offer = Counter(frozenset(row["allocation"]) for row in service.history(name))
    with service.database.reading() as connection:
        experiment = experiments.get(connection, name)
        by_metric = read_cohorts(
            connection, experiment, progress.read(connection, experiment), service.clock()
        )
        for metric, cohorts in zip(experiment.metrics, by_metric, strict=True):
            sums = totals.read(connection, experiment, metric).counts.sums
            assert np.array(cohorts.totals()) == pytest.approx(np.array(sums)), name
    assert sorted(by_metric[0].sums.trials.sum((0, 2, 3))) == (sorted(by_offer.values()) or [0]), name


@first_release
def test_stored_cohorts_are_rebuilt_by_offer_while_decisions_go_on(upgraded, monkeypatch):
    service, record = upgraded
    monkeypatch.setattr(stored_cohorts, "_BYTES_AT_ONCE", 500)
    service.parts.writer.round()
    service.parts.refresh_definitions()
    assert service.reward(service.choose("default")) == "counted"
    for name in record["said"]:
        assert_cohorts_match_the_history(service, name)


# Only an experiment that 0.1.0 could have stored was ever refined.
AMID_REFINING = """
    UPDATE progress SET refine_from_ms = 5 WHERE experiment_id IN (
        SELECT id FROM experiments
        WHERE definition LIKE '%"kind":"single"%"direction":"higher","window_seconds"%"simulated"%'
    );
    INSERT INTO job_failures SELECT id, 'refine', 0, 'KeyError' FROM experiments WHERE name = 'default'
"""


@later_releases
@pytest.mark.parametrize("edits", [AMID_REFINING], ids=["amid_refining"])
def test_a_refining_that_was_under_way_ends_with_every_trial_and_delay_counted_once(upgraded):
    """Among the experiments are one with further metrics, and one in the middle of a recount."""
    service, record = upgraded
    assert len(service.sql("SELECT * FROM job_requests WHERE job = 'weigh'")) > 20
    for name, said in record["said"].items():
        assert_cohorts_match_the_history(service, name)
        delay = without(said["report"]["delay"], "message")
        assert differences(service.report(name)["delay"], delay, name) == []
    assert service.audit().faults == []


@every_release
@pytest.mark.parametrize("redis", ["kept", "emptied"])
def test_users_keep_their_decisions_and_old_ids_are_rewarded_once(upgraded, redis):
    service, record = upgraded
    if redis == "emptied":
        lose_redis(service)
    service.drain()  # as `serve` does before its workers start; it reloads the experiments that held links
    for name, said in record["said"].items():
        if said["definition"]["state"] != "running":
            continue
        enabled = [each["name"] for each in said["definition"]["variants"] if each["enabled"]]
        rows = [row for row in said["history"] if row["user_id"] and row["variant"] in enabled]
        requests = [
            {"experiment": name, "user_id": row["user_id"], "segment": row["segment"]} for row in rows
        ]
        decisions = service.ok("POST", "/choose/batch", {"requests": requests})["results"]
        fields = ("decision_id", "variant", "probability")
        assert differences(decisions, [{field: row[field] for field in fields} for row in rows], name) == []

        pending = [row for row in said["history"] if not row["matured"] and row["late_reward"] is None]
        if name == "duel":  # a variant that was shown alone takes no answer
            pending = [row for row in pending if row["rival"] not in (None, row["variant"])]
        if name == "recounting":
            service.drain()  # until then, a reward within the new part of its window gets 503
        outcome = {"tie": True} if name == "duel" else {"reward": 1, "event_id": "order"}
        assert service.reward_many(pending, **outcome) == [
            "counted" if row["reward"] is None else "duplicate" for row in pending
        ], name
    service.clock.advance(300)
    for name, said in record["said"].items():
        assert service.report(name)["verdict"]["matured_trials"] == len(said["history"]), name
    assert service.audit().faults == []


@on([path for path in RECORDS if path.name.startswith("0573b01-sqlite")])
def test_a_stored_history_can_be_pruned(upgraded):
    service, record = upgraded
    service.clock.advance(400 * 86_400)
    before = {name: service.report(name) for name in record["said"]}
    service.retain(1)
    lose_redis(service)
    assert {name: service.report(name) for name in before} == before
    assert service.sql("SELECT count(*) FROM progress WHERE pruned_through_ms > 0")[0][0] > len(before) / 2
    assert service.audit().faults == []


@first_release
def test_public_keys_reach_a_stored_experiment_until_its_owner_says_otherwise(upgraded):
    def status():
        return service.send("POST", "/choose", {"experiment": "default"}, key="public-key").status_code

    service, record = upgraded
    service.client = client_of(service.parts.services(replace(KEYS, public=("public-key",))))
    service.drain()
    assert status() == 200
    stored = service.patch("default", description="edited", public=None)
    assert (stored["public"], status()) == (True, 200)
    original = record["bodies"]["default"]
    for body, answer in [
        (stored, 200),
        (stored | {"public": False}, 409),
        (original | {"public": None}, 200),
    ]:
        assert service.send("POST", "/admin/experiments", body).status_code == answer
    service.patch("default", public=False)
    assert status() == 404
    assert service.patch("default", public=None)["public"] is False
    assert service.send("POST", "/admin/experiments", original).status_code == 200


# Under so wide a range, rescaled sums have lost their digits.
WIDE_RANGES = """
    UPDATE experiments SET generation = 1, version = 1,
        definition = replace(definition, '"reward_range":[0.0,1.0]', '"reward_range":[-1e15,1e15]')
    WHERE name = 'default';
    UPDATE totals SET successes = 0.5 * rewarded, squares = 0.25 * rewarded
    WHERE experiment_id = (SELECT id FROM experiments WHERE name = 'default')
"""


def assert_totals_are_of_the_exported_rewards(service, name):
    experiment, rows = service.parts.reports.experiment(name), service.history(name)
    for metric in experiment.metrics:
        parts = rows if metric.is_main else [row["metrics"].get(metric.name, {}) for row in rows]
        rewards = [part["reward"] for part in parts if part.get("reward") is not None]
        excess = metric.excess(np.clip(rewards, metric.low, metric.high))
        with service.database.reading() as connection:
            counts, extremes, *_ = totals.read(connection, experiment, metric)
        sums = counts.total.sum(), counts.squares.sum()
        assert sums == pytest.approx((excess.sum(), excess @ excess)), name
        assert extremes == pytest.approx((excess.min(initial=0), excess.max(initial=0))), name


@every_release
def test_the_sums_are_in_the_users_units(upgraded):
    service, record = upgraded
    for name in record["said"]:
        assert_totals_are_of_the_exported_rewards(service, name)
        assert_cohorts_match_the_history(service, name)
    assert service.audit().faults == []


@every_release
def test_the_comparisons_come_from_the_history_and_a_winner_is_kept_meanwhile(upgraded):
    service, record = upgraded
    assert service.ok("GET", "/admin/experiments/automatic/report")["verdict"]["winner"] == "b"
    service.drain()
    for name in record["said"]:
        assert_sums_are_of_the_rows(service, name)


@later_releases
@pytest.mark.parametrize("edits", [WIDE_RANGES], ids=["wide_range"])
def test_digits_that_a_wide_range_lost_come_back(upgraded):
    service, _ = upgraded
    assert service.parts.reports.experiment("default").metric.high == 1e15
    assert_totals_are_of_the_exported_rewards(service, "default")
    assert service.audit().faults == []


@later_releases
def test_every_figure_and_export_is_as_the_release_gave_it(upgraded):
    service, record = upgraded
    assert service.sql("SELECT count(*) FROM trials")[0][0] < sum(
        len(said["history"]) for said in record["said"].values()
    )
    assert_reads_as(service, record["said"])
    summary = service.ok("GET", "/admin/summary")
    released = without(record["summary"], "interval")
    released["simulated"]["gain"]["reason"] = in_todays_words(released["simulated"]["gain"]["reason"])
    assert differences(summary, released) == []
    assert_gain_is_near(summary["gain"], record["summary"]["gain"], "summary")
    for name, body in record["bodies"].items():
        assert service.send("POST", "/admin/experiments", body).status_code == 200, name
    strays = "SELECT * FROM trials WHERE experiment_id NOT IN (SELECT id FROM experiments)"
    assert (service.sql(strays), service.sql("SELECT * FROM recounts")) == ([], [])


@later_releases
@pytest.mark.parametrize("redis", ["kept", "emptied"])
def test_links_and_waiting_decisions_go_on_as_they_did_in_the_release(upgraded, redis):
    """The calls look people up, expose and reward old ids twice over, and finish an erasure."""
    service, record = upgraded
    lose_redis(service) if redis == "emptied" else service.drain()
    words = set()
    for path, body, answer in record["sequel"]:
        assert differences(service.ok("POST", path, body), without(answer, "message"), path) == []
        words |= {(path, each.get("reason") or each["status"]) for each in answer.get("results", ())}
    assert words >= {
        *(("/choose/batch", reason) for reason in ("sticky", "deferred")),
        *(("/expose/batch", status) for status in ("counted", "duplicate", "late", "ignored")),
        *(("/reward/batch", status) for status in ("counted", "duplicate", "late", "not_enrolled")),
    }
    service.clock.now_ms = record["later_ms"]
    assert_reads_as(service, record["said_later"])
    assert "'open-linked" not in repr(service.sql_contents())


# In one experiment a device has another account than elsewhere, and in another an account has 3,000 devices.
ODD_LINKS = """
    UPDATE trials SET user_id = 'second account' WHERE user_id = 'matured-linked'
        AND experiment_id = (SELECT id FROM experiments WHERE name = 'duel');
    INSERT INTO links
    WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 3000)
    SELECT experiment_id, decided_at_ms, nonce, 'one of many ' || n FROM trials, numbers
    WHERE user_id = 'matured-signed-in'
        AND experiment_id = (SELECT id FROM experiments WHERE name = 'visitors')
"""


@later_releases
@pytest.mark.parametrize("edits", [ODD_LINKS], ids=["odd_links"])
def test_stored_links_hold_in_a_new_experiment_and_all_can_be_erased(upgraded):
    def erase(user_id):
        service.ok("POST", "/admin/erasures", {"user_id": user_id})
        assert service.audit().faults == []
        return repr(service.sql_contents())

    service, _ = upgraded
    service.drain()
    service.create("new")
    for wave in ("open", "undrained"):  # the links of the latter were still in the stream
        for person in ("signed-in", "identified", "twice", "waiting-linked", "superseded", "exposed"):
            ids = f"{wave}-{person}-device", f"{wave}-{person}"
            assert [service.choose("new", user_id=each)["reason"] for each in ids] == ["policy", "sticky"]
    for user_id in ("matured-linked", "second account"):
        assert service.choose("new", user_id=user_id, anonymous_id="matured-linked-device")["counted"]
    assert service.sql("SELECT * FROM placeholders") == [("matured-signed-in",)]
    assert service.choose("new", anonymous_id="one of many 7")["counted"]
    left = erase("second account")
    assert ("second account" in left, "'matured-linked-device" in left, "'matured-linked'" in left) == (
        False,
        False,
        True,
    )
    left = erase("matured-signed-in")
    assert ("one of many" in left, "matured-signed-in" in left) == (False, False)


@later_releases
@pytest.mark.parametrize("redis", ["kept", "emptied"])
def test_a_stored_context_model_decides_as_it_did(upgraded, redis):
    service, record = upgraded
    if redis == "emptied":
        lose_redis(service)
    for body, then in record["scored"]:
        now = service.ok("POST", "/choose", body)
        share = then["probability"] if now["variant"] == then["variant"] else 1 - then["probability"]
        assert now["probability"] == pytest.approx(share)
        assert abs(share - 0.5) > 0.3


@later_releases
def test_waiting_webhooks_are_delivered_once_as_they_were_stored(upgraded, hook):
    service, record = upgraded
    receiver = Receiver(hook.url, SECRET)
    sender = Sender(service.database, (receiver,), service.clock)
    sender.register()
    for _ in range(2):
        service.clock.advance(30)
        service.drain()
        while sender.send_next(receiver):
            pass
    sent = [(headers["webhook-id"], body.decode()) for _, headers, body in hook.requests]
    assert sorted(each for each in sent if each[0] in record["webhooks"]) == sorted(
        record["webhooks"].items()
    )
    for _, headers, body in hook.requests:
        # The verifier goes by the real time, so the signature is made again instead.
        at = datetime.fromtimestamp(int(headers["webhook-timestamp"]), UTC)
        assert headers["webhook-signature"] == Webhook(SECRET).sign(headers["webhook-id"], at, body.decode())
    kinds = Counter(json.loads(body)["type"] for _, body in sent)
    assert kinds["experiment.guardrail_tripped"] == 1
