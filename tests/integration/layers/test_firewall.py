"""`netpolicy apply` on the real kernel. The namespace has nothing but these rules to stop it."""

import json
import socket
import subprocess
import threading
from collections import Counter
from contextlib import suppress

import pytest

from netpolicy import Policy
from netpolicy.core.ports import PROBE_SOURCES
from netpolicy.programs.log_firewall import new_refusals
from netpolicy.render.layers.nftables import executor_rules
from netpolicy.verify.prober import connect, https, lookup
from tests.lab.cache import run
from tests.lab.command import netpolicy
from tests.lab.network import machine, within
from tests.lab.world import CONTROL_PLANE, DECOYS, OTHER_DNS, PUBLIC4, PUBLIC6, STRANGER


@pytest.fixture
def agent(world):
    with machine("agent") as addresses:
        yield addresses


@pytest.fixture
def apply(agent, tmp_path):
    def apply(*target, **settings):
        file = tmp_path / "policy.json"
        file.write_text(json.dumps({"resolver": ["1.1.1.1"], "control_plane_cidrs": [CONTROL_PLANE], **settings}))
        return netpolicy("apply", "--policy", file, *(target or ("--netns", "agent")))

    return apply


def reach(address, port=443, **options):
    return within("agent", lambda: connect(address, port, **options))


def nft(*arguments):
    return within("agent", run, "nft", *arguments)


def test_n1_forbidden_ranges_are_refused_at_once(world, apply):
    assert {reach(address) for address in DECOYS.values()} == {"open"}
    assert world.settled_decoy_packets().keys() == DECOYS.keys()
    assert apply().returncode == 0
    assert {reach(address, udp=udp) for address in DECOYS.values() for udp in (False, True)} == {"ECONNREFUSED"}
    assert world.decoy_packets() == {}
    assert reach(PUBLIC4) == reach(PUBLIC6) == "open"


def test_other_ports_and_name_servers_are_refused(apply):
    others = [(PUBLIC4, 8443), (PUBLIC6, 8443), (OTHER_DNS, 53), ("1.1.1.1", 853)]
    assert {reach(*other) for other in others} == {"open"}
    apply()
    assert {reach(*other) for other in others} == {"ECONNREFUSED"}
    assert within("agent", lookup, "1.1.1.1", "v4.partner.example", "A")["addresses"] == [PUBLIC4]
    assert within("agent", lookup, OTHER_DNS, "v4.partner.example", "A")["addresses"] == []


def test_inbound_requests_work_and_loopback_needs_an_exception(agent, apply):
    apply()
    with within("agent", lambda: socket.create_server(("", 8080), family=socket.AF_INET6, dualstack_ipv6=True)):
        assert [connect(address, 8080) for address in agent] == ["open", "open"]
        assert [reach(address, 8080) for address in ("127.0.0.1", "::1", *agent)] == ["ECONNREFUSED"] * 4
        apply(exceptions=[{"host": "localhost", "address": "127.0.0.1", "port": 8080, "reason": 'a "sidecar"; $x'}])
        assert [reach("127.0.0.1", 8080), reach("::1", 8080)] == ["open", "ECONNREFUSED"]


def test_n4_partner_cidrs_hold_with_direct_egress(apply):
    assert reach(STRANGER) == reach(PUBLIC6) == "open"
    apply(partners=[{"cidrs": ["93.184.216.32/29"]}])
    assert [reach(PUBLIC4), reach(STRANGER), reach(PUBLIC6)] == ["open", "ECONNREFUSED", "ECONNREFUSED"]


@pytest.mark.parametrize("was_guarded", [False, True])
def test_a_flow_that_is_now_forbidden_is_cut(apply, was_guarded):
    if was_guarded:
        apply()
    kept, cut = (within("agent", socket.create_connection, (address, 443), 5) for address in (PUBLIC4, STRANGER))
    apply(deny_cidrs=[STRANGER])
    with kept, cut:
        cut.sendall(b"\x16")
        kept.sendall(b"\x16")
        with pytest.raises(ConnectionResetError):
            cut.recv(1)
        assert kept.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0


def test_reloading_opens_no_window(world, apply):
    apply()
    world.decoy_packets()
    stop, seen = threading.Event(), set()

    def hammer():
        while not stop.is_set():
            with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(PermissionError):
                seen.add("tried")
                probe.sendto(b"x", (DECOYS["private"], 9))

    thread = threading.Thread(target=within, args=("agent", hammer))
    thread.start()
    codes = {apply(deny_cidrs=[f"161.26.{number}.0/24"]).returncode for number in range(5)}
    stop.set()
    thread.join()
    assert (codes, seen, world.decoy_packets()) == ({0}, {"tried"}, {})


