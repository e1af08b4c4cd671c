"""Real PgBouncer and nginx."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support.engines import SERVER_USER, free_port
from tests.support.servers import running, wait_for


def _program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip(
        f"{name} is not installed"
    )


@contextmanager
def _listening(command, port, **options):
    def accepts():
        assert process.poll() is None, f"{command[0]} did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with running(command, stderr=subprocess.DEVNULL, **options) as process:
        wait_for(accepts)
        yield


@contextmanager
def pgbouncer(database_url):
    """Gives the URL of that database behind a pool that hands out a session for each transaction."""
    program, port = _program("pgbouncer"), free_port()
    server_port, _, database = database_url.rpartition(":")[2].partition("/")
    with TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        Path(folder, "pool.ini").write_text(
            f"[databases]\n{database} = host=127.0.0.1 port={server_port} user=tester\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
        )
        with _listening([program, "pool.ini"], port, cwd=folder, user=SERVER_USER):
            yield f"postgres://tester@127.0.0.1:{port}/{database}"
