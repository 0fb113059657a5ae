"""Requests and connections, against a real TLS receiver that can misbehave."""

import asyncio
import logging
import socket
from itertools import repeat

import httpx
import pytest

from executor_client import Outcome
from executor_client.core.transport import pool
from tests.integration.client.lab import (
    CLOSED,
    HOOKS,
    OTHER,
    PRIVATE,
    PUBLIC4,
    PUBLIC4B,
    URL,
    replying,
    unguarded_post,
    until,
)
from tests.lab.network import own

OK = b"HTTP/1.1 200 OK\r\n"
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


def connections(lab):
    return len({request.connection for request in lab.receiver.requests})


@pytest.mark.parametrize(
    ("url", "host", "target"),
    [
        ("HTTPS://Hooks.Client.EXAMPLE:443", HOOKS, "/"),
        (f"https://{HOOKS}./a", HOOKS, "/a"),
        ("https://Bücher.example/ü", "xn--bcher-kva.example", "/%C3%BC"),
        (
            f"https://{HOOKS}/a/../b//c?sig=a%2fB+c%3D&x=[1]|{{2}}&&",
            HOOKS,
            "/a/../b//c?sig=a%2fB+c%3D&x=[1]%7C%7B2%7D&&",
        ),
        (f'https://{HOOKS}/cb/{{id}}?t="a"', HOOKS, "/cb/%7Bid%7D?t=%22a%22"),
    ],
)
async def test_ordinary_urls_work(lab, url, host, target):
    lab.names.records[host] = [PUBLIC4]
    async with lab.client(url) as client:
        assert await client.deliver(b'{"a":1}') == (Outcome.DELIVERED, 1)
    [request] = lab.receiver.requests
    assert (request.sni, request.headers["host"], request.target) == (host, host, target)
    assert (request.method, request.headers["content-type"], request.body) == ("POST", "application/json", b'{"a":1}')


async def test_a_given_header_replaces_the_default_one(lab):
    async with lab.client(None) as client:
        await client._engine._transport.post(URL, [(b"content-TYPE", b"application/a2a+json")], b"{}")
    [request] = lab.receiver.requests
    assert request.headers["content-type"] == "application/a2a+json"
    assert request.headers["user-agent"] == "a2a-callback-guard"


async def test_a_cancelled_attempt_closes_its_connection(lab):
    lab.receiver.reply = replying(b"")
    async with lab.client() as client:
        attempt = asyncio.create_task(client._engine._transport.post(URL, [], b"{}"))
        await until(lambda: lab.receiver.requests)
        attempt.cancel()
        await until(lambda: not lab.receiver._open)
        lab.receiver.reply = replying(OK + b"Content-Length: 0\r\n\r\n")
        assert await client.deliver() == (Outcome.DELIVERED, 1)


async def test_the_largest_payload_and_secrets_arrive(lab):
    async with lab.client() as client:
        await client.register(token="t" * 16384, scheme="Bearer", credentials="c" * 16384)
        assert await client.deliver(body := b"x" * 10 * 2**20) == (Outcome.DELIVERED, 1)
    [request] = lab.receiver.requests
    assert (request.body == body, request.headers["authorization"]) == (True, "Bearer " + "c" * 16384)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (b"HTTP/1.1 204 No Content\r\n\r\n", 1),
        (OK + b"Content-Length: 2\r\n\r\nok", 1),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n", 1),
        (CONTINUE + OK + b"Content-Length: 0\r\n\r\n", 1),
        (OK + b"Content-Length: 0\r\nConnection: close\r\n\r\n", 2),
        (OK + b"Content-Length: 5\r\n\r\nok", 2),
        (OK + b"Content-Length: 0\r\n\r\nHTTP/1.1 400 Unasked\r\nContent-Length: 0\r\n\r\n", 2),
    ],
    ids=["no body", "short body", "chunked", "1xx first", "close", "body still to come", "an unasked reply"],
)
async def test_a_connection_is_kept_only_after_a_whole_response(lab, reply, expected):
    lab.receiver.reply = replying(reply)
    async with lab.client() as client:
        assert [await client.deliver(), await client.deliver()] == [(Outcome.DELIVERED, 1)] * 2
    assert connections(lab) == expected


async def test_a_connection_serves_no_other_name_at_its_address(lab):
    lab.names.records["impostor.example"] = [PUBLIC4]
    async with lab.client() as client:
        await client.deliver()
        await client.register(f"https://{OTHER}/")
        await client.deliver()
        await client.register("https://impostor.example/")
        assert await client.deliver() == (Outcome.TLS_FAILED, 3)
    assert [request.sni for request in lab.receiver.requests] == [HOOKS, OTHER]


async def test_a_connection_is_left_once_the_name_no_longer_has_its_address(lab):
    async with lab.client() as client:
        for addresses in ([PUBLIC4], [PUBLIC4B, PUBLIC4], [PUBLIC4B]):
            lab.names.records[HOOKS] = addresses
            await client.deliver()
    assert [request.server for request in lab.receiver.requests] == [PUBLIC4, PUBLIC4, PUBLIC4B]


