"""The three ways out, through the real HAProxy and Squid."""

import asyncio
import socket
import ssl
from contextlib import contextmanager, suppress
from socketserver import TCPServer
from threading import Thread

import pytest

from executor_client import Outcome
from netpolicy import Policy
from tests.integration.client.lab import (
    CLOSED,
    DNS,
    HOOKS,
    PUBLIC4,
    PUBLIC4B,
    PUBLIC6,
    SILENT,
    UNROUTED6,
    URL,
    replying,
    unguarded_post,
    until,
)
from tests.lab.authority import server_context
from tests.lab.gateway import running_gateway
from tests.lab.network import machine, own
from tests.lab.squid import running_squid

DENIED = PUBLIC4B  # by the gateway and the proxy, and not by the client's own policy
ALERTING = "45.33.10.5"


@pytest.fixture(scope="module")
def middle():
    """Each mode's policy settings, and the addresses from which its connections reach the receiver."""
    own(CLOSED)
    with (
        machine("client-egress") as addresses,
        running_gateway(Policy(gateway=addresses, resolver=[DNS], deny_cidrs=[DENIED]), "client-egress"),
        running_squid(addresses[0], 3128, "client-egress", deny=[DENIED]) as log,
    ):
        proxy = {"address": addresses[0], "port": 3128}
        yield {"direct": {}, "gateway": {"gateway": addresses}, "proxy": {"proxy": proxy}}, addresses, log


@pytest.fixture(params=["direct", "gateway", "proxy"])
def policy(request, middle):
    return middle[0][request.param]


@contextmanager
def silent():
    """An address that never answers a handshake."""
    own(SILENT)
    with socket.create_server((SILENT, 443)):
        yield


@pytest.mark.parametrize("address", [PUBLIC4, PUBLIC6])
async def test_a_callback_arrives_at_the_pinned_address_under_its_own_name(lab, middle, policy, address):
    lab.names.records[HOOKS] = [address]
    async with lab.client(policy=policy) as client:
        lab.names.queries.clear()
        assert await client.deliver() == (Outcome.DELIVERED, 1)
    [request] = lab.receiver.requests
    assert (request.server, request.sni, request.headers["host"]) == (address, HOOKS, HOOKS)
    assert (request.client in middle[1]) == bool(policy)
    assert sorted(lab.names.queries) == [(HOOKS, "A"), (HOOKS, "AAAA")]


@pytest.mark.parametrize("host", [PUBLIC4, f"[{PUBLIC6}]"])
async def test_a_public_address_is_a_host_too(lab, policy, host):
    async with lab.client(f"https://{host}/", policy) as client:
        assert await client.deliver() == (Outcome.DELIVERED, 1)
    assert (lab.receiver.requests[0].headers["host"], lab.names.queries) == (host, [])


async def test_the_proxy_is_told_an_address_and_never_the_name(lab, middle):
    policies, _, log = middle
    lab.names.records[HOOKS] = [PUBLIC6]
    async with lab.client(policy=policies["proxy"]) as client:
        await client.deliver()
    await until(lambda: f"CONNECT [{PUBLIC6}]:443" in log.read_text())
    assert HOOKS not in log.read_text()


async def test_addresses_that_cannot_be_reached_cost_no_attempt(lab, policy):
    with silent():
        for addresses in ([CLOSED, UNROUTED6, PUBLIC4], [SILENT, PUBLIC6]):
            lab.names.records[HOOKS] = addresses
            async with lab.client(policy=policy) as client:
                assert await client.deliver() == (Outcome.DELIVERED, 1)
            assert lab.receiver.requests[-1].server == addresses[-1]


async def test_an_unreachable_receiver_is_retried(lab, policy):
    lab.names.records[HOOKS] = [CLOSED]
    async with lab.client(policy=policy) as client:
        assert await client.deliver() == (Outcome.CONNECT_FAILED, 3)


async def test_connecting_has_a_deadline_of_its_own(lab, policy):
    lab.names.records[HOOKS] = [SILENT]
    with silent():
        async with lab.client(policy=policy, connect_seconds=0.2, attempts=1) as client, asyncio.timeout(10):
            assert await client.deliver() == (Outcome.TIMEOUT, 1)


