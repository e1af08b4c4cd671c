"""Servers to measure, and wrk to measure them with. Everything runs on loopback."""

import json
import os
import re
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from statistics import median
from typing import NamedTuple

import urllib3

from tests.support.engines import RedisNode, free_port
from tests.support.servers import descendants, running, wait_for

HERE = Path(__file__).parent
CONNECTIONS = 32
KEYS = {f"WHICHARM_{role}_KEYS": f"{role}-key-for-benchmarks" for role in ("ADMIN", "CLIENT", "PUBLIC")}
PUBLIC_KEY = KEYS["WHICHARM_PUBLIC_KEYS"]
RELEASE = "0573b01"
RELEASE_ENV = {"PYTHONPATH": ""}  # or the release could import the code that it is compared with
UVICORN = "uvicorn==0.58.0"
ROUNDS, SECONDS = int(os.environ.get("ROUNDS", 5)), int(os.environ.get("SECONDS_A_ROUND", 5))
_seeds = count(1)


class Round(NamedTuple):
    requests: int
    rate: float
    median_ms: float
    p99_ms: float

    def __str__(self):
        return f"{self.rate:,.0f} a second, median {self.median_ms:.2f} ms, p99 {self.p99_ms:.1f} ms"


def wrk(url, path, key, *words, connections=CONNECTIONS, seconds=SECONDS):
    options = f"-t1 -c{connections} -d{seconds}s --timeout 10s -s {HERE / 'requests.lua'}".split()
    output = subprocess.check_output(
        ["wrk", *options, url, "--", path, key, *map(str, (next(_seeds), *words))], text=True
    )
    result = json.loads(output.splitlines()[-1])
    assert not result["errors"], output
    return Round(
        result["requests"], result["requests"] / result["seconds"], result["median_ms"], result["p99_ms"]
    )


def alternate(cases, rounds=ROUNDS):
    """The medians of each case, over rounds taken in turn, so that a slow spell hits all alike."""
    taken = [[run() for run in cases.values()] for _ in range(rounds)]
    medians = {
        name: Round(*map(median, zip(*own, strict=True)))
        for name, own in zip(cases, zip(*taken, strict=True), strict=True)
    }
    for name, result in medians.items():
        print(f"  {name}: {result}", flush=True)
    return medians


def ratio(label, value, at_least=None, at_most=None):
    met = value >= at_least if at_most is None else value <= at_most
    target = f"at least {at_least:.3g}" if at_most is None else f"at most {at_most:.3g}"
    print(f"{label}: {value:.2f} ({target}: {'met' if met else 'MISSED'})", flush=True)


@contextmanager
def baseline(name, folder):
    """Gives a function that runs one round. Its stores are as durable as the service's."""
    port, database = free_port(), folder / f"{name}.db"
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript(
            "PRAGMA journal_mode=WAL; CREATE TABLE IF NOT EXISTS trials (id, user_id, variant, at)"
        )
    options = f"-b 127.0.0.1:{port} -w 2 -k gthread --threads 4 --log-level error --no-control-socket".split()
    with RedisNode("appendonly yes", "appendfsync always") as redis:
        env = os.environ | {"BASELINE_REDIS": redis.url, "BASELINE_SQLITE": str(database)}
        command, url = (
            [sys.executable, "-m", "gunicorn", *options, f"baselines:{name}()"],
            f"http://127.0.0.1:{port}",
        )
        with subprocess.Popen(command, cwd=HERE, env=env) as process:
            try:
                wait_for(lambda: _answers(url))
                yield lambda **options: wrk(url, "/choose", "none", "choose", "x", 1, 0, **options)
            finally:
                process.terminate()


def _answers(url):
    with suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", url, retries=False)
    return None


def released_program(folder):
    """Installs the last release from this repository's history, and returns its command."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    source = f"git+{HERE.parents[1].as_uri()}@{RELEASE}"
    subprocess.run([folder / "bin" / "pip", "install", "--quiet", source], check=True, capture_output=True)
    return folder / "bin" / "whicharm"


@contextmanager
def on_uvicorn(server, folder):
    """Installs uvicorn in the folder and runs it on the server's stores. Gives its URL and workers' pids."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, UVICORN]
    subprocess.run(install, check=True, capture_output=True)
    port, log = free_port(), folder / "uvicorn.log"
    options = f"--port {port} --workers 2 --http httptools --loop uvloop --ws none --lifespan off".split()
    savings = ["--no-access-log", "--no-proxy-headers", "--no-server-header"]
    application = ["--factory", "--app-dir", HERE, "asgi:create"]
    command = [sys.executable, "-m", "uvicorn", *options, *savings, *application]
    env = server.env | {"WHICHARM_DATA_DIR": str(server.data_dir), "WHICHARM_REDIS_URL": server.redis_url}
    with log.open("w") as output, running(command, cwd=folder, env=env, stderr=output) as process:
        wait_for(lambda: log.read_text().count("Started server process") == 2)
        yield f"http://127.0.0.1:{port}", list(descendants(process.pid))


