"""Does seeded faults to a service under load, and compares its history with what its callers were told.

    python -m benchmarks.faults --faults 1000 --engine postgres --seed 1

The seed fixes the faults and their order, though not their timing. It exits with 1 on any difference, or if
the service does not count again within 15 seconds of a fault. The first 19 faults are one of each kind; on
SQLite, which has no switchover, the first 18.
"""

import argparse
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from random import Random
from statistics import mean
from tempfile import TemporaryDirectory

from benchmarks.faults import comparison, kinds
from benchmarks.faults.callers import Callers
from benchmarks.faults.comparison import Comparison
from benchmarks.faults.databases import PostgresPair, Sqlite
from benchmarks.faults.redis_set_ups import Managed, UnderSentinel
from benchmarks.faults.rig import RECOVERY_SECONDS, Rig
from tests.support.load import settle
from tests.support.servers import wait_for

FAULTS_A_COMPARISON = 25
DATABASES = {"sqlite": Sqlite, "postgres": PostgresPair}
WRONG = (*comparison.WRONG, "unequal stores", "no recovery")
# A run that acknowledged none of one of these has shown nothing about it.
NEEDED = ("trials", "exposures", "rewards", "erasures", "linked in a layer")
NEEDED += ("links before", "links during", "links after")


def plan(faults, count, random):
    """Returns the faults for each set-up of Redis. Every kind comes once before any is repeated."""
    first = random.sample(list(faults), len(faults))
    drawn = [*first, *random.choices(*zip(*faults.items(), strict=True), k=count)][:count]
    by_set_up = defaultdict(list)
    for place, fault in enumerate(drawn):
        is_managed = fault is kinds.move_address or (place >= len(first) and random.random() < 0.4)
        by_set_up[Managed if is_managed else UnderSentinel].append(fault)
    return by_set_up


class Loop:
    def __init__(self, seed):
        self._seed, self._done = seed, 0
        self.found, self._words = Counter(), Counter()
        self._recoveries, self._costs = defaultdict(list), defaultdict(list)

    def run(self, folder, engine, faults, count):
        random = Random(self._seed)
        for set_up, own in plan(faults, count, random).items():
            (place := folder / set_up.__name__).mkdir()
            with Rig(place, set_up(), DATABASES[engine](place), random) as rig:
                for start in range(0, len(own), FAULTS_A_COMPARISON):
                    self._run_generation(rig, own[start : start + FAULTS_A_COMPARISON])

    def print_summary(self):
        print(f"Answers: {_listed(self._words)}")
        print(f"{'fault':<32}{'times':>6}{'worst recovery':>16}{'mean, with the fault':>22}")
        for name, costs in sorted(self._costs.items()):
            worst = (
                "none in time" if None in self._recoveries[name] else f"{max(self._recoveries[name]):.1f} s"
            )
            print(f"{name:<32}{len(costs):>6}{worst:>16}{mean(costs):>20.1f} s")

    def _run_generation(self, rig, faults):
        callers = rig.callers = Callers(rig, self._done, f"{self._seed} {self._done}")
        with callers.calling():
            assert rig.recover(), "The service does not count, before any fault"
            for fault in faults:
                self._do(rig, fault)
        callers.come_back()
        callers.sign_in_after_the_end()
        settle(rig.server)
        wait_for(lambda: len(rig.database.query("SELECT DISTINCT linked_through FROM shards")) == 1)
        compared, checked = Comparison(rig, callers.record), rig.server.run("check")
        compared.counts["unequal stores"] = checked.returncode
        if any(compared.counts[kind] for kind in WRONG):
            print(*compared.examples, checked.stdout, checked.stderr, sep="\n")
            print("The faults were:", *(fault.__name__ for fault in faults))
        self.found.update(compared.counts)
        self._words.update(callers.words)
        self._done += len(faults)
        print(f"{self._done:,} faults: {_listed(self.found)}", flush=True)
        for name in callers.record.kinds:
            rig.insist("PATCH", f"/admin/experiments/{name}", {"state": "archived"})
            rig.insist("DELETE", f"/admin/experiments/{name}")

    def _do(self, rig, fault):
        started = time.monotonic()
        fault(rig)
        seconds = rig.recover()
        self._recoveries[fault.__name__].append(seconds)
        self._costs[fault.__name__].append(time.monotonic() - started)
        self.found["no recovery"] += seconds is None
        if seconds is None:
            print(f"It did not count within {RECOVERY_SECONDS} s of {fault.__name__}, and is restarted.")
            rig.stop_node()
            rig.start_node()
            assert rig.recover(), "The service does not count, even after a restart"


def _listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items()))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    by_name = {fault.__name__: fault for fault in kinds.FAULTS}
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--engine", choices=DATABASES, default="postgres")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name), metavar="KIND")
    options = parser.parse_args()
    faults = {by_name[name]: kinds.FAULTS[by_name[name]] for name in options.only}
    if options.engine == "sqlite":
        faults.pop(kinds.switch_database_over, None)
    if not faults:
        parser.error("SQLite has no switchover")
    loop, is_right = Loop(options.seed), False
    with TemporaryDirectory() as scratch:
        try:
            loop.run(Path(scratch), options.engine, faults, options.faults)
            is_right = all(loop.found[each] for each in NEEDED) and not any(map(loop.found.get, WRONG))
        finally:
            if not is_right:
                logs = sorted(Path(scratch).glob("*/*.log"), key=lambda log: log.stat().st_mtime)
                print(*(log.read_text() for log in logs), sep="", file=sys.stderr)
            loop.print_summary()
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
