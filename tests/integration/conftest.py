import pytest

from tests.support.servers import redis_server
from tests.support.service import Service
from whicharm.live.store import connect


@pytest.fixture(scope="session")
def redis_url():
    with redis_server() as url:
        yield url


@pytest.fixture
def service(redis_url, tmp_path):
    store = connect(redis_url)
    store.command("FLUSHALL")
    service = Service(f"sqlite:///{tmp_path}/history.db", store)
    yield service
    service.database.close()
    store.close()
