"""A call that stays silent for longer than a NAT remembers, as one to a model API may."""

import asyncio
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from netpolicy import Policy
from netpolicy.core import ports
from netpolicy.render.layers.haproxy import haproxy_files
from netpolicy.render.layout import GATEWAY
from netpolicy.render.manifests.servers import SERVERS
from netpolicy.verify.gateway import proxy_header
from tests.lab.cache import run
from tests.lab.gateway import running
from tests.lab.network import configure, machine, within
from tests.lab.receiver import no_content
from tests.lab.world import OTHER_DNS, PUBLIC4

REMEMBERS, SILENCE, PATIENCE = 35, 38, 45  # seconds
NAT = """
table ip nat {
  chain out { type nat hook postrouting priority srcnat; oifname eth0 masquerade; }
  chain forgotten { type filter hook input priority filter; meta l4proto tcp drop; }
}
"""


@contextmanager
def behind_the_nat(name, number, edit):
    """Yields the address of a gateway that reaches the receiver only through the NAT."""
    with machine(name) as (address, _):
        run("ip", "-n", "nat", "link", "add", name, "type", "veth", "peer", "name", "out", "netns", name)
        configure("nat", name, [f"10.61.{number}.1/24"])
        configure(name, "out", [f"10.61.{number}.2/24"])
        run("ip", "-n", name, "route", "add", PUBLIC4, "via", f"10.61.{number}.1")
        files = haproxy_files(Policy(gateway=[address], resolver=[OTHER_DNS]))
        files["haproxy.cfg"] = edit(files["haproxy.cfg"])
        with running(SERVERS[GATEWAY].command, files, name, ports.GATEWAY_HEALTH):
            yield address


def call(gateway):
    with socket.create_connection((gateway, ports.GATEWAY_PINNED), PATIENCE) as plain:
        plain.sendall(proxy_header(PUBLIC4).encode())
        with ssl.create_default_context().wrap_socket(plain, server_hostname=PUBLIC4) as tls:
            tls.sendall(b"GET /silent HTTP/1.1\r\nHost: receiver\r\n\r\n")
            try:
                return tls.recv(12).decode()
            except TimeoutError:
                return "no answer"


def test_keepalives_make_a_nat_remember_a_silent_call(world, monkeypatch):
    async def late(request, writer):
        await asyncio.sleep(SILENCE)
        await no_content(request, writer)

    monkeypatch.setattr(world.receiver, "reply", late)
    with ExitStack() as stack:
        nat, _ = stack.enter_context(machine("nat"))
        within("nat", lambda: run("nft", "--file", "-", input=NAT))
        forgets = f"net.netfilter.nf_conntrack_tcp_timeout_established={REMEMBERS}"
        within("nat", run, "sysctl", "-w", "net.ipv4.ip_forward=1", forgets)  # both are the namespace's own
        gateways = [
            stack.enter_context(behind_the_nat("ours", 1, str)),
            stack.enter_context(behind_the_nat("control", 2, lambda text: text.replace("option srvtcpka", ""))),
        ]
        with ThreadPoolExecutor() as threads:
            assert list(threads.map(call, gateways)) == ["HTTP/1.1 204", "no answer"]
    assert [request.client for request in world.received("/silent")] == [nat, nat]
