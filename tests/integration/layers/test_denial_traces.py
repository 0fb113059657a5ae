"""What a denial leaves behind in the real resolver's log."""

import asyncio
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import dns.message
import dns.query

from executor_client.core.outcome import AttemptFailed
from executor_client.core.transport.lookup import Resolver
from netpolicy import Policy
from netpolicy.core import ports
from netpolicy.denials.advice import Adviser
from netpolicy.denials.lines import from_resolver
from netpolicy.render.layers.unbound import unbound_files
from netpolicy.render.layers.unbound_running import log_files, log_launcher
from netpolicy.render.layout import RESOLVER
from netpolicy.render.manifests.servers import SERVERS
from netpolicy.verify import prober
from tests.lab.container import in_image, write_config
from tests.lab.network import within
from tests.lab.waiting import eventually
from tests.lab.world import PUBLIC4, STRANGER
from tests.unit.cluster.fake import FakeCluster, guard_of

SETTINGS = {"partners": [{"host": "hooks.partner.example"}, {"host": "*.attacker.example"}]}
POLICY = Policy.parse(SETTINGS)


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


def test_a9_no_name_is_logged_for_a_client_whose_policy_lags(servers):
    hosts = ["stranger.example", "sub.hooks.partner.example", "private.attacker.example", "hooks.partner.example"]
    with logging_resolver(POLICY, servers[0]) as stop:
        for host in hosts:
            with suppress(AttemptFailed):
                asyncio.run(Resolver(Policy(resolver=[servers[0]])).lookup(host))
        log = stop()
    assert "denial=refused host=-" in log
    assert "denial=nxdomain host=-" in log
    assert "example" not in log.lower()
