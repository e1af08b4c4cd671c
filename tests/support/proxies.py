"""Real PgBouncer and nginx, and an address that can be moved from one server to another."""

import os
import re
import select
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support.docs import code_blocks
from tests.support.engines import SERVER_USER, free_port, self_signed
from tests.support.servers import is_listening, running, wait_for


def _program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip(
        f"{name} is not installed"
    )


@contextmanager
def _listening(command, port, **options):
    def accepts():
        assert process.poll() is None, f"{command[0]} did not start"
        return is_listening(port)

    with running(command, stderr=subprocess.DEVNULL, **options) as process:
        wait_for(accepts)
        yield


@contextmanager
def nginx(service_url, *other_urls, documented):
    """Gives the proxy's URL and certificate. It has the docs' block, or else only a proxy_pass."""
    program, port = _program("nginx"), free_port()
    with TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        certificate, key = self_signed(Path(folder))
        block = f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {service_url}; }} }}"
        if documented:
            (block,) = code_blocks("docs/operations/deploying.md", "nginx")
            (line,) = re.findall(r"server 127.0.0.1:8000.*\n", block)
            nodes = (url.removeprefix("http://") for url in (service_url, *other_urls))
            block = block.replace(line, "".join(line.replace("127.0.0.1:8000", node) for node in nodes))
            for example, ours in {
                "443": f"127.0.0.1:{port}",
                "/etc/ssl/whicharm.pem": certificate,
                "/etc/ssl/private/whicharm.key": key,
            }.items():
                block = block.replace(f" {example}", f" {ours}")
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        own_folders = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        Path(folder, "nginx.conf").write_text(
            f"daemon off; pid nginx.pid; events {{}} http {{ access_log off; {own_folders}\n{block} }}"
        )
        with _listening([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"], port):
            yield f"{'https' if documented else 'http'}://127.0.0.1:{port}", str(certificate)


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


class MovingAddress(socketserver.ThreadingTCPServer):
    """A port on loopback. A new connection leads to `target_port`, and an open one stays where it led."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.port, self.target_port = self.server_address[1], target_port

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target_port)) as target:
            other = {self.request: target, target: self.request}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for end in select.select(list(other), [], [])[0]:
                    if not (chunk := end.recv(65536)):
                        return
                    other[end].sendall(chunk)
