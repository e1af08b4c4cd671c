"""Generated requests, right and wrong, against a real service and the document that it serves."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import jsonschema_rs
import pytest

from tests.support.servers import WHICHARM, environment, serve, wait_for
from whicharm.web.openapi.document import document

# How a Struct refuses a value, as against a rule of the experiment.
REFUSED_BY_TYPE = re.compile(
    r"is wrong: (expected|invalid)|is required\.|not a known field|must be (text|1 to)(?!.*, for `)"
)


class Exchange(NamedTuple):
    operation: dict
    body: object
    status: int
    reply: str
    query: str


def seed(server):
    variants = ["old", {"name": "new", "payload": {"colour": "green"}}]
    revenue = {"reward_range": [0, 100], "aggregate": "sum", "policy": "kl_ucb", "window_seconds": 1}
    server.post("/admin/experiments", {"name": "checkout", "variants": variants})
    server.post("/admin/experiments", {"name": "revenue", "variants": variants, **revenue})
    for name in ("empty", "old-banner"):
        server.post("/admin/experiments", {"name": name, "variants": variants, "segments": ["phone"]})
    server.post("/admin/keys", {"name": "leaver", "role": "viewer"})
    visits = [{"experiment": name, "user_id": f"u{n}"} for n in range(60) for name in ("checkout", "revenue")]
    ids = [each["decision_id"] for each in server.post("/choose/batch", {"requests": visits})["results"]]
    rewards = [{"decision_id": each, "reward": 1, "event_id": 1} for each in ids[::3]]
    server.post("/reward/batch", {"requests": rewards})
    wait_for(lambda: server.get("/admin/summary")["rewards"] == len(rewards))
    return ids


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schemathesis")
    shutil.copy(Path(__file__).with_name("schemathesis.toml"), folder)
    with serve(folder, workers=1) as server:
        (folder / "decision-ids.dict").write_text("".join(f'"{each}"\n' for each in seed(server)))
        command = [Path(WHICHARM).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += ["-H", f"Authorization: Bearer {server.keys.admin[0]}", "--report-har-path", "run.har"]
        command += ["--output-sanitize", "false"]
        env = environment({"PYTHONHASHSEED": "0"})
        result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    return result, folder / "run.har"


@pytest.fixture(scope="module")
def exchanges(run):
    found = []
    for entry in json.loads(run[1].read_text())["log"]["entries"]:
        request, response = entry["request"], entry["response"]
        for path, methods in document()["paths"].items():
            operation = methods.get(request["method"].lower())
            if operation and re.fullmatch(re.sub(r"{\w+}", "[^/]+", path), urlsplit(request["url"]).path):
                body = (request.get("postData") or {}).get("text")
                reply, query = response["content"].get("text"), urlsplit(request["url"]).query
                found.append(Exchange(operation, body, response["status"], reply, query))
    return found


def validator(schema):
    return jsonschema_rs.validator_for(
        schema | {"components": document()["components"]}, validate_formats=True
    )


def test_schemathesis_finds_no_500_and_no_mismatch(run):
    assert run[0].returncode == 0, run[0].stdout + run[0].stderr


def test_every_call_was_also_answered_with_success(exchanges):
    every = {each["operationId"] for methods in document()["paths"].values() for each in methods.values()}
    assert {each.operation["operationId"] for each in exchanges if each.status < 300} == every


def test_no_body_that_fits_its_schema_is_refused_for_its_types(exchanges):
    refused = [each for each in exchanges if each.status in (400, 422) and "requestBody" in each.operation]
    by_type = [each for each in refused if REFUSED_BY_TYPE.search(each.reply) and not each.query]
    assert 0 < len(by_type) < len(refused)
    for each in by_type:
        schema = each.operation["requestBody"]["content"]["application/json"]["schema"]
        assert not validator(schema).is_valid(json.loads(each.body)), (each.body, each.reply)


def test_exported_lines_fit_their_schema(exchanges):
    """Schemathesis cannot read JSON Lines."""
    exports = {
        each.reply
        for each in exchanges
        if (each.operation["operationId"], each.status) == ("exportHistory", 200)
    }
    lines = [line for text in exports if text and text[0] == "{" for line in text.split("\n")[:-1]]
    rows = validator({"$ref": "#/components/schemas/Row"})
    assert lines
    for line in lines:
        rows.validate(json.loads(line))


@pytest.mark.parametrize(
    ("call", "kind"), [("chooseBatch", "ChooseRequest"), ("rewardBatch", "RewardRequest")]
)
def test_each_wrong_item_of_a_batch_gets_an_error(exchanges, call, kind):
    fits = validator({"$ref": f"#/components/schemas/{kind}"}).is_valid
    results = [
        result
        for each in exchanges
        if (each.operation["operationId"], each.status) == (call, 200)
        for item, result in zip(
            json.loads(each.body)["requests"], json.loads(each.reply)["results"], strict=True
        )
        if not fits(item)
    ]
    assert {result.get("error", {}).get("status") for result in results} == {422}
