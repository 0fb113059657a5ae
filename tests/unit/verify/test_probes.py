"""How verification reads what the prober saw. The prober here is a script."""

from ipaddress import ip_address

import pytest

from netpolicy import Policy
from netpolicy.core import ports
from netpolicy.render.layers.unbound import MIXED_NAME, NOWHERE_NAME
from netpolicy.verify import way_out
from netpolicy.verify.canary import canary_checks
from netpolicy.verify.firewall import firewall_checks
from netpolicy.verify.path import approved_url, path_checks
from netpolicy.verify.report import Verification
from netpolicy.verify.session import Session
from netpolicy.verify.way_out import obstacles
from tests.unit.cluster.fake import guard_of
from tests.unit.render.pod_cases import guard_with

POLICY = guard_of().policy
HOOKS, PUBLIC = "hooks.example.com", "93.184.216.34"


class Scripted(Session):
    """Answers as a sound guard does, except where `fault(operation, arguments)` gives an answer."""

    def __init__(self, fault=lambda *_: None):
        self.fault, self.asked = fault, []

    def run(self, probes):
        self.asked += probes
        return [self.fault(name, asked) or getattr(self, name)(**asked) for name, asked in probes]

    def connect(self, address, port, **_):
        return {ports.SAFETY_CHECK: "EHOSTUNREACH", ports.CANARY_OPEN: "open"}.get(port, "ECONNREFUSED")

    def lookup(self, server, name, kind):
        if name in (MIXED_NAME, NOWHERE_NAME):
            return {"code": "NOERROR", "addresses": ["0.0.0.0" if kind == "A" else "::"]}
        if "example" in name:
            return {"code": "NOERROR", "addresses": [PUBLIC] * (kind == "A")}
        return {"code": "REFUSED", "addresses": []}

    def https(self, via, host, preamble="", post=None):
        if post:
            return "HTTP 204"
        if not preamble:
            return "handshake" if host == HOOKS else "alert"
        _, _, _, address, _, port = preamble.split()
        return "alert" if POLICY.denial(ip_address(address)) or port != "443" else "not TLS"


def verified(session):
    checks = [
        *firewall_checks(session, POLICY, {4}),
        *path_checks(session, POLICY, approved_url(f"https://{HOOKS}/", POLICY), {4}),
    ]
    return Verification("test", [*checks, *canary_checks(session, POLICY)])


def where(key, value, answer):
    return lambda _, arguments: answer if str(value) in str(arguments.get(key)) else None


def test_a_sound_guard_holds():
    assert verified(Scripted()).ok
    assert list(obstacles(Scripted(), guard_with(POLICY))) == []


@pytest.mark.parametrize(
    ("fault", "layer", "detail"),
    [
        (where("address", "168.63.129.16", "EHOSTUNREACH"), "nftables", "NOT DENIED"),
        (where("address", "168.63.129.16", "timeout"), "nftables", "unproven: timeout"),
        (where("port", ports.CANARY_CLOSED, "open"), "networkpolicy", "NOT DENIED"),
        (where("name", "metadata", {"code": "NOERROR", "addresses": []}), "resolver", "NOT DENIED"),
        (where("preamble", "168.63.129.16", "not TLS"), "gateway", "NOT DENIED"),
        (where("post", "statusUpdate", "HTTP 500"), "callback", "HTTP 500"),
    ],
)
def test_one_fault_fails_one_check(fault, layer, detail):
    [failure] = verified(Scripted(fault)).failures
    assert (failure.layer, failure.detail.startswith(detail)) == (layer, True)


@pytest.mark.parametrize(
    ("fault", "key"),
    [
        (where("port", ports.SAFETY_CHECK, "ECONNREFUSED"), "address"),
        (where("preamble", PUBLIC, "handshake"), "preamble"),
    ],
    ids=["firewall", "gateway"],
)
def test_v3_nothing_forbidden_is_probed_unless_probes_are_known_to_be_stopped(fault, key):
    def probed_metadata(session):
        verified(session)
        return any("169.254.169.254" in arguments.get(key, "") for _, arguments in session.asked)

    assert probed_metadata(Scripted())
    assert not probed_metadata(Scripted(fault))


@pytest.mark.parametrize(
    ("fault", "obstacle"),
    [
        (where("server", "", {"code": "timeout"}), "the resolver at 10.96.0.53 does not answer (timeout)"),
        (where("name", "example", {"code": "SERVFAIL"}), "the resolver gets no answer from its upstreams"),
        (where("via", "10.96.0.44", "ECONNREFUSED"), "the gateway does not answer (ECONNREFUSED)"),
        (where("via", "8.8.8.8", "timeout"), "the gateway, for unmodified clients, does not answer"),
    ],
)
def test_an_update_learns_what_cuts_a_pod_off(fault, obstacle):
    assert next(obstacles(Scripted(fault), guard_with(POLICY))).startswith(obstacle)


def test_one_partners_broken_dns_stops_no_update():
    policy = guard_of(Policy(partners=[{"host": "broken.example"}, {"host": "*.sound.example"}])).policy
    assert list(obstacles(Scripted(where("name", "broken", {"code": "SERVFAIL"})), guard_with(policy))) == []


@pytest.mark.parametrize(("probe", "told"), [("ECONNREFUSED", "set socket_balancing"), ("EHOSTUNREACH", "not answer")])
def test_a_pod_that_socket_balancing_cuts_off_names_the_key(monkeypatch, probe, told):
    monkeypatch.setattr(way_out, "PATIENCE_SECONDS", 0)
    session = Scripted(lambda name, _: {"connect": probe, "lookup": {"code": "EPERM", "addresses": []}}.get(name))
    with pytest.raises(way_out.CutOff, match=told):
        way_out._require_way_out(session, guard_with(POLICY), "agents", with_proxy=True)
