"""What pods run, on the guard's image. Each command and file is taken from the manifests."""

import base64
import re
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import trustme

from netpolicy import Policy
from netpolicy.core import ports
from netpolicy.render.guard import Guard
from netpolicy.render.layout import FOLDER, GATEWAY, RESOLVER, RULES_FILE
from netpolicy.render.manifests import archive, schedule
from netpolicy.render.manifests.objects import manifests
from netpolicy.render.pod.forwarder import forwarder
from netpolicy.render.text import checksum
from netpolicy.verify.firewall import firewall_checks
from netpolicy.verify.path import approved_url, path_checks
from netpolicy.verify.prober import https, lookup
from netpolicy.verify.report import Layer, Status
from netpolicy.verify.session import PYTHON_ARGUMENTS, Session
from tests.lab.cache import run
from tests.lab.container import in_image, write_config
from tests.lab.gateway import gateway_metrics, running
from tests.lab.network import machine, within
from tests.lab.waiting import eventually
from tests.lab.world import CALLBACK_URL, CONTROL_PLANE, PUBLIC4
from tests.unit.render.pod_cases import firewall_container

DATABASE = "db.cloud.example"
INTENT = Policy(
    partners=[{"host": "*.partner.example"}, {"host": "pinned.example", "cidrs": [PUBLIC4]}],
    egress_hosts=["api.model.example"],
    exceptions=[{"host": DATABASE, "port": 5432, "cidrs": ["10.20.0.0/16"], "reason": "a test"}],
    control_plane_cidrs=[CONTROL_PLANE],
)
ON_PURPOSE = "Proxy 'refusal': no SSL certificate specified"
PORTS = {RESOLVER: ports.DNS, GATEWAY: ports.GATEWAY_SNI}


class Deployment:
    """A namespace for each server, and `agent` for an executor."""

    def __init__(self, folders, addresses):
        self.folders, self.logs = folders, {}
        self.guard = Guard.from_facts(
            INTENT, {"namespace": "agents", "image": "guard", "egress": "gateway", **addresses}
        )
        self.manifests = manifests(self.guard)

    def container(self, role):
        return self.manifests.servers[role].deployment["spec"]["template"]["spec"]["containers"][0]

    def command(self, command, files=None, **options):
        return in_image(command, write_config(self.folders.mktemp("config"), files or {}), **options)

    def run(self, namespace, command, files=None, **options):
        """All that it printed."""
        command = self.command(command, files, **options)
        done = within(namespace, lambda: subprocess.run(command, capture_output=True, text=True))
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    def load_firewall(self, namespace, rules):
        *shell, script = firewall_container("guard")["command"]
        command = [*shell, f"{script} && cat /dev/termination-log"]
        assert self.run(namespace, command, {RULES_FILE: rules}, net_admin=True).split() == [checksum(rules), "-"]

    @contextmanager
    def prober(self, namespace, *variables, files=None):
        command, pipe = self.command(["env", *variables, "python3", *PYTHON_ARGUMENTS], files), subprocess.PIPE
        with within(namespace, lambda: subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1)) as it:
            yield Session(it.stdin.write, it.stdout.readline)


@pytest.fixture(scope="module")
def deployed(world, tmp_path_factory):
    world.dns.records[DATABASE] = ["10.20.0.5"]
    with ExitStack() as stack:
        stack.enter_context(machine("agent"))
        addresses = {role: stack.enter_context(machine(role)) for role in PORTS}
        deployed = Deployment(tmp_path_factory, addresses)
        for role, server in deployed.manifests.servers.items():
            deployed.load_firewall(role, server.files[RULES_FILE])
            started = running(deployed.container(role)["command"], server.files, role, PORTS[role])
            deployed.logs[role] = stack.enter_context(started)
        deployed.load_firewall("agent", deployed.manifests.pod_config["data"][RULES_FILE])
        yield deployed


def test_the_resolver_passes_its_startup_probe(deployed):
    assert deployed.run(RESOLVER, deployed.container(RESOLVER)["startupProbe"]["exec"]["command"]) == ""


def test_every_layer_holds_for_the_images_prober(world, deployed):
    policy = deployed.guard.policy
    with deployed.prober("agent") as session:
        checks = [
            *firewall_checks(session, policy, {4, 6}),
            *path_checks(session, policy, approved_url(CALLBACK_URL, policy), {4, 6}),
        ]
    assert [str(each) for each in checks if each.status is not Status.PASS] == []
    assert {each.layer for each in checks} == {Layer.NFTABLES, Layer.RESOLVER, Layer.GATEWAY, Layer.CALLBACK}
    assert world.decoy_packets() == {}


def test_the_prober_takes_an_authority_that_states_no_key_usage(deployed, tmp_path):
    """`openssl req -x509` makes such a one."""
    key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", tmp_path / "key")
    certificate = run("openssl", "req", "-x509", "-subj", "/CN=private", *key)
    authority = trustme.CA.from_pem(certificate.encode(), (tmp_path / "key").read_bytes())
    authority.issue_cert("own.example").configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    with (
        ThreadPoolExecutor(1) as thread,
        socket.create_server(("127.0.0.1", 0)) as server,
        deployed.prober(None, "SSL_CERT_FILE=ca.crt", files={"ca.crt": certificate}) as session,
    ):
        server.settimeout(60)
        thread.submit(lambda: tls.wrap_socket(server.accept()[0], server_side=True).close())
        assert session.one("https", via=server.getsockname(), host="own.example") == "handshake"


