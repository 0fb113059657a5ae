"""What `Cluster` sends again, and what it does not."""

import socket
from asyncio import to_thread
from types import SimpleNamespace

import pytest

from netpolicy.cluster import api
from netpolicy.cluster.api import ClusterError
from tests.integration.cluster.scripted_server import (
    ADDRESS,
    POD,
    ScriptedServer,
    answer,
    closing_after,
    cluster_at,
    execute,
    read,
    reset,
)
from tests.lab.squid import running_squid

PROXY = "10.20.0.9", 3128
MISHAPS = {
    **{str(status): answer(status) for status in (502, 503, 504)},
    "500 with Retry-After": answer(500, headers="Retry-After: 1\r\n"),
    "a front end's page": b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 6\r\n\r\n<html>",
    "closed": closing_after(b""),
    "reset": reset,
    "cut short": closing_after(answer(200)[:-5]),
    "cut short, without a length": closing_after(b'HTTP/1.1 200 OK\r\n\r\n{"kind":'),
    "cut between chunks": closing_after(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n"),
}
WRITES = [
    lambda cluster: cluster.create(POD),
    lambda cluster: cluster.change(POD, {}),
    lambda cluster: cluster.delete(POD),
    execute,
]


def dry_run(cluster):
    return cluster.create(POD, dry_run=True)


@pytest.fixture
async def server():
    async with ScriptedServer().serving(ADDRESS) as server:
        yield server


@pytest.fixture(scope="module")
def squid():
    with running_squid(*PROXY):
        yield "http://{}:{}".format(*PROXY)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """They are noted, and not waited for."""
    monkeypatch.setattr(api, "time", SimpleNamespace(sleep=(noted := []).append))
    return noted


@pytest.mark.parametrize("proxied", [False, True], ids=["direct", "proxied"])
@pytest.mark.parametrize("mishap", MISHAPS)
async def test_a_read_or_dry_run_outlasts_a_mishap_on_a_kept_connection(server, squid, mishap, proxied):
    cluster = cluster_at(ADDRESS, proxied and squid)
    await to_thread(read, cluster)
    for action in (read, dry_run):
        server.script = [MISHAPS[mishap]]
        assert await to_thread(action, cluster) == POD
    assert [each.method for each in server.requests] == ["GET", "GET", "GET", "POST", "POST"]
    assert server.requests[0].connection == server.requests[1].connection


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_what_may_have_been_done_is_not_sent_again(server, mishap):
    for count, action in enumerate(WRITES, 1):
        server.script = [MISHAPS[mishap]]
        with pytest.raises(ClusterError):
            await to_thread(action, cluster_at(ADDRESS))
        assert len(server.requests) == count


@pytest.mark.parametrize("action", [read, dry_run, *WRITES])
async def test_anything_that_was_throttled_is_sent_again(server, action):
    server.script = [answer(429)]
    await to_thread(action, cluster_at(ADDRESS))
    first, second = server.requests
    assert (first.method, first.target, first.body) == (second.method, second.target, second.body)


async def test_attempts_are_bounded_and_so_is_retry_after(server, pauses):
    server.script = [answer(429, headers=f"Retry-After: {seconds}\r\n") for seconds in (3, 3600, "soon", 4, 5, 6)]
    with pytest.raises(ClusterError, match=r"^cannot GET \S+: said 429$") as caught:
        await to_thread(read, cluster_at(ADDRESS))
    assert (caught.value.status, len(server.requests), list(map(int, pauses))) == (429, 5, [3, 10, 1, 4])


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (500, 'Internal error occurred: failed calling webhook "a.example": connection refused'),
        (403, 'forbidden: {"message":"quoted"}'),
        *((status, 'admission webhook "a.example" denied the request: no') for status in (429, 500, 503)),
    ],
)
async def test_a_refusal_is_final(server, status, message):
    server.script = [answer(status, message)]
    with pytest.raises(ClusterError) as caught:
        await to_thread(dry_run, cluster_at(ADDRESS))
    assert (caught.value.status, str(caught.value).endswith(message), len(server.requests)) == (status, True, 1)


@pytest.mark.parametrize("proxied", [False, True], ids=["server", "proxy"])
def test_nobody_listening_is_one_line_at_once(pauses, proxied):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = "{}:{}".format(*unused.getsockname())
        with pytest.raises(ClusterError, match=f"^cannot reach https://{place}.*Connection refused.*$") as caught:
            read(cluster_at(place, proxied and f"http://{place}"))
    assert (pauses, caught.value.status, " through http://" in str(caught.value)) == ([], None, proxied)
