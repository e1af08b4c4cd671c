"""The three clients: their decisions a second, and a page's wait while the service is frozen."""

import asyncio
import time
from itertools import count
from statistics import median

from benchmarks.speed.rig import KEYS, ROUNDS, SECONDS, Measured, ratio
from tests.support import node
from tests.support.clients import KINDS, driven
from tests.support.servers import frozen_service, serve
from whicharm import AsyncClient, Client

IN_FLIGHT, EXPERIMENTS, PAGES = 100, 6, 200
NODE_LOOP = """
import { Client } from "whicharm";

const [url, key, seconds, inFlight, prefix] = process.argv.slice(2);
const ab = new Client({ url, key, chooseMs: 10_000 }), started = performance.now();
let made = 0;
async function loop() {
  while (performance.now() - started < 1000 * seconds) {
    if (!(await ab.choose("four0", { userId: prefix + made++ })).counted) throw new Error("Not counted");
  }
}
await Promise.all(Array.from({ length: inFlight }, loop));
console.log((1000 * made) / (performance.now() - started));
"""
_users = count()


def clients(folder):
    run = node.client_project(folder)
    (folder / "loop.js").write_text(NODE_LOOP)
    with serve(folder, env=KEYS) as server:
        ours = Measured(server)
        ours.create("four", experiments=EXPERIMENTS, trials=10_000)
        address = server.url, ours.key
        cases = {
            "plain": lambda: plain_rate(*address),
            "async": lambda: asyncio.run(async_rate(*address)),
            "node": lambda: float(
                run("node", "loop.js", *address, str(SECONDS), str(IN_FLIGHT), f"{next(_users)}-")
            ),
        }
        rates = {kind: [] for kind in cases}
        for _ in range(ROUNDS):
            for kind, case in cases.items():
                rates[kind].append(case())
                ours.settle()
        rates = {kind: median(each) for kind, each in rates.items()}
        print(*(f"  {kind}: {rate:,.0f} decisions a second" for kind, rate in rates.items()), sep="\n")
        ratio("the async client to the plain one", rates["async"] / rates["plain"], at_least=5)
        ratio("the Node client to the plain one", rates["node"] / rates["plain"], at_least=10)
        for kind in KINDS:
            frozen_pages(server, kind)


def plain_rate(url, key):
    with Client(url, key, choose_seconds=10) as client:
        started, made = time.perf_counter(), 0
        while time.perf_counter() - started < SECONDS:
            made += client.choose("four0", next(_users)).counted
        return made / (time.perf_counter() - started)


async def async_rate(url, key):
    async def loop():
        made = 0
        while time.perf_counter() - started < SECONDS:
            made += (await client.choose("four0", next(_users))).counted
        return made

    async with AsyncClient(url, key, choose_seconds=10) as client:
        started = time.perf_counter()
        return sum(await asyncio.gather(*(loop() for _ in range(IN_FLIGHT)))) / (
            time.perf_counter() - started
        )


def frozen_pages(server, kind):
    """With default settings, a page asks for six experiments, one after another, and queues a reward."""

    def page(user):
        variants, waited_ms = [], 0
        for number in range(EXPERIMENTS):
            decision = client.choose(f"four{number}", user_id=f"{kind}{user}", default="fallen")
            variants.append(decision["variant"])
            waited_ms += client.last_call_ms
        client.reward(decision)
        time.sleep(0.05)
        return variants, waited_ms + client.last_call_ms

    with driven(kind, server.url, server.keys.client[0]) as client:
        before, healthy_ms = zip(*map(page, range(PAGES)), strict=True)
        with frozen_service(server):
            after, (first_ms, *later_ms) = zip(*map(page, range(PAGES)), strict=True)
        assert after == before and client.flush()
    print(
        f"  {kind}: a page waits {median(healthy_ms):.2f} ms. Frozen, the first waits {first_ms:.0f} ms,",
        end=" ",
    )
    print(f"and the rest a median of {median(later_ms):.2f} ms")
    ratio(f"{kind}: the slowest of the rest, in ms", max(later_ms), at_most=5)
    time.sleep(3)
