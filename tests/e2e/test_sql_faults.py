"""The database is down, frozen or locked for a while."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from tests.support.engines import Postgres
from tests.support.load import Load
from tests.support.servers import KEYS, serve, wait_for

NEW = {"name": "later", "variants": ["old", "new"]}


@pytest.fixture(scope="module")
def postgres():
    with Postgres("fsync=off") as server:
        yield server


@contextmanager
def down(postgres):
    postgres.stop()
    try:
        yield
    finally:
        postgres.start()


@contextmanager
def locked(server):
    with closing(sqlite3.connect(server.data_dir / "history.db", timeout=30)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        yield


def outlives(server, fault):
    with Load(server) as load:
        with fault:
            refused = server.request("POST", "/admin/experiments", NEW)
            assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
            load.goes_on()
            assert server.get("/readyz") == {"status": "ok"}
            metrics = server.metrics()
            assert metrics["whicharm_writer_backlog"] >= 60
            assert metrics["whicharm_writer_lag_seconds"] > 0
        wait_for(lambda: server.request("POST", "/admin/experiments", NEW).status == 201, seconds=10)
    load.verify(server)


def test_decisions_go_on_while_sqlite_is_locked(tmp_path):
    with serve(tmp_path, workers=1) as server:
        outlives(server, locked(server))


def test_admin_calls_that_wait_for_a_lock_hold_up_no_probe_and_no_flag(tmp_path):
    with serve(tmp_path, workers=1) as server, ThreadPoolExecutor(12) as pool:
        server.post("/admin/experiments", NEW)
        with locked(server):
            waiting = [pool.submit(server.request, "POST", "/admin/experiments", NEW) for _ in range(12)]
            time.sleep(0.5)
            assert server.get("/healthz") == server.get("/readyz") == {"status": "ok"}
            flag = server.post("/ofrep/v1/evaluate/flags/later", {"context": {"targetingKey": "u"}})
            assert flag["metadata"]["counted"]
            assert not any(each.done() for each in waiting)


def test_decisions_go_on_while_postgresql_is_frozen(tmp_path, postgres):
    with serve(tmp_path, workers=1, env=KEYS | {"WHICHARM_DATABASE_URL": postgres.new_database()}) as server:
        outlives(server, postgres.frozen())


def test_decisions_go_on_while_postgresql_is_down_and_sigterm_then_loses_nothing(tmp_path, postgres):
    env = KEYS | {"WHICHARM_DATABASE_URL": postgres.new_database()}
    with serve(tmp_path, workers=1, env=env) as server:
        outlives(server, down(postgres))
        with Load(server) as load, down(postgres):
            load.goes_on()
            server.process.terminate()
            assert server.process.wait() == 0
    with serve(tmp_path, workers=1, env=env) as server:
        load.verify(server, allowing=["cut off"])
