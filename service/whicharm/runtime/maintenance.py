"""Gives a command both stores, whether or not `serve` is running."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from whicharm.runtime import folder, private_redis, wiring
from whicharm.runtime.settings import Settings
from whicharm.runtime.supervisor import Supervisor
from whicharm.runtime.wiring import Parts


@contextmanager
def both_stores(settings: Settings) -> Iterator[Parts]:
    installation, redis_url = wiring.existing_installation(settings), settings.redis_url
    with ExitStack() as stack:
        if redis_url is None:
            redis_folder = settings.data_dir / private_redis.FOLDER_NAME
            redis_url = stack.enter_context(private_redis.address(redis_folder))
            if not private_redis.answers(redis_url):
                stack.enter_context(folder.held(settings.data_dir))
                private_redis.start(stack.enter_context(Supervisor()), redis_folder, redis_url)
        parts = stack.enter_context(wiring.connected(settings, redis_url, installation))
        parts.pairing.verify()
        yield parts
