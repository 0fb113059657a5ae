"""The verdict on an address, against a plain reading of the rules."""

from ipaddress import IPv4Address, IPv6Address, collapse_addresses, ip_address, ip_network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netpolicy import Category, Policy
from netpolicy.core.ranges import BUILT_IN, WELL_KNOWN_NAT64
from netpolicy.core.verdict import CallbackRejected, check_answer, check_url

DEFAULT = Policy()
EDGES = [
    type(edge)(near)
    for rule in BUILT_IN
    for edge in (rule.network[0], rule.network[-1])
    for near in range(max(int(edge) - 1, 0), min(int(edge) + 2, 2**edge.max_prefixlen))
]
NETWORKS = st.builds(
    lambda address, share: ip_network((address, int(address.max_prefixlen * share)), strict=False),
    st.ip_addresses(v=4) | st.ip_addresses(network="2000::/3"),
    st.floats(0.25, 1),
).filter(lambda network: not any(upstream.address in network for upstream in DEFAULT.upstreams))


def plainly_forbidden(address, declared=()):
    if address in WELL_KNOWN_NAT64:
        address = IPv4Address(address.packed[-4:])
    return any(address in network for network in (*(rule.network for rule in BUILT_IN), *declared))


def test_a3_both_sides_of_every_edge():
    assert [a for a in EDGES if bool(DEFAULT.denial(a)) != plainly_forbidden(a)] == []


@given(st.lists(NETWORKS, max_size=4), st.ip_addresses() | st.ip_addresses(network=WELL_KNOWN_NAT64))
def test_declared_ranges_add_to_the_built_in_ones(declared, address):
    policy = Policy(deny_cidrs=declared[:2], cluster_cidrs=declared[2:])
    for each in (address, *(network[end] for network in declared for end in (0, -1))):
        assert bool(policy.denial(each)) == plainly_forbidden(each, declared)


@settings(max_examples=25)
@given(st.lists(NETWORKS, max_size=6), st.sampled_from([[], ["2600:64::/40"], ["2600:64::/96"]]))
def test_the_networks_are_the_fewest_that_cover_every_span(declared, prefixes):
    table = Policy(deny_cidrs=declared, nat64_prefixes=prefixes).table
    for family, spans in table.spans.items():
        assert table.networks[family] == (*collapse_addresses(each for span in spans for each in span.networks()),)


def test_the_narrowest_rule_names_the_category():
    policy = Policy(cluster_cidrs=["10.96.0.0/12"], control_plane_cidrs=["10.96.0.1"], deny_cidrs=["169.0.0.0/8"])
    found = [policy.denial(ip_address(a)) for a in ("10.0.0.1", "10.96.0.2", "10.96.0.1", "169.254.169.254")]
    assert found == [Category.PRIVATE, Category.CLUSTER, Category.CONTROL_PLANE, Category.METADATA]


@pytest.mark.parametrize("length", [32, 40, 48, 56, 64, 96])
@pytest.mark.parametrize(("carried", "category"), [("169.254.169.254", "metadata"), ("93.184.216.34", None)])
def test_an_operators_nat64_prefix_is_judged_by_what_it_carries(length, carried, category):
    prefix = ip_network(f"2600:64::/{length}")
    octets = prefix[0].packed[: length // 8] + ip_address(carried).packed
    octets = octets if length == 96 else octets[:8] + b"\0" + octets[8:]
    address = IPv6Address(octets.ljust(16, b"\0"))
    assert DEFAULT.denial(address) is None
    assert Policy(nat64_prefixes=[prefix]).denial(address) == category


@pytest.mark.parametrize("prefix", ["64:ff9b:1::/48", "fd00::/32", "::/96", "64:ff9b::/96", "2002::/32"])
def test_a_nat64_prefix_opens_nothing(prefix):
    policy = Policy(nat64_prefixes=[prefix])
    assert all(policy.table.covers(network) for family in DEFAULT.table.networks.values() for network in family)


def test_n5_the_callback_checks_never_see_an_exception():
    policy = Policy(exceptions=[{"host": "db.example.com", "address": "10.0.0.5", "port": 5432, "reason": "tasks"}])
    for url in ("https://10.0.0.5/", "https://db.example.com:5432/"):
        with pytest.raises(CallbackRejected):
            check_url(url, policy)
    with pytest.raises(CallbackRejected, match="private"):
        check_answer(check_url("https://db.example.com/", policy), [ip_address("10.0.0.5")], policy)


@pytest.mark.parametrize(
    ("host", "address", "verdict"),
    [
        ("hooks.partner.example", "93.184.216.34", "allowed"),
        ("hooks.partner.example", "93.184.216.99", "not_partner"),
        ("stranger.example", "93.184.216.34", "not_partner"),
        ("93.184.216.34", "93.184.216.34", "not_partner"),
        ("a.b.events.example", "8.8.8.8", "allowed"),
        ("a.events.example", "10.0.0.1", "private"),
        ("events.example", "8.8.8.8", "not_partner"),
        ("xevents.example", "8.8.8.8", "not_partner"),
        ("api.model.example", "8.8.8.8", "not_partner"),
    ],
)
def test_n4_partners(host, address, verdict):
    partners = [{"host": "hooks.partner.example", "cidrs": ["93.184.216.32/29"]}, {"host": "*.events.example"}]
    policy = Policy(partners=partners, egress_hosts=["api.model.example"])
    try:
        found = check_answer(check_url(f"https://{host}/", policy), [ip_address(address)], policy) and "allowed"
    except CallbackRejected as error:
        found = error.category
    assert found == verdict
