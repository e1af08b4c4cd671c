"""The views `trial_results` and `variant_results` say what the export and the report say."""

import json
from contextlib import closing
from datetime import UTC, datetime
from random import Random

import psycopg
import pytest
from alembic import command
from sqlalchemy import text

from tests.history.released import run_script
from tests.history.test_migrations import migrate, released
from tests.support.docs import code_blocks
from whicharm.history import experiments, lookups, schema, tables
from whicharm.history.database import Database
from whicharm.model.clock import to_datetime
from whicharm.model.roster import RetiredNames
from whicharm.model.searching import search_text
from whicharm.problems import Problem

on_both = pytest.mark.parametrize("engines", ["single-sqlite", "single-postgres"])

AMOUNTS = {"reward_range": [-20, 100], "clip_rewards": True}
KINDS = {
    "clicks": {},
    "amounts": AMOUNTS | {"missing_reward": -5},
    "sums": AMOUNTS | {"aggregate": "sum", "delivery_seconds": 200},
    "means": AMOUNTS | {"aggregate": "mean", "direction": "lower"},
    "costs": AMOUNTS | {"direction": "lower", "missing_reward": 60, "delivery_seconds": 200},
}
VARIANTS = ["it's 50%", "control", "größer"]
WINDOW = 100


def select(service, view, name):
    with service.database.reading() as connection:
        query = text(f"SELECT * FROM {view} WHERE experiment = :name")
        return [dict(row) for row in connection.execute(query, {"name": name}).mappings()]


def moment(value):
    """SQLite gives UTC as text."""
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def assert_trials_are_as_exported(service, name):
    definition, wanted = service.ok("GET", f"/admin/experiments/{name}"), []
    metrics = {definition["metric"]: definition} | {each["name"]: each for each in definition["metrics"]}
    for trial in service.history(name):
        for metric, own in ({definition["metric"]: trial} | trial.get("metrics", {})).items():
            rules, value = metrics[metric], own["value"]
            if not own["matured"]:  # The export has no value yet, and the last look checks these trials too.
                low, high = rules["reward_range"]
                has_no_default = "events" in own or "rival" in trial
                value = None if has_no_default else rules["missing_reward"]
                if own["reward"] is not None:
                    value = min(max(own["reward"], low), high) if own.get("events", 1) == 1 else ...
            wanted.append(
                {
                    field: trial.get(field)
                    for field in ("variant", "user_id", "probability", "segment", "rival")
                }
                | {
                    "experiment": name,
                    "decided_at": moment(trial["decided_at"]),
                    "context": trial.get("context"),
                }
                | {"metric": metric, "value": value, "matured": own["matured"], "events": own.get("events")}
            )
    found = select(service, "trial_results", name)
    assert len(found) == len(wanted) > 0
    by_key = {(each["user_id"], each["metric"]): each for each in found}
    for row in wanted:
        own = by_key[row["user_id"], row["metric"]]
        own |= {
            "decided_at": moment(own["decided_at"]),
            "context": own["context"] and json.loads(own["context"]),
        }
        value = own["value"] if row["value"] is ... else pytest.approx(row["value"])
        assert own == row | {"value": value}
    return found


def assert_variants_are_as_reported(service, name):
    report, wanted = service.report(name), {}
    main = service.ok("GET", f"/admin/experiments/{name}")["metric"]
    advice = report["recommendation"]
    for part in (report | {"name": main}, *report["metrics"]):
        for each in part["variants"]:
            figures = each["trials"], each["rate"], each["lift"], *(each["lift_interval"] or [None, None])
            wanted[each["name"], part["name"]] = *figures, advice["action"], advice["variant"]
    columns = "trials", "rate", "lift", "lift_low", "lift_high", "recommendation", "recommended_variant"
    rows = select(service, "variant_results", name)
    assert len(rows) == len(wanted)
    assert {(row["variant"], row["metric"]): tuple(map(row.get, columns)) for row in rows} == wanted
    assert {moment(row["as_of"]) for row in rows} == {moment(report["as_of"])}
    return rows


