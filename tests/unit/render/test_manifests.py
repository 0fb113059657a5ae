"""The manifests past their limits, and on clusters of one IP family or with injection."""

from ipaddress import ip_network

import pytest
import yaml

from netpolicy import Policy, PolicyError
from netpolicy.render.layout import INJECTION_VERSIONS, MATCHES_NOTHING
from netpolicy.render.manifests import objects as module
from netpolicy.render.manifests.files import every_file
from netpolicy.render.manifests.objects import manifests
from tests.lab import sizes
from tests.unit.cluster.fake import guard_of


@pytest.mark.parametrize("families", [[4], [6], [4, 6]])
@pytest.mark.parametrize("partners", [{}, {"partners": [{"cidrs": ["93.184.216.34", "2606:2800::/32"]}]}])
def test_network_policies_name_the_clusters_families_alone(families, partners):
    guard = guard_of(Policy(**partners))
    policies = manifests(guard.with_found(families=families)).network_policies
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


@pytest.mark.parametrize("version", INJECTION_VERSIONS)
def test_injection_is_rendered_in_the_version_that_is_served(version):
    guard = guard_of(injection=version)
    pair = list(manifests(guard).injection)
    assert {(each["apiVersion"], each["metadata"]["name"]) for each in pair} == {
        (version, "callback-guard.agents.injection")
    }
    assert [each for each in manifests(guard) if each["kind"].startswith("Mutating")] == pair
    assert list(yaml.safe_load_all(every_file(guard)["admission.yaml"]))[-2:] == pair


def test_no_injection_where_it_is_not_served_or_the_guard_is_leaving():
    assert manifests(guard_of()).injection is None
    leaving = manifests(guard_of(injection=INJECTION_VERSIONS[0], removing=True)).injection
    assert (
        MATCHES_NOTHING.items() <= leaving.binding["spec"]["matchResources"]["namespaceSelector"]["matchLabels"].items()
    )
