"""The gateway asks an unfiltered name server here, so that it alone stands between a client and the decoys."""

import socket
from contextlib import contextmanager

import pytest

from netpolicy import Policy
from netpolicy.core import ports
from netpolicy.verify.gateway import proxy_header
from netpolicy.verify.prober import https
from tests.lab.gateway import client_hello, gateway_metrics, running_gateway
from tests.lab.network import within
from tests.lab.waiting import eventually
from tests.lab.world import CDN, CONTROL_PLANE, DECOYS, MODEL_API, OTHER_DNS, PUBLIC4, PUBLIC6, STRANGER

HOOKS = "hooks.partner.example"


class Gateway:
    """Each method gives the address that was reached, or else what the client saw."""

    def __init__(self, world, address, log):
        self.world, self.address, self.log = world, address, log

    def pinned(self, host, address, **header):
        return self._post(ports.GATEWAY_PINNED, host, proxy_header(address, **header))

    def by_sni(self, host):
        return self._post(ports.GATEWAY_SNI, host, "")

    def logged(self, action, text):
        """The fields of the first line with this text that the log gains."""
        start = len(self.log.read_text())
        action()
        line = eventually(lambda: next((it for it in self.log.read_text()[start:].split("\n") if text in it), None))
        return dict(field.split("=") for field in line.split())

    def _post(self, port, host, preamble):
        seen = https((self.address, port), host, preamble, post=("/", "{}"))
        assert self.world.decoy_packets() == {}
        return self.world.receiver.requests[-1].server if seen == "HTTP 204" else seen


@contextmanager
def started(world, servers, **settings):
    policy = Policy(gateway=servers, resolver=[OTHER_DNS], control_plane_cidrs=[CONTROL_PLANE], **settings)
    with running_gateway(policy, "servers") as log:
        yield Gateway(world, servers[0], log)


class TestAnyPublicHost:
    @pytest.fixture(scope="class")
    @staticmethod
    def gateway(world, servers):
        with started(world, servers) as gateway:
            yield gateway

    @pytest.mark.parametrize("address", [PUBLIC4, PUBLIC6, STRANGER])
    def test_the_pin_is_dialled_whatever_dns_says(self, gateway, address):
        assert gateway.pinned(HOOKS, address) == address

    def test_an_address_literal_needs_no_sni(self, gateway):
        assert gateway.pinned(PUBLIC4, PUBLIC4) == PUBLIC4

    def test_unmodified_clients_reach_public_hosts(self, gateway):
        assert gateway.by_sni("API.Model.example") == MODEL_API
        assert gateway.by_sni("v6.partner.example") == PUBLIC6
        assert gateway.by_sni(PUBLIC4) == "alert"

    @pytest.mark.parametrize("name", DECOYS)
    def test_n2_forbidden_addresses_are_denied_on_both_listeners(self, world, gateway, name):
        host = f"{name}.attacker.example"
        assert within("servers", https, (DECOYS[name], 443), host) == "handshake"
        assert name in world.settled_decoy_packets()
        assert gateway.pinned(host, DECOYS[name]) == "alert"
        assert gateway.pinned(DECOYS[name], DECOYS[name]) == "alert"
        assert gateway.by_sni(host) == "alert"

    @pytest.mark.parametrize("address", ["::ffff:192.168.7.7", "::192.168.7.7", "2002:c0a8:707::1", "0.0.0.0", "::"])
    def test_other_spellings_are_denied(self, gateway, address):
        assert gateway.pinned(HOOKS, address) == "alert"

    def test_a_header_without_an_address_is_denied(self, gateway):
        assert https((gateway.address, ports.GATEWAY_PINNED), HOOKS, "PROXY UNKNOWN\r\n") == "alert"

    def test_other_ports_are_denied(self, gateway):
        assert within("servers", https, (PUBLIC4, 8443), HOOKS) == "handshake"
        assert gateway.pinned(HOOKS, PUBLIC4, port=8443) == "alert"

    def test_a_failed_lookup_is_not_a_denial(self, gateway):
        assert gateway.by_sni("nowhere.example") in ("closed", "ECONNRESET")

    def test_v3_a_probe_is_judged_but_never_dialled(self, gateway):
        assert gateway.pinned(HOOKS, PUBLIC4, source=ports.PROBE_SOURCES[0]) == "not TLS"
        assert gateway.pinned(HOOKS, DECOYS["private"], source=ports.PROBE_SOURCES[0]) == "alert"

    def test_the_log_says_who_was_denied_what(self, gateway):
        line = gateway.logged(lambda: gateway.by_sni("metadata.attacker.example"), "denial=metadata")
        assert line["from"] == gateway.address.removesuffix("2") + "1"
        assert (line["host"], line["to"]) == ("metadata.attacker.example", "169.254.169.254")

    def test_a9_the_log_has_no_hostname_of_a_callback(self, gateway):
        line = gateway.logged(lambda: gateway.pinned("secret.example", DECOYS["shared"]), f"to={DECOYS['shared']}")
        assert line["from"] == gateway.address.removesuffix("2") + "1"  # the header claims 0.0.0.0
        assert line["host"] == "-"
        assert "secret" not in gateway.log.read_text()

    @pytest.mark.parametrize("name", [b"a denial=forged", b"a\nlistener=forged", b"forged\n", b"forged." * 200])
    def test_a_hostile_name_forges_nothing_in_the_log(self, gateway, name):
        def send():
            with socket.create_connection((gateway.address, ports.GATEWAY_SNI)) as connection:
                connection.sendall(client_hello(name))
                connection.recv(100)

        line = gateway.logged(send, "denial=no_hostname")
        assert (line["host"], line["to"]) == ("-", "-")
        assert "forged" not in gateway.log.read_text()