async def test_an_old_connection_is_replaced(lab, monkeypatch):
    async with lab.client() as client:
        await client.deliver()
        monkeypatch.setattr(pool, "MAX_AGE_SECONDS", 0)
        await client.deliver()
    assert connections(lab) == 2


async def test_a_connection_that_the_receiver_closed_costs_no_attempt(lab):
    writers = []

    async def remember(request, writer):
        writers.append(writer)
        writer.write(OK + b"Content-Length: 0\r\n\r\n")

    lab.receiver.reply = remember
    async with lab.client() as client:
        await client.deliver()
        writers[0].close()
        await writers[0].wait_closed()
        assert await client.deliver() == (Outcome.DELIVERED, 1)


async def test_a_close_that_crosses_the_next_request_costs_no_attempt(lab):
    async def once_a_connection(request, writer):
        if [each.connection for each in lab.receiver.requests].count(request.connection) > 1:
            writer.close()
        else:
            writer.write(OK + b"Content-Length: 0\r\n\r\n")

    lab.receiver.reply = once_a_connection
    async with lab.client(attempts=1) as client:
        assert [await client.deliver(), await client.deliver()] == [(Outcome.DELIVERED, 1)] * 2
    _, crossed, again = lab.receiver.requests
    assert (crossed.connection, again.connection) == (1, 2)
    assert crossed.headers == again.headers


@pytest.mark.parametrize(("last_words", "requests"), [(b"", 4), (b"HTTP/1.", 3)])
async def test_only_a_silent_close_of_an_idle_connection_earns_another_request(lab, last_words, requests):
    async def hang_up(request, writer):
        writer.write(last_words)
        writer.close()

    async with lab.client() as client:
        await client.deliver()
        lab.receiver.requests.clear()
        lab.receiver.reply = hang_up
        assert await client.deliver() == (Outcome.BAD_RESPONSE, 3)
    assert len(lab.receiver.requests) == requests


@pytest.mark.parametrize(("late", "expected"), [(b"ok", 1), (b"okHTTP/1.1 400 Unasked\r\n\r\n", 2)])
async def test_a_body_that_comes_after_its_headers_keeps_the_connection(lab, late, expected):
    writers = []

    async def head_first(request, writer):
        writers.append(writer)
        writer.write(OK + b"Content-Length: 2\r\n\r\n")

    lab.receiver.reply = head_first
    async with lab.client() as client:
        assert await client.deliver() == (Outcome.DELIVERED, 1)
        writers[0].write(late)
        assert await client.deliver() == (Outcome.DELIVERED, 1)
    assert connections(lab) == expected


@pytest.mark.parametrize(
    "headers",
    [
        b"Transfer-Encoding: chunked\r\n" * 2 + b"\r\n0\r\n\r\n",
        b"Transfer-Encoding: gzip, chunked\r\n\r\n",
        b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n",
        b"Set-Cookie: %b\r\n" % (b"x" * 1000) * 34 + b"\r\n",
        b"Not a header\r\n\r\n",
        b"Cut-Off: ",
    ],
    ids=["chunked twice", "another coding", "two lengths", "34 KB", "malformed", "cut off"],
)
@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (OK, (Outcome.DELIVERED, 1)),
        (CONTINUE + OK, (Outcome.DELIVERED, 1)),
        (b"HTTP/1.1 404 Not Found\r\n", (Outcome.RECEIVER_REFUSED, 1)),
        (b"HTTP/1.1 503 Busy\r\n", (Outcome.RECEIVER_UNAVAILABLE, 3)),
    ],
    ids=["200", "100, 200", "404", "503"],
)
async def test_the_status_line_decides_whatever_the_headers(lab, status, headers, expected):
    async def reply(request, writer):
        writer.write(status + headers)
        if not headers.endswith(b"\n"):
            writer.close()

    lab.receiver.reply = reply
    async with lab.client() as client:
        assert await client.deliver() == expected
    assert len(lab.receiver.requests) == expected[1]


async def test_a_refusal_does_not_wait_for_the_body_to_be_read(lab):
    async def refuse_and_stall(writer):
        writer.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
        await asyncio.Event().wait()

    async with lab.client() as client:
        lab.receiver.before_body = refuse_and_stall
        assert await client.deliver(b"x" * 9_000_000) == (Outcome.RECEIVER_REFUSED, 1)
        lab.receiver.before_body = None
        assert await client.deliver() == (Outcome.DELIVERED, 1)


@pytest.mark.parametrize("size", [2_000_000, 9_000_000], ids=["fits the kernel's buffer", "does not"])
@pytest.mark.parametrize(("then", "expected"), [("closes", Outcome.BAD_RESPONSE), ("stalls", Outcome.TIMEOUT)])
async def test_success_does_not_count_for_a_body_that_never_got_out(lab, size, then, expected):
    async def accept_unread(writer):
        writer.write(OK + b"Content-Length: 0\r\nConnection: close\r\n\r\n")
        if then == "closes":
            writer.transport.abort()
        await asyncio.Event().wait()

    for listener in lab.receiver.listeners:  # or the receiver's kernel might accept the body on its behalf
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    lab.receiver.before_body = accept_unread
    async with lab.client(attempts=1, request_seconds=1 if then == "stalls" else 15) as client:
        assert await client.deliver(b"x" * size) == (expected, 1)


