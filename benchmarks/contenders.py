"""The senders that are compared. Each is an a2a-sdk push sender, with its defaults."""

import asyncio
import socket
import ssl
from collections import defaultdict
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import dns.message
import httpx
import ssrfguard.httpx
from a2a.server.tasks import BasePushNotificationSender, InMemoryPushNotificationConfigStore, InMemoryTaskStore
from httpx_secure import httpx_ssrf_protection

from benchmarks.servers import DNS, RECEIVER4
from executor_client import Outcome
from executor_client.a2a import PushGuard


@dataclass
class Contender:
    tasks: InMemoryTaskStore = field(default_factory=InMemoryTaskStore)
    options: dict = field(default_factory=dict)
    flush: Any = lambda: asyncio.sleep(0)
    delivered: int = 0


@asynccontextmanager
async def guard(policy=None, limits=None, **options):
    def count(report):
        contender.delivered += report.category is Outcome.DELIVERED

    contender = Contender()
    options |= {"policy": policy, "limits": limits, "on_report": count, "drain_seconds": 0}
    async with PushGuard(contender.tasks, **options) as push_guard:
        contender.options, contender.flush = push_guard.handler_options, push_guard.flush
        yield contender


@asynccontextmanager
async def _sdk_sender_on(http):
    async def count(response):
        contender.delivered += response.is_success

    http.event_hooks["response"].append(count)
    configs = InMemoryPushNotificationConfigStore()
    contender = Contender(
        options={"push_config_store": configs, "push_sender": BasePushNotificationSender(http, configs)}
    )
    async with http:
        yield contender


def stock():
    return _sdk_sender_on(httpx.AsyncClient())


def with_ssrfguard():
    return _sdk_sender_on(ssrfguard.httpx.AsyncClient(policy=ssrfguard.Policy()))


def with_httpx_secure():
    return _sdk_sender_on(httpx_ssrf_protection(httpx.AsyncClient()))


class _Floor:
    """Two UDP exchanges and one TLS exchange of prepared bytes. It parses and checks nothing."""

    def __init__(self, contender):
        self.contender, self.tls = contender, ssl.create_default_context()
        self.requests, self.idle = {}, defaultdict(list)

    async def set_info(self, task_id, config, context):
        url = urlsplit(config.url)
        queries = [dns.message.make_query(url.hostname, kind).to_wire() for kind in ("A", "AAAA")]
        head = f"POST {url.path} HTTP/1.1\r\nHost: {url.hostname}\r\nContent-Length: 1024\r\n\r\n"
        self.requests[task_id] = url.hostname, queries, head.encode() + bytes(1024)

    async def send_notification(self, task_id, event):
        host, queries, request = self.requests[task_id]
        with socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as udp:
            for query in queries:
                udp.sendto(query, (DNS, 53))
            for _ in queries:
                await asyncio.get_running_loop().sock_recv(udp, 512)
        if not self.idle[host]:
            self.idle[host].append(await asyncio.open_connection(RECEIVER4, 443, ssl=self.tls, server_hostname=host))
        reader, writer = connection = self.idle[host].pop()
        writer.write(request)
        reply = await reader.read(4096)
        self.contender.delivered += reply.startswith(b"HTTP/1.1 2")
        self.idle[host].append(connection)

    def close(self):
        for _, writer in (connection for connections in self.idle.values() for connection in connections):
            writer.transport.abort()


@asynccontextmanager
async def floor():
    contender = Contender()
    with closing(_Floor(contender)) as both:
        contender.options = {"push_config_store": both, "push_sender": both}
        yield contender