@pytest.mark.parametrize("role", PORTS)
def test_the_prober_finds_a_servers_files(deployed, role):
    files = deployed.manifests.servers[role].files
    with deployed.prober(role) as session:
        read = session.one("files_of", command=deployed.container(role)["command"], names=list(files))
    assert read == {name: checksum(text) for name, text in files.items()}


def test_the_servers_log_denials_and_no_other_warning(deployed):
    policy, logs = deployed.guard.policy, deployed.logs
    assert lookup(str(policy.resolver[0]), "db.internal", "A")["code"] == "REFUSED"
    assert https((str(policy.gateway[0]), ports.GATEWAY_SNI), "stranger.example") == "alert"
    eventually(lambda: "denial=refused host=db.internal" in logs[RESOLVER].read_text().lower(), 30)
    eventually(lambda: re.search("denial=not_partner .* host=stranger.example", logs[GATEWAY].read_text()), 30)
    complaints = re.findall("(?i).*(?:warning|error|alert|deprecated).*", "".join(map(Path.read_text, logs.values())))
    assert [each for each in complaints if ON_PURPOSE not in each] == []


def test_the_gateway_asks_its_chooser_and_counts(deployed):
    address = str(deployed.guard.policy.gateway[0])

    def asks_the_chooser():
        before = gateway_metrics(address)
        assert https((address, ports.GATEWAY_SNI), "v4.partner.example") == "handshake"
        after = gateway_metrics(address)
        assert after["connections_total"] > before["connections_total"]
        return after["fallback_lookups_total"] == before["fallback_lookups_total"]

    eventually(asks_the_chooser, 60)  # it starts a moment after HAProxy


def test_an_exceptions_name_is_followed(world, deployed):
    world.dns.records[DATABASE] = ["10.20.0.6"]
    eventually(lambda: lookup(str(deployed.guard.policy.resolver[0]), DATABASE, "A")["addresses"] == ["10.20.0.6"], 60)


def test_the_forwarder_leads_to_the_gateway(deployed):
    guard = deployed.guard.with_found(socket_balancing=True, pod_cidrs=["10.244.0.0/16"])
    sidecar = forwarder(guard.policy, "guard")
    with machine("balanced"), running(sidecar["command"], {}, "balanced", ports.FORWARDER) as log:
        ready = deployed.run("balanced", sidecar["lifecycle"]["postStart"]["exec"]["command"])
        deployed.load_firewall("balanced", manifests(guard).pod_config["data"][RULES_FILE])
        assert within("balanced", https, (PUBLIC4, ports.HTTPS), "v4.partner.example") == "handshake"
        assert ready == log.read_text() == ""


def test_a_packed_config_unpacks(deployed, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_OBJECT_BYTES", 0)
    server = manifests(deployed.guard).servers[GATEWAY]
    unpack = server.deployment["spec"]["template"]["spec"]["initContainers"][0]["command"]
    packed = write_config(tmp_path, {}) / archive.ARCHIVE
    packed.write_bytes(base64.b64decode(server.config["binaryData"][archive.ARCHIVE]))
    command = [packed.name if word.endswith(packed.name) else word for word in unpack]
    run(*in_image(command, tmp_path))
    assert {name: (tmp_path / name).read_text() for name in server.files} == server.files


def test_the_scheduled_job_finds_its_libraries(tmp_path):
    [(name, packed)] = schedule.code("agents")["binaryData"].items()
    (write_config(tmp_path, {}) / name).write_bytes(base64.b64decode(packed))
    command = ["env", f"PYTHONPATH={FOLDER}/{name}:{schedule.LIBRARIES}", "python3", "-m", "netpolicy.verify.scheduled"]
    done = subprocess.run(in_image([*command, "agents"], tmp_path), capture_output=True, text=True)
    assert (done.returncode, done.stderr.startswith("netpolicy: cannot use the kubeconfig")) == (2, True), done.stderr


def test_the_scheduled_job_renders_what_was_deployed(tmp_path):
    """Its Python is newer than the one that ran `pulumi up`, and any difference would count as drift."""
    script = """from netpolicy import Policy
from netpolicy.render.manifests.files import every_file
from netpolicy.render.guard import Guard
policy = Policy(resolver=["fd00:96::53"], gateway=["fd00:96::44"], canary=["fd00:96::99"], deny_cidrs=["161.26.0.0/16"])
print(*every_file(Guard.for_review(policy, "agents", "guard:1")).values())"""
    [(name, packed)] = schedule.code("agents")["binaryData"].items()
    (write_config(tmp_path, {}) / name).write_bytes(base64.b64decode(packed))
    command = ["env", f"PYTHONPATH={FOLDER}/{name}:{schedule.LIBRARIES}", "python3", "-c", script]
    assert run(*in_image(command, tmp_path)).splitlines() == run(sys.executable, "-c", script).splitlines()
