"""The manifests past their limits, and on clusters of one IP family."""

from ipaddress import ip_network

import pytest

from netpolicy import Policy, PolicyError
from netpolicy.render import manifests as module
from netpolicy.render.guard import Guard
from netpolicy.render.manifests import manifests
from tests.lab import sizes
from tests.unit.cluster.fake import guard_of


@pytest.mark.parametrize("families", [[4], [6], [4, 6]])
@pytest.mark.parametrize("partners", [{}, {"partners": [{"cidrs": ["93.184.216.34", "2606:2800::/32"]}]}])
def test_network_policies_name_the_clusters_families_alone(families, partners):
    guard = guard_of(Policy(**partners))
    policies = manifests(Guard(guard.intent, guard.facts.but(families=families))).network_policies
    for name in ("gateway", "resolver"):
        blocks = [
            peer["ipBlock"] for rule in policies[name]["spec"]["egress"] for peer in rule["to"] if "ipBlock" in peer
        ]
        assert {ip_network(block["cidr"]).version for block in blocks} == set(families)


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_PARTNERS", 99, "the policy has 300 partners and other names; the limit is 99"),
        ("MAX_RANGES", 99, "have 302 address ranges; the limit is 99"),
        (
            "MAX_OBJECT_BYTES",
            20_000,
            r"ConfigMap agents/callback-guard would take [\d,]+ bytes, and the limit is 20,000",
        ),
    ],
)
def test_past_a_limit_the_refusal_is_one_line(monkeypatch, limit, value, message):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(PolicyError, match=message):
        manifests(guard_of(Policy(partners=sizes.partners(300))))