def reward_some(service, luck, decisions, kinds, **fields):
    """Sends rewards in each metric, of the kind that `kinds` gives for its name. Some are out of range."""
    requests = [
        {"decision_id": each["decision_id"], "metric": metric, "event_id": f"{luck.random()}", **fields}
        | {"reward": 1 if kind == "clicks" else round(luck.uniform(-40, 120), 2)}
        for each in decisions
        for metric, kind in kinds.items()
        if luck.random() < 0.2
    ]
    results = service.ok("POST", "/reward/batch", {"requests": requests})["results"]
    return {each["status"] for each in results}


@on_both
def test_every_kind_of_metric_agrees_as_the_main_one_and_as_a_further_one(service):
    luck, names, kinds, decisions = Random(0), list(KINDS), {}, {}
    for name, further in zip(names, names[1:] + names[:1], strict=True):
        metrics = [{"name": "other", "window_seconds": 2 * WINDOW} | KINDS[further]]
        fields = {"segments": ["eu", "us"], "attributes": ["plan"]} if name in ("clicks", "means") else {}
        service.create(name, VARIANTS, window_seconds=WINDOW, metrics=metrics, **KINDS[name], **fields)
        kinds[name] = {"reward": name, "other": further}
        decisions[name] = [
            each
            for segment in fields.get("segments", [None])
            for each in service.choose_many(60, name, f"{segment}", segment=segment, context={"plan": "prö"})
        ]
    statuses, started = set(), to_datetime(service.clock())
    # In the window, at its very end, delivered or late, and too late even for a delivery.
    for wait, occurred in ((0.123, None), (WINDOW - 0.123, None), (20, None), (0, started), (300, started)):
        service.clock.advance(wait)
        for name in names:
            fields = {"occurred_at": occurred.isoformat()} if occurred else {}
            statuses |= reward_some(service, luck, decisions[name], kinds[name], **fields)
            if wait == 20:
                rows = assert_trials_are_as_exported(service, name)
                assert {bool(row["matured"]) for row in rows if row["metric"] == "other"} == {False}
    assert statuses == {"counted", "late", "duplicate"}
    service.drain()
    service.clock.advance(60)  # a recap may have come before the last comparison
    for name in names:
        assert all(row["matured"] for row in assert_trials_are_as_exported(service, name))
        assert any(row["lift_low"] for row in assert_variants_are_as_reported(service, name))


@on_both
def test_the_views_follow_changes_to_the_definition_erasures_and_deletion(service):
    luck = Random(1)
    service.create(
        variants=VARIANTS, metric="first-name", segments=["x", "y"], window_seconds=WINDOW, **AMOUNTS
    )
    service.patch(metric="revenue", segments=[], features=["plan"])  # which only an unused experiment may
    early = service.choose_many(60, users="early", context={"plan": "pro"})
    reward_some(service, luck, early, {"revenue": "amounts"})
    service.clock.advance(WINDOW + 1.001)
    assert "late" in reward_some(service, luck, early, {"revenue": "amounts"})
    service.drain()
    service.patch(variants=["new"], metrics=[{"name": "added", "guardrail": True}], control="größer")
    service.retire("it's 50%", window_seconds=2 * WINDOW, reward_range=[-30, 110])
    service.clock.advance(1)
    later = service.choose_many(60, users="later", context={"plan": "free"})
    reward_some(service, luck, later, {"revenue": "amounts", "added": "clicks"})
    service.clock.advance(3 * WINDOW)
    rows = assert_trials_are_as_exported(service, "test")
    service.clock.advance(60)  # the context model has been fitted since the last recap
    assert (len(rows), len({row["variant"] for row in rows})) == (180, 4)
    assert len(assert_variants_are_as_reported(service, "test")) == 6

    service.ok("POST", "/admin/erasures", {"user_id": "early7"})
    erased = [row for row in select(service, "trial_results", "test") if row["user_id"] is None]
    assert [row["context"] for row in erased] == [None]
    service.patch(state="archived")
    service.send("DELETE", "/admin/experiments/test")
    assert select(service, "trial_results", "test") == select(service, "variant_results", "test") == []


