"""The three clients behind one interface. Each runs in a process of its own."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import node
from tests.support.servers import PATIENCE_SECONDS

KINDS = ("plain", "async", "node")
DRIVERS = Path(__file__).parents[1] / "client" / "drivers"


class Driven:
    """Its arguments and results have the API's names. A call that raised gives `{"error": code}`."""

    def __init__(self, process, log):
        self._process, self._log = process, log
        self.last_call_ms = None

    def choose(self, experiment, **fields):
        return self.choose_together([{"experiment": experiment, **fields}])[0]

    def choose_together(self, requests):
        return self._call("choose", requests)

    def reward(self, decision=None, **fields):
        """Goes through the queue."""
        self._call("reward", fields | ({"decision_id": decision["decision_id"]} if decision else {}))

    def expose(self, decision):
        self._call("expose", decision)

    def identify(self, user_id, anonymous_id):
        return self._call("identify", [user_id, anonymous_id])["status"]

    def flush(self):
        return self._call("flush")

    def close(self):
        self._call("close")

    def end(self):
        """Lets the program run to its end, without closing the client."""
        self._process.stdin.close()
        assert self._process.wait(PATIENCE_SECONDS) == 0, self._log.read_text()

    def logged(self, level):
        return [line for line in self._log.read_text().splitlines() if line.startswith(level)]

    def _call(self, name, argument=None):
        print(json.dumps([name, argument]), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, self._log.read_text()
        result, self.last_call_ms = json.loads(line)
        return result


@contextmanager
def driven(kind, url, key, **settings):
    """`settings` are arguments of the Python client."""
    with TemporaryDirectory() as name:
        folder, log = Path(name), Path(name, "log")
        command = [sys.executable, DRIVERS / "python.py", kind]
        if kind == "node":
            node.client_project(folder)
            command = ["node", shutil.copy(DRIVERS / "node.js", folder)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            log.open("w") as errors,
            subprocess.Popen([*command, url, key, json.dumps(settings)], stderr=errors, **pipes) as process,
        ):
            try:
                yield Driven(process, log)
            finally:
                process.kill()
