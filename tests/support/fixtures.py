"""The `service` fixture: on one Redis and SQLite, or on every engine in a test marked `storage`."""

import pytest

from tests.support.engines import Cluster, Postgres, Sentinels
from tests.support.servers import redis_server
from tests.support.service import Service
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


def pytest_generate_tests(metafunc):
    if "engines" in metafunc.fixturenames and metafunc.definition.get_closest_marker("storage"):
        metafunc.parametrize("engines", ["single-sqlite", "cluster-postgres", "sentinel-sqlite"])


@pytest.fixture
def engines():
    return "single-sqlite"


@pytest.fixture
def service(request, engines):
    redis_url, database_url = map(request.getfixturevalue, engines.split("-"))
    store = connect(redis_url)
    store.on_each_primary(lambda server: server.flushall())
    service = Service(database_url, store)
    yield service
    service.close()
    store.close()
