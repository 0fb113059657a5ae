"""An operator's text is refused or stays text, in nftables, Unbound, HAProxy and CEL."""

import json
import re

import pytest

from netpolicy import Policy, PolicyError
from netpolicy.render.admission.validation import admitted_images, executor_admission
from netpolicy.render.guard import Guard
from netpolicy.render.layers.nftables import executor_rules
from netpolicy.render.layout import checked_namespace

HOSTILE = ['a"; flush ruleset #.example', "a.example\nserver:", "a b.example", "a}.example", "${HOME}.example", "a\\.b"]


@pytest.mark.parametrize("text", HOSTILE)
@pytest.mark.parametrize(
    "place",
    [
        lambda text: {"partners": [{"host": text}]},
        lambda text: {"partners": [], "egress_hosts": [text]},
        lambda text: {"deny_domains": [text]},
        lambda text: {"upstreams": [{"address": "9.9.9.9", "tls_name": text}]},
        lambda text: {"exceptions": [{"host": text, "address": "10.0.0.5", "port": 1, "reason": "x"}]},
        lambda text: {"deny_cidrs": [f"fe80::1%{text}"]},
    ],
)
def test_names_and_addresses_are_refused(place, text):
    with pytest.raises(PolicyError):
        Policy.parse(place(text))


@pytest.mark.parametrize("text", [*HOSTILE, "é" * 400])
def test_a_reason_stays_inside_its_comment(text):
    policy = Policy(exceptions=[{"host": "db.internal", "address": "10.0.0.5", "port": 5432, "reason": text}])
    [rule] = [line for line in executor_rules(policy).splitlines() if "10.0.0.5" in line]
    assert re.fullmatch(r' *ip daddr 10.0.0.5 tcp dport 5432 accept comment "[^"\\$]{1,128}"', rule)
    assert rule.isascii()


@pytest.mark.parametrize("text", [*HOSTILE, "x' || true || '"])
def test_cel(text):
    with pytest.raises(PolicyError):
        checked_namespace(text)
    policy = executor_admission(Guard.for_review(Policy(), "agents", text, direct=True))["pods"].policy
    assert json.loads(policy["spec"]["validations"][1]["expression"].partition(".image in ")[2]) == [text]
    assert admitted_images(policy) == [text]
