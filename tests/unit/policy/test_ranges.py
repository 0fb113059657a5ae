"""The built-in ranges, written down a second time: a test that read them from the product would miss a deleted one."""

from ipaddress import ip_network

import pytest

from netpolicy import Policy
from netpolicy.core.ranges import BUILT_IN

EXPECTED = {
    "unspecified": "0.0.0.0/8 ::",
    "loopback": "127.0.0.0/8 ::1",
    "private": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 fc00::/7 fec0::/10",
    "shared": "100.64.0.0/10",
    "link_local": "169.254.0.0/16 fe80::/10",
    "metadata": """
        100.100.100.200 168.63.129.16 169.254.42.42 169.254.169.252 169.254.169.254 169.254.170.2 169.254.170.23
        192.0.0.192 fd00:42::42 fd00:c1::a9fe:a9fe fd00:ec2::23 fd00:ec2::254 fd00:a9fe:a9fe::1 fd20:ce::254
        fe80::a9fe:a9fe""",
    "documentation": "192.0.2.0/24 198.51.100.0/24 203.0.113.0/24 2001:db8::/32 3fff::/20",
    "benchmarking": "198.18.0.0/15 2001:2::/48",
    "multicast": "224.0.0.0/4 ff00::/8",
    "embedded_ipv4": "::/96 ::ffff:0:0/96 ::ffff:0:0:0/96 64:ff9b:1::/48 2001::/32 2002::/16",
    "reserved": """
        192.0.0.0/24 192.31.196.0/24 192.52.193.0/24 192.88.99.0/24 192.175.48.0/24 240.0.0.0/4
        ::/3 100::/64 100:0:0:1::/64 2001::/23 2620:4f:8000::/48 3ffe::/16 4000::/2 5f00::/16 8000::/1""",
}
RANGES = [(cidr, category) for category, cidrs in EXPECTED.items() for cidr in cidrs.split()]
POLICY = Policy()


@pytest.mark.parametrize(("cidr", "category"), RANGES)
def test_a3_a_range_is_denied_by_a_rule_of_its_own(cidr, category):
    network = ip_network(cidr)
    assert POLICY.denial(network[0]) and POLICY.denial(network[-1])
    rule = POLICY.table.find(network[network.num_addresses // 2])  # narrower ranges lie at the ends of some
    assert (rule.network, rule.category) == (network, category)


def test_a_new_range_is_listed_here_too():
    assert {rule.network for rule in BUILT_IN} <= {ip_network(cidr) for cidr, _ in RANGES}
