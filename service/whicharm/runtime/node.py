"""One node, from start to stop."""

import os
from collections.abc import Callable
from contextlib import ExitStack

from whicharm.runtime import folder, keyfile, listener, private_redis, wiring
from whicharm.runtime.jobs import WebJob, WriterJob
from whicharm.runtime.settings import Settings
from whicharm.runtime.supervisor import Supervisor
from whicharm.web.auth import Keys

# The workers of a `serve` that was killed hold its port while they finish their requests.
_ORPHAN_SECONDS = 20


def run(settings: Settings, host: str, port: int, workers: int, ready: Callable[[str, Keys], None]) -> None:
    keyfile.check_source(settings)
    if settings.redis_url is None:
        private_redis.program()
    # The history holds user ids and the signing secret, wherever it is kept.
    os.umask(0o077)
    redis_folder = settings.data_dir / private_redis.FOLDER_NAME
    with ExitStack() as stack:
        socket = stack.enter_context(
            listener.bind(host, port, _ORPHAN_SECONDS if folder.abandoned(settings.data_dir) else 0)
        )
        note_url = stack.enter_context(folder.held(settings.data_dir))
        keys = keyfile.in_force(settings)
        redis_url = settings.redis_url or stack.enter_context(private_redis.address(redis_folder))
        supervisor = stack.enter_context(Supervisor())
        # Closed before the children stop, so that a late caller is refused and not left waiting.
        stack.callback(socket.close)

        if settings.redis_url is None:
            private_redis.start(supervisor, redis_folder, redis_url)
        installation = wiring.prepare(settings, redis_url)
        supervisor.start(WriterJob(settings, redis_url, installation).child())
        supervisor.start(WebJob(settings, redis_url, installation, keys, socket.fileno(), workers).child())
        supervisor.watch(until=lambda: listener.answers(socket))

        url = f"http://{listener.authority(socket)}"
        ready(url, keys)
        note_url(url)
        supervisor.keep_alive()
