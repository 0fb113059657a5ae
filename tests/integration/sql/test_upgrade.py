"""A rolling upgrade from the real last release, whose replica runs on after a new one has moved the tables."""

import asyncio
import json
import os
import sys

from tests.lab import release
from tests.unit.client.world import World, send
from tests.unit.sql.sql_contract import OLD

OLD_REPLICA = """
import asyncio, json, sys, httpx
from executor_client import CallbackClient, Caller, StoreUnavailable
from executor_client.sql import SqlStore
from executor_client.testing import FakeInternet

async def anyone(caller, task_id):
    return True

async def main():
    reports, refused, alice, url = [], 0, Caller("alice"), "https://hooks.example.com/"
    network = FakeInternet({"hooks.example.com": ["93.184.216.34"]}, lambda request: httpx.Response(503))
    store = SqlStore(sys.argv[1], keys=sys.argv[2])
    async with CallbackClient(anyone, store=store, network=network, on_report=reports.append, drain_seconds=0) as old:
        await old.registry.put(alice, "task", "config", url)
        for body in (b"0", b"1"):
            await old.send("task", body)
        print(flush=True)
        await asyncio.to_thread(input)
        old.publish("task", b"too late")
        for call in (old.registry.put(alice, "task", "other", url), old.registry.delete(alice, "task", "config")):
            try:
                await call
            except StoreUnavailable:
                refused += 1
    try:
        await SqlStore(sys.argv[1], keys=sys.argv[2]).__aenter__()
    except Exception as error:
        print(json.dumps([refused, [each.category for each in reports if each.stage == "delivery"], str(error)]))

asyncio.run(main())
"""


async def test_what_it_has_stored_arrives_and_all_that_it_tries_later_fails_loudly(url):
    folder, pipe = release.source(), asyncio.subprocess.PIPE
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder)}, "stdin": pipe, "stdout": pipe}
    old = await asyncio.create_subprocess_exec(sys.executable, "-c", OLD_REPLICA, url, OLD, stderr=pipe, **options)
    await old.stdout.readline()
    async with World(url) as world:
        new = await world.start()
        printed, logged = await old.communicate(b"\n")
        await world.register(new, path="updated")
        await send(new, [b"2"], final=True)
        await world.arrival(3)
    refused, lost, error = json.loads(printed)
    assert (world.bodies(), refused, lost) == ([b"0", b"1", b"2"], 2, ["shutdown"])
    assert b"the callback store is unavailable" in logged
    assert "upgrade a2a-callback-guard" in error
