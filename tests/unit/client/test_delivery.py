"""Order, retries, outages and shutdown, on a clock that takes no real time."""

import asyncio
import email.utils
import time

import httpx
import pytest

from executor_client import Outcome
from tests.unit.client.rig import ALICE, HOST, Rig

NUMBERS = [b"%d" % n for n in range(20)]


async def deliver(rig, *replies):
    await rig.register()
    rig.replies += replies
    rig.publish("task", b"{}")
    await rig.settle()
    return rig.reports[-1]


async def test_events_arrive_in_order_across_retries(rig):
    await rig.register()
    rig.replies = [204, 503, 204, 500, 500]
    for body in NUMBERS:
        rig.publish("task", body)
    await rig.settle()
    assert rig.bodies() == [b"0", b"1", b"1", b"2", b"2", *NUMBERS[2:]]


async def test_a_delivery_id_is_the_same_across_attempts_and_nowhere_else(rig):
    await deliver(rig, 503, 503)
    await rig.register(config_id="second")
    rig.publish("task", b"{}")
    await rig.settle()
    ids = [request.headers["X-A2A-Delivery-Id"] for request in rig.internet.requests]
    assert (len(ids), len(set(ids[:3])), len(set(ids))) == (5, 1, 3)


async def test_each_callback_numbers_its_deliveries_so_that_a_loss_leaves_a_gap(rig):
    await deliver(rig, 503)
    await deliver(rig, 503, 503, 503)
    await asyncio.sleep(3600)
    await rig.register(config_id="late", host="late.example")
    rig.publish("task", b"{}")
    await rig.settle()
    assert (rig.numbers(), rig.numbers("late.example")) == ([1, 1, 2, 2, 2, 3], [1])


async def test_a_closed_client_refuses_to_be_entered_again(rig):
    await rig.aclose()
    with pytest.raises(RuntimeError, match="make a new one"):
        await rig.__aenter__()


@pytest.mark.parametrize("status", [408, 425, 429, 500, 503])
async def test_there_are_three_attempts_that_span_ten_minutes(rig, status):
    report = await deliver(rig, *[status] * 9)
    assert (report.category, report.attempts, report.status) == (Outcome.RECEIVER_UNAVAILABLE, 3, status)
    first, second, third = rig.arrivals
    assert 36 <= second - first <= 40
    assert 600 <= third - second <= 630


async def test_backoff_is_jittered(rig):
    for _ in range(3):
        await deliver(rig, 503)
    assert len({round(b - a, 6) for a, b in zip(rig.arrivals[::2], rig.arrivals[1::2], strict=True)}) > 1


@pytest.mark.parametrize("status", [400, 401, 403, 404, 410])
async def test_a_permanent_refusal_is_not_retried(rig, status):
    assert (await deliver(rig, status)).category == Outcome.RECEIVER_REFUSED
    assert len(rig.arrivals) == 1


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_a_redirect_is_neither_followed_nor_retried(rig, status):
    redirect = httpx.Response(status, headers={"Location": f"https://{HOST}/elsewhere"})
    assert (await deliver(rig, redirect)).category == Outcome.REDIRECT
    assert len(rig.arrivals) == 1


@pytest.mark.parametrize(
    ("value", "least", "most"),
    [
        ("7", 7, 7),
        ("86400", 10, 10),
        ("9" * 5000, 10, 10),
        (email.utils.formatdate(time.time() + 86400, usegmt=True), 10, 10),
        ("Thu, 01 Jan 1970 00:00:00 GMT", 0.75, 1.5),
        ("Thu, 01 Jan 99999999999999999999 00:00:00 GMT", 0.75, 1.5),
        *((junk, 0.75, 1.5) for junk in ("-1", "nan", "soon", "0", b"\xff")),
    ],
    ids=range(11),
)
async def test_retry_after_is_heeded_within_bounds(clock, value, least, most):
    async with Rig(clock, backoff_seconds=1.499) as rig:
        await deliver(rig, httpx.Response(429, headers={"Retry-After": value}))
    assert least - 0.001 <= round(rig.arrivals[1] - rig.arrivals[0], 3) <= most


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Denver"])
async def test_a_date_without_a_zone_is_in_utc(clock, zone):
    soon = httpx.Response(503, headers={"Retry-After": time.asctime(time.gmtime(time.time() + 7))})
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", {"Asia/Tokyo": "JST-9", "America/Denver": "MST7"}[zone])
            time.tzset()
            async with Rig(clock, backoff_seconds=0.1) as rig:
                await deliver(rig, soon)
    finally:
        time.tzset()
    assert 3 < rig.arrivals[1] - rig.arrivals[0] <= 7


async def test_an_attempt_ends_after_15_seconds(rig):
    rig.delays[HOST] = 14.9
    assert (await deliver(rig)).category == Outcome.DELIVERED
    rig.delays[HOST] = 15.1
    assert (await deliver(rig)).category == Outcome.TIMEOUT


