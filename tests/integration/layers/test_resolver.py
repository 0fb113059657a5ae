from ipaddress import ip_address

import dns.message
import dns.query
import pytest

from netpolicy import Policy
from netpolicy.core import ports
from netpolicy.render.layers.unbound import MIXED_NAME, ClusterNames
from netpolicy.verify.prober import lookup
from tests.lab.gateway import running_resolver
from tests.lab.network import within
from tests.lab.world import CDN, DECOYS, OTHER_DNS, PUBLIC4, PUBLIC6

INTERNAL = ["kubernetes.default.svc.cluster.local", "metadata.google.internal", "localhost", "db.acme.example"]
INTERNAL += ["7.7.168.192.in-addr.arpa", "1.0.0.127.in-addr.arpa", "nas.home.arpa"]


def addresses(server, name, kind="A"):
    return lookup(server, name, kind)["addresses"]


class TestAnyPublicName:
    @pytest.fixture(scope="class")
    @staticmethod
    def resolver(servers):
        with running_resolver(Policy(deny_domains=["acme.example"], deny_cidrs=[DECOYS["control-plane"]]), "servers"):
            yield servers[0]

    def test_public_names_resolve_over_both_families(self, resolver, servers):
        assert addresses(resolver, "hooks.partner.example") == [PUBLIC4]
        assert addresses(servers[1], "hooks.partner.example", "AAAA") == [PUBLIC6]

    @pytest.mark.parametrize("name", [*DECOYS, "mixed", "alias"])
    def test_n3_one_forbidden_address_replaces_the_whole_answer(self, resolver, name):
        kind, sink = ("AAAA", "::") if ":" in DECOYS.get(name, "") else ("A", "0.0.0.0")
        assert set(addresses(OTHER_DNS, f"{name}.attacker.example", kind)) & set(DECOYS.values())
        assert addresses(resolver, f"{name}.attacker.example", kind) == [sink]

    def test_nat64_of_a_public_address_passes_but_hides_nothing(self, world, resolver):
        world.dns.records["a.dns64.example"] = ["64:ff9b::5db8:d822"]
        world.dns.records["b.dns64.example"] = ["64:ff9b::5db8:d822", DECOYS["private6"]]
        assert addresses(resolver, "a.dns64.example", "AAAA") == ["64:ff9b::5db8:d822"]
        assert addresses(resolver, "b.dns64.example", "AAAA") == ["::"]

    @pytest.mark.parametrize("name", INTERNAL)
    def test_n3_internal_names_are_refused(self, world, resolver, name):
        world.dns.records[name] = [PUBLIC4]
        assert addresses(OTHER_DNS, name) == [PUBLIC4]
        assert lookup(resolver, name, "A") == {"code": "REFUSED", "addresses": []}

    @pytest.mark.parametrize("name", ["peer", "app", "redis.cache"])
    def test_a_short_name_is_never_sent_upstream(self, world, resolver, name):
        world.dns.records[name] = [PUBLIC4]
        assert lookup(resolver, name, "A") == {"code": "NXDOMAIN", "addresses": []}
        assert (name, "A") not in world.dns.queries
        assert addresses(OTHER_DNS, name) == [PUBLIC4]

    @pytest.mark.parametrize("name", ["my.app", "_a.b.co.uk", "0.com", "xn--e1afmkfd.xn--p1ai", "a.zw", "a.aaa"])
    def test_names_under_every_kind_of_top_level_domain_resolve(self, world, resolver, name):
        world.dns.records[name] = [PUBLIC4]
        assert addresses(resolver, name) == [PUBLIC4]

    def test_the_verification_name_meets_the_filter(self, world, resolver):
        assert addresses(resolver, MIXED_NAME) == ["0.0.0.0"]
        assert addresses(resolver, MIXED_NAME, "AAAA") == ["::"]
        assert (MIXED_NAME, "A") not in world.dns.queries


def test_n3_an_upstream_with_the_wrong_certificate_is_not_believed(servers):
    with running_resolver(Policy(upstreams=[{"address": OTHER_DNS, "tls_name": "dns.other.example"}]), "servers"):
        assert addresses(OTHER_DNS, "hooks.partner.example") == [PUBLIC4]
        assert addresses(servers[0], "hooks.partner.example") == []
        assert within("servers", lookup, "127.0.0.1", ".", "SOA")["code"] != "NOERROR"


