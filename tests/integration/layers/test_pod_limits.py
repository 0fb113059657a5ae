"""One greedy pod, in a namespace of its own, beside an honest one in the lab's first."""

import json
import socket
import time
from contextlib import ExitStack, contextmanager, suppress

import dns.message
import dns.query
import pytest

from netpolicy import Policy
from netpolicy.core import ports
from netpolicy.render.layers.capacity import Capacity
from netpolicy.render.layers.pod_limits import RESOLVER_CONNECTIONS_PER_POD, TABLE, gateway_limits, resolver_limits
from netpolicy.verify.gateway import proxy_header
from netpolicy.verify.prober import https
from tests.integration.layers.test_gateway import HOOKS, Gateway
from tests.lab.cache import run
from tests.lab.gateway import client_hello, gateway_metrics, running_gateway, running_resolver, socket_memory
from tests.lab.network import machine, own, within
from tests.lab.waiting import eventually
from tests.lab.world import OTHER_DNS, PUBLIC4

SMALL = Capacity(connections_per_pod=20, connections=100, queries_per_second=200)
REFUSED = 'denials_total{reason="pod_limit"}'
LISTENERS = [port for each in (ports.GATEWAY_PINNED, ports.GATEWAY_SNI) for port in (each, ports.RARE[each])]
CLOSED = ("closed", "ECONNRESET", "EPIPE", "ENOTCONN")
QUERY = dns.message.make_query(HOOKS, "A")


@pytest.fixture(scope="module")
def greedy(world):
    with machine("greedy") as addresses:
        yield addresses


@pytest.fixture
def hold():
    """Opens connections from the greedy pod, which stay open until `hold.release()`."""
    with ExitStack() as held:

        def hold(address, port, count, first=b""):
            def connect():
                connection = held.enter_context(socket.create_connection((address, port), 30))
                with suppress(OSError):
                    connection.sendall(first)
                return connection

            return within("greedy", lambda: [connect() for _ in range(count)])

        hold.release = held.close
        yield hold


@contextmanager
def firewall(rules):
    within("servers", lambda: run("nft", "--file", "-", input=rules))
    yield
    within("servers", run, "nft", "delete", "table", "inet", TABLE)


@contextmanager
def limited(world, servers, capacity=SMALL):
    policy = Policy(gateway=servers, resolver=[OTHER_DNS])
    with firewall(gateway_limits(capacity)), running_gateway(policy, "servers", capacity) as log:
        yield Gateway(world, servers[0], log)


def shows(gateway, **expected):
    return eventually(lambda: expected.items() <= gateway_metrics(gateway.address).items(), 60)


class TestGateway:
    def test_idle_connections_count_on_every_port_and_only_their_pod_is_refused(self, world, servers, greedy, hold):
        with limited(world, servers) as gateway:
            for address in servers:
                for port in LISTENERS:
                    hold(address, port, 30)
            shows(gateway, connections=40, busiest_pod_connections=20, pod_connections_limit=20, **{REFUSED: 200})
            assert gateway.pinned(HOOKS, PUBLIC4) == gateway.by_sni("v4.partner.example") == PUBLIC4
            assert within("greedy", https, (gateway.address, ports.GATEWAY_SNI), HOOKS) in CLOSED
            refusals = [line.split() for line in gateway.log.read_text().splitlines() if "denial=pod_limit" in line]
            assert {fields[1] for fields in refusals} == {f"from={address}" for address in greedy}

            hold.release()
            shows(gateway, connections=0)
            assert within("greedy", https, (gateway.address, ports.GATEWAY_SNI), HOOKS) == "handshake"

    def test_a_proxy_header_neither_escapes_the_count_nor_shifts_it(self, world, servers, greedy, hold):
        with limited(world, servers) as gateway:
            honest = gateway.address.removesuffix("2") + "1"
            for claimed in [honest] * 25 + [f"10.9.9.{number}" for number in range(25)]:
                hold(gateway.address, ports.GATEWAY_PINNED, 1, f"PROXY TCP4 {claimed} {PUBLIC4} 1 443\r\n".encode())
            shows(gateway, **{REFUSED: 30})
            assert gateway.pinned(HOOKS, PUBLIC4) == PUBLIC4

    def test_a_full_gateway_is_healthy_and_says_that_it_is_full(self, world, servers, greedy, hold):
        with limited(world, servers, Capacity(connections_per_pod=30, connections=40)) as gateway:
            for address in servers:
                hold(address, ports.GATEWAY_PINNED, 30)
            shows(gateway, connections=40, connections_limit=40)
            [health] = hold(gateway.address, ports.GATEWAY_HEALTH, 1, b"GET /healthz HTTP/1.0\r\n\r\n")
            assert b" 200 " in health.recv(100)

    def test_connections_stalled_both_ways_stay_within_their_share_of_memory(self, world, servers, greedy, hold):
        own(source := "93.184.216.201")
        with limited(world, servers) as gateway, socket.create_server((source, 443)) as server, ExitStack() as stack:
            opening = proxy_header(source).encode() + client_hello(b"downloads.example")
            near = hold(gateway.address, ports.GATEWAY_PINNED, SMALL.connections_per_pod, opening)
            ends = near + [stack.enter_context(server.accept()[0]) for _ in near]
            for end in ends:
                end.setblocking(False)
            for _ in range(20):  # a brisk start, on which Linux would enlarge the buffers
                pump(ends, lambda end: end.send(bytes(2**18)))
                pump(ends, lambda end: end.recv(2**20))
            eventually(lambda: not pump(ends, lambda end: end.send(bytes(2**18))))
            one_address = (SMALL.memory - Capacity(0, SMALL.connections).memory) / 2
            assert one_address / 4 < socket_memory("servers") < one_address

    def test_a_stream_outlasts_the_silence_that_ends_an_idle_connection(self, world, servers, greedy, hold):
        own(source := "93.184.216.202")
        with limited(world, servers) as gateway, socket.create_server((source, 443)) as server:
            hello = client_hello(b"stream.example")
            [near] = hold(gateway.address, ports.GATEWAY_PINNED, 1, proxy_header(source).encode() + hello)
            with server.accept()[0] as far:
                assert far.recv(4096) == hello
                time.sleep(2)
                [idle] = hold(gateway.address, ports.GATEWAY_PINNED, 1)
                idle.settimeout(120)
                with suppress(ConnectionResetError):
                    assert idle.recv(1) == b""
                far.sendall(b"answer")
                assert near.recv(4096) == b"answer"
                near.sendall(b"question")
                assert far.recv(4096) == b"question"

    def test_names_that_never_resolve_hold_up_their_own_pod_alone(self, world, servers, greedy, hold, monkeypatch):
        answer, unanswered = world.dns.answer, set()

        def never_for_the_greedy(query):
            name = str(query.question[0].name)
            return unanswered.add(name) if name.startswith("slow") else answer(query)

        monkeypatch.setattr(world.dns, "answer", never_for_the_greedy)
        with limited(world, servers, Capacity(queries_per_second=200)) as gateway:
            for number in range(200):
                hold(gateway.address, ports.GATEWAY_SNI, 1, client_hello(b"slow%d.example" % number))
            eventually(lambda: unanswered)
            assert gateway.by_sni("v4.partner.example") == PUBLIC4
            assert len(unanswered) < 50


