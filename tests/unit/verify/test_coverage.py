"""Which pods are probed, what is left in them, and what is made of one that goes. The prober here is a script."""

import os
import ssl
import subprocess
from contextlib import contextmanager, nullcontext
from copy import deepcopy

import pytest

from netpolicy.cluster.api import ClusterError
from netpolicy.cluster.deployed import read_deployed
from netpolicy.core import ports
from netpolicy.render.manifests.servers import SERVERS
from netpolicy.render.text import checksum
from netpolicy.verify import prober, probers, replicas
from netpolicy.verify.canary import canary_pod
from netpolicy.verify.path import approved_url
from netpolicy.verify.session import ProberError
from tests.unit.cluster.fake import deployed_cluster, guard_of
from tests.unit.verify.test_probes import HOOKS, PUBLIC, Scripted, verified, where

GUARD = guard_of()


class Gateway(Scripted):
    def connect(self, address, port, udp, **_):
        through = port == ports.SAFETY_CHECK or (address, port, udp) == ("8.8.8.8", ports.HTTPS, False)
        return "EHOSTUNREACH" if through else "ECONNREFUSED"

    def files_of(self, command, names):
        return {name: checksum(text) for name, text in SERVERS["gateway"].files(GUARD).items()}


@pytest.fixture
def cluster():
    cluster = deployed_cluster(GUARD)
    add_gateway(cluster, "second")
    return cluster


def add_gateway(cluster, name):
    pod = deepcopy(cluster.get("Pod", "gateway", "agents-guard"))
    pod["metadata"] |= {"name": name, "uid": name}
    return cluster.add(pod)


@pytest.fixture
def gateways(cluster, monkeypatch):
    """Probes them, with `fault` in the one called `second`."""

    def probe(fault=lambda *_: None):
        @contextmanager
        def prober_in(_, pod, container):
            yield Gateway(fault) if pod["metadata"]["name"] == "second" else Gateway()

        monkeypatch.setattr(replicas, "prober_in", prober_in)
        approved = approved_url(f"https://{HOOKS}/", GUARD.policy)
        return replicas.probe_replicas(cluster, read_deployed(cluster, "agents"), approved, "gateway")

    return probe


def test_a_replica_that_is_not_ready_is_not_claimed(cluster, gateways):
    assert [each.detail for each in gateways().checks] == ["yes, in 2 of 2 pods"] * 3
    add_gateway(cluster, "starting")["status"]["conditions"] = []
    assert [each.detail for each in gateways().checks] == ["yes, in 2 of 3 pods"] * 3


@pytest.mark.parametrize(
    ("fault", "detail", "safe"),
    [
        (where("names", "haproxy", {"haproxy.cfg": "0"}), "second: haproxy.cfg: is not the rendered one", True),
        (where("preamble", "168.63.129.16", "not TLS"), "second: metadata 168.63.129.16: NOT DENIED", True),
        (where("address", "168.63.129.16", "EHOSTUNREACH"), "second: metadata 168.63.129.16: NOT DENIED", True),
        (where("preamble", PUBLIC, "handshake"), "second: probes are not dialled: its sink did not", False),
    ],
)
def test_one_replicas_fault(gateways, fault, detail, safe):
    found = gateways(fault)
    [failure] = (each for each in found.checks if each.status == "fail")
    assert (failure.detail[: len(detail)], found.may_probe_the_service) == (detail, safe)


def test_a_replica_that_cannot_be_probed_fails_unless_it_was_replaced(cluster, gateways):
    def lost(*_):
        raise ProberError("lost")

    def replaced(*_):
        cluster.get("Pod", "second", "agents-guard")["metadata"]["deletionTimestamp"] = "now"
        add_gateway(cluster, "third")
        lost()

    assert "second: unproven: lost" in [each.detail for each in gateways(lost).checks]
    assert [each.detail for each in gateways(replaced).checks] == ["yes, in 2 of 2 pods"] * 3


def test_a_missing_right_is_no_finding(gateways):
    def forbidden(*_):
        raise ClusterError('User "me" cannot get resource "pods/exec"')

    with pytest.raises(ClusterError, match="pods/exec"):
        gateways(forbidden)


def test_whoever_may_not_remove_a_canary_makes_none(cluster, monkeypatch):
    def forbidden(_):
        raise ClusterError("forbidden", 403)

    monkeypatch.setattr(cluster, "delete", forbidden)
    with pytest.raises(ClusterError), canary_pod(cluster, GUARD.options):
        pass
    assert "POST" not in dict(cluster.requests)


def test_probers_are_used_again_and_never_exceed_their_number(cluster, monkeypatch):
    pod = cluster.get("Pod", "executor", "agents")
    added, states = pod["spec"].setdefault("ephemeralContainers", []), []
    pod["status"]["ephemeralContainerStatuses"] = states

    def change(_, patch, subresource):
        added.extend(patch["spec"]["ephemeralContainers"])
        states.append({"name": added[-1]["name"], "state": {"running": {}}})

    def used():
        with probers.prober_beside(cluster, pod) as name:
            return name

    monkeypatch.setattr(cluster, "change", change)
    monkeypatch.setattr(probers, "prober_in", lambda _, pod, name: nullcontext(name))
    assert [used(), used()] == ["netpolicy-prober-1"] * 2
    added[0]["image"] = "a deployer's"
    assert used() == "netpolicy-prober-2"
    with pytest.raises(ClusterError, match="replace the pod"):
        for _ in range(probers.MOST_PROBERS):
            states[-1]["state"] = {"terminated": {}}
            used()
    assert len(added) == probers.MOST_PROBERS


@pytest.mark.parametrize(("first", "ok"), [("closed", True), ("not TLS", False)])
def test_a_gateway_probe_without_a_verdict_is_sent_again_and_a_hole_is_not(first, ok):
    answers = iter([first])

    def once(_, asked):
        return next(answers, None) if "168.63" in asked.get("preamble", "") else None

    assert verified(Scripted(once)).ok == ok


def test_the_files_are_those_in_the_folder_of_the_running_process(tmp_path):
    for name in ("read", "rewritten"):
        (tmp_path / name).write_text("text")
    os.utime(tmp_path / "read", (0, 0))
    command = ["cat", "-", str(tmp_path / "read")]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as server:
        server.stdin.write(b"up\n")
        server.stdout.readline()
        assert prober.files_of([*command, "more"], ["read"]) is None
        assert prober.files_of(command, ["read", "rewritten", "missing"]) == {
            "read": checksum("text"),
            "rewritten": "was written after the server had started",
            "missing": "cannot be read: No such file or directory",
        }
        server.communicate()


def test_the_trust_store_is_loaded_once_and_before_any_server_waits(monkeypatch):
    events, context = [], ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def refused(_):
        events.append("connect")
        raise TimeoutError

    monkeypatch.setattr(ssl, "create_default_context", lambda: events.append("load") or context)
    monkeypatch.setattr("http.client.HTTPConnection.connect", refused)
    prober._tls_context.cache_clear()
    assert [prober.https(["192.0.2.1", 443], HOOKS) for _ in range(2)] == ["timeout"] * 2
    prober._tls_context.cache_clear()
    assert events == ["load", "connect", "connect"]
