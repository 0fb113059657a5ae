"""The gateway alone: its memory under many open streams, and what it costs a new connection."""

import asyncio
import re
import socket
import ssl
import time
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from benchmarks.servers import DOMAIN, EVENT, RECEIVER4
from benchmarks.stage import DIRECT, GATEWAY, GUARDED, perform
from netpolicy.core import ports
from netpolicy.render.layers.capacity import MIB, Capacity
from netpolicy.verify.gateway import proxy_header
from tests.lab.cache import run
from tests.lab.gateway import gateway_metrics, socket_memory
from tests.lab.network import configure, within
from tests.lab.waiting import eventually

HOST = f"one.{DOMAIN}"
STREAMS, STALLED, PODS = 5000, 160, 6
ROUNDS, CONNECTIONS, AT_ONCE = 15, 400, 8


def request(path):
    return f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: 0\r\n\r\n".encode()


def gateway_memory():
    """MiB in its processes, and in its sockets' buffers."""
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in run("ip", "netns", "pids", GATEWAY).split())
    processes = sum(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) for status in statuses) / 1024
    return processes, socket_memory(GATEWAY) / MIB


def pod_addresses():
    """Further addresses of the guarded namespace. To the gateway each is a pod."""
    subnet = re.search(r"inet (\d+\.\d+\.\d+)", within(GUARDED, run, "ip", "-4", "address", "show", "eth0"))[1]
    addresses = [f"{subnet}.{100 + number}" for number in range(PODS)]
    configure(GUARDED, "eth0", addresses)
    return addresses


def open_streams(policy):
    tls, pods = ssl.create_default_context(), pod_addresses()

    def opened(count, path):
        def start(pod):
            plain = socket.create_connection((RECEIVER4, ports.HTTPS), 60, (pod, 0))
            connection = held.enter_context(tls.wrap_socket(plain, server_hostname=HOST))
            connection.sendall(request(path))
            assert connection.recv(4096).startswith(b"HTTP/1.1 200")
            return connection

        return within(GUARDED, lambda: [start(pod) for pod in islice(cycle(pods), count)])

    def report(state):
        processes, buffers = gateway_memory()
        print(f"{state:32}{connections():8}{processes:11.0f}{buffers:9.0f}{processes + buffers:7.0f}")

    def connections():
        return gateway_metrics(policy.gateway[0])["connections"]

    def two_events_each():
        for stream in streams * 2:
            assert stream.recv(4096) == EVENT

    print(f"\nOpen streams of unmodified clients, in MiB; the gateway's limit is {Capacity().memory_quantity}")
    print(f"{'':32}{'open':>8}{'processes':>11}{'sockets':>9}{'sum':>7}")
    with ExitStack() as held:
        report("idle")
        streams = opened(STREAMS, "/stream")
        two_events_each()
        report(f"{STREAMS} streams")
        opened(STALLED, "/huge")
        time.sleep(10)  # for their buffers to fill
        report(f"and {STALLED} stalled downloads")
    eventually(lambda: connections() == 0)


async def connecting(address, port, header):
    """Seconds for one connection: a full TLS handshake, one request and its answer."""
    tls, loop, remaining = ssl.create_default_context(), asyncio.get_running_loop(), iter(range(CONNECTIONS))

    async def client():
        for _ in remaining:
            plain = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            plain.setblocking(False)
            await loop.sock_connect(plain, (address, port))
            await loop.sock_sendall(plain, header)
            reader, writer = await asyncio.open_connection(sock=plain, ssl=tls, server_hostname=HOST)
            writer.write(request("/204"))
            assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 204")
            writer.close()
            await writer.wait_closed()

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(AT_ONCE)))
    return (time.perf_counter() - start) / CONNECTIONS


def new_connections(policy):
    field = {
        "direct": (DIRECT, RECEIVER4, ports.HTTPS, b""),
        "gateway, pinned": (GUARDED, str(policy.gateway[0]), ports.GATEWAY_PINNED, proxy_header(RECEIVER4).encode()),
        "gateway, unmodified client": (GUARDED, RECEIVER4, ports.HTTPS, b""),
    }
    rounds = [[perform(connecting, *way, namespace=where) for where, *way in field.values()] for _ in range(ROUNDS)]
    print(f"\nNew TLS connections, {AT_ONCE} at once\n{'':32}{'a second':>9}{'x direct':>9}{'(range)':>14}")
    for place, name in enumerate(field):
        rate, ratios = 1 / median(each[place] for each in rounds), sorted(each[0] / each[place] for each in rounds)
        print(f"{name:32}{rate:9.0f}{median(ratios):9.2f}{ratios[0]:9.2f}-{ratios[-1]:.2f}")