async def test_a_failed_lookup_fails_the_attempt(rig):
    await deliver(rig)
    del rig.internet.dns[HOST]
    rig.publish("task", b"{}")
    await rig.settle()
    assert (rig.reports[-1].category, rig.reports[-1].attempts, len(rig.arrivals)) == (Outcome.DNS_FAILED, 3, 1)


async def test_a_delete_stops_retries_and_what_is_queued(rig):
    await rig.register()
    rig.replies = [503]
    rig.publish("task", b"1")
    rig.publish("task", b"2")
    await asyncio.sleep(0.1)
    await rig.store.delete((await rig.store.list("task"))[0].key)  # as another replica would
    await rig.settle()
    assert (rig.bodies(), rig.outcomes()) == ([b"1"], [Outcome.DELETED] * 2)


async def test_a_delete_counts_while_a_delivery_waits_for_its_slot(clock):
    async with Rig(clock, concurrency=1) as rig:
        rig.delays["slow.example"] = 5
        for task_id, host in (("slow", "slow.example"), ("task", HOST)):
            await rig.register(task_id, host=host)
            rig.publish(task_id, b"{}")
        await asyncio.sleep(1)
        await rig.registry.delete(ALICE, "task", "config")
    assert (rig.bodies(), rig.outcomes()) == ([], [Outcome.DELETED, Outcome.DELIVERED])


async def test_an_update_counts_from_the_next_attempt(rig):
    await rig.register(token="old")
    rig.replies = [503]
    rig.publish("task", b"{}")
    await asyncio.sleep(0.1)
    await rig.register(host="new.example", token="new")
    await rig.settle()
    sent = [(request.url.host, request.headers["X-A2A-Notification-Token"]) for request in rig.internet.requests]
    assert sent == [(HOST, "old"), ("new.example", "new")]


async def test_callbacks_go_once_the_final_event_is_out(rig):
    await rig.register()
    await rig.register(config_id="slow", host="slow.example")
    rig.delays["slow.example"] = 5
    rig.publish("task", b"1")
    rig.publish("task", b"2", final=True)
    await asyncio.sleep(7)
    assert [callback.key.config_id for callback in await rig.store.list("task")] == ["slow"]
    await rig.settle()
    assert rig.bodies() == rig.bodies("slow.example") == [b"1", b"2"]
    assert not await rig.store.list("task")


async def test_a_task_can_end_without_an_event(rig):
    await rig.register()
    rig.end("task")
    await rig.settle()
    assert (await rig.store.list("task"), rig.bodies()) == ((), [])


@pytest.mark.parametrize("outage_starts", [0, 0.5, 19.5])
async def test_a_store_outage_loses_and_reorders_nothing(rig, outage_starts):
    await rig.register()
    rig.delays[HOST] = 1
    loop = asyncio.get_running_loop()
    loop.call_later(outage_starts, setattr, rig.store, "down", True)
    loop.call_later(300, setattr, rig.store, "down", False)
    for body in NUMBERS:
        rig.publish("task", body, final=body == NUMBERS[-1])
        await asyncio.sleep(0.1)
    await rig.settle()
    assert rig.bodies() == NUMBERS
    assert set(rig.outcomes("retry")) == {Outcome.STORE_UNAVAILABLE}
    assert not await rig.store.list("task")


async def test_each_version_gets_its_own_body_rendered_once(rig):
    asked = []
    for config_id, version in (("a", "1.0"), ("b", "0.3"), ("c", "1.0")):
        await rig.register(config_id=config_id, host=f"{config_id}.example", version=version)
    rig.publish("task", lambda version: asked.append(version) or version.encode())
    rig.publish("nobody listens", asked.append)
    await rig.settle()
    assert [rig.bodies(f"{name}.example") for name in "abc"] == [[b"1.0"], [b"0.3"], [b"1.0"]]
    assert sorted(asked) == ["0.3", "1.0"]


async def test_an_event_that_cannot_be_sent_is_reported_and_the_next_goes_out(clock):
    async with Rig(clock, payload_bytes=4) as rig:
        await rig.register()
        for body in (b"12345", lambda version: 1 / 0, b"1234"):
            rig.publish("task", body)
        with pytest.raises(TypeError, match="must be bytes"):
            rig.publish("task", "text")
    assert rig.outcomes() == [Outcome.PAYLOAD_TOO_LARGE, Outcome.INTERNAL_ERROR, Outcome.DELIVERED]


async def test_shutdown_drains_until_its_deadline_and_reports_the_rest(clock):
    async with Rig(clock, drain_seconds=5.5) as rig:
        await rig.register()
        rig.delays[HOST] = 1
        for body in NUMBERS:
            rig.publish("task", body)
        assert await rig.aclose() == 15
        assert clock() == pytest.approx(5.5)
        rig.publish("task", b"too late")
    assert rig.outcomes() == [Outcome.DELIVERED] * 5 + [Outcome.SHUTDOWN] * 16
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_shutdown_ends_during_a_store_outage(rig):
    await rig.register()
    rig.store.down = True
    rig.publish("task", b"{}")
    assert await rig.aclose() == 1
