"""Runs a Python client for `tests.support.clients`: each line of input is a call, and gets a line back."""

import asyncio
import inspect
import json
import logging
import sys
import time

import msgspec

from whicharm import AsyncClient, Client, Decision, Problem


async def settled(call, *arguments, **options):
    try:
        result = call(*arguments, **options)
        return await result if inspect.isawaitable(result) else result
    except Problem as problem:
        return problem


async def choose(client, requests):
    if isinstance(client, Client) and len(requests) > 1:
        return client.choose_batch(requests)
    return await asyncio.gather(*(settled(client.choose, **request) for request in requests))


async def main(kind, url, key, settings):
    client = {"plain": Client, "async": AsyncClient}[kind](url, key, **json.loads(settings))
    calls = {
        "choose": lambda requests: choose(client, requests),
        "reward": lambda fields: client.reward_later(fields.pop("decision_id", None), **fields),
        "expose": lambda decision: client.expose(msgspec.convert(decision, Decision)),
        "identify": lambda ids: client.identify(*ids),
        "flush": lambda _: client.flush(),
        "close": lambda _: client.close(),
    }
    while line := await asyncio.to_thread(sys.stdin.readline):
        name, argument = json.loads(line)
        started = time.perf_counter()
        result = await settled(calls[name], argument)
        reply = [result, 1000 * (time.perf_counter() - started)]
        print(
            msgspec.json.encode(reply, enc_hook=lambda problem: {"error": problem.code}).decode(), flush=True
        )


logging.basicConfig(format="%(levelname)s %(message)s")
asyncio.run(main(*sys.argv[1:]))
