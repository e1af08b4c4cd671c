"""`drive`, `report` and `export`, run as programs against a real service."""

import csv
import io
import json
import re
import socket
import subprocess
from collections import Counter
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support.callers import calling
from tests.support.logs import refusal
from tests.support.servers import WHICHARM, environment, wait_for
from whicharm.cli import connection
from whicharm.cli import drive as drive_command
from whicharm.cli.main import main
from whicharm.live.shards import Shard
from whicharm.live.store import connect
from whicharm.plain.numbers import amount
from whicharm.runtime import settings, wiring

UPWORTHY = Path(__file__).parents[3] / "shared" / "data" / "upworthy.csv"


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    with calling(tmp_path_factory.mktemp("commands"), workers=2) as caller:
        yield caller


@pytest.fixture(scope="module")
def driven(caller):
    return drive(caller, "--rates", "0.1,0.5", "--decisions", 3000)


def drive(caller, *words):
    """It ends once every trial has matured, so the history is complete by then."""
    return json.loads(
        caller.output("drive", *words, "--window", 2, "--url", caller.url, "--seed", 1, "--json")
    )


def assert_counts_agree(caller, run):
    name = run["experiment"]
    report = json.loads(caller.output("report", name, "--json"))
    rows = list(csv.DictReader(io.StringIO(caller.output("export", name))))
    experiment = wiring.open_reports(settings.load({}, caller.server.data_dir)).experiment(name)
    with closing(connect(caller.server.redis_url)) as store:
        live = Shard(store, None, experiment.shard).counts(experiment).counts
    trials, successes = (
        Counter(row["variant"] for row in rows),
        Counter(row["variant"] for row in rows if row["reward"]),
    )
    assert len(rows) == report["trials"] == run["decisions"]
    for at, (played, reported) in enumerate(zip(run["variants"], report["variants"], strict=True)):
        variant = played["name"]
        assert played["trials"] == reported["trials"] == trials[variant] == live.trials[:, at].sum()
        assert played["successes"] == reported["successes"] == successes[variant] == live.total[:, at].sum()


def assert_refused(done, message):
    assert done.returncode != 0
    assert done.stdout == ""
    (line,) = done.stderr.splitlines()
    assert message in line


def test_drive_learns_and_every_store_agrees(caller, driven):
    assert driven["even_split_regret"] == pytest.approx(600)
    assert driven["regret"] == pytest.approx(0.4 * driven["variants"][0]["trials"])
    assert driven["regret"] < 150
    assert_counts_agree(caller, driven)


@pytest.mark.skipif(not UPWORTHY.exists(), reason="needs the Upworthy headline tests in ../shared/data")
def test_a_real_headline_test_costs_under_a_quarter_of_an_even_split(caller):
    run = drive(caller, UPWORTHY, "--experiment", "52e6770068476eb3aa00000e", "--decisions", 50_000)
    assert run["regret"] < run["even_split_regret"] / 4
    assert_counts_agree(caller, run)


def test_each_drive_makes_a_new_simulated_experiment(caller, tmp_path):
    file = tmp_path / "Früh ling.csv"
    file.write_text("Variant;Trials;Successes;Headline\n[b]Grün;10;1;<b>Süß\nold;10;2;\n", encoding="utf-16")
    words = (file, "--decisions", 20, "--policy", "ucb", "--per-second", 100)
    name = drive(caller, *words)["experiment"]
    shown = caller.output("drive", *words, "--window", 1)  # It finds the port through the data folder.
    assert "[b]Grün" in shown
    assert "even split's 1.0" in shown
    assert name not in shown
    definition = caller.ok("GET", f"/admin/experiments/{name}")
    assert (definition["simulated"], definition["window_seconds"]) == (True, 2)
    assert [variant["payload"] for variant in definition["variants"]] == ["<b>Süß", None]
    assert definition["policy"]["horizon"] == 20


def test_a_paced_drive_spreads_its_visitors_over_time(caller):
    run = drive(caller, "--rates", "0.1,0.2", "--decisions", 21, "--per-second", 20)
    moments = sorted(datetime.fromisoformat(row["decided_at"]) for row in caller.history(run["experiment"]))
    assert len(moments) == 21
    assert (moments[-1] - moments[1]).total_seconds() > 0.6


def test_a_refused_drive_says_why_and_creates_nothing(caller):
    def names():
        return [each["name"] for each in caller.ok("GET", "/admin/experiments")["experiments"]]

    before = names()
    words = ("drive", "--url", caller.url)
    assert_refused(caller.run(*words), "--rates")
    assert_refused(caller.run(*words, "--rates", "0.1,0.2", "--policy", "greedy"), "policy")
    assert_refused(caller.run(*words, "--rates", "0.1,0.2", WHICHARM_KEY="not-the-admin-key"), "WHICHARM_KEY")
    assert names() == before


