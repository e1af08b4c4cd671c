"""Listing 300 running experiments, against the last release."""

import os
import time
from statistics import median

from benchmarks.speed.rig import KEYS, RELEASE_ENV, ROUNDS, Measured, ratio, released_program
from tests.support.servers import serve

EXPERIMENTS = int(os.environ.get("EXPERIMENTS", 300))
# A list works out the results of up to five experiments that have new ones, so that is its slowest case.
WITH_NEW_RESULTS = {"none": 0, "five": 5, "all": EXPERIMENTS}


def listing(folder):
    program = released_program(folder / "venv")
    with (
        serve(folder / "ours", env=KEYS) as ours,
        serve(folder / "theirs", env=KEYS | RELEASE_ENV, program=program) as theirs,
    ):
        services = Measured(ours), Measured(theirs)
        for service in services:
            service.create("test", experiments=EXPERIMENTS, trials=1000)
        for label, count in WITH_NEW_RESULTS.items():
            services[0].await_recaps()
            for service in services:
                _add_results(service, count)
            taken = [list(map(_seconds_to_list, services)) for _ in range(2 * ROUNDS)]
            now, released = map(median, zip(*taken, strict=True))
            print(f"  {label} with new results: {now * 1000:.0f} ms now, {released * 1000:.0f} ms released")
            ratio(f"listing {EXPERIMENTS} to the release's", now / released, at_most=0.2)


def _add_results(service, experiments):
    for number in range(experiments):
        decision = service.server.post("/choose", {"experiment": f"test{number}"})
        service.server.post("/reward", {"decision_id": decision["decision_id"]})
    service.settle()


def _seconds_to_list(service):
    started = time.perf_counter()
    listed = service.server.get("/admin/experiments?limit=1000")["experiments"]
    seconds = time.perf_counter() - started
    assert len(listed) == EXPERIMENTS and all(each["recommendation"]["message"] for each in listed)
    return seconds
