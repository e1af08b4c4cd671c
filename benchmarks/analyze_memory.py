"""Peak memory of `whicharm analyze` on a row per user, with ids and revenue. Exits 1 at 500 MB or more.

Usage: python benchmarks/analyze_memory.py [ROWS]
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


def write_results(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        file.write("user_id,group,revenue\n")
        for done in range(0, rows, BLOCK_ROWS):
            is_new = rng.random(size := min(BLOCK_ROWS, rows - done)) < 0.5
            revenue = rng.lognormal(4, 1, size) * (rng.random(size) < 0.05 + 0.001 * is_new)
            block = zip(
                range(done, rows), np.where(is_new, "new", "old").tolist(), revenue.tolist(), strict=False
            )
            file.writelines(f"user-{user:012x},{group},{spent:.2f}\n" for user, group, spent in block)


def main(rows: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        write_results(path := Path(folder, "results.csv"), rows)
        command = [str(Path(sys.executable).with_name("whicharm")), "analyze", str(path), "--json"]
        started = time.monotonic()
        result = json.loads(subprocess.check_output(command))
        seconds = time.monotonic() - started
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit_bytes / 1e6
    trials = sum(variant["trials"] for variant in result["variants"])
    print(f"{trials:,} users in {seconds:.0f} s, at a peak of {peak_mb:.0f} MB")
    return int(peak_mb >= 500 or trials != rows)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 10_000_000))
