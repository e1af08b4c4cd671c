"""Exporting a million trials as CSV, against the last release, from copies of one history."""

import os
import shutil
import time
from statistics import median

import urllib3

from benchmarks.speed.rig import KEYS, RELEASE_ENV, ROUNDS, Measured, ratio, released_program
from tests.support.servers import serve

TRIALS = int(os.environ.get("EXPORT_TRIALS", 1_000_000))


def exporting(folder):
    release = {"env": KEYS | RELEASE_ENV, "program": released_program(folder / "venv")}
    with serve(folder / "theirs", **release) as theirs:
        _fill(Measured(theirs))
    shutil.copytree(folder / "theirs", folder / "ours")
    with serve(folder / "ours", env=KEYS) as ours, serve(folder / "theirs", **release) as theirs:
        # The release has every column but the last, `occurred_at`.
        lines = zip(_export(ours).splitlines(), _export(theirs).splitlines(), strict=True)
        assert all(own.rpartition(b",")[0] == other for own, other in lines)
        Measured(ours).await_requests()  # an upgrade leaves jobs to do
        taken = [[_seconds_to_export(each) for each in (ours, theirs)] for _ in range(ROUNDS)]
    now, released = map(median, zip(*taken, strict=True))
    print(f"  {TRIALS:,} trials: {now:.2f} s now, {released:.2f} s released")
    ratio("the export to the release's", now / released, at_most=1 / 3)


def _fill(service):
    """Each trial has a user, and one in 25 a reward."""
    service.create("long")
    for start in range(0, TRIALS, 1000):
        visits = [{"experiment": "long0", "user_id": f"user-{each}"} for each in range(start, start + 1000)]
        decisions = service.server.post("/choose/batch", {"requests": visits})["results"]
        rewards = [{"decision_id": each["decision_id"]} for each in decisions[::25]]
        service.server.post("/reward/batch", {"requests": rewards})
    service.settle()


def _export(server):
    url = f"{server.url}/admin/experiments/long0/history?format=csv"
    reply = urllib3.request(
        "GET", url, headers={"Authorization": f"Bearer {server.keys.admin[0]}"}, timeout=600
    )
    assert reply.status == 200
    return reply.data


def _seconds_to_export(server):
    started = time.perf_counter()
    exported = _export(server)
    seconds = time.perf_counter() - started
    assert exported.count(b"\n") == 1 + TRIALS
    return seconds
