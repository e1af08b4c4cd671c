"""Real PostgreSQL, Redis over TCP, Sentinel and Cluster, each of which a test can stop and start."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
import pytest
from redis import Redis, RedisError, exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.servers import descendants, frozen, wait_for
from whicharm.runtime import private_redis

# PostgreSQL and PgBouncer refuse to run as root.
SERVER_USER = "nobody" if os.geteuid() == 0 else None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def self_signed(folder, user=None):
    """Makes a certificate for 127.0.0.1 and its key, under the names that PostgreSQL looks for."""
    certificate, key = folder / "server.crt", folder / "server.key"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [*request.split(), "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True, user=user, cwd="/")
    return certificate, key


class RedisNode:
    """`lines` go in its configuration file."""

    def __init__(self, *lines, sentinel=False):
        self.port, self.sentinel, self._folder = free_port(), sentinel, TemporaryDirectory()
        self.folder, self.url = Path(self._folder.name), f"redis://127.0.0.1:{self.port}"
        common = [f"port {self.port}", "bind 127.0.0.1", *([] if sentinel else ['save ""'])]
        (self.folder / "node.conf").write_text("\n".join([*common, *lines, ""]))
        # A sentinel closes every client's connection when it changes a server's role.
        reconnect = Retry(NoBackoff(), 2, (exceptions.ConnectionError,))
        self.client = Redis.from_url(self.url, socket_timeout=5, protocol=2, retry=reconnect)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()
        self._folder.cleanup()

    def start(self):
        command = [private_redis.program(), "node.conf", *["--sentinel"] * self.sentinel]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)
        wait_for(lambda: self.process.poll() is not None or private_redis.answers(self.url))
        assert self.process.poll() is None, "Redis did not start"

    def kill(self):
        self.process.kill()
        self.process.wait()

    def move(self, port):
        """Starts a killed server again on another port."""
        configuration = self.folder / "node.conf"
        configuration.write_text(
            configuration.read_text().replace(f"port {self.port}\n", f"port {port}\n", 1)
        )
        self.port, self.url = port, f"redis://127.0.0.1:{port}"
        self.start()

    def frozen(self):
        return frozen([self.process.pid])


@contextmanager
def replica_of(primary, *lines):
    with RedisNode(f"replicaof 127.0.0.1 {primary.port}", *lines) as replica:
        wait_until_replicated(primary)
        yield replica


def wait_until_replicated(primary):
    def is_acknowledged():
        with primary.client.pipeline(transaction=False) as pipeline:
            return pipeline.set("{probe}", "").delete("{probe}").wait(1, 200).execute()[-1]

    wait_for(is_acknowledged)


class Cluster(ExitStack):
    def __enter__(self):
        self.nodes, buses = [], [free_port() for _ in range(3)]
        for number, bus in enumerate(buses):
            lines = [
                "cluster-enabled yes",
                f"cluster-port {bus}",
                "cluster-require-full-coverage no",
                "appendonly yes",
            ]
            node = self.enter_context(RedisNode(*lines, "appendfsync always"))
            self.nodes.append(node)
            slots = 16384 * number // 3, 16384 * (number + 1) // 3 - 1
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", self.nodes[0].port, buses[0])
        for node in self.nodes:
            wait_for(lambda node=node: self._is_whole(node))
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in self.nodes)
        return self

    @staticmethod
    def _is_whole(node):
        info = node.client.execute_command("CLUSTER", "INFO")
        return b"cluster_state:ok" in info and b"cluster_slots_ok:16384" in info


@contextmanager
def cluster_with_replica(*lines):
    """Gives the URL of a Cluster of one primary and its replica, and both servers."""
    with ExitStack() as stack:
        buses = [free_port() for _ in range(2)]
        lines = ("cluster-enabled yes", "repl-diskless-sync-delay 0", *lines)
        primary, replica = (stack.enter_context(RedisNode(*lines, f"cluster-port {bus}")) for bus in buses)
        primary.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        replica.client.execute_command("CLUSTER", "MEET", "127.0.0.1", primary.port, buses[0])
        own_id = primary.client.execute_command("CLUSTER", "MYID")
        wait_for(lambda: own_id in replica.client.execute_command("CLUSTER", "NODES"))
        replica.client.execute_command("CLUSTER", "REPLICATE", own_id)
        wait_for(lambda: b"cluster_state:ok" in primary.client.execute_command("CLUSTER", "INFO"))
        wait_until_replicated(primary)
        yield primary.url.replace("redis:", "redis+cluster:"), primary, replica


class Sentinels(ExitStack):
    """A primary, its replica, and three sentinels. `lines` go in both servers' configuration."""

    def __init__(self, *lines, down_after_ms=3000):
        super().__init__()
        self._lines, self._down_after_ms = ("repl-diskless-sync-delay 0", *lines), down_after_ms

    def __enter__(self):
        self.primary = self.enter_context(RedisNode(*self._lines))
        self.replica = self.enter_context(replica_of(self.primary, *self._lines))
        lines = [
            f"sentinel monitor main 127.0.0.1 {self.primary.port} 2",
            f"sentinel down-after-milliseconds main {self._down_after_ms}",
            "sentinel failover-timeout main 5000",
        ]
        self.sentinels = [self.enter_context(RedisNode(*lines, sentinel=True)) for _ in range(3)]
        for sentinel in self.sentinels:
            wait_for(lambda sentinel=sentinel: self._knows_all(sentinel))
        self.url = f"redis+sentinel://{','.join(f'127.0.0.1:{each.port}' for each in self.sentinels)}/main"
        return self

    @staticmethod
    def _knows_all(sentinel):
        with suppress(RedisError):
            state = sentinel.client.sentinel_master("main")
            return (state["num-slaves"], state["num-other-sentinels"]) == (1, 2)
        return False


