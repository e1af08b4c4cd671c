"""Does seeded faults to a service under load, and compares its history with what its callers were told.

    python -m benchmarks.faults --faults 1000 --engine postgres --seed 1

The seed fixes the faults and their order, though not their timing. It exits with 1 on any difference.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from benchmarks.faults.callers import Callers
from benchmarks.faults.rig import FAULTS, Rig
from tests.support.load import settle

FAULTS_A_COMPARISON = 25
WRONG = ("lost", "doubled", "invented", "failed", "unequal stores")


def run(folder, engine, count, seed):
    random, found, words = Random(seed), Counter(), Counter()
    # Every kind comes once before any is repeated, so that a short run has them all.
    faults = [
        *random.sample(list(FAULTS), len(FAULTS)),
        *random.choices(*zip(*FAULTS.items(), strict=True), k=count),
    ]
    faults = faults[:count]
    with Rig(folder, engine, random) as rig:
        for start in range(0, count, FAULTS_A_COMPARISON):
            own = faults[start : start + FAULTS_A_COMPARISON]
            callers = rig.callers = Callers(rig, start, f"{seed} {start}")
            with callers.calling():
                for fault in own:
                    rig.recover()
                    fault(rig)
                rig.recover()
            settle(rig.server)
            counts, checked = callers.compare(), rig.server.run("check")
            counts["unequal stores"] = checked.returncode
            if any(counts[kind] for kind in WRONG):
                print(checked.stdout, checked.stderr, *(fault.__name__ for fault in own))
            found.update(counts)
            words.update(callers.words)
            print(f"{start + len(own):,} faults: {_listed(found)}", flush=True)
            for name in callers.names:
                rig.insist("PATCH", f"/admin/experiments/{name}", {"state": "archived"})
                rig.insist("DELETE", f"/admin/experiments/{name}")
    print(f"Faults: {_listed(Counter(fault.__name__ for fault in faults))}\nAnswers: {_listed(words)}")
    return found


def _listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--engine", choices=("sqlite", "postgres"), default="postgres")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        found = run(Path(scratch), options.engine, options.faults, options.seed)
        if is_wrong := any(found[kind] for kind in WRONG):
            print(*(log.read_text() for log in sorted(Path(scratch).glob("*.log"))), sep="")
    sys.exit(is_wrong or not found["rewards"])
