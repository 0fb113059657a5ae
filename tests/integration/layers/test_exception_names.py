"""The real Unbound, and the program that follows the exceptions' names for it."""

from contextlib import AsyncExitStack
from ipaddress import ip_address

import dns.rcode
import pytest

from netpolicy import Policy
from netpolicy.render.layers.unbound import ClusterNames, launcher, unbound_files
from netpolicy.verify.prober import lookup
from tests.lab.gateway import running_resolver
from tests.lab.nameserver import Nameserver
from tests.lab.waiting import eventually
from tests.lab.world import DECOYS, OTHER_DNS, PUBLIC4

PRIVATE_DNS, REDIS = "10.96.0.10", "10.96.7.7"
CLUSTER = ClusterNames(
    services={name: [ip_address(REDIS)] for name in ("redis.cache.svc.cluster.local", "redis.cache", "redis")},
    dns=[ip_address(PRIVATE_DNS)],
    search=["agents.svc.cluster.local", "svc.cluster.local", "cluster.local"],
)
DATABASE, QUEUE = "db.acme.example", "queue-0.queue.agents.svc.cluster.local"
RECORDS = {
    DATABASE: "primary.cloud.internal",
    "primary.cloud.internal": ["10.20.0.5", "fd20::5"],
    QUEUE: ["10.244.1.7"],
}
# What each name is told, and may not repeat.
OUTSIDE = {
    "private.acme.example": DECOYS["private"],
    "public.acme.example": PUBLIC4,
    "anothers.acme.example": "10.244.1.7",
    "metadata.acme.example": DECOYS["metadata"],
    "api-server.acme.example": "10.20.0.1",
}


def moving(host, *cidrs):
    return {"host": host, "port": 5432, "cidrs": cidrs, "reason": "a test"}


EXCEPTIONS = [moving(DATABASE, "10.20.0.0/16", "fd20::/64"), moving(QUEUE, "10.244.0.0/16")]
EXCEPTIONS += [moving("queue-0.queue", "10.244.0.0/16")]
EXCEPTIONS += [moving(name, "10.20.0.0/16", "169.254.0.0/16") for name in OUTSIDE]


class Failing(Nameserver):
    failing = ()

    def answer(self, query):
        response = super().answer(query)
        if query.question[0].rdtype.name in self.failing and query.question[0].name.to_text() == f"{DATABASE}.":
            response.set_rcode(dns.rcode.SERVFAIL)
        return response


@pytest.fixture(scope="module")
def private_dns(world):
    server, serving = Failing(RECORDS | {name: [address] for name, address in OUTSIDE.items()}), AsyncExitStack()
    world.call(serving.enter_async_context(server.serving(PRIVATE_DNS)))
    yield server
    world.call(serving.aclose())


def running(policy, cluster=None):
    return running_resolver(policy, "servers", cluster)


def addresses(server, name, kind="A"):
    return sorted(lookup(server, name, kind)["addresses"])


