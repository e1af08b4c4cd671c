"""Clients generated from /openapi.json with default options, against a real service."""

import json
import shutil
import subprocess
from importlib import import_module
from pathlib import Path

import pytest

from tests.support import node
from tests.support.servers import WHICHARM, environment, serve, wait_for


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("generated")) as running:
        yield running


def rewards(server, name):
    variants = server.get(f"/admin/experiments/{name}/report")["variants"]
    return {each["name"]: each["observed_rate"] for each in variants if each["successes"]}


def test_openapi_python_client_creates_chooses_and_rewards(server, tmp_path, monkeypatch):
    (tmp_path / "openapi.json").write_text(json.dumps(server.get("/openapi.json")))
    env = environment()
    env["PATH"] = f"{Path(WHICHARM).parent}:{env['PATH']}"
    # A warning means that a call or a type was left out.
    generate = ["openapi-python-client", "generate", "--path", "openapi.json", "--fail-on-warning"]
    subprocess.run(generate, cwd=tmp_path, env=env, check=True, timeout=120)
    monkeypatch.syspath_prepend(tmp_path / "whicharm-api-client")
    package, models = import_module("whicharm_api_client"), import_module("whicharm_api_client.models")

    with package.AuthenticatedClient(server.url, server.keys.admin[0]) as client:

        def call(name, *arguments, **options):
            return import_module(f"whicharm_api_client.api.{name}").sync(*arguments, client=client, **options)

        variants = ["old", models.Variant("new", payload={"colour": "green"})]
        created = call(
            "experiments.create_experiment", body=models.Draft("py", variants, reward_range=[0, 100])
        )
        decision = call("decisions.choose", body=models.ChooseRequest("py", user_id="u42"))
        outcome = call(
            "decisions.reward", body=models.RewardRequest(decision_id=decision.decision_id, reward=25)
        )
        assert (created.reward_range, outcome.status) == ([0, 100], "counted")
        assert call("decisions.choose", body=models.ChooseRequest("absent")).code == "unknown_experiment"
        assert wait_for(lambda: rewards(server, "py"), 20) == {decision.variant: 25}
        assert call("results.show_report", "py").trials == 1
        assert call("experiments.update_experiment", "py", body=models.Patch(traffic=0.5)).traffic == 0.5


def test_openapi_typescript_creates_chooses_and_rewards(server, tmp_path):
    run = node.project(tmp_path)
    (tmp_path / "openapi.json").write_text(json.dumps(server.get("/openapi.json")))
    shutil.copy(node.MODULES.parent / "generated.ts", tmp_path)
    run("openapi-typescript", "openapi.json", "--output", "whicharm.d.ts")
    run("tsc", "--strict", "--module", "nodenext", "--target", "es2022", "generated.ts")
    script = (
        'import {run} from "./generated.js"; console.log(JSON.stringify(await run(...process.argv.slice(2))))'
    )
    (tmp_path / "main.js").write_text(script)
    highest, variant, status, missing = json.loads(
        run("node", "main.js", server.url, server.keys.admin[0], "ts")
    )
    assert (highest, status, missing) == (100, "counted", "experiment")
    assert wait_for(lambda: rewards(server, "ts"), 20) == {variant: 25}