def test_the_data_folders_key_is_not_sent_to_another_machine(caller, monkeypatch):
    monkeypatch.setattr(connection, "Client", lambda *_, **__: pytest.fail("the key was handed over"))
    monkeypatch.delenv("WHICHARM_KEY", raising=False)
    words = ["--rates", "0.1,0.2", "--url", "https://ab.example", "--data-dir", str(caller.server.data_dir)]
    assert CliRunner().invoke(drive_command.command, words).exception.code == "key_needed"


def test_drive_says_when_nothing_answers(caller):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = caller.run("drive", "--rates", "0.1,0.2", "--url", f"127.0.0.1:{unused.getsockname()[1]}")
    assert_refused(done, "Nothing answers")


def test_report_shows_counts_and_regret(caller, driven):
    shown = caller.output("report", driven["experiment"])
    best = driven["variants"][1]
    assert re.search(rf"^ *v2 (\(.*?\))? +{best['trials']:,} +{best['successes']:,.0f} ", shown, re.MULTILINE)
    assert "simulated" in shown
    regret = caller.ok("GET", f"/admin/experiments/{driven['experiment']}/regret")
    assert f"Cost of testing: at most {amount(regret['at_most'])} conversions" in shown


def test_report_shows_an_experiment_with_no_trials(caller):
    caller.create("idle")
    shown = caller.output("report", "idle")
    assert "idle (running): 0 visitors" in shown and "Wait: no visitor has been enrolled yet." in shown
    assert "Cost of testing" not in shown
    regret = json.loads(caller.output("report", "idle", "--json"))["regret"]
    assert (regret["at_most"], regret["reason"]) == (None, "No visitors yet.")


@pytest.mark.parametrize("name", ["trials.jsonl", "trials.json"])
def test_export_writes_a_private_file_in_the_format_of_its_name(caller, driven, tmp_path, name):
    file = tmp_path / name
    assert caller.output("export", driven["experiment"], "--output", file) == ""
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    assert len(rows) == 3000
    assert all(row["allocation"][row["variant"]] == row["probability"] for row in rows)
    assert file.stat().st_mode & 0o077 == 0
    assert list(tmp_path.iterdir()) == [file]


def test_a_failed_export_leaves_the_file_as_it_was(caller, driven, tmp_path):
    file = tmp_path / "trials.csv"
    file.write_text("earlier")
    assert_refused(caller.run("export", "absent", "--output", file), "absent")
    assert file.read_text() == "earlier"
    assert_refused(caller.run("export", driven["experiment"], "-o", tmp_path / "no" / "x.csv"), "--output")


def test_export_is_quiet_on_a_closed_pipe(caller, driven):
    command = [WHICHARM, "export", driven["experiment"], "--data-dir", caller.server.data_dir]
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as export:
        assert export.stdout.readline().startswith(b"decision_id,")
        export.stdout.close()
        assert export.stderr.read() == b""


def test_a_wrong_data_folder_is_named_and_not_created(caller, tmp_path):
    assert_refused(caller.run("report", "idle", "--data-dir", tmp_path / "elsewhere"), "elsewhere")
    assert list(tmp_path.iterdir()) == []


def test_a_group_alone_gives_its_help_and_a_stray_option_one_line():
    assert CliRunner().invoke(main, ["experiments"]).stderr.startswith("Usage:")
    assert "--data-dir" in refusal("--data-dir", "data", "keys")


def test_a_variant_is_retired_and_the_workers_tell_of_the_users_who_held_it(caller):
    caller.ok("POST", "/admin/experiments", {"name": "slot", "variants": ["gone", "b", "c"]})
    visits = [{"experiment": "slot", "user_id": f"u{n}"} for n in range(20)]
    caller.ok("POST", "/choose/batch", {"requests": [each | {"eligible": ["gone"]} for each in visits]})
    caller.ok("PATCH", "/admin/experiments/slot", {"variants": ["fresh"]})
    options = "--retire", "gone", "--disable", "c", "--url", caller.url, "--json"
    variants = json.loads(caller.output("experiments", "update", "slot", *options))["variants"]
    assert {each["name"]: each["enabled"] for each in variants} == {"b": True, "c": False, "fresh": True}
    caller.ok("POST", "/choose/batch", {"requests": visits})
    wait_for(lambda: not caller.ok("GET", "/admin/experiments/slot/report")["health"][-1]["ok"])
    shown = " ".join(caller.output("report", "slot").split())
    assert "Retired: 1 in all, with 20 visitors." in shown
    assert "100% of the latest choices" in shown