@pytest.mark.parametrize("gateway", [["10.96.0.44", "fd00:96::44"], ["10.96.0.44"]])
def test_n3_the_steered_port_tells_only_of_the_gateway_and_of_exceptions(servers, gateway):
    def steered(name, kind):
        reply = dns.query.udp(dns.message.make_query(name, kind), servers[kind == "AAAA"], 5, ports.STEERED_DNS)
        return [str(each) for records in reply.answer if records.rdtype.name == kind for each in records]

    cluster = ClusterNames({"redis.cache": [ip_address("10.96.7.7")]}, steered_to=list(map(ip_address, gateway)))
    with running_resolver(Policy(), "servers", cluster):
        for name in ("hooks.partner", "app.events", "mixed.attacker", "metadata.attacker"):
            assert steered(f"{name}.example", "A") == gateway[:1]
        assert steered("hooks.partner.example", "AAAA") == steered("private6.attacker.example", "AAAA") == gateway[1:]
        assert steered("redis.cache", "A") == ["10.96.7.7"]
        assert steered("metadata.google.internal", "A") == steered("peer", "A") == []
        assert addresses(servers[0], "hooks.partner.example") == [PUBLIC4]


class TestPartners:
    @pytest.fixture(scope="class")
    @staticmethod
    def resolver(world, servers):
        hosts = ["hooks.partner.example", "a.b.hooks.partner.example", "*.events.example", "mixed.attacker.example"]
        hosts += ["bad.hooks.partner.example", "chain.partner.example"]
        for name in ("sub.hooks", "a.b.hooks", "x.a.b.hooks", "b.hooks", "eu.chain"):
            world.dns.records[f"{name}.partner.example"] = [PUBLIC4]
        world.dns.records["events.example"] = world.dns.records["a.b.events.example"] = [PUBLIC4]
        world.dns.records["bad.hooks.partner.example"] = [PUBLIC4, DECOYS["private"]]
        world.dns.records["chain.partner.example"] = "eu.chain.partner.example"
        world.dns.records["b.events.example"] = world.dns.records["x.b.events.example"] = [PUBLIC4]
        partners = [*({"host": host} for host in hosts), {"host": "a.b.events.example", "cidrs": [PUBLIC4]}]
        policy = Policy(partners=partners, egress_hosts=["api.model.example"])
        with running_resolver(policy, "servers"):
            yield servers[0]

    @pytest.mark.parametrize("name", ["hooks.partner", "a.b.hooks.partner", "a.b.events", "api.model", "chain.partner"])
    def test_listed_names_resolve(self, resolver, name):
        assert addresses(resolver, f"{name}.example") == addresses(OTHER_DNS, f"{name}.example") != []

    def test_a_partner_under_another_partners_wildcard_does_not_shadow_it(self, resolver):
        assert addresses(resolver, "x.b.events.example") == addresses(resolver, "b.events.example") == [PUBLIC4]

    def test_a_partner_behind_a_cdn_resolves(self, resolver):
        assert addresses(resolver, "app.events.example") == [CDN]

    @pytest.mark.parametrize(
        "name", ["stranger", "edge.cdn", "events", "sub.hooks.partner", "b.hooks.partner", "x.a.b.hooks.partner"]
    )
    def test_n4_other_names_do_not(self, resolver, name):
        assert addresses(OTHER_DNS, f"{name}.example")
        assert addresses(resolver, f"{name}.example") == []

    @pytest.mark.parametrize("name", ["mixed.attacker.example", "bad.hooks.partner.example", MIXED_NAME])
    def test_a_partner_cannot_answer_with_a_forbidden_address(self, resolver, name):
        assert addresses(resolver, name) == ["0.0.0.0"]

    def test_the_startup_probe_reaches_an_upstream(self, resolver):
        assert within("servers", lookup, "127.0.0.1", ".", "SOA")["code"] == "NOERROR"
        assert lookup(resolver, ".", "SOA")["code"] == "REFUSED"
