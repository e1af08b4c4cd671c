"""`make bench`, or `make bench ARGS="decisions wide"` for some of the cases."""

import os
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.speed import rig
from benchmarks.speed.clients import clients
from benchmarks.speed.exporting import exporting
from benchmarks.speed.files import analyze, rewards
from benchmarks.speed.isolation import bounds, long_work
from benchmarks.speed.links import links
from benchmarks.speed.listing import listing
from benchmarks.speed.long_history import long_history
from benchmarks.speed.overview import overview
from benchmarks.speed.refits import refits
from benchmarks.speed.rig import (
    KEYS,
    Measured,
    alternate,
    baseline,
    on_uvicorn,
    processes,
    processor_seconds,
    ratio,
    released_program,
)
from benchmarks.speed.slot import slot
from benchmarks.speed.stalls import stalls
from benchmarks.speed.step import step, upworthy
from tests.support.engines import Postgres, RedisNode, Sentinels
from tests.support.servers import WHICHARM, serve
from tests.support.shoppers import shop_at
from whicharm.history.recaps import PAUSE_MS
from whicharm.offline.simulation import audiences

DURABLE = ("appendonly yes", "appendfsync always")


@contextmanager
def service(folder, program=WHICHARM, **env):
    with serve(folder, env=KEYS | env, program=program) as server:
        measured = Measured(server)
        measured.create("four", trials=10_000)
        yield measured


def released(folder):
    with (
        service(folder / "ours") as ours,
        service(folder / "theirs", released_program(folder / "venv"), **rig.RELEASE_ENV) as theirs,
        baseline("empty", folder) as empty,
    ):
        found = alternate(
            {
                "empty view": empty,
                "released": partial(theirs.choose, "four"),
                "now": partial(ours.choose, "four"),
            }
        )
    print(f"  to the empty view: {found['now'].rate / found['empty view'].rate:.2f} now,", end=" ")
    print(f"{found['released'].rate / found['empty view'].rate:.2f} released")
    ratio("/choose to the release's", found["now"].rate / found["released"].rate, at_least=0.9)


def uvicorn(folder):
    """Our own HTTP server is worth keeping only while uvicorn is over 15% slower."""
    costs = {"ours": [], "uvicorn": []}
    with service(folder) as ours, on_uvicorn(ours.server, folder / "uvicorn") as (url, workers):

        def choose(name, url, workers):
            before = processor_seconds(workers)
            result = ours.choose("four", url=url)
            costs[name].append((processor_seconds(workers) - before) / result.requests)
            return result

        found = alternate(
            {
                "ours": partial(choose, "ours", ours.server.url, processes(ours.server, "web server")),
                "uvicorn": partial(choose, "uvicorn", url, workers),
            }
        )
    for name, seconds in costs.items():
        print(f"  {name}: {np.median(seconds) * 1e6:.0f} µs of the workers' processor time a request")
    ratio("uvicorn to our server", found["uvicorn"].rate / found["ours"].rate, at_most=0.85)


def callers(folder):
    with service(folder, WHICHARM_CORS_ORIGINS="https://shop.example") as ours:
        ours.server.request("PATCH", "/admin/experiments/four0", {"public": True})
        forms = ("choose", "mixed", "browser", "flag")
        found = alternate({form: partial(ours.choose, "four", form=form) for form in forms})
    for form, label, target in (
        ("mixed", "with one other request in 200", 0.8),
        ("browser", "from browsers at many addresses", 0.6),
        ("flag", "through OFREP", 0.6),
    ):
        ratio(f"{label}, to plain", found[form].rate / found["choose"].rate, at_least=target)


def keys(folder):
    """Among 200 other keys, so that looking one up has a realistic cost."""
    with service(folder) as ours:

        def make(name, **fields):
            return ours.server.post("/admin/keys", {"name": name, "role": "client"} | fields)["key"]

        for number in range(200):
            make(f"team{number}", experiments=[f"team{number}-*"])
        named = {
            "a named key": make("plain"),
            "with a scope and an expiry": make(
                "scoped", experiments=["growth-*", "checkout", "f*r*"], expires_at="2999-01-01T00:00:00Z"
            ),
        }
        every_key = {"from the environment": ours.key} | named
        found = alternate({label: partial(ours.choose, "four", key=key) for label, key in every_key.items()})
    for label in named:
        ratio(
            f"{label}, to one from the environment",
            found[label].rate / found["from the environment"].rate,
            at_least=0.95,
        )


def sentinel(folder):
    with (
        RedisNode(*DURABLE) as single,
        Sentinels(*DURABLE) as sentinels,
        service(folder / "single", WHICHARM_REDIS_URL=single.url) as alone,
        service(folder / "sentinel", WHICHARM_REDIS_URL=sentinels.url) as replicated,
    ):
        found = alternate(
            {
                "no replica": partial(alone.choose, "four"),
                "under Sentinel": partial(replicated.choose, "four"),
            }
        )
        sentinels.replica.kill()
        found |= alternate({"with the replica away": partial(replicated.choose, "four")})
    ratio(
        "under Sentinel to no replica", found["under Sentinel"].rate / found["no replica"].rate, at_least=0.6
    )


