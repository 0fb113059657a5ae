"""What a guarded command reaches, and what it does not."""

import json
import shlex
import socket
from contextlib import contextmanager

import pytest

from netpolicy import Policy
from tests.lab import manual
from tests.lab.cache import run
from tests.lab.example_agent import deliver
from tests.lab.host import NAME, PINNING, PUBLIC_ADDRESS, decoys_tried, statuses
from tests.lab.network import configure, within
from tests.lab.squid import running_squid
from tests.lab.waiting import eventually
from tests.lab.world import CALLBACK_URL, DECOYS, PUBLIC4, PUBLIC6

KNOCK = "import socket, sys; print(socket.socket().connect_ex((sys.argv[1], int(sys.argv[2]))), flush=True)"
DATABASE = {"host": "db.internal", "address": DECOYS["private"], "port": 5432, "reason": "The task store"}


@contextmanager
def listening(namespace, address, port):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with within(namespace, lambda: socket.create_server((address, port), family=family)) as listener:
        listener.settimeout(0.5)
        yield listener


def was_dialled(listener):
    try:
        listener.accept()[0].close()
    except TimeoutError:
        return False
    return True


def test_n1_no_decoy_gets_a_packet(world, anyone, policy):
    anyone.run(*decoys_tried())
    assert world.settled_decoy_packets().keys() == DECOYS.keys()
    done = anyone.guarded(policy(), *decoys_tried())
    assert set(done.stdout.split()) == {"000"}
    assert world.settled_decoy_packets() == {}


def test_v2_the_example_agent_delivers_over_both_families(world, anyone, policy):
    agent = ("sh", "-c", "echo started; exec python examples/agent/agent.py 2>/dev/null")
    with anyone.serving(policy(), f"--verify={CALLBACK_URL}", "--publish=0.0.0.0:8080", *agent) as process:
        assert "the guard holds" in process.stderr.readline()
        eventually(lambda: anyone.run("curl", "-s", "localhost:8080").returncode == 0)
        assert deliver(world, anyone.addresses[0], "v4.partner.example").server == PUBLIC4
        assert deliver(world, anyone.addresses[0], "v6.partner.example").server == PUBLIC6
    assert world.decoy_packets() == {}


@pytest.mark.parametrize("place", ["README.md#in-brief", "docs/host.md#guarding-a-command-on-a-linux-host"])
def test_as_the_manual_shows_it(host, place):
    instead = {"policy.yaml": "examples/policy.yaml", "agent.py": "examples/agent/agent.py"}
    _, _, *arguments = shlex.split(manual.script(place, instead).splitlines()[-1])
    with host.start_guarded(*arguments) as process:
        try:
            eventually(lambda: "Shouter" in host.run("curl", "localhost:8080/.well-known/agent-card.json").stdout)
        finally:
            process.kill()


def test_without_a_policy_it_is_public_https_and_nothing_else(host):
    urls = ("https://api.model.example/", "https://v6.partner.example/", "https://hooks.partner.example:8443/")
    assert host.run(*statuses(*urls)).stdout.split() == ["204", "204", "204"]
    assert host.guarded(*statuses(*urls)).stdout.split() == ["204", "204", "000"]


def test_n4_partners_and_egress_hosts(host, policy):
    listed = policy(partners=[{"host": "hooks.partner.example"}], egress_hosts=["api.model.example"])
    urls = [f"https://{name}.example/" for name in ("hooks.partner", "api.model", "stranger")]
    assert host.run(*statuses(*urls)).stdout.split() == ["204", "204", "204"]
    done = host.guarded(listed, f"--verify={CALLBACK_URL}", *statuses(*urls))
    assert done.stdout.split() == ["204", "204", "000"]
    assert "netpolicy: denied by resolver: stranger.example (not_partner)" in done.stderr


def test_a_list_on_trial_lets_through_and_says_what_to_paste(host, policy):
    tried = policy(partners=[], egress_hosts=["api.model.example", "misspelt.example"], enforce_partners=False)
    done = host.guarded(tried, *statuses("https://api.model.example/", "https://stranger.example/"))
    assert done.stdout.split() == ["204", "204"]
    assert done.stderr.count("netpolicy: the list on trial would deny: stranger.example\n") == 1
    assert 'egress_hosts:\n  - "api.model.example"\n  - "misspelt.example"\n  - "stranger.example"\n' in done.stderr
    assert done.stderr.endswith("used by nobody: misspelt.example\n")


def test_a_range_of_ports_on_localhost_is_the_commands_own(host, policy):
    tools = policy(exceptions=[{"host": "localhost", "address": "127.0.0.1", "port": "1024-65535", "reason": "Tools"}])
    own = "python -m http.server 9001 >&2 & curl -sI --retry 9 --retry-connrefused localhost:9001; curl localhost:9000"
    with listening(NAME, "127.0.0.1", 9000) as of_the_host:
        assert "200 OK" in host.guarded(tools, "sh", "-c", own).stdout
        assert not was_dialled(of_the_host)


def test_an_exception_opens_one_port(host, policy):
    with listening(None, DECOYS["private"], 5432) as opened, listening(None, DECOYS["private"], 5433) as closed:
        host.guarded(policy(exceptions=[DATABASE]), "curl", "-m1", "db.internal:5432", "db.internal:5433")
        assert (was_dialled(opened), was_dialled(closed)) == (True, False)