class TestPartners:
    @pytest.fixture(scope="class")
    @staticmethod
    def gateway(world, servers):
        partners = [{"host": HOOKS, "cidrs": ["93.184.216.32/29", PUBLIC6]}, {"host": "*.events.example"}]
        partners += [{"host": "private.attacker.example"}, {"host": "v4.partner.example", "cidrs": [STRANGER]}]
        with started(world, servers, partners=partners, egress_hosts=["*.model.example"]) as gateway:
            yield gateway

    def test_a_partner_at_its_own_address(self, gateway):
        assert gateway.pinned(HOOKS, PUBLIC4) == gateway.by_sni(HOOKS) == PUBLIC4
        assert gateway.pinned(HOOKS, PUBLIC6) == PUBLIC6

    def test_n4_a_partners_name_at_someone_elses_address(self, gateway):
        assert gateway.pinned(HOOKS, STRANGER) == gateway.by_sni("v4.partner.example") == "alert"

    @pytest.mark.parametrize("name", ["stranger.example", f"x{HOOKS}", f"x.{HOOKS}", "events.example", PUBLIC4])
    def test_n4_a_foreign_name_at_a_partners_address(self, gateway, name):
        assert gateway.pinned(name, PUBLIC4) == gateway.by_sni(name) == "alert"

    def test_for_a_partner_by_name_our_answer_replaces_the_pin(self, gateway):
        assert gateway.pinned("app.events.example", STRANGER) == gateway.by_sni("app.events.example") == CDN
        assert gateway.pinned("private.attacker.example", PUBLIC4) == "alert"
        assert gateway.pinned("app.events.example", DECOYS["private"]) == "alert"

    def test_an_egress_host_is_open_to_the_pod_but_not_to_a_callback(self, gateway):
        assert gateway.by_sni("api.model.example") == MODEL_API
        assert gateway.pinned("api.model.example", MODEL_API) == "alert"


def test_the_narrowest_pattern_decides(world, servers):
    with started(world, servers, partners=[{"host": "*.partner.example"}, {"host": HOOKS, "cidrs": [CDN]}]) as gateway:
        assert gateway.by_sni("v4.partner.example") == PUBLIC4
        assert gateway.by_sni(HOOKS) == "alert"


def test_a_partner_by_address_alone_takes_any_name(world, servers):
    with started(world, servers, partners=[{"cidrs": [PUBLIC4]}]) as gateway:
        assert gateway.pinned("stranger.example", PUBLIC4) == gateway.by_sni(HOOKS) == PUBLIC4
        assert gateway.pinned(HOOKS, STRANGER) == gateway.by_sni("stranger.example") == "alert"


def test_no_partners_means_nobody(world, servers):
    with started(world, servers, partners=[]) as gateway:
        assert gateway.pinned(HOOKS, PUBLIC4) == gateway.by_sni(HOOKS) == "alert"


class TestAListOnTrial:
    PARTNERS = ({"host": HOOKS, "cidrs": [PUBLIC4]}, {"host": "*.events.example"})

    @pytest.fixture(scope="class")
    @classmethod
    def gateway(cls, world, servers):
        settings = {"partners": cls.PARTNERS, "egress_hosts": ["api.model.example"], "enforce_partners": False}
        with started(world, servers, **settings) as gateway:
            yield gateway

    @pytest.mark.parametrize(
        ("host", "pin", "verdict"),
        [
            (HOOKS, PUBLIC4, "listed"),
            (HOOKS, STRANGER, "not_partner"),
            ("app.events.example", CDN, "listed"),
            ("api.model.example", MODEL_API, "not_partner"),
            ("api.model.example", None, "listed"),
            ("stranger.example", None, "not_partner"),
        ],
    )
    def test_a_public_host_is_reached_and_gets_the_lists_verdict(self, gateway, host, pin, verdict):
        def reach():
            assert (gateway.pinned(host, pin) if pin else gateway.by_sni(host)) in (PUBLIC4, STRANGER, CDN, MODEL_API)

        before = gateway_metrics(gateway.address)["trial_denials_total"]
        line = gateway.logged(reach, "trial=")
        assert (line["trial"], line["host"]) == (verdict, "-" if pin else host)
        assert gateway_metrics(gateway.address)["trial_denials_total"] - before == (verdict == "not_partner")
        assert HOOKS not in gateway.log.read_text()

    @pytest.mark.parametrize("name", DECOYS)
    def test_forbidden_addresses_are_denied_as_ever(self, gateway, name):
        assert gateway.pinned(HOOKS, DECOYS[name]) == gateway.by_sni(f"{name}.attacker.example") == "alert"

    def test_an_allowed_connection_leaves_a_line_for_an_audit(self, gateway):
        line = gateway.logged(lambda: gateway.by_sni("v4.partner.example"), "probe=- host=v4.partner.example")
        assert (line["denial"], line["to"], line["from"]) == ("-", PUBLIC4, gateway.address.removesuffix("2") + "1")
        assert min(int(line["ms"]) + 1, *map(int, line["bytes"].split("/"))) > 0