def decisions(folder):
    with service(folder) as ours, baseline("empty", folder) as empty, baseline("obvious", folder) as obvious:
        choose = partial(ours.choose, "four")
        most = 2.5 * choose().requests
        busy = alternate(
            {
                "empty view": empty,
                "obvious": obvious,
                "/choose": choose,
                "/reward": partial(ours.reward, "four", most),
            }
        )
        alone = alternate(
            {
                "obvious, alone": partial(obvious, connections=1),
                "/choose, alone": partial(choose, connections=1),
            }
        )
    ratio("/choose to the empty view", busy["/choose"].rate / busy["empty view"].rate, at_least=1.5)
    ratio("/choose to the obvious service", busy["/choose"].rate / busy["obvious"].rate, at_least=8)
    ratio("p99 to the empty view's", busy["/choose"].p99_ms / busy["empty view"].p99_ms, at_most=1)
    ratio("/reward to /choose", busy["/reward"].rate / busy["/choose"].rate, at_least=0.8)
    ratio(
        "one connection's median to the obvious",
        alone["/choose, alone"].median_ms / alone["obvious, alone"].median_ms,
        at_most=1,
    )


def metrics(folder):
    with service(folder) as ours:
        ours.create("twenty", trials=10_000, metrics=[f"m{number}" for number in range(20)])
        most = 2.5 * ours.choose("four").requests
        found = alternate(
            {
                "/choose": partial(ours.choose, "four"),
                "with 20 metrics": partial(ours.choose, "twenty"),
                "/reward": partial(ours.reward, "four", most),
                "to a metric": partial(ours.reward, "twenty", most, "m7"),
            }
        )
    for case, plain in (("with 20 metrics", "/choose"), ("to a metric", "/reward")):
        ratio(f"{plain} {case}, to plain", found[case].rate / found[plain].rate, at_least=0.8)


def visitors(folder):
    """Each form has a service of its own, so that none meets the others' rows."""
    forms = {
        "choose": "plain",
        "device": "an anonymous_id alone",
        "linked": "both ids",
        "deferred": "deferred",
    }
    with ExitStack() as stack:
        services = {form: stack.enter_context(service(folder / form)) for form in forms}
        found = alternate(
            {forms[form]: partial(ours.choose, "four", form=form) for form, ours in services.items()}
        )
    for label in list(found)[1:]:
        ratio(f"{label}, to plain", found[label].rate / found["plain"].rate, at_least=0.8)


def features(folder):
    audience = audiences.shop("category")
    with service(folder / "plain") as plain, service(folder / "features") as ours:
        ours.server.post(
            "/admin/experiments",
            {"name": "shop0", "variants": audience.variants, "features": audience.features},
        )
        shop_at(ours.server.post, audience, 50_000, np.random.default_rng(0), "shop0")
        ours.settle()
        found = alternate(
            {
                "plain": partial(plain.choose, "four"),
                "eight features": partial(ours.choose, "shop", form="context"),
            }
        )
    ratio("eight features to plain", found["eight features"].rate / found["plain"].rate, at_least=0.5)
    ratio("seconds until the history was complete", ours.catch_up_seconds, at_most=5)


def audience(folder):
    """Every visitor meets the five conditions, so each is tried on all of them and makes a trial."""
    conditions = [
        {"attribute": "device", "op": "in", "value": ["phone", "desktop", "tablet"]},
        {"attribute": "browser", "op": "not_in", "value": ["lynx"]},
        {"attribute": "country", "op": "starts_with", "value": "country-"},
        {"attribute": "basket", "op": "<=", "value": 100},
        {"attribute": "visits", "op": "version_at_least", "value": "1.0"},
    ]
    with_context(folder, "five conditions", 0.85, audience=conditions)


def attributes(folder):
    with_context(folder, "eight attributes", 0.7, attributes=audiences.shop("category").features)


def with_context(folder, label, target, **fields):
    """Sets an experiment with these fields, sent eight values of context, against a plain one sent none."""
    with service(folder / "plain") as plain, service(folder / "context") as ours:
        ours.create("shop", **fields)
        found = alternate(
            {"plain": partial(plain.choose, "four"), label: partial(ours.choose, "shop", form="context")}
        )
    ratio(f"{label} to plain", found[label].rate / found["plain"].rate, at_least=target)
    ratio("seconds until the history was complete", ours.catch_up_seconds, at_most=5)


