"""Definitions that were stored before they named a control keep the one they had, in SQL and in Redis."""

import json
import runpy
from pathlib import Path

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations

from whicharm.history import experiments, tables
from whicharm.live import keys

MIGRATION = Path(__file__).parents[2] / "migrations/versions/0011_named_control.py"
BODY = {
    "name": "test",
    "variants": [{"name": "treatment", "payload": {"b": 1.5, "a": "é"}}, "control"],
    "direction": "lower",
    "reward_range": [0, 5000],
    "window_seconds": 60,
    "metrics": ["free", {"name": "equal", "window_seconds": 60}, {"name": "own", "window_seconds": 30}],
}


def old_form(definition):
    metrics = [{k: v for k, v in each.items() if k != "follows_window"} for each in definition["metrics"]]
    return {field: value for field, value in definition.items() if field != "control"} | {"metrics": metrics}


@pytest.mark.storage
def test_a_stored_experiment_behaves_as_it_did_and_its_definition_can_be_repeated(service):
    old = old_form(service.create(**BODY, missing_reward=0))
    experiment, command = service.parts.reports.experiment("test"), service.store.command
    shard = keys.of_shard(experiment.shard)
    record = json.loads(command("HGET", shard.experiments, experiment.id)) | {"definition": old}
    command("HSET", shard.experiments, experiment.id, json.dumps(record))
    command("HSET", shard.status, "format", "4")
    with service.database.writing() as connection:
        text = json.dumps(old)
        connection.execute(tables.experiments.update().values(definition=text, original=text))
        with Operations.context(MigrationContext.configure(connection)):
            runpy.run_path(MIGRATION)["upgrade"]()
    experiments._cache.clear()
    service = service.another_worker()

    stored = service.parts.reports.experiment("test")
    assert service.parts.shards.live[stored.shard].experiment(stored.id) == stored
    assert stored.definition.control == "treatment"
    for body in (BODY, old):
        assert service.send("POST", "/admin/experiments", body).status_code == 200
        assert service.ok("POST", "/admin/apply", body)["action"] == "unchanged"
    widened = service.patch(window_seconds=90, state="paused")
    assert [metric["window_seconds"] for metric in widened["metrics"]] == [90, 90, 30]
    assert service.choose()["variant"] == "treatment"
