"""What a release stored opens whole. tests/released/record.py made each file with that release's code."""

import base64
import gzip
import json
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import psycopg
import pytest

from tests.support.service import KEYS, Clock, Service, client_of
from whicharm.history import experiments, progress, totals
from whicharm.history.cohorts import read_cohorts
from whicharm.live.store import connect
from whicharm.writer.jobs import refine

pytestmark = pytest.mark.storage


RECORDS = sorted((Path(__file__).parents[1] / "released").glob("*.json.gz"))
COUNTS = ("name", "enabled", "trials", "successes", "failures", "pending", "effective_trials")


@pytest.fixture(params=RECORDS, ids=lambda path: path.name.partition(".")[0])
def upgraded(request, single):
    """The service on a release's stores, and the record of them."""
    record = json.loads(gzip.decompress(request.param.read_bytes()))
    if "sqlite" in request.param.name:
        url = request.getfixturevalue("sqlite")
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(record["sql"])
    else:
        url = request.getfixturevalue("postgres")
        with psycopg.connect(url) as connection:
            connection.execute(record["sql"])
    with closing(connect(single)) as store:
        clock = Clock()
        clock.now_ms = record["now_ms"]
        with closing(Service(url, store, clock, seed=1, drain=False)) as service:
            service.restore_redis({key: base64.b64decode(value) for key, value in record["redis"].items()})
            service.parts.binding.verify()
            yield service, record


def includes(now, then):
    """A later version may add fields, and sum in another order."""
    if isinstance(then, dict):
        return all(includes(now[field], value) for field, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(includes, now, then))
    return now == (pytest.approx(then, rel=1e-9) if isinstance(then, float) else then)


def test_definitions_histories_counts_and_verdicts_are_as_the_release_gave_them(upgraded):
    service, record = upgraded
    assert service.sql("SELECT count(*) FROM trials")[0][0] < sum(
        len(said["history"]) for said in record["said"].values()
    )
    for name, said in record["said"].items():
        report = service.report(name)
        assert includes(service.history(name), said["history"]), name
        assert includes(service.read("changes", name), said["changes"]), name
        assert includes(service.ok("GET", f"/admin/experiments/{name}"), said["definition"]), name
        for part in ("state", "trials", "late_rewards", "verdict", "delay"):
            assert includes(report[part], said["report"][part]), (name, part)
        # The gain may now cover the few trials past the last checkpoint too.
        gain, released = report["gain"], said["report"]["gain"]
        assert gain["reason"] == released["reason"], name
        if not gain["reason"]:
            margin = released["interval"][1] - released["estimate"]
            assert gain["interval"] == pytest.approx(released["interval"], abs=0.25 * margin), name
        counts = [{field: each[field] for field in COUNTS} for each in said["report"]["variants"]]
        assert includes(report["variants"], counts), name
        assert service.send("POST", "/admin/experiments", record["bodies"][name]).status_code == 200, name
    assert service.audit().faults == []
    assert service.sql("SELECT * FROM set_aside") == []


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


def test_stored_cohorts_are_rebuilt_by_offer_in_slices_while_decisions_go_on(upgraded, monkeypatch):
    service, record = upgraded
    monkeypatch.setattr(refine, "_TRIALS_AT_ONCE", 7)
    service.parts.writer.round()
    service.parts.refresh_definitions()
    assert service.sql("SELECT count(*) FROM progress WHERE refine_from_ms IS NOT NULL")[0][0] > 0
    assert service.reward(service.choose("default")) == "counted"
    service.drain()
    assert service.sql("SELECT count(*) FROM progress WHERE refine_from_ms IS NOT NULL")[0][0] == 0
    for name in record["said"]:
        by_offer = Counter(frozenset(row["allocation"]) for row in service.history(name))
        with service.database.reading() as connection:
            experiment = experiments.get(connection, name)
            (cohorts,) = read_cohorts(
                connection, experiment, progress.read(connection, experiment), service.clock()
            )
            sums = totals.read(connection, experiment).counts.sums(experiment.metric.missing)
        assert sorted(cohorts.sums.trials.sum((0, 2, 3))) == (sorted(by_offer.values()) or [0]), name
        assert np.array(cohorts.totals()) == pytest.approx(np.array(sums)), name


@pytest.mark.parametrize("redis", ["kept", "emptied"])
def test_users_keep_their_decisions_and_old_ids_are_rewarded_once(upgraded, redis):
    service, record = upgraded
    if redis == "emptied":
        service.drain()
        service.restore_redis({})
        service.drain()
    for name, said in record["said"].items():
        if said["definition"]["state"] != "running":
            continue
        rows = [row for row in said["history"] if row["user_id"]]
        requests = [
            {"experiment": name, "user_id": row["user_id"], "segment": row["segment"]} for row in rows
        ]
        decisions = service.ok("POST", "/choose/batch", {"requests": requests})["results"]
        fields = ("decision_id", "variant", "probability")
        assert includes(decisions, [{field: row[field] for field in fields} for row in rows]), name

        pending = [row for row in said["history"] if not row["matured"] and row["late_reward"] is None]
        assert service.reward_many(pending, reward=1, event_id="order") == [
            "counted" if row["reward"] is None else "duplicate" for row in pending
        ], name
    service.clock.advance(300)
    for name, said in record["said"].items():
        assert service.report(name)["verdict"]["matured_trials"] == len(said["history"]), name
    assert service.audit().faults == []


def test_public_keys_reach_a_stored_experiment_until_its_owner_says_otherwise(upgraded):
    def status():
        return service.send("POST", "/choose", {"experiment": "default"}, key="public-key").status_code

    service, record = upgraded
    service.client = client_of(service.parts.services(replace(KEYS, public=("public-key",))))
    stored = service.patch("default", description="edited")
    assert (stored["public"], status()) == (None, 200)
    for body, answer in [(stored, 200), (stored | {"public": False}, 409), (stored | {"public": True}, 409)]:
        assert service.send("POST", "/admin/experiments", body).status_code == answer
    service.patch("default", public=False)
    assert status() == 404
    assert service.patch("default", public=None)["public"] is False
    assert service.send("POST", "/admin/experiments", record["bodies"]["default"]).status_code == 200
