"""Real servers for tests. Each has a folder and a port of its own, so tests can run side by side."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import NamedTuple

import urllib3

from whicharm.runtime import folder, keyfile, private_redis, settings

WHICHARM = str(Path(sys.executable).with_name("whicharm"))
PATIENCE_SECONDS = 90
KEYS = {"WHICHARM_ADMIN_KEYS": "an-admin-key-for-tests"}


def wait_for(condition, seconds=PATIENCE_SECONDS):
    """Returns the condition's first true result. A long wait asks less often, as asking can be costly."""
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"Still false after {seconds} s"
        time.sleep(min(max(waited / 10, 0.02), 0.2))
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def environment(env=None):
    """Without the developer's own settings, which may name a real service."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("WHICHARM_")}
    return inherited | {"OPENBLAS_NUM_THREADS": "1"} | (env or {})


def run_whicharm(*arguments, env=None):
    command = [WHICHARM, *map(str, arguments)]
    return subprocess.run(
        command, env=environment(env), capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )


def processes():
    listing = subprocess.check_output(["ps", "-Aww", "-o", "pid=,ppid=,stat=,args="], text=True)
    rows = (line.split(None, 3) for line in listing.splitlines())
    return {int(pid): (int(parent), words) for pid, parent, state, words in rows if state[0] != "Z"}


def descendants(pid):
    alive, found = processes(), {}
    while new := {
        each: words
        for each, (parent, words) in alive.items()
        if (parent == pid or parent in found) and each not in found
    }:
        found |= new
    return found


def child(server, word):
    (pid,) = (
        pid for pid, (parent, words) in processes().items() if parent == server.process.pid and word in words
    )
    return pid


@contextmanager
def frozen(pids):
    """Their connections stay open, so no timeout of TCP's ever fires."""
    try:
        _signal(pids, signal.SIGSTOP)
        yield
    finally:
        _signal(pids, signal.SIGCONT)


def _signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def frozen_service(server):
    return frozen([server.process.pid, *descendants(server.process.pid)])


def refusal(data_dir, port=0, env=None):
    result = run_whicharm("serve", "--data-dir", data_dir, "--port", port, env=env)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.stderr
    return result.stderr


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE_SECONDS)
            finally:
                process.kill()


@contextmanager
def redis_server(*options):
    """Gives the URL of an empty Redis that keeps nothing on disk."""
    command = [private_redis.program(), "--port", "0", "--unixsocket", "redis.sock", "--save", "", *options]
    with (
        TemporaryDirectory() as directory,
        private_redis.address(Path(directory)) as url,
        running(command, cwd=directory, stdout=subprocess.DEVNULL) as process,
    ):
        wait_for(lambda: process.poll() is not None or private_redis.answers(url))
        assert process.poll() is None, "Redis did not start"
        yield url


class Reply(NamedTuple):
    status: int
    json: object
    text: str
    headers: object


class Server:
    def __init__(self, url, keys, data_dir, redis_url, process, log, env):
        self.url = url
        self.keys = keys
        self.data_dir = data_dir
        self.redis_url = redis_url
        self.process = process
        self.log = log
        self.env = env
        self.http = urllib3.PoolManager(maxsize=64, retries=False, timeout=PATIENCE_SECONDS)

    def request(self, method, path, body=None, key=None):
        """Safe from many threads. It sends the admin key unless given another."""
        response = self.http.request(
            method,
            self.url + path,
            body=None if body is None else json.dumps(body),
            headers={"Authorization": f"Bearer {self.keys.admin[0] if key is None else key}"},
        )
        is_json = response.headers.get("Content-Type", "").partition(";")[0].endswith(("/json", "+json"))
        parsed = response.json() if is_json and response.data else None
        return Reply(response.status, parsed, response.data.decode(), response.headers)

    def get(self, path):
        return self._succeed("GET", path)

    def post(self, path, body):
        return self._succeed("POST", path, body)

    def run(self, *words):
        """A command with this server's settings."""
        return run_whicharm(*words, "--data-dir", self.data_dir, env=self.env)

    def metrics(self):
        """By series, as in `name{label="value"}`."""
        lines = (line.rpartition(" ") for line in self.get("/metrics").splitlines() if line[0] != "#")
        return {series: float(value) for series, _, value in lines}

    def _succeed(self, method, path, body=None):
        reply = self.request(method, path, body)
        assert reply.status < 300, reply.text
        return reply.text if reply.json is None else reply.json


@contextmanager
def serve(tmp_path, workers=2, env=None, port=0, program=WHICHARM):
    """A real `whicharm serve`. Called again with the same path, it restarts on the same data."""
    data_dir, env = Path(tmp_path) / "data", environment(env)
    data_dir.parent.mkdir(parents=True, exist_ok=True)
    command = [program, "serve", "--port", str(port), "--workers", str(workers), "--data-dir", data_dir]
    with ExitStack() as stack:
        output = stack.enter_context(NamedTemporaryFile(dir=tmp_path, suffix=".log", delete=False))
        process = stack.enter_context(
            running(command, env=env, stdout=output, stderr=output, start_new_session=True)
        )
        log = Path(output.name)

        def announced_url():
            assert process.poll() is None, log.read_text()
            pid, url = folder.holder(data_dir)
            return pid == str(process.pid) and url

        url, given = wait_for(announced_url), settings.load(env, data_dir)
        redis_url = given.redis_url or stack.enter_context(
            private_redis.address(data_dir / private_redis.FOLDER_NAME)
        )
        server = Server(url, given.keys or keyfile.read(data_dir), data_dir, redis_url, process, log, env)
        stack.enter_context(server.http)
        yield server