def test_other_tables_stay_and_a_bad_policy_changes_nothing(apply):
    nft("add", "table", "inet", "theirs")
    apply()
    before = nft("--stateless", "list", "ruleset")
    assert "table inet theirs" in before
    assert apply(deny_cidrs=["10.0.0.1/8"]).returncode == 2
    assert nft("--stateless", "list", "ruleset") == before


def test_a_process_names_its_namespace(apply):
    with within("agent", subprocess.Popen, ["sleep", "60"]) as process:
        done = apply("--pid", process.pid, "--json")
        process.kill()
    assert json.loads(done.stdout)["target"] == f"the namespace of process {process.pid}"
    assert within("agent", https, (DECOYS["metadata"], 443), "metadata.attacker.example") == "ECONNREFUSED"


def test_the_hosts_own_namespace_is_refused_unless_told(apply):
    """To a command started in `agent`, that namespace is the host's."""
    refused = within("agent", apply, "--netns", "agent")
    assert (refused.returncode, "--allow-host" in refused.stderr, nft("list", "tables")) == (2, True, "")
    assert within("agent", apply, "--netns", "agent", "--allow-host").returncode == 0
    assert "netpolicy" in nft("list", "tables")


def test_apply_works_where_the_first_process_cannot_be_read(apply, tmp_path):
    apply()
    nft("flush", "ruleset")
    blind = ("setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace")
    assert subprocess.run([*blind, "readlink", "/proc/1/ns/net"]).returncode == 1
    run(*blind, "netpolicy", "apply", "--netns", "agent", "--policy", tmp_path / "policy.json")
    assert "netpolicy" in nft("list", "tables")


def test_a_namespace_whose_packets_come_from_a_sandbox_is_refused(apply):
    """gVisor opens a packet socket, as a capture does, and then takes the link's addresses for its own stack."""
    with within("agent", socket.socket, socket.AF_PACKET, socket.SOCK_RAW) as packets:
        within("agent", packets.bind, ("eth0", 3))
        assert apply().returncode == 0
        within("agent", run, "ip", "address", "flush", "eth0", "scope", "global")
        done = apply()
    assert (done.returncode, "link eth0 of namespace 'agent' belongs to a sandbox" in done.stderr) == (2, True)


def test_a_namespace_that_holds_a_virtual_machines_tap_is_refused(apply):
    within("agent", run, "ip", "tuntap", "add", "tap0", "mode", "tap")
    assert "link tap0" in apply().stderr


def test_a_scan_fills_the_record_of_refusals_and_no_more(apply):
    apply()
    told = Counter()
    assert reach(DECOYS["metadata"], 80) == reach(DECOYS["metadata"], 80) == "ECONNREFUSED"
    assert reach(DECOYS["private6"], 53, udp=True) == reach(DECOYS["azure"], sources=PROBE_SOURCES) == "ECONNREFUSED"
    assert [line.rpartition(" ago=")[0] for line in within("agent", new_refusals, told)] == [
        f"denial=refused to={DECOYS['metadata']} protocol=tcp port=80 count=2",
        f"denial=refused to={DECOYS['private6']} protocol=udp port=53 count=1",
    ]
    assert within("agent", lambda: {connect(DECOYS["private"], port) for port in range(1, 1501)}) == {"ECONNREFUSED"}
    *destinations, overflow = within("agent", new_refusals, told)
    assert (len(destinations), overflow) == (1023, "denial=overflow count=477 ago=0")
    assert within("agent", new_refusals, told) == []


def test_the_rules_load_in_a_user_namespace():
    """As in a pod with `hostUsers: false`, where the kernel refuses any rule that rewrites a packet."""
    rules = executor_rules(Policy(resolver=["10.96.0.53"], gateway=["10.96.0.44", "fd00:96::44"]))
    load = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", "nft --file - && nft list tables"]
    assert run(*load, input=rules).split()[2::3] == ["netpolicy", "netpolicy_probe"]


def test_ordinary_sockets_may_have_the_probes_ports(agent, apply):
    """A pod may set ip_local_port_range to 1024 65535. Here every socket gets one of those ports."""
    apply()
    within("agent", run, "sysctl", "-w", f"net.ipv4.ip_local_port_range={PROBE_SOURCES[0]} {PROBE_SOURCES[-1]}")
    for address in (PUBLIC4, PUBLIC6):
        with within("agent", socket.create_connection, (address, 443), 10) as connection:
            assert connection.getsockname()[1] in PROBE_SOURCES
    assert within("agent", lookup, "1.1.1.1", "v4.partner.example", "A")["addresses"] == [PUBLIC4]
    assert reach(PUBLIC4, sources=PROBE_SOURCES) == "EHOSTUNREACH"
