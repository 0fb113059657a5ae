"""The real Unbound, with upstreams that fail and come back."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from netpolicy import Policy
from netpolicy.verify.prober import lookup
from tests.lab.gateway import running_resolver
from tests.lab.upstreams import Upstream
from tests.lab.waiting import eventually
from tests.lab.world import PUBLIC4

SOON = 30  # seconds. Left to itself, Unbound takes 900


@pytest.fixture
def upstreams(world, servers):
    with (
        Upstream(world, "9.9.9.1") as first,
        Upstream(world, "9.9.9.2") as second,
        running_resolver(Policy(upstreams=[first.setting, second.setting]), "servers"),
    ):
        yield first, second


@pytest.fixture
def resolves(world, servers):
    """Whether a name that no cache has is answered at the first asking."""

    def resolves(_=None):
        name = f"{secrets.token_hex(6)}.example"
        world.dns.records[name] = [PUBLIC4]
        return lookup(servers[0], name, "A")["addresses"] == [PUBLIC4]

    return resolves


def is_used(upstream, resolves):
    before = len(upstream.queries)
    return resolves() and len(upstream.queries) > before


@pytest.mark.parametrize("fault", ["silent", "bad_certificate"])
def test_no_name_fails_with_one_upstream_and_it_is_used_again(upstreams, resolves, fault):
    first, _ = upstreams
    for upstream in upstreams:
        eventually(lambda upstream=upstream: is_used(upstream, resolves), SOON, pause=0)
    first.fail(fault)
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(resolves, range(120))).count(False) == 0
    assert first.spoilt
    first.recover()
    eventually(lambda: is_used(first, resolves), SOON)


def test_lookups_come_back_with_the_upstreams(upstreams, resolves):
    for upstream in upstreams:
        upstream.fail("bad_certificate")
    with ThreadPoolExecutor(40) as threads:
        assert not any(list(threads.map(resolves, range(40))))
    for upstream in upstreams:
        upstream.recover()
    eventually(resolves, SOON)
