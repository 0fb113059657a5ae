"""A host is reached through the gateway if any address that the policy allows it is alive."""

import os
import signal
from pathlib import Path

import pytest

from netpolicy import Policy
from netpolicy.core import ports
from tests.integration.layers.test_gateway import HOOKS, Gateway, started
from tests.lab.cache import run
from tests.lab.gateway import running_gateway, running_resolver
from tests.lab.network import machine
from tests.lab.waiting import eventually
from tests.lab.world import DECOYS, OTHER_DNS, PUBLIC4, PUBLIC6, STRANGER

SILENT = [f"93.184.217.{number}" for number in range(1, 100)]
REFUSING = OTHER_DNS
HOSTS = {
    "a silent one first": ([SILENT[0], PUBLIC4], PUBLIC4),
    "a refusing one first": ([REFUSING, PUBLIC4], PUBLIC4),
    "a dead A and a live AAAA": ([SILENT[1], PUBLIC6], PUBLIC6),
    "one alive of 100": ([*SILENT, PUBLIC4], PUBLIC4),
    "forbidden ones beside it": ([DECOYS["metadata"], DECOYS["private6"], SILENT[2], PUBLIC6], PUBLIC6),
}


@pytest.fixture(scope="module", autouse=True)
def _silence(world):
    chain = f"type filter hook prerouting priority raw; ip daddr {SILENT[0]}-{SILENT[-1]} drop;"
    run("nft", "--file", "-", input=f"table ip silent {{ chain silence {{ {chain} }}; }}")
    yield
    run("nft", "delete", "table", "ip", "silent")


@pytest.fixture
def hooks_at(world, monkeypatch):
    """Gives the host these addresses, which the name server then lists in this order."""
    monkeypatch.setattr("dns.rdataset.random.shuffle", lambda _: None)
    return lambda addresses: monkeypatch.setitem(world.dns.records, HOOKS, addresses)


@pytest.mark.parametrize("case", HOSTS)
def test_for_an_unmodified_client_and_a_partner_by_name(world, servers, hooks_at, case):
    addresses, alive = HOSTS[case]
    hooks_at(addresses)
    with started(world, servers, partners=[{"host": HOOKS}]) as gateway:
        assert gateway.by_sni(HOOKS) == gateway.pinned(HOOKS, SILENT[0]) == alive


def test_a_long_answer_comes_through_the_resolver(world, servers, hooks_at):
    hooks_at([*(f"2606:2800:221::{number}" for number in range(1, 100)), PUBLIC6])
    with machine("resolver") as resolver:
        policy = Policy(gateway=servers, resolver=resolver[:1])
        with running_resolver(policy, "resolver"), running_gateway(policy, "servers") as log:
            assert Gateway(world, servers[0], log).by_sni(HOOKS) == PUBLIC6


def test_an_address_outside_a_partners_ranges_is_no_way_out(world, servers, hooks_at):
    hooks_at([STRANGER, SILENT[0], PUBLIC4])
    with started(world, servers, partners=[{"host": HOOKS, "cidrs": [SILENT[0], PUBLIC4]}]) as gateway:
        assert gateway.by_sni(HOOKS) == PUBLIC4
    with started(world, servers, partners=[{"host": HOOKS, "cidrs": [REFUSING]}]) as gateway:
        assert gateway.by_sni(HOOKS) == "alert"


def test_with_every_address_dead_the_connection_is_closed(world, servers, hooks_at):
    hooks_at([REFUSING, str(Policy().upstreams[0].address)])
    with started(world, servers) as gateway:
        assert gateway.by_sni(HOOKS) in ("closed", "ECONNRESET")


def test_v3_a_probe_makes_the_gateway_try_no_address(world, servers, hooks_at):
    hooks_at(SILENT[:2])
    with started(world, servers, partners=[{"host": HOOKS}]) as gateway:
        assert gateway.pinned(HOOKS, PUBLIC4, source=ports.PROBE_SOURCES[0]) == "not TLS"


def choosers():
    found = run("ps", "-e", "-ww", "-o", "pid=,args=").splitlines()
    return [int(line.split()[0]) for line in found if line.split()[1:4] == ["python3", "-I", "choose_address.py"]]


def test_the_gateway_outlives_its_chooser_and_starts_another(world, servers, hooks_at):
    with started(world, servers) as gateway:
        [first] = [pid for pid in choosers() if Path(f"/proc/{pid}/cwd").samefile(gateway.log.parent)]
        os.kill(first, signal.SIGKILL)
        eventually(lambda: first not in choosers(), pause=0.01)
        assert gateway.by_sni("v4.partner.example") == PUBLIC4
        assert gateway.by_sni("metadata.attacker.example") == "alert"
        hooks_at([REFUSING, PUBLIC6])
        eventually(lambda: gateway.by_sni(HOOKS) == PUBLIC6)
