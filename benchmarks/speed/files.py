"""The commands that read long files: `analyze` and `rewards`. ROWS sets the files' length."""

import json
import os
import re
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median

from benchmarks.speed.rig import KEYS, RELEASE_ENV, ROUNDS, Measured, ratio, released_program
from tests.support.servers import WHICHARM, serve, wait_for

ROWS, BATCH = int(os.environ.get("ROWS", 1_000_000)), 1000
PANDAS = "pandas==3.1.2"
READ_AND_GROUP = """
import sys
import pandas
print(pandas.read_csv(sys.argv[1]).groupby("variant")["value"].agg(["count", "mean", "std"]).to_json())
"""


def user(number):
    return f"{number * 2654435761 % 2**32:08x}-{number}"


@contextmanager
def enrolled(folder, rewarded=0, **fields):
    """Gives a service whose experiment `long0` has ROWS users. `rewarded` of each thousand have clicked."""

    def enrol(start):
        requests = [{"experiment": "long0", "user_id": user(n)} for n in range(start, start + BATCH)]
        server.post("/choose/batch", {"requests": requests})
        server.post("/reward/batch", {"requests": requests[:rewarded]})

    with serve(folder, env=KEYS) as server, ThreadPoolExecutor(3) as pool:
        ours = Measured(server)
        ours.create("long", policy="uniform", **fields)
        list(pool.map(enrol, range(0, ROWS, BATCH)))
        ours.settle()
        yield ours


def timed(command, env):
    """Returns a program's seconds on the clock and in the processor, and the JSON that it printed."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    output = subprocess.check_output(command, env=os.environ | env)
    seconds, after = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, sum(after[:2]) - sum(before[:2]), json.loads(output)


def analyze(folder):
    """Each is a whole program, from its start to its end."""
    path, site = folder / "export.csv", folder / "pandas"
    with enrolled(folder, rewarded=40, window_seconds=5) as ours:
        report = "/admin/experiments/long0/report"
        wait_for(lambda: ours.server.get(report)["verdict"]["matured_trials"] == ROWS, seconds=600)
        ours.server.run("export", "long0", "--output", path).check_returncode()
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", site, PANDAS]
    subprocess.run(install, check=True, capture_output=True)
    programs = {
        "pandas": ([sys.executable, "-c", READ_AND_GROUP, path], {"PYTHONPATH": str(site)}),
        "released": ([released_program(folder / "venv"), "analyze", path, "--json"], RELEASE_ENV),
        "now": ([WHICHARM, "analyze", path, "--json"], {}),
    }
    rounds = [{name: timed(*program) for name, program in programs.items()} for _ in range(ROUNDS)]
    means = rounds[0]["pandas"][2]["mean"]
    for name in ("released", "now"):
        variants = rounds[0][name][2]["variants"]
        assert sum(each["trials"] for each in variants) == ROWS
        assert all(abs(each["rate"] - means[each["name"]]) < 1e-9 for each in variants)
    clock, processor = (
        {name: median(each[name][at] for each in rounds) for name in programs} for at in (0, 1)
    )
    for name in programs:
        print(f"  {name}: {clock[name]:.2f} s, and {processor[name]:.2f} s of processor time")
    print(f"  released to pandas: {clock['released'] / clock['pandas']:.2f}")
    ratio("analyze to pandas", clock["now"] / clock["pandas"], at_most=1.5)
    ratio("the same in processor time", processor["now"] / processor["pandas"], at_most=1.5)


def rewards(folder):
    """Orders have no id in their file, so the command must make them. Each run has a service of its own."""
    for kind, fields in (("clicks", {}), ("orders", {"aggregate": "sum", "reward_range": [0, 1000]})):
        with enrolled(folder / f"{kind}-route", **fields) as ours:
            own = posted(ours, kind)
        with enrolled(folder / f"{kind}-file", **fields) as ours:
            rate, peak, statuses = loaded(ours, kind, ROWS)
            assert statuses["counted"] == ROWS, statuses
            _, early_peak, statuses = loaded(ours, kind, ROWS // 5)
            assert statuses["duplicate"] == ROWS // 5, statuses
        print(f"  {kind}: {rate:,.0f} a second from a file, and {own:,.0f} through /reward/batch")
        print(f"  a peak of {peak} MiB, and {early_peak} MiB for a fifth of the file")
        ratio(f"a file of {kind} to /reward/batch", rate / own, at_least=0.5)
        ratio("its memory to that for a fifth", peak / early_peak, at_most=1.1)


def rows_of(kind, numbers, start):
    for number in numbers:
        row = {"user_id": user(number), "occurred_at": (start + timedelta(milliseconds=number)).isoformat()}
        yield row | {"reward": number % 99_991 / 100} if kind == "orders" else row


def posted(ours, kind):
    """Returns /reward/batch's own rate: eight connections post bodies that are ready, and parse no answer."""
    server, bodies, now = ours.server, [], datetime.now(UTC)
    for start in range(0, ROWS, BATCH):
        requests = [
            row | {"experiment": "long0"} | ({"event_id": row["user_id"]} if kind == "orders" else {})
            for row in rows_of(kind, range(start, start + BATCH), now)
        ]
        bodies.append(json.dumps({"requests": requests}).encode())

    def post(body):
        headers = {"Authorization": f"Bearer {ours.key}"}
        reply = server.http.request("POST", f"{server.url}/reward/batch", body=body, headers=headers)
        return reply.data.count(b'"counted"')

    started = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(post, bodies)) == ROWS
    return ROWS / (time.monotonic() - started)


def loaded(ours, kind, count):
    """Runs the command on the first rows. Returns its rate from start to end, peak MiB and statuses."""
    path = ours.server.data_dir.parent / "rewards.csv"
    if path.exists():
        with path.open("r+b") as file:
            for _ in range(count + 1):
                file.readline()
            file.truncate(file.tell())
    else:
        with path.open("w") as file:
            file.write("user_id,occurred_at" + ",reward" * (kind == "orders") + "\n")
            rows = rows_of(kind, range(count), datetime.now(UTC))
            file.writelines(",".join(map(str, row.values())) + "\n" for row in rows)
    command = [WHICHARM, "rewards", path, "--experiment", "long0", "--url", ours.server.url, "--json"]
    started, peak = time.monotonic(), 0
    with subprocess.Popen(command, env=ours.server.env, stdout=subprocess.PIPE) as process:
        # `getrusage` would count the memory of this process, from which the command is forked.
        while process.poll() is None:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = int(found[1]) >> 10
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        return count / (time.monotonic() - started), peak, json.load(process.stdout)["statuses"]