def postgres_program(name):
    places = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    return str(places[-1]) if places else shutil.which(name) or pytest.skip("PostgreSQL is not installed")


class Postgres:
    def __init__(self, *settings):
        self._settings, self._databases = settings, 0

    def __enter__(self):
        initdb = postgres_program("initdb")
        self._folder, self.port = TemporaryDirectory(dir="/tmp"), free_port()
        self.folder = self._folder.name
        if SERVER_USER:
            shutil.chown(self.folder, SERVER_USER)
        options = ["-D", self.folder, "-U", "tester", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run([initdb, *options], user=SERVER_USER, cwd="/", check=True, stdout=subprocess.DEVNULL)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()

    def start(self):
        options = ["-D", self.folder, "-p", str(self.port), "-h", "127.0.0.1", "-k", self.folder]
        self.process = subprocess.Popen(
            [postgres_program("postgres"), *options, *(f"--{each}" for each in self._settings)],
            user=SERVER_USER,
            cwd="/",
            stderr=subprocess.DEVNULL,
        )
        wait_for(self._answers)

    def stop(self):
        """As in a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    @contextmanager
    def frozen(self):
        # The parent goes first, so that it starts no other backend.
        with frozen([self.process.pid]), frozen(descendants(self.process.pid)):
            yield

    def url(self, database="postgres"):
        return f"postgres://tester@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        self._databases += 1
        self.execute(f"CREATE DATABASE test{self._databases} {options}")
        return self.url(f"test{self._databases}")

    @contextmanager
    def copy_of(self, template):
        """Gives the URL of a copy of a database, and drops the copy afterwards."""
        url = self.new_database(f"TEMPLATE {template}")
        name = url.rpartition("/")[2]
        yield url
        self.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def emptied(self):
        """Quicker than a new database."""
        self.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        return self.url()

    @staticmethod
    def run(program, *arguments):
        subprocess.run([postgres_program(program), *arguments], check=True)

    def execute(self, statement):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    def _answers(self):
        assert self.process.poll() is None, "PostgreSQL did not start"
        with suppress(psycopg.OperationalError):
            self.execute("SELECT 1")
            return True
        return False
