"""Databases, pools, Redis servers and machines that are set up in other ways than the default."""

import os
import re
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest

from tests.support.engines import SERVER_USER, Postgres, RedisNode, free_port, postgres_program, self_signed
from tests.support.load import Load
from tests.support.proxies import pgbouncer
from tests.support.servers import KEYS, refusal, serve
from whicharm.history import schema
from whicharm.history.database import Database
from whicharm.live import servers
from whicharm.live.store import connect
from whicharm.problems import Problem
from whicharm.runtime import private_redis

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture(scope="module")
def postgres():
    with Postgres("fsync=off", "synchronous_commit=off") as server:
        yield server


def test_the_service_works_behind_pgbouncer_and_leaves_its_sessions_as_they_were(tmp_path, postgres):
    settings = "SELECT current_setting('lock_timeout'), current_setting('synchronous_commit')"
    with pgbouncer(postgres.new_database()) as url:
        with serve(tmp_path, env=KEYS | {"WHICHARM_DATABASE_URL": url}) as server:
            with Load(server) as load:
                for number in range(20):
                    server.post("/admin/experiments", {"name": f"e{number}", "variants": ["a", "b"]})
            load.verify(server)
            assert "waiting for the database" not in server.log.read_text()
        with closing(Database(url)) as database, psycopg.connect(url, autocommit=True) as neighbour:
            for _ in range(5):
                with database.writing() as connection:
                    assert connection.exec_driver_sql(settings).one() == ("5s", "local")
                assert neighbour.execute(settings).fetchone() == ("0", "off")


def test_libpqs_own_forms_of_url_work(postgres):
    for hosts in (
        f"127.0.0.1:{free_port()},127.0.0.1:{postgres.port}",
        f"{quote(postgres.folder, safe='')}:{postgres.port}",
    ):
        with closing(Database(f"postgresql://tester@{hosts}/postgres")) as database:
            assert schema.migrate(database).id


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_a_database_that_cannot_hold_every_user_id_is_refused(tmp_path, postgres, encoding):
    url = postgres.new_database(f"ENCODING '{encoding}' TEMPLATE template0")
    assert f"encoding is {encoding}" in refusal(tmp_path, env=KEYS | {"WHICHARM_DATABASE_URL": url})


def test_an_old_sqlite_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(Problem, match=r"3\.35 or later"):
        Database(f"sqlite:///{tmp_path}/history.db")


@pytest.mark.parametrize("revision", ["0001", "ae1027a6acf"])
def test_another_applications_database_is_called_that(tmp_path, revision):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.executescript(f"CREATE TABLE alembic_version AS SELECT '{revision}' AS version_num")
    with closing(Database(f"sqlite:///{tmp_path}/shop.db")) as database, pytest.raises(Problem) as refused:
        schema.migrate(database)
    assert refused.value.code == "foreign_database"


@pytest.mark.parametrize(
    ("denied", "part", "words"),
    [("config", "faults", "is volatile-lru"), ("@dangerous", "warnings", "`maxmemory-policy` are unknown")],
)
def test_eviction_is_never_accepted_in_silence(denied, part, words):
    with (
        RedisNode("maxmemory-policy volatile-lru", f"user service on >word ~* +@all -{denied}") as redis,
        closing(connect(redis.url.replace("//", "//service:word@"))) as store,
    ):
        assert words in " ".join(getattr(servers.inspect(store), part))


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_the_private_redis_starts_under_a_locale_that_is_not_installed(tmp_path):
    # As strict as Redis 7.2, whichever version is installed.
    script(
        tmp_path / "valkey-server",
        f'[ -z "$(locale 2>&1 >/dev/null)" ] && exec {private_redis.program()} "$@"',
    )
    env = {"LANG": "xx_XX.UTF-8", "LC_ALL": "xx_XX.UTF-8", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with serve(tmp_path, workers=1, env=env) as server:
        assert server.get("/readyz") == {"status": "ok"}


def test_setup_installs_valkey_where_there_is_dnf(tmp_path):
    script(tmp_path / "id", "echo 0")
    script(tmp_path / "dnf", 'echo "dnf $*"')
    output = subprocess.check_output([DEPLOY / "setup.sh", "redis"], env={"PATH": str(tmp_path)}, text=True)
    assert output.splitlines()[-1] == "dnf install --assumeyes --quiet valkey"


def test_libpq_uses_tls_with_the_home_that_the_systemd_unit_gives_it(tmp_path):
    unit = (DEPLOY / "whicharm.service").read_text()
    home, state = (re.search(pattern, unit)[1] for pattern in ("=HOME=(.+)", "StateDirectory=(.+)"))
    assert home == f"/var/lib/{state}"
    with Postgres("fsync=off") as postgres:
        self_signed(Path(postgres.folder), SERVER_USER)
        as_the_service = {"user": SERVER_USER, "cwd": "/", "capture_output": True, "text": True}
        postgres.execute("ALTER SYSTEM SET ssl = on")
        postgres.stop()
        postgres.start()
        closed = tmp_path / "home"  # as ProtectHome leaves /home
        closed.mkdir(mode=0)
        query = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
        command = [postgres_program("psql"), f"{postgres.url()}?sslmode=require", "-XAtc", query]
        answers = [
            subprocess.run(command, env={"HOME": str(each)}, **as_the_service).stdout
            for each in (closed, home)
        ]
        closed.rmdir()
    assert answers == ["", "t\n"]