@on_both
def test_a_duel_names_its_rival_and_has_no_value_without_an_answer(service):
    service.create(variants=VARIANTS, kind="duel", window_seconds=WINDOW)
    pairs = service.choose_many(60, users="u")
    service.choose(user_id="alone", eligible=["control"])
    answers = [{"tie": True}] * 5 + [
        {"preferred": max(each["variant"], each["rival"])} for each in pairs[5:40]
    ]
    requests = [{"decision_id": one["decision_id"]} | own for one, own in zip(pairs, answers, strict=False)]
    service.ok("POST", "/reward/batch", {"requests": requests})
    service.drain()
    service.retire("größer")
    assert_trials_are_as_exported(service, "test")
    service.clock.advance(WINDOW + 1)
    rows = assert_trials_are_as_exported(service, "test")
    assert {row["value"] for row in rows} == {0, 0.5, 1, None}
    assert {row["rival"] for row in rows} == {"it's 50%", "control", "größer", None}
    assert_variants_are_as_reported(service, "test")


@pytest.mark.parametrize("engines", ["single-postgres"])
def test_the_documented_role_reads_the_views_and_nothing_else(service):
    service.create()
    service.choose_many(3)
    service.drain()
    (statements,) = (each for each in code_blocks("docs/reference/sql.md", "sql") if "CREATE ROLE" in each)
    run_script(service.database_url, statements)
    try:
        with psycopg.connect(service.database_url, user="analyst", autocommit=True) as analyst:
            assert len(analyst.execute("SELECT * FROM trial_results").fetchall()) == 3
            assert sum(count for (count,) in analyst.execute("SELECT trials FROM variant_results")) == 3
            refused = [f"SELECT * FROM {name}" for name in tables.metadata.tables]
            for statement in ("SELECT secret FROM installation", "DELETE FROM trials", *refused):
                with pytest.raises(psycopg.errors.InsufficientPrivilege):
                    analyst.execute(statement)
            with pytest.raises(psycopg.Error):
                analyst.execute("DELETE FROM trial_results")
    finally:
        run_script(service.database_url, "DROP OWNED BY analyst; DROP ROLE analyst")


def looked_up(connection):
    looked = tables.variant_names, tables.stratum_names, tables.metric_rules
    return [sorted(connection.execute(table.select()).all()) for table in looked]


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_an_upgrade_gives_stored_experiments_the_rows_that_new_ones_get(request, engine):
    url = released(request, engine)
    with closing(Database(url)) as database, database.writing() as connection:
        config = schema._config()
        config.attributes["connection"] = connection
        command.upgrade(config, "0016")
        # A variant that retired from the middle of the list, as only a later version can have stored.
        own = "FROM experiments WHERE name = 'duel'"
        connection.execute(text(f"INSERT INTO retired_variants SELECT id, 0, 1, 'gone', 0, '{{}}' {own}"))
        retired = {"blob": RetiredNames(b"").encoded_with({1: "gone"})}
        connection.execute(text("UPDATE experiments SET retired = :blob WHERE name = 'duel'"), retired)
        command.upgrade(config, "head")
        migrated = looked_up(connection)
        experiments._cache.clear()  # which knows 'duel' by the same version
        stored = experiments.with_ids(connection, experiments.ids_in(connection, range(16)))
        experiments._cache.clear()
        connection.execute(tables.variant_names.delete().where(tables.variant_names.c.name != "gone"))
        for experiment in stored:
            lookups.write(connection, experiment)
        assert looked_up(connection) == migrated
        texts = dict(connection.execute(text("SELECT name, search_text FROM listings")).all())
        assert texts == {each.name: search_text(each.definition) for each in stored}
        assert "grösse" in texts["payloads"]
        assert connection.scalar(text("SELECT count(*) FROM recaps WHERE due_at_ms = 0")) == len(stored)


def test_an_upgrade_names_a_users_view_that_is_in_its_way(request):
    url = released(request, "sqlite")
    run_script(url, "CREATE VIEW variant_results AS SELECT 1")
    with pytest.raises(Problem, match="variant_results, and that name is taken"):
        migrate(url)
