"""What a denial leaves behind in the real resolver's log and in the real kernel's counters."""

import asyncio
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import dns.message
import dns.query
import pytest

from executor_client.core.outcome import AttemptFailed
from executor_client.core.transport.lookup import Resolver
from netpolicy import Policy
from netpolicy.core import ports
from netpolicy.denials.advice import Adviser
from netpolicy.denials.firewall import marked_packets
from netpolicy.denials.lines import from_resolver
from netpolicy.render.layout import RESOLVER
from netpolicy.render.nftables import executor_rules
from netpolicy.render.servers import SERVERS
from netpolicy.render.unbound import unbound_files
from netpolicy.render.unbound_running import log_files, log_launcher
from netpolicy.verify import prober
from tests.lab import release
from tests.lab.cache import run
from tests.lab.container import in_image, write_config
from tests.lab.network import machine, within
from tests.lab.waiting import eventually
from tests.lab.world import DECOYS, PUBLIC4, STRANGER
from tests.unit.cluster.fake import FakeCluster, guard_of

SETTINGS = {"partners": [{"host": "hooks.partner.example"}, {"host": "*.attacker.example"}]}
POLICY = Policy.parse(SETTINGS)
RELEASED_LOOKUP = """
import asyncio, sys
from executor_client.transport.lookup import Resolver
from netpolicy import Policy
async def main():
    for host in sys.argv[2:]:
        print(await asyncio.gather(Resolver(Policy(resolver=[sys.argv[1]])).lookup(host), return_exceptions=True))
asyncio.run(main())
"""


def ask(server, name):
    """As the C libraries do."""
    return dns.query.udp(dns.message.make_query(name, "A"), server, timeout=10)


@contextmanager
def logging_resolver(policy, address):
    """Started as in its pod. Yields a function that stops it, and gives its whole log."""
    files = unbound_files(policy) | log_files()
    command = [*log_launcher(files), *SERVERS[RESOLVER].command]
    with tempfile.TemporaryDirectory() as folder:
        command = in_image(command, write_config(Path(folder), files))
        server = within("servers", lambda: subprocess.Popen(command, stderr=subprocess.PIPE, text=True))

        def stop():
            server.terminate()
            return server.communicate(timeout=30)[1]

        with server:
            try:
                eventually(lambda: prober.connect(address, ports.DNS) == "open", 30)
                yield stop
                assert server.returncode in (0, None)
            finally:
                server.terminate()


def denied(log):
    return [found[1] for line in log.splitlines() if (found := from_resolver(line, POLICY))]


def test_a_refused_name_is_logged_and_the_advice_allows_it(world, servers):
    world.dns.records["sub.hooks.partner.example"] = [PUBLIC4]
    with logging_resolver(POLICY, servers[0]) as stop:
        assert ask(servers[0], "hooks.partner.example").answer
        assert prober.lookup(servers[0], "metadata.google.internal", "A")["code"] == "REFUSED"
        for name in ("stranger.example", "sub.hooks.partner.example", "db.internal", r"a\027\010b.example"):
            assert not ask(servers[0], name).answer
        found = denied(stop())
    assert [(each.host, each.reason) for each in found] == [
        ("stranger.example", "not_partner"),
        ("sub.hooks.partner.example", "not_partner"),
        ("db.internal", "internal_name"),
        ("a??b.example", "not_partner"),
    ]

    advice = [Adviser(FakeCluster(), guard_of(POLICY)).on(each).add for each in found]
    opened = Policy.parse(SETTINGS | {"egress_hosts": [host for add in advice if add for host in add["egress_hosts"]]})
    with logging_resolver(opened, servers[0]):
        answers = [prober.lookup(servers[0], each.host, "A")["addresses"] for each in found[:2]]
    assert answers == [[STRANGER], [PUBLIC4]]


@pytest.mark.parametrize("version", ["this", "released"])
def test_a9_no_name_is_logged_for_a_client_whose_policy_lags(servers, version):
    hosts = ["stranger.example", "sub.hooks.partner.example", "private.attacker.example", "hooks.partner.example"]
    with logging_resolver(POLICY, servers[0]) as stop:
        if version == "released":
            release.python("-c", RELEASED_LOOKUP, servers[0], *hosts)
        for host in hosts if version == "this" else ():
            with suppress(AttemptFailed):
                asyncio.run(Resolver(Policy(resolver=[servers[0]])).lookup(host))
        log = stop()
    assert "denial=refused host=-" in log
    assert "denial=nxdomain host=-" in log
    assert "example" not in log.lower()


def test_the_firewall_counts_its_own_refusals_and_no_probes(world):
    sidecar = {"host": "localhost", "address": "127.0.0.1", "port": 9090, "reason": "Not running"}

    def counted(*arguments, **options):
        def count():
            return marked_packets("".join(Path("/proc/thread-self/net", n).read_text() for n in ("netstat", "snmp6")))

        before = count()
        assert prober.connect(*arguments, **options) == "ECONNREFUSED"
        return count() - before

    def check():
        assert counted(DECOYS["private"], 5432) == 0  # by the far end, since there are no rules yet
        run("nft", "--file", "-", input=executor_rules(Policy(exceptions=[sidecar])))
        for address in (DECOYS["private"], DECOYS["private6"]):
            for udp in (False, True):
                assert counted(address, 5432, udp=udp) >= 1
                assert counted(address, 5432, ports.PROBE_SOURCES, udp=udp) == 0
        assert counted("127.0.0.1", 9090) == 0

    with machine("counted"):
        within("counted", check)
