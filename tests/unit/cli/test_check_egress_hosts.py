"""A host in `egress_hosts` is no callback's, but it is open to the pod."""

import json
from ipaddress import ip_address
from pathlib import Path

import pytest

from netpolicy.cli import findings


@pytest.fixture
def ask(netpolicy):
    policy = {
        "partners": [{"host": "both.example"}],
        "egress_hosts": ["api.example", "*.models.example", "both.example"],
    }
    Path("policy.json").write_text(json.dumps(policy))
    return lambda *arguments: netpolicy("check", "--policy", "policy.json", *arguments)[:2]


@pytest.mark.parametrize("target", ["https://api.example/v1", "https://EU.models.example./", "api.example"])
def test_it_says_so_and_exits_as_for_a_denial(ask, target):
    said = f"pod only {target}  not_partner: no callback, but open to the pod (egress_hosts)\n"
    assert ask("--offline", target) == (1, said)
    [finding] = json.loads(ask("--offline", "--json", target)[1])
    assert (finding["allowed"], finding["category"], finding["open_to_pod"]) == (False, "not_partner", True)


@pytest.mark.parametrize("target", ["https://models.example/", "https://api.example:8443/", "http://api.example/"])
def test_what_the_key_does_not_open_is_denied(ask, target):
    assert ask("--offline", target)[1].startswith("denied ")


def test_a_partner_that_is_listed_too_is_allowed(ask):
    assert ask("--offline", "https://both.example/")[0] == 0


@pytest.mark.parametrize(("address", "verdict"), [("93.184.216.34", "pod only "), ("10.0.0.7", "denied ")])
def test_its_addresses_must_be_public(ask, monkeypatch, address, verdict):
    monkeypatch.setattr(findings, "_resolve", lambda *_: [ip_address(address)])
    assert ask("https://api.example/")[1].startswith(verdict)