def pump(ends, move):
    """Whether any end moved a byte."""
    moved = False
    for end in ends:
        with suppress(BlockingIOError):
            moved |= bool(move(end))
    return moved


def stopped(comment):
    """How many packets the resolver's firewall has stopped under these rules."""
    listing = json.loads(within("servers", run, "nft", "--json", "list", "chain", "inet", TABLE, "each_pod"))
    rules = [item["rule"] for item in listing["nftables"] if item.get("rule", {}).get("comment") == comment]
    return sum(part["counter"]["packets"] for rule in rules for part in rule["expr"] if "counter" in part)


class TestResolver:
    @pytest.fixture(autouse=True)
    def _resolver(self, servers, greedy):
        with firewall(resolver_limits(SMALL)), running_resolver(Policy(), "servers"):
            yield

    @pytest.mark.parametrize("port", [ports.DNS, ports.RARE[ports.DNS]])
    @pytest.mark.parametrize("family", [0, 1], ids=["IPv4", "IPv6"])
    def test_a_flood_of_queries_is_cut_to_the_limit(self, servers, family, port):
        def flood(count):
            with socket.socket((socket.AF_INET, socket.AF_INET6)[family], socket.SOCK_DGRAM) as sender:
                for _ in range(count):
                    sender.sendto(wire, (servers[family], port))

        wire, start = QUERY.to_wire(), time.monotonic()
        assert within("greedy", dns.query.udp, QUERY, servers[family], 30).answer
        within("greedy", flood, SMALL.queries_per_second)
        assert stopped("queries") == 0
        within("greedy", flood, 20_000)
        assert 20_000 - stopped("queries") <= SMALL.queries_per_second * (2 + time.monotonic() - start)
        assert eventually(lambda: answered(servers[family]))

    def test_idle_connections_leave_room_for_others(self, servers, hold):
        for address in servers:
            connections = hold(address, ports.DNS, RESOLVER_CONNECTIONS_PER_POD)
            with pytest.raises(ConnectionRefusedError):
                hold(address, ports.DNS, 1)
            assert dns.query.tcp(QUERY, address, 30).answer
        for connection in connections:
            connection.close()
        eventually(lambda: within("greedy", socket.socket, socket.AF_INET6).connect_ex((servers[1], ports.DNS)) == 0)

    def test_queries_packed_into_one_connection_are_cut_too(self, servers, hold):
        hold(servers[0], ports.DNS, 8, QUERY.to_wire(prepend_length=True) * 1000)
        eventually(lambda: stopped("bytes"))
        assert dns.query.tcp(QUERY, servers[0], 30).answer


def answered(address):
    with suppress(dns.exception.Timeout):
        return dns.query.udp(QUERY, address, 1).answer
