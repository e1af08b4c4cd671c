"""The operator's examples, which need a service of their own or another program to read them."""

import re
import shutil
import sqlite3
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.support.docs import ROOT, code_blocks
from tests.support.engines import Postgres, postgres_program
from tests.support.servers import KEYS, environment, serve, wait_for
from whicharm.history import tables
from whicharm.runtime import settings
from whicharm.web.server.connection import STOPPING_IDLE_SECONDS


def run(script, folder, env=None):
    subprocess.run(["sh", "-ec", script], cwd=folder, env=environment(env), check=True, timeout=90)


def variables(text):
    return dict(line.split("=", 1) for line in text.splitlines())


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_a_restore_brings_back_what_the_backup_held_and_nothing_later(tmp_path, engine):
    blocks = code_blocks("docs/operations/backups.md", "sh")
    back_up, restore = blocks[engine == "postgres" :: 2]
    (tmp_path / "whicharm-data").symlink_to("data")
    with ExitStack() as stack:
        before = after = KEYS
        if engine == "postgres":
            postgres = stack.enter_context(Postgres("fsync=off"))
            path = f"{Path(postgres_program('pg_dump')).parent}:{environment()['PATH']}"
            old, new = postgres.url(), postgres.new_database()
            before = KEYS | {"WHICHARM_DATABASE_URL": old, "NEW_EMPTY_DATABASE_URL": new, "PATH": path}
            after = KEYS | {"WHICHARM_DATABASE_URL": new}
        visit = {"experiment": "kept", "user_id": "ana"}
        with serve(tmp_path, 1, before) as server:
            server.post("/admin/experiments", {"name": "kept", "variants": ["a", "b"]})
            decision = server.post("/choose", visit)
            wait_for(lambda: server.metrics()["whicharm_writer_backlog"] == 0)
            run(back_up, tmp_path, before)
            server.post("/admin/experiments", {"name": "later", "variants": ["a", "b"]})
        run(restore, tmp_path, before)
        with serve(tmp_path, 1, after) as server:
            wait_for(lambda: server.request("GET", "/readyz").status == 200)
            again = server.post("/choose", visit)
            assert (again["reason"], again["decision_id"]) == ("sticky", decision["decision_id"])
            assert server.request("POST", "/choose", {"experiment": "later"}).status == 404


def test_the_generated_passwords_include_all_that_compose_requires(tmp_path):
    (tmp_path / "deploy").mkdir()
    run(*code_blocks("docs/operations/deploying.md", "sh"), tmp_path)
    made = tmp_path / "deploy" / ".env"
    required = re.findall(r"\$\{(\w+):\?", (ROOT / "deploy" / "compose.yaml").read_text())
    assert set(variables(made.read_text())) >= set(required)
    assert settings.load(variables(made.read_text())).keys
    assert made.stat().st_mode & 0o777 == 0o600


def test_nginx_drops_an_idle_connection_before_a_stopping_node_does():
    (block,) = code_blocks("docs/operations/deploying.md", "nginx")
    assert int(re.search(r"keepalive_timeout (\d+)s", block)[1]) < STOPPING_IDLE_SECONDS


def test_the_settings_load():
    (stores,) = code_blocks("docs/reference/settings.md", "ini")
    assert settings.load(variables(stores)).keys
    (retention,) = code_blocks("docs/operations/retention.md", "ini")
    assert settings.load(variables(retention)).retain_days == 30


def test_prometheus_accepts_the_scrape_job(tmp_path):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed")
    (tmp_path / "prometheus.yaml").write_text(*code_blocks("docs/operations/monitoring.md", "yaml"))
    run("promtool check config --syntax-only prometheus.yaml", tmp_path)


def test_the_query_for_set_aside_events_runs():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(f"CREATE TABLE set_aside ({', '.join(tables.set_aside.columns.keys())})")
        assert database.execute(*code_blocks("docs/operations/monitoring.md", "sql")).fetchall() == []
