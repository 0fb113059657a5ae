"""A client in surroundings that work against it: other loops and threads, a blocked loop, DNS that never answers."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass

import httpx
import pytest
from a2a.server.tasks import InMemoryTaskStore, TaskStore
from a2a.types import TaskPushNotificationConfig
from a2a.utils.errors import InternalError, InvalidParamsError, TaskNotFoundError

from executor_client import CallbackRejected, Caller, GuardedHttpClient, Outcome
from executor_client.core.outcome import NoAnswer
from executor_client.testing import FakeInternet
from netpolicy import Policy
from tests.unit.client.guard_rig import Guard, caller
from tests.unit.client.rig import HOST, PUBLIC, URL, Rig
from tests.unit.client.workload import status

CONFIG = TaskPushNotificationConfig(id="config", url=URL)
RULE = "only on the event loop that entered it"


async def test_publishing_from_a_thread_gives_the_rule_and_harms_nothing():
    async with Rig(time.monotonic) as rig:
        await rig.register()
        with pytest.raises(RuntimeError, match=RULE):
            await asyncio.to_thread(rig.publish, "task", b"refused")
        await asyncio.to_thread(asyncio.get_running_loop().call_soon_threadsafe, rig.publish, "task", b"handed over")
        await rig.flush()
    assert rig.bodies() == [b"handed over"]


async def test_a_handler_on_another_loop_gives_the_rule_and_harms_nothing(caplog):
    async with Guard() as guard:
        await asyncio.to_thread(asyncio.run, guard.add_task(caller()))
        assert RULE in caplog.text
        with pytest.raises(InternalError, match=RULE):
            await asyncio.to_thread(asyncio.run, guard.configs.set_info("task", CONFIG, caller()))
        with pytest.raises(RuntimeError, match=RULE):
            await asyncio.to_thread(asyncio.run, guard.sender.send_notification("task", status("WORKING")))
        await guard.configs.set_info("task", CONFIG, caller())
        await guard.sender.send_notification("task", status("WORKING"))
    assert len(guard.internet.requests) == 1


@pytest.mark.parametrize(("answers_after", "outcome"), [(0.05, Outcome.DELIVERED), (60, Outcome.TIMEOUT)])
async def test_an_answer_that_came_while_the_loop_was_blocked_counts(answers_after, outcome):
    async with Rig(time.monotonic, request_seconds=0.1, attempts=1) as rig:
        await rig.register()
        rig.delays[HOST] = answers_after
        rig.publish("task", b"{}")
        while not rig.arrivals:  # noqa: ASYNC110
            await asyncio.sleep(0)
        time.sleep(0.4)  # noqa: ASYNC251
    assert rig.outcomes() == [outcome]


async def test_a_task_store_that_cannot_be_wrapped_is_a_clear_error_and_leaves_nothing_running():
    @dataclass(frozen=True)
    class Frozen(TaskStore):
        save = get = list = delete = InMemoryTaskStore().get

    with pytest.raises(TypeError, match="must wrap the task store's `save`, which a Frozen does not allow"):
        await Guard(Frozen()).__aenter__()
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_tenant_without_authorize_is_logged_as_the_cause(clock, caplog):
    async with Guard() as guard:
        await guard.add_task(caller())
        with pytest.raises(TaskNotFoundError):
            await guard.configs.set_info("task", CONFIG, caller(tenant="acme"))
    assert "PushGuard was given no `authorize`" in caplog.text


async def test_a_resolver_that_is_down_is_not_blamed_on_the_caller(clock):
    async def down(host):
        raise NoAnswer

    async with Guard() as guard:
        await guard.add_task(caller())
        with pytest.raises(InvalidParamsError, match="check the name"):
            await guard.configs.set_info("task", TaskPushNotificationConfig(url="https://typo.example/"), caller())
        guard.internet.lookup = down
        with pytest.raises(InternalError, match="no answer; try again"):
            await guard.configs.set_info("task", CONFIG, caller())


@pytest.mark.parametrize("callers", [1, 3, 50])
async def test_lookups_that_never_answer_are_bounded_for_a_caller_and_in_all(rig, clock, callers):
    running, peaks, lookup = Counter(), Counter(), rig.internet.lookup

    async def silent(host):
        nonlocal peaks
        if host == HOST:
            return await lookup(host)
        running.update([host, None])
        peaks |= running
        await asyncio.sleep(5)
        running.subtract([host, None])
        raise NoAnswer

    await rig.register()
    rig.internet.lookup = silent
    names = [f"mallory{number % callers}" for number in range(500)]
    puts = (rig.register(str(n), host=f"{name}.example", caller=Caller(name)) for n, name in enumerate(names))
    flood = asyncio.gather(*puts, return_exceptions=True)
    await asyncio.sleep(1)
    rig.publish("task", b"end", final=True)
    await rig.flush()
    if callers < 4:
        await rig.register("another")
    assert (clock(), rig.bodies()) == (1, [b"end"])
    assert all(isinstance(each, CallbackRejected) and "try again" in str(each) for each in await flood)
    assert peaks.pop(None) == min(64, 16 * callers)
    assert max(peaks.values()) <= 16


async def test_a_tracer_that_wraps_httpx_sees_no_callback(monkeypatch):
    async def traced(client, request, **options):
        spans.append(str(request.url))
        request.headers["sentry-trace"] = "ours"
        return await send(client, request, **options)

    spans, send, internet = [], httpx.AsyncClient.send, FakeInternet({HOST: [PUBLIC]})
    monkeypatch.setattr(httpx.AsyncClient, "send", traced)
    async with GuardedHttpClient(policy=Policy(), network=internet) as guarded:
        assert (await guarded.post(URL, json={})).status_code == 204
    assert (spans, "sentry-trace" in internet.requests[0].headers) == ([], False)
    async with httpx.AsyncClient(transport=httpx.MockTransport(lambda request: httpx.Response(204))) as plain:
        await plain.post(URL)
    assert spans == [URL]