def learning(folder):
    """The case `category` over HTTP. The runs take turns, so each has under 1,000 decisions a second."""
    audience, rng, regrets = audiences.shop("category"), np.random.default_rng(0), np.zeros(8)
    with service(folder) as ours:
        for run in range(len(regrets)):
            fields = {"variants": audience.variants, "features": audience.features}
            ours.server.post("/admin/experiments", {"name": f"shop{run}"} | fields)
        for _ in range(50_000 // 100):
            regrets += [
                shop_at(ours.server.post, audience, 100, rng, f"shop{run}", 100)
                for run in range(len(regrets))
            ]
    print(
        f"  regret {regrets.mean():.0f} ± {regrets.std(ddof=1) / len(regrets) ** 0.5:.0f}: {regrets.round()}"
    )


def batches(folder):
    with Postgres() as postgres, baseline("obvious", folder) as obvious:
        for name, env in (("SQLite", {}), ("PostgreSQL", {"WHICHARM_DATABASE_URL": postgres.url()})):
            with service(folder / name, **env) as ours:
                before, held, after = obvious(), ours.choose("four", batch=500, seconds=30), obvious()
            print(f"  obvious: {before}; {after}\n  batches of 500 on {name}: {held}")
            ratio(
                f"batches on {name} to the obvious service",
                2 * held.rate / (before.rate + after.rate),
                at_least=25,
            )
            ratio("seconds until the history was complete", ours.catch_up_seconds, at_most=5)


def many(folder):
    with service(folder) as ours:
        idle_alone = writer_load(ours.server)
        ours.create("many", experiments=1000, trials=int(os.environ.get("MANY_TRIALS", 10_000)))
        ours.await_weighing()
        ours.await_recaps()
        idle = writer_load(ours.server, seconds=PAUSE_MS / 1000)  # one renewal of every recap
        print(f"  idle writer: {idle_alone:.1%} of a core with one experiment, {idle:.1%} with 1,001")
        found = alternate(
            {
                "one": partial(ours.choose, "four"),
                "1,000 in turn": partial(ours.choose, "many", 1000, seconds=12),
            }
        )
    ratio("1,000 experiments to one", found["1,000 in turn"].rate / found["one"].rate, at_least=0.6)


def wide(folder):
    with service(folder) as ours:
        ours.create("wide", variants=1000, trials=10_000)
        found = alternate(
            {"4 variants": partial(ours.choose, "four"), "1,000 variants": partial(ours.choose, "wide")}
        )
    ratio("1,000 variants to four", found["1,000 variants"].rate / found["4 variants"].rate, at_least=1 / 3)


def readers(folder):
    with service(folder) as ours:
        ours.create("long", trials=1_000_000)

        def read(part, stop):
            server = ours.server
            headers = {"Authorization": f"Bearer {server.keys.admin[0]}"}
            while not stop.is_set():
                reply = server.http.request(
                    "GET",
                    f"{server.url}/admin/experiments/long0/{part}",
                    headers=headers,
                    preload_content=False,
                )
                assert reply.status == 200
                while reply.read(1 << 16) and not stop.is_set():
                    pass
                reply.close()

        def while_reading():
            stop = threading.Event()
            threads = [
                threading.Thread(target=read, args=(part, stop)) for part in ("report", "regret", "history")
            ]
            for thread in threads:
                thread.start()
            result = ours.choose("four")
            assert all(thread.is_alive() for thread in threads)
            stop.set()
            for thread in threads:
                thread.join()
            return result

        found = alternate({"undisturbed": partial(ours.choose, "four"), "with readers": while_reading})
    ratio("with readers to undisturbed", found["with readers"].rate / found["undisturbed"].rate, at_least=0.5)


def memory(folder):
    with service(folder) as ours:
        made, sizes = 0, []
        while made < 10_000_000:
            made += ours.choose("four", batch=500, seconds=25).requests * 500 + ours.choose("four").requests
            sizes.append([resident_mib(pid) for pid in processes(ours.server, "web server")[1:]])
            print(f"  {made:,} decisions: workers at {sizes[-1]} MiB", flush=True)
    ratio("largest worker, last to first", max(sizes[-1]) / max(sizes[0]), at_most=1.1)


def resident_mib(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


def writer_load(server, seconds=5):
    writer = processes(server, "history writer")
    before = processor_seconds(writer)
    time.sleep(seconds)
    return (processor_seconds(writer) - before) / seconds


CASES = {
    each.__name__: each
    for each in (
        *(decisions, released, callers, sentinel, metrics, visitors, features, batches, wide, readers, many),
        *(long_history, slot, refits, learning, overview, memory, bounds, stalls, long_work, step, upworthy),
        *(audience, attributes, links, keys, listing, exporting, analyze, rewards, clients, uvicorn),
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - CASES.keys():
        sys.exit(f"No such case: {', '.join(unknown)}. There are: {', '.join(CASES)}.")
    for case in sys.argv[1:] or CASES:
        print(f"== {case}: {rig.ROUNDS} rounds of {rig.SECONDS} s", flush=True)
        with TemporaryDirectory() as scratch:
            CASES[case](Path(scratch))