def processes(server, name):
    return sorted(pid for pid, words in descendants(server.process.pid).items() if name in words)


def processor_seconds(pids):
    """Returns the user and system time that these processes have taken so far."""
    after_names = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(fields[11]) + int(fields[12]) for fields in after_names) / os.sysconf("SC_CLK_TCK")


class Measured:
    """A real `whicharm serve`, whose every round is checked against what reached the history."""

    def __init__(self, server):
        self.server, self.key, self.catch_up_seconds = server, server.keys.client[0], 0.0

    def create(self, name, variants=4, experiments=1, trials=0, **fields):
        def fill(experiment):
            names = [f"v{n}" for n in range(variants)]
            self.server.post("/admin/experiments", {"name": experiment, "variants": names} | fields)
            for _ in range(trials // 1000):
                self.enrol(experiment, rewarded=40)

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(fill, (f"{name}{number}" for number in range(experiments))))
        self.settle()

    def enrol(self, experiment, rewarded=0):
        decisions = self.server.post("/choose/batch", {"requests": [{"experiment": experiment}] * 1000})[
            "results"
        ]
        if rewarded:
            self.server.post(
                "/reward/batch",
                {"requests": [{"decision_id": each["decision_id"]} for each in decisions[:rewarded]]},
            )
        return [each["decision_id"] for each in decisions]

    def choose(self, name, experiments=1, batch=0, form="choose", key=None, **options):
        """`form` is one of those in requests.lua."""
        path = (
            f"/ofrep/v1/evaluate/flags/{name}0" if form == "flag" else "/choose/batch" if batch else "/choose"
        )
        key = PUBLIC_KEY if form == "browser" else key or self.key
        each = 199 / 200 if form == "mixed" else batch or 1
        stored = self._draws if form == "deferred" else self._trials
        return self._checked(stored, each, path, key, form, name, experiments, batch, **options)

    def reward(self, name, most, metric=None):
        ids = self.server.data_dir.parent / "ids.txt"
        ids.write_text(
            "\n".join(each for _ in range(int(most) // 1000 + 1) for each in self.enrol(f"{name}0"))
        )
        self.settle()

        def counted():
            return self.server.get(f"/admin/experiments/{name}0/report")["reward_statuses"]["counted"]

        fields = f',"metric":"{metric}"' if metric else " "
        return self._checked(counted, 1, "/reward", self.key, "reward", ids, fields)

    def metric(self, name):
        return float(re.search(rf"^{name} (\S+)$", self.server.get("/metrics"), re.MULTILINE)[1])

    def settle(self):
        """Several looks, since batches that were held back go in once the backlog has shrunk."""
        empty_looks = 0
        while empty_looks < 3:
            time.sleep(0.1)
            empty_looks = 0 if self.metric("whicharm_writer_backlog") else empty_looks + 1

    def await_weighing(self):
        """Returns once the job `weigh` has caught up with every experiment."""
        wait_for(lambda: not self._count("progress WHERE weigh_at_ms IS NOT NULL"), seconds=300)

    def await_requests(self):
        """Returns once no job has been requested."""
        wait_for(lambda: not self._count("job_requests"), seconds=300)

    def await_recaps(self):
        """Returns once the job `recap` has caught up with every experiment."""
        wait_for(lambda: not self._count("recaps WHERE is_outdated"), seconds=300)

    def _trials(self):
        return self.server.get("/admin/summary")["trials"]

    def _draws(self):
        return self._count("draws")

    def _count(self, rows):
        with closing(sqlite3.connect(self.server.data_dir / "history.db")) as connection:
            return connection.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]

    def _checked(self, count_stored, each, path, *words, url=None, **options):
        before, fallbacks = count_stored(), self.metric("whicharm_fallbacks_total")
        result, ended = wrk(url or self.server.url, path, *words, **options), time.monotonic()
        self.settle()
        self.catch_up_seconds = time.monotonic() - ended
        stored = count_stored() - before
        # wrk does not count the requests in flight as it stops.
        assert (
            int(result.requests * each) - (each < 1) <= stored <= (result.requests + 2 * CONNECTIONS) * each
        ), (
            result,
            stored,
        )
        assert self.metric("whicharm_fallbacks_total") == fallbacks
        return result._replace(rate=result.rate * each)
