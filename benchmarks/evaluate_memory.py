"""Peak memory of `whicharm evaluate` on a long log. Exits 1 at 1 GiB or more.

Usage: python benchmarks/evaluate_memory.py [ROWS]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

BLOCK_ROWS = 50_000
RATES = np.linspace(0.03, 0.06, 10)


def write_log(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        file.write("variant,reward,probability\n")
        for done in range(0, rows, BLOCK_ROWS):
            allocation = rng.dirichlet(np.full(len(RATES), 5.0))
            variants = rng.choice(len(RATES), min(BLOCK_ROWS, rows - done), p=allocation)
            rewards = rng.random(len(variants)) < RATES[variants]
            lines = [f"v{at},{reward},{share}\n" for at, share in enumerate(allocation) for reward in (0, 1)]
            file.write("".join(map(lines.__getitem__, (2 * variants + rewards).tolist())))


def main(rows: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv")
        write_log(path, rows)
        command = [str(Path(sys.executable).with_name("whicharm")), "evaluate", str(path), "--json"]
        policies = [f"--policy={name}" for name in ("uniform", "always:v9", "tuned_thompson")]
        started = time.monotonic()
        result = json.loads(subprocess.check_output(command + policies))
        seconds = time.monotonic() - started
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )
    print(f"{result['rows']:,} rows in {seconds:.0f} s, at a peak of {peak_mib:.0f} MiB")
    for one in result["policies"]:
        print(one["policy"], one["estimate"], one["interval"])
    return int(peak_mib >= 1024 or result["rows"] != rows)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 10_000_000))
