"""Calls a real service as its users do: over HTTP, many at once, and from the command line."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import urllib3

from tests.support.servers import run_whicharm, serve


def at_once(call, arguments):
    arguments = list(arguments)
    start = threading.Barrier(len(arguments))

    def run(argument):
        start.wait()
        return call(argument)

    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(run, arguments))


@contextmanager
def calling(tmp_path, workers):
    with serve(tmp_path, workers) as server:
        yield Caller(server)


class Caller:
    def __init__(self, server):
        self.server, self.url = server, server.url

    def send(self, method, path, json=None, **options):
        """Each call has its own connection, so that any worker may take it."""
        with urllib3.PoolManager(retries=False, timeout=30) as pool:
            headers = {"Authorization": f"Bearer {self.server.keys.admin[0]}"}
            return pool.request(method, self.url + path, json=json, headers=headers, **options)

    def ok(self, method, path, body=None):
        reply = self.send(method, path, body)
        assert reply.status in (200, 201), reply.data
        return reply.json()

    def create(self, name, variants=("a", "b"), **fields):
        return self.ok("POST", "/admin/experiments", {"name": name, "variants": variants, **fields})

    def choose(self, experiment, **fields):
        return self.ok("POST", "/choose", {"experiment": experiment, **fields})

    def choose_many(self, experiment, count):
        return self.ok("POST", "/choose/batch", {"requests": [{"experiment": experiment}] * count})["results"]

    def settled_report(self, name):
        """A report promises all that was acknowledged over 2 s ago."""
        time.sleep(2)
        return self.ok("GET", f"/admin/experiments/{name}/report")

    def history(self, name):
        reply = self.send("GET", f"/admin/experiments/{name}/history?format=jsonl")
        return [json.loads(line) for line in reply.data.splitlines()]

    def run(self, *words, **variables):
        return run_whicharm(*words, env={"WHICHARM_DATA_DIR": str(self.server.data_dir)} | variables)

    def output(self, *words):
        done = self.run(*words)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout
