"""The `service` fixture: on one Redis and SQLite, or on every engine in a test marked `storage`."""

import shutil
from contextlib import closing

import pytest

from tests.support.engines import Cluster, Postgres, Sentinels
from tests.support.logs import run
from tests.support.servers import redis_server
from tests.support.service import Service
from whicharm.history import schema, tables
from whicharm.history.database import Database
from whicharm.live.store import connect


@pytest.fixture(scope="session")
def single():
    with redis_server() as url:
        yield url


@pytest.fixture(scope="session")
def cluster():
    with Cluster() as servers:
        yield servers.url


@pytest.fixture(scope="session")
def sentinel():
    with Sentinels() as servers:
        yield servers.url


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres("fsync=off") as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    return postgres_server.emptied()


@pytest.fixture
def sqlite(tmp_path):
    return f"sqlite:///{tmp_path}/history.db"


def _make_template(url):
    """Migrates a database and removes its identity, so that each copy becomes an installation of its own."""
    with closing(Database(url)) as database:
        schema.migrate(database)
        with database.writing() as connection:
            connection.execute(tables.shards.delete())
            connection.execute(tables.installation.delete())


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "history.db"
    _make_template(f"sqlite:///{path}")
    return path


@pytest.fixture(scope="session")
def postgres_template(postgres_server):
    postgres_server.execute("CREATE DATABASE migrated")
    _make_template(postgres_server.url("migrated"))
    return "migrated"


@pytest.fixture
def migrated_sqlite(tmp_path, sqlite_template):
    return f"sqlite:///{shutil.copy(sqlite_template, tmp_path)}"


@pytest.fixture
def migrated_postgres(postgres_server, postgres_template):
    with postgres_server.copy_of(postgres_template) as url:
        yield url


def pytest_generate_tests(metafunc):
    if "engines" in metafunc.fixturenames and metafunc.definition.get_closest_marker("storage"):
        metafunc.parametrize("engines", ["single-sqlite", "cluster-postgres", "sentinel-sqlite"])


@pytest.fixture
def engines():
    return "single-sqlite"


@pytest.fixture
def service(request, engines):
    topology, database = engines.split("-")
    database_url = request.getfixturevalue(f"migrated_{database}")
    store = connect(request.getfixturevalue(topology))
    store.on_each_primary(lambda server: server.flushall())
    service = Service(database_url, store)
    yield service
    service.close()
    store.close()


@pytest.fixture
def printed(service, monkeypatch):
    """A function that gives what `whicharm report` prints of the service's experiment, on one line."""
    monkeypatch.setattr("whicharm.cli.report.open_reports", lambda _: service.parts.reports)
    return lambda name="test": " ".join(run("report", name).stdout.split())