async def test_a_redirect_is_not_followed(lab):
    lab.receiver.reply = replying(b"HTTP/1.1 307 Go\r\nLocation: https://%b/\r\n\r\n" % PRIVATE.encode())
    async with lab.client() as client:
        assert await client.deliver() == (Outcome.REDIRECT, 1)
    assert [request.server for request in lab.receiver.requests] == [PUBLIC4]
    assert "307" in await unguarded_post(PRIVATE, PRIVATE)


async def test_no_cookie_comes_back(lab):
    lab.receiver.reply = replying(OK + b"Set-Cookie: session=alice\r\nContent-Length: 0\r\n\r\n")
    async with lab.client() as client:
        await client.deliver()
        await client.deliver()
    assert ["cookie" in request.headers for request in lab.receiver.requests] == [False, False]


@pytest.mark.parametrize(
    ("head", "forever", "expected"),
    [
        (OK + b"Content-Encoding: gzip\r\nContent-Length: 9999999999\r\n\r\n", b"x" * 65536, Outcome.DELIVERED),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n", b"1\r\nx\r\n" * 9999, Outcome.DELIVERED),
        (b"", b"HTTP/1.1 102 Processing\r\n\r\n" * 999, Outcome.BAD_RESPONSE),
        (OK, b"Header: endless\r\n" * 999, Outcome.DELIVERED),
        (b"HTTP/1.1 200 ", b"endless" * 999, Outcome.BAD_RESPONSE),
    ],
    ids=["body", "chunks", "1xx", "headers", "status line"],
)
async def test_a_flood_is_cut_off(lab, head, forever, expected):
    written = []

    async def flood(request, writer):
        writer.write(head)
        for data in repeat(forever):
            writer.write(data)
            written.append(len(data))
            await writer.drain()
            await asyncio.sleep(0)

    lab.receiver.reply = flood
    async with lab.client(attempts=1) as client:
        assert await client.deliver() == (expected, 1)
        await until(lambda: not lab.receiver._open)
    assert sum(written) < 16 * 2**20  # what the kernel's buffers take


@pytest.mark.parametrize("drop", [b"x", b"HTTP/1.1 102 Processing\r\n\r\n"])
async def test_a_dripped_reply_does_not_outlast_the_deadline(lab, drop):
    async def drip(request, writer):
        writer.write(OK + b"Header: " if drop == b"x" else b"")
        while True:
            writer.write(drop)
            await writer.drain()
            await asyncio.sleep(0.05)

    lab.receiver.reply = drip
    async with lab.client(attempts=1, request_seconds=1) as client, asyncio.timeout(10):
        assert await client.deliver() == (Outcome.TIMEOUT, 1)


@pytest.mark.parametrize(
    "reply", [b"SSH-2.0\r\n\r\n", b"HTTP/1.1 101 Switching\r\nUpgrade: h2c\r\n\r\n", b"HTTP/1.1 200", CONTINUE, b""]
)
async def test_a_reply_that_is_no_http_is_retried(lab, reply):
    async def hang_up(request, writer):
        writer.write(reply)
        writer.close()

    lab.receiver.reply = hang_up
    async with lab.client() as client:
        assert await client.deliver() == (Outcome.BAD_RESPONSE, 3)


async def test_no_logger_sees_a_url_a_host_or_a_secret_and_the_applications_own_are_logged(lab, caplog):
    own(CLOSED)
    caplog.set_level(logging.DEBUG)
    echo = f"{URL}?sig=SECRET".encode()
    async with lab.client(None) as client:
        for host, reply in [
            (HOOKS, b"HTTP/1.1 302 Found\r\nLocation: " + echo + b"\r\n\r\n"),
            (HOOKS, echo + b"\r\n\r\n"),
            ("impostor.client.example", b""),
            ("closed.client.example", b""),
        ]:
            lab.names.records[host] = [CLOSED if host.startswith("closed") else PUBLIC4]
            lab.receiver.reply = replying(reply)
            await client.register(f"https://{host}/?sig=SECRET", token="SECRET", scheme="Bearer", credentials="SECRET")
            await client.deliver()
        seen = caplog.text + repr(client.reports) + repr(vars(client))

        lab.receiver.reply = replying(OK + b"Own: header\r\nContent-Length: 0\r\n\r\n")
        async with httpx.AsyncClient() as http:
            await http.post(f"https://{PUBLIC4}/own")

    assert all(category in seen for category in ("redirect", "bad_response", "tls_failed", "connect_failed"))
    assert "SECRET" not in seen
    assert "client.example" not in seen
    assert f"https://{PUBLIC4}/own" in caplog.text
    assert "(b'Own', b'header')" in caplog.text