@pytest.mark.parametrize("partners", [None, ["*.acme.example"], ["hooks.partner.example"]], ids=str, scope="class")
class TestExactNames:
    @pytest.fixture(scope="class")
    @staticmethod
    def resolver(servers, private_dns, partners):
        listed = {"partners": [{"host": host} for host in (*partners, "*.attacker.example")]} if partners else {}
        with running(Policy(exceptions=EXCEPTIONS, control_plane_cidrs=["10.20.0.1"], **listed), CLUSTER):
            yield servers[0]

    def test_they_are_answered_from_the_start(self, resolver):
        assert addresses(resolver, DATABASE) == addresses(resolver, DATABASE.upper()) == ["10.20.0.5"]
        assert addresses(resolver, DATABASE, "AAAA") == ["fd20::5"]
        assert addresses(resolver, QUEUE) == addresses(resolver, "queue-0.queue") == ["10.244.1.7"]
        assert [addresses(resolver, name) for name in CLUSTER.services] == [[REDIS]] * 3

    def test_a_family_that_a_name_lacks_is_no_error(self, resolver):
        for name in (QUEUE, *CLUSTER.services):
            assert lookup(resolver, name, "AAAA") == {"code": "NOERROR", "addresses": []}

    @pytest.mark.parametrize("name", OUTSIDE)
    def test_an_address_outside_the_ranges_is_withheld(self, world, resolver, name):
        world.dns.records[name] = [PUBLIC4]
        assert addresses(PRIVATE_DNS, name) == [OUTSIDE[name]]
        assert lookup(resolver, name, "A") == {"code": "NXDOMAIN", "addresses": []}

    @pytest.mark.parametrize(
        "name", [f"x.{DATABASE}", "other.acme.example", f"x.{QUEUE}", QUEUE.partition(".")[2], "in.attacker.example"]
    )
    def test_no_other_name_gets_an_address_in_those_ranges(self, world, private_dns, resolver, name):
        world.dns.records[name] = private_dns.records[name] = ["10.20.0.5"]
        assert addresses(OTHER_DNS, name) == addresses(PRIVATE_DNS, name) == ["10.20.0.5"]
        private_dns.queries.clear()
        assert addresses(resolver, name) in ([], ["0.0.0.0"])
        assert (name, "A") not in private_dns.queries

    @pytest.mark.parametrize("target", [DATABASE, QUEUE, "redis.cache"])
    def test_nor_does_an_alias(self, world, resolver, target):
        alias = f"{target.replace('.', '-')}.attacker.example"
        world.dns.records |= {alias: target, target: ["10.20.0.5"]}
        assert addresses(OTHER_DNS, alias) == ["10.20.0.5"]
        for _ in ("asked", "cached"):
            assert addresses(resolver, alias) in ([], ["0.0.0.0"])

    def test_names_below_them_resolve_as_without_the_exception(self, world, resolver, partners):
        world.dns.records[f"www.{DATABASE}"] = world.dns.records[f"www.{QUEUE}"] = [PUBLIC4]
        expected = [] if partners == ["hooks.partner.example"] else [PUBLIC4]
        assert addresses(resolver, f"www.{DATABASE}") == expected
        assert addresses(resolver, f"www.{QUEUE}") == []
        assert (f"www.{QUEUE}", "A") not in world.dns.queries


def test_a_name_is_followed_through_a_failover_and_an_outage_of_dns(servers, private_dns, monkeypatch):
    with running(Policy(exceptions=EXCEPTIONS[:1]), CLUSTER) as log:
        monkeypatch.setattr(private_dns, "failing", ["AAAA"])
        moved = ["10.20.9.9", "10.20.9.10", PUBLIC4, "fd20::9"]
        monkeypatch.setitem(private_dns.records, "primary.cloud.internal", moved)
        seen = []
        eventually(lambda: seen.append(addresses(servers[0], DATABASE)) or seen[-1] != ["10.20.0.5"], pause=0.005)
        assert seen[-1] == ["10.20.9.10", "10.20.9.9"]
        assert f"exception {DATABASE}: 10.20.9.10, 10.20.9.9, fd20::5 (withheld: {PUBLIC4})" in log.read_text()

        monkeypatch.setattr(private_dns, "failing", ["A", "AAAA"])
        eventually(lambda: "no DNS server answers" in log.read_text())
        assert addresses(servers[0], DATABASE) == seen[-1]

        monkeypatch.setitem(private_dns.records, "primary.cloud.internal", [])
        monkeypatch.setattr(private_dns, "failing", [])
        eventually(lambda: lookup(servers[0], DATABASE, "A")["code"] == "NXDOMAIN")
        assert addresses(servers[0], "redis.cache") == [REDIS]


def test_without_a_cluster_dns_the_upstreams_are_asked(world, servers):
    world.dns.records |= {"rds.cloud.example": "node.cloud.example", "node.cloud.example": ["10.20.3.3"]}
    with running(Policy(exceptions=[moving("rds.cloud.example", "10.20.0.0/16")])):
        assert addresses(servers[0], "rds.cloud.example") == ["10.20.3.3"]
        assert addresses(servers[0], "node.cloud.example") == ["0.0.0.0"]


def test_services_alone_need_no_follower(servers):
    assert launcher(unbound_files(Policy(), CLUSTER)) == []
    with running(Policy(), CLUSTER):
        assert addresses(servers[0], "redis.cache.svc.cluster.local") == [REDIS]
        assert lookup(servers[0], "other.cache.svc.cluster.local", "A")["code"] == "REFUSED"
        assert addresses(servers[0], "hooks.partner.example") == [PUBLIC4]