async def test_a_certificate_for_another_name_gets_no_request(lab, policy):
    lab.names.records["impostor.example"] = [PUBLIC4]
    async with lab.client("https://impostor.example/", policy) as client:
        assert await client.deliver() == (Outcome.TLS_FAILED, 3)
    assert not lab.receiver.requests


@contextmanager
def alerting(fault):
    """A receiver whose handshakes fail. It is on a thread, since asyncio would hang up without sending the alert."""
    fault(tls := server_context(HOOKS, ALERTING))
    handshakes = []

    def shake_hands(connection, *_):
        handshakes.append(connection)
        with suppress(ssl.SSLError):
            tls.wrap_socket(connection, server_side=True).close()

    own(ALERTING)
    with TCPServer((ALERTING, 443), shake_hands, bind_and_activate=False) as server:
        server.allow_reuse_address = True
        server.server_bind()
        server.server_activate()
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield handshakes
        finally:
            server.shutdown()


def no_cipher_in_common(tls):
    tls.maximum_version = ssl.TLSVersion.TLSv1_2
    tls.set_ciphers("ECDHE-ECDSA-CAMELLIA128-SHA256")


def no_such_name(tls):
    tls.sni_callback = lambda *_: ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME


@pytest.mark.parametrize("url", [URL, f"https://{ALERTING}/"])
@pytest.mark.parametrize("fault", [no_cipher_in_common, no_such_name])
async def test_a_receivers_own_alert_is_no_denial(lab, policy, url, fault):
    lab.names.records[HOOKS] = [ALERTING]
    with alerting(fault) as handshakes:
        async with lab.client(url, policy) as client:
            assert await client.deliver() == (Outcome.TLS_FAILED, 3)
    assert len(handshakes) == 3


@pytest.mark.parametrize(
    "rest", [b"Content-Length: 0\r\nConnection: close\r\n\r\n", b"Content-Length: 0\r\n\r\n", b"Malformed\r\n\r\n"]
)
async def test_a_body_goes_out_whole_to_a_receiver_that_answers_before_it_reads(lab, policy, rest):
    async def answer_early(writer):
        writer.write(b"HTTP/1.1 200 OK\r\n" + rest)
        await asyncio.sleep(0.1)

    lab.receiver.before_body, lab.receiver.reply = answer_early, replying(b"")
    async with lab.client(policy=policy) as client:
        assert await client.deliver(body := b"x" * 9_000_000) == (Outcome.DELIVERED, 1)
    await until(lambda: lab.receiver.requests)
    assert [request.body == body for request in lab.receiver.requests] == [True]


@pytest.mark.parametrize("mode", ["gateway", "proxy"])
@pytest.mark.parametrize("url", [URL, f"https://{DENIED}/"])
async def test_a_denial_on_the_way_is_not_retried(lab, middle, mode, url):
    lab.names.records[HOOKS] = [DENIED]
    async with lab.client(url, middle[0][mode]) as client:
        assert await client.deliver() == (Outcome.EGRESS_DENIED, 1)
    assert not lab.receiver.requests
    assert "204" in await unguarded_post(DENIED, HOOKS)


@pytest.mark.parametrize("down", [{"gateway": [CLOSED]}, {"proxy": {"address": CLOSED, "port": 3128}}])
async def test_an_outage_is_retried_and_never_gone_around(lab, middle, down):
    async with lab.client(policy=down) as client:
        assert await client.deliver() == (Outcome.CONNECT_FAILED, 3)
    assert not lab.receiver.requests


async def test_any_of_the_gateways_addresses_will_do(lab, middle):
    async with lab.client(policy={"gateway": [CLOSED, middle[1][1]]}) as client:
        assert await client.deliver() == (Outcome.DELIVERED, 1)


async def test_a_proxy_in_the_environment_is_ignored(lab, middle, monkeypatch):
    for name in ("HTTPS_PROXY", "https_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://{middle[1][0]}:3128")
    async with lab.client() as client:
        assert await client.deliver() == (Outcome.DELIVERED, 1)
    assert lab.receiver.requests[0].client not in middle[1]
