"""The client and `whicharm experiments`, against a real service."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pytest
from click.testing import CliRunner

from tests.support.callers import at_once
from tests.support.docs import code_blocks
from tests.support.servers import serve, wait_for
from whicharm import Client, Problem
from whicharm.cli.main import main
from whicharm.client import admin


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("client")) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.url, server.keys.admin[0], choose_seconds=30, reward_seconds=30) as client:
        yield client


@pytest.fixture
def name(client, request):
    variants = ["old", {"name": "new", "payload": {"colour": "grün"}}]
    return client.admin.create({"name": request.node.originalname, "variants": variants})["name"]


@pytest.fixture
def run(server):
    def run(*words, input=None):
        words = ["experiments", *map(str, words), "--data-dir", str(server.data_dir)]
        return CliRunner().invoke(main, words, input, env={"WHICHARM_KEY": None}, catch_exceptions=False)

    return run


def code_of(call, *arguments, **options):
    with pytest.raises(Problem) as raised:
        call(*arguments, **options)
    return raised.value.code


def test_a_decision_is_sticky_and_its_reward_counts_once(client, name):
    first, again = client.choose(name, 0, default="old"), client.choose(name, "0")
    assert (first.reason, first.is_default, again.decision_id) == ("policy", False, first.decision_id)
    assert client.choose(name, force="new").payload == {"colour": "grün"}
    assert client.reward(first, Decimal("0.25"), occurred_at=datetime.now(UTC)).status == "counted"
    assert client.reward(experiment=name, user_id=0).status == "duplicate"
    wait_for(lambda: [row["reward"] for row in client.admin.history(name)] == [0.25])
    assert client.admin.report(name)["trials"] == 1
    assert len(client.admin.regret(name)["variants"]) == 2
    assert client.admin.summary()["trials"] >= 1


def test_the_retired_variants_are_read_page_by_page(client, name):
    added = [f"v{n}" for n in range(101)]
    client.admin.update(name, {"variants": added})
    client.admin.update(name, {"variants": [{"name": each, "retired": True} for each in added]})
    assert [each["name"] for each in client.admin.retired(name)] == added[::-1]


def test_numpys_values_are_sent_as_the_plain_ones(client, name):
    decision = client.choose(name, np.int64(42), eligible=np.array(["new"]))
    assert decision.variant == "new"
    assert client.choose(np.str_(name), "42").decision_id == decision.decision_id
    assert client.reward(decision, np.float64(0.25)).status == "counted"
    assert client.reward(client.choose(name, 43), np.True_).status == "counted"
    wait_for(lambda: {row["reward"] for row in client.admin.history(name)} == {0.25, 1})
    assert code_of(client.reward, decision, np.float32("nan")) == "invalid_json"
    assert code_of(client.choose, name, object()) == "invalid_json"


@pytest.mark.parametrize(
    ("mistake", "code"),
    [
        ({"experiment": "absent"}, "unknown_experiment"),
        ({"force": "nwe"}, "invalid_field"),
        ({"segment": "tablet"}, "invalid_field"),
        ({"eligible": []}, "invalid_field"),
        ({"user_id": ""}, "invalid_field"),
        ({"user_id": float("nan")}, "invalid_json"),
        ({"user_id": "\ud800"}, "invalid_json"),
    ],
)
def test_a_mistake_gives_the_default_and_logs_an_error(client, name, mistake, code, caplog):
    request = {"experiment": name} | mistake
    assert code_of(client.choose, **request) == code
    assert client.choose(**request, default="old").is_default
    wrong, right = client.choose_batch([request | {"default": "old"}, {"experiment": name}])
    assert (wrong.is_default, right.counted) == (True, True)
    assert [record.levelname for record in caplog.records] == ["ERROR"] * 2


def test_a_wrong_key_or_too_long_a_batch_gives_defaults(server, client, name, caplog):
    request = {"experiment": name, "default": "old"}
    assert all(each.is_default for each in client.choose_batch([request] * 1001))
    with Client(server.url, "not-one-of-its-keys", choose_seconds=30) as stranger:
        assert stranger.choose(**request).is_default
        assert stranger.choose_batch([request])[0].is_default
    assert [record.levelname for record in caplog.records] == ["ERROR"] * 3


def test_a_visitor_keeps_one_trial_across_a_sign_in(client, name):
    first = client.choose(name, anonymous_id="device-1")
    assert client.identify("account-1", "device-1").status == "linked"
    assert client.choose(name, "account-1").decision_id == first.decision_id
    assert client.reward(experiment=name, anonymous_id="device-1").status == "counted"
    again = client.reward_batch([{"experiment": name, "user_id": "account-1", "anonymous_id": "device-1"}])
    assert again[0].status == "duplicate"


def test_a_deferred_decision_counts_once_it_is_exposed(client, name):
    first = client.choose(name, anonymous_id="device-2", defer=True)
    (second,) = client.choose_batch([{"experiment": name, "defer": True}])
    assert [(each.reason, each.counted) for each in (first, second)] == [("deferred", False)] * 2
    assert client.expose(first).status == "counted"
    outcomes = client.expose_batch([first, "made-up", second.decision_id])
    assert [each.status for each in outcomes] == ["duplicate", "failed", "counted"]
    wait_for(lambda: client.admin.report(name)["trials"] == 2)


def test_a_failed_item_keeps_its_place_in_a_batch(client, name):
    decision, failed = client.choose_batch([{"experiment": name}, {"experiment": "absent"}])
    assert failed.code == "unknown_experiment"
    failed, outcome = client.reward_batch([{"decision_id": "made-up"}, {"decision_id": decision.decision_id}])
    assert (failed.code, outcome.status) == ("unknown_decision", "counted")


def test_threads_that_share_a_client_get_their_own_answers(client, name):
    decisions = at_once(lambda user: client.choose(name, user), range(24))
    for user, decision in enumerate(decisions):
        assert client.admin.decision_of(name, user)["decision_id"] == decision.decision_id


@pytest.mark.parametrize("user_id", ["..", "../report", "/a//b/", "a?b#c", "%2F", "a b+c", "ü\n😀", "."])
def test_a_user_id_stays_text_in_a_path(client, name, user_id):
    decision = client.choose(name, user_id)
    assert client.admin.decision_of(name, user_id)["decision_id"] == decision.decision_id
    client.admin.erase(user_id)
    assert code_of(client.admin.decision_of, name, user_id) == "not_enrolled"


@pytest.mark.parametrize("form", ["{}/report", "{}?x", "{}#x", "x/../{}", "..", ""])
def test_a_name_stays_text_in_a_path(client, name, form):
    assert code_of(client.admin.experiment, form.format(name)) == "unknown_experiment"


def test_experiments_are_paged_changed_and_deleted(client, monkeypatch):
    monkeypatch.setattr(admin, "_PAGE", 2)
    names = [client.admin.create({"name": f"pg-{n}", "variants": ["a", "b"]})["name"] for n in range(4)]
    client.admin.update("pg-0", {"state": "paused"})
    assert {change["action"] for change in client.admin.changes("pg-0")} == {"created", "updated"}
    client.admin.delete("pg-3")
    assert sorted(each["name"] for each in client.admin.experiments(q="pg-")) == names[:3]


def test_the_manuals_examples_run(server, client, monkeypatch, capsys):
    client.admin.create({"name": "checkout", "variants": ["old", "new"]})
    monkeypatch.setenv("WHICHARM_KEY", server.keys.client[0])
    code = "".join(code_blocks("docs/reference/python.md", "python"))
    code = code.replace("from whicharm_client", "from whicharm")
    names = {}
    exec(
        code.replace("http://127.0.0.1:8000", server.url).replace('KEY"])', 'KEY"], choose_seconds=30)'),
        names,
    )
    assert capsys.readouterr().out.endswith("duplicate\n"), "The queued reward came first"
    assert client.reward(experiment="checkout", user_id="u1").status == "duplicate"
    assert names["outcomes"][0].status == "counted"
    assert client.admin.decision_of("checkout", "u77")["decision_id"] == names["deferred"].decision_id


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_create_reads_a_file_as_editors_save_it(run, tmp_path, encoding):
    file = tmp_path / "saved.json"
    file.write_bytes('{"name": "saved",\r\n "variants": ["Grün", "b"]}\r\n'.encode(encoding))
    for result in (run("create", file, "--json"), run("create", "-", "--json", input=file.read_bytes())):
        assert json.loads(result.stdout)["variants"][0]["name"] == "Grün"


def test_list_and_show_keep_users_text_inert(client, run):
    variants = ["[red]a", {"name": "b", "payload": "\x1b[2J", "prior": {"alpha": 3, "beta": 97}}]
    client.admin.create({"name": "inert", "variants": variants, "description": "\x1b[2J", "state": "paused"})
    shown = run("show", "inert").stdout
    assert "[red]a" in shown
    assert "Beta(3, 97)" in shown
    assert shown.count(r"\x1b[2J") == 2
    assert "inert paused 2 tuned_thompson earn 100% wait" in " ".join(run("list").stdout.split())
    assert run("list", "--search", "inert", "--state", "running").stdout == "No experiment matches.\n"
    listed = json.loads(run("list", "--search", "inert", "--json").stdout)
    assert listed["experiments"][0].pop("recommendation")["action"] == "wait"
    assert listed == {"experiments": [client.admin.experiment("inert")]}


def test_tags_are_added_removed_and_searched_once_archived(client, run, name):
    run("update", name, "--state", "archived", "--tag", "Größe", "--tag", "draft")
    run("update", name, "--untag", "draft", "--tag", "lost", "--tag", "Größe")
    assert [each["tags"] for each in client.admin.experiments(q="GRÖSSE")] == [["Größe", "lost"]]
    assert "Größe, lost" in run("list", "--search", "größe").stdout


def test_update_takes_a_file_and_options(client, run, name):
    run("update", name, "-", "--traffic", 0, input='{"variants": ["third"], "traffic": 0.5}')
    run("update", name, "--disable", "old", "--winner", "new")
    definition = client.admin.experiment(name)
    assert (definition["state"], definition["winner"], definition["traffic"]) == ("concluded", "new", 0)
    assert [variant["enabled"] for variant in definition["variants"]] == [False, True, True]
    assert json.loads(run("update", name, "--state", "running", "--json").stdout)["winner"] is None


@pytest.mark.parametrize(
    ("words", "input", "cause"),
    [
        ([], None, "what to change"),
        (["--disable", "nwe"], None, "'nwe' is none"),
        (["--state", "concluded"], None, "`winner` is required"),
        (["absent.json"], None, "No such file"),
        (["-"], '{\n"state": "paused",}', "line 2"),
        (["-"], "[]", "one JSON object"),
        (["-"], '{"half_life_seconds": NaN}', "NaN is not a finite number"),
        (["-"], '{"half_life_seconds": 1e999}', "1e999 is not a finite number"),
        (["-"], '{"traffic": 0.1, "traffic": 0.5}', "'traffic' is given more than once"),
        (["-"], "\n", "empty"),
        (["--traffic", "nan"], None, "`--traffic`"),
        (["-"], '{"description": "Grün"}'.encode("cp1252"), "UTF-8"),
        (["-"], '{"stat": "paused"}', "`stat`"),
    ],
)
def test_a_refused_update_says_why_and_changes_nothing(client, run, name, words, input, cause):
    result = run("update", name, *words, input=input)
    assert (result.exit_code != 0, result.stdout) == (True, "")
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert len(client.admin.changes(name)) == 1


def test_apply_prints_the_difference_and_checks_every_file_first(client, run, name, tmp_path):
    def saved(file, **fields):
        (tmp_path / file).write_text(json.dumps(fields))
        return tmp_path / file

    layer = {"name": "applied", "from": 0, "to": 0.5}
    known = saved("known.json", name=name, variants=["old", "bold"], traffic=0.5, policy="tuned_thompson")
    new = saved("new.json", name="applied", variants=["a", "b"], layer=layer)
    for wrong, cause in (
        (saved("typo.json", name="typo", variants=["a", "b"], trafic=1), "`trafic` is not a known field"),
        (saved("twice.json", name="applied", variants=["a", "b"]), "new.json defines 'applied' too"),
        (saved("overlap.json", name="overlap", variants=["a", "b"], layer=layer), "overlaps that of"),
    ):
        refused = run("apply", known, new, wrong)
        assert (refused.exit_code, refused.stdout) == (1, "")
        assert f"{wrong}: " in refused.stderr and cause in refused.stderr
    planned = run("apply", known, new, "--dry-run").stdout.splitlines()
    assert planned[:3] == [
        f"{name}: would be updated",
        "  traffic: 1.0 -> 0.5",
        "  variants[new].enabled: true -> false",
    ]
    assert (planned[-1], client.admin.experiment(name)["traffic"]) == ("applied: would be created", 1)
    assert run("apply", known, new).stdout.splitlines() == [line.replace("would be ", "") for line in planned]
    again = json.loads(run("apply", known, new, "--json").stdout)["experiments"]
    assert [(each["action"], each["changes"]) for each in again] == [("unchanged", [])] * 2


def test_a_duel_and_a_context_go_through(client, server):
    client.admin.create({"name": "duel", "kind": "duel", "variants": ["a", {"name": "b", "payload": 2}]})
    first, second = client.choose("duel"), client.choose("duel")
    assert {(first.variant, first.payload), (first.rival, first.rival_payload)} == {("a", None), ("b", 2)}
    assert [client.reward(first, preferred="b").status, client.reward(second, tie=True).status] == [
        "counted"
    ] * 2
    client.admin.create({"name": "offer", "variants": ["a", "b"], "features": ["basket", "age"]})
    assert client.choose("offer", context={"basket": np.float32(1.5), "age": np.nan}).counted
    wait_for(lambda: server.get("/admin/experiments/offer/report")["trials"])
    assert [row["context"] for row in client.admin.history("offer")] == [{"basket": 1.5}]
    assert "is a duel" in server.run("evaluate", "--experiment", "duel", "--policy", "uniform").stderr