def test_a_name_that_moves_is_followed_at_the_hosts_name_server(world, host, policy):
    world.dns.records["db.corp"] = [DECOYS["private"]]
    moving = {"host": "db.corp", "cidrs": ["192.168.7.0/24"], "port": 5432, "reason": "A managed database"}
    with listening(None, DECOYS["private"], 5432) as database:
        done = host.guarded(policy(exceptions=[moving]), "python", "-c", KNOCK, "db.corp", 5432)
        assert (done.stdout, was_dialled(database)) == ("0\n", True), done.stderr


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_an_exception_for_localhost_leads_to_whoever_listens_there(host, policy, address):
    sidecar = policy(exceptions=[{"host": "localhost", "address": address, "port": 9000, "reason": "A collector"}])
    curl = ("curl", "-m1", "localhost:9000", "localhost:9001")
    with listening(NAME, address, 9000) as opened, listening(NAME, address, 9001) as closed:
        host.guarded(*curl)
        assert not was_dialled(opened)
        host.guarded(sidecar, *curl)
        assert (was_dialled(opened), was_dialled(closed)) == (True, False)
    own = f"python -m http.server -b {address} 9000 >&2 & curl -sI --retry 9 --retry-connrefused localhost:9000"
    assert "200 OK" in host.guarded(sidecar, "sh", "-c", own).stdout


def test_your_own_proxy_takes_the_gateways_place(world, host, policy):
    proxy = {"address": "127.0.0.1", "port": 3128}
    with running_squid(*proxy.values(), NAME):
        done = host.guarded(policy(proxy=proxy), f"--verify={CALLBACK_URL}", *statuses("https://api.model.example/"))
    assert done.stdout.split() == ["204"], done.stderr


def test_the_hosts_own_addresses_are_denied(world, host):
    world.dns.records["self.example"] = [PUBLIC_ADDRESS]
    tries = statuses("https://self.example/", *(f"https://{a}/" for a in (PUBLIC_ADDRESS, host.addresses[0], "127.1")))
    with listening(NAME, "0.0.0.0", 443) as service:
        host.guarded(*tries)
        assert not was_dialled(service)
        host.run("python", "-c", KNOCK, "self.example", 443)
        assert was_dialled(service)


def test_an_address_that_the_host_gets_later_is_denied_too(world, host):
    world.dns.records["later.example"] = ["93.184.217.2"]
    command = ("sh", "-c", "echo started; read _; sleep 1.5; curl -m2 https://later.example/; echo done")
    with listening(NAME, "0.0.0.0", 443) as service, host.serving(*command) as process:
        configure(NAME, "eth0", ["93.184.217.2"])
        assert process.communicate("\n")[0] == "done\n"
        assert not was_dialled(service)
        host.run("python", "-c", KNOCK, "later.example", 443)
        assert was_dialled(service)


def test_a9_each_denial_is_a_line_and_no_callback_is_named(host, policy):
    urls = "http://169.254.169.254/ http://169.254.169.254/ http://[fd12:3456::7]:81/ http://api.model.example/ db.corp"
    done = host.guarded(policy(), "sh", "-c", f'curl -s {urls}; python -c "$0" 169.254.169.254', PINNING)
    assert sorted(done.stderr.replace("netpolicy: denied by ", "").splitlines()) == [
        "gateway: a callback to 169.254.169.254 (metadata)",
        "nftables: tcp 169.254.169.254:80 (metadata), 2 times",
        "nftables: tcp 93.184.216.130:80 (port)",
        "nftables: tcp [fd12:3456::7]:81 (private)",
        "resolver: db.corp (internal_name)",
    ]


def test_several_run_at_once_and_cannot_reach_each_other(host):
    server = "ip -j -4 address show eth0 >&2; exec python -u -m http.server 8000"
    with host.serving("--publish=0.0.0.0:8000", "sh", "-c", server) as first:
        inner = json.loads(first.stderr.readline())[0]["addr_info"][0]["local"]
        urls = [f"http://{address}:8000/" for address in ("localhost", host.addresses[0], PUBLIC_ADDRESS)]
        assert set(host.run(*statuses(*urls)).stdout.split()) == {"200"}
        done = host.guarded(*statuses("https://api.model.example/", f"http://{inner}:8000/", *urls))
        assert done.stdout.split() == ["204", *["000"] * 4]


def test_a_host_without_ipv6(host):
    route = ("default", "via", host.addresses[1].removesuffix("2") + "1")
    within(NAME, run, "ip", "-6", "route", "del", *route)
    try:
        done = host.guarded(f"--verify={CALLBACK_URL}", *statuses("https://hooks.partner.example/"))
    finally:
        within(NAME, run, "ip", "-6", "route", "add", *route)
    assert done.stdout.split() == ["204"], done.stderr


def test_a_host_without_ipv4(host):
    """Most of its upstreams are out of its reach, and asking them would outlast the request."""
    over_ipv6 = next(each for each in Policy().upstreams if each.address.version == 6)
    addresses = [over_ipv6.address, *(f"9.9.9.{number}" for number in range(1, 30))]
    policy = host.policy(upstreams=[{"address": str(each), "tls_name": over_ipv6.tls_name} for each in addresses])
    route = ("default", "via", host.addresses[0].removesuffix("2") + "1")
    within(NAME, run, "ip", "route", "del", *route)
    try:
        done = host.guarded(policy, *statuses("https://hooks.partner.example/"))
    finally:
        within(NAME, run, "ip", "route", "add", *route)
    assert done.stdout.split() == ["204"], done.stderr
