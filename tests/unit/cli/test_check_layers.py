"""A URL that the client refuses for its text may lead where the other layers refuse it too."""

import json
from ipaddress import ip_address
from pathlib import Path

import pytest

from netpolicy.cli import findings

PACKETS = "client nftables networkpolicy gateway"


@pytest.fixture
def layers(netpolicy):
    exception = {"host": "mirror.internal", "address": "10.0.0.5", "port": 80, "reason": "packages"}
    Path("policy.json").write_text(json.dumps({"exceptions": [exception]}))

    def ask(*arguments):
        [finding] = json.loads(netpolicy("check", "--policy", "policy.json", "--json", *arguments)[1])
        return finding["category"], " ".join(finding["layers"])

    return ask


@pytest.mark.parametrize(
    ("target", "category", "expected"),
    [
        ("http://apt.example.com/", "scheme", PACKETS),
        ("ftp://apt.example.com/", "scheme", PACKETS),
        ("http://apt.example.com:443/", "scheme", "client"),
        ("wss://apt.example.com/", "scheme", "client"),
        ("file:///etc/passwd", "scheme", "client"),
        ("http://127.0.0.1/", "scheme", "client nftables gateway"),
        ("http://localhost:8000/", "scheme", "client nftables gateway"),
        ("http://10.0.0.5/", "scheme", "client gateway"),  # the exception's port
        ("http://10.0.0.5:81/", "scheme", PACKETS),
        ("https://apt.example.com:0/", "port", PACKETS),
        ("https://[::1]:8443/", "port", "client nftables gateway"),
        ("https://wiki.internal:8443/", "port", "client nftables networkpolicy resolver gateway"),
        ("https://me@apt.example.com:8443/", "credentials", PACKETS),
        ("https://me@10.0.0.7/", "credentials", PACKETS),
        ("https://me@wiki.internal/", "credentials", "client resolver"),
        ("https://[fd12::7]/#top", "fragment", PACKETS),
        ("https://apt.example.com/#top", "fragment", "client"),
        ("https://10.0.0.7/a b", "malformed_url", PACKETS),
        ("https://0xa.7/", "malformed_url", PACKETS),
        ("apt.example.com:8080", "malformed_url", PACKETS),
        ("apt.example.com", "malformed_url", "client"),
        ("https://apt.example.com\\@10.0.0.7/", "malformed_url", "client"),
        ("http://apt.example.com:port/", "scheme", "client"),
        ("http://\0/", "malformed_url", "client"),
        pytest.param(f"https://10.0.0.7/{'a' * 9000}", "url_too_long", PACKETS, id="long"),
    ],
)
def test_its_port_and_host_are_judged_too(layers, target, category, expected):
    assert layers("--offline", target) == (category, expected)


@pytest.mark.parametrize(
    ("address", "expected"),
    [("93.184.216.34", "client"), ("10.0.0.7", "client nftables networkpolicy resolver gateway")],
)
def test_so_are_the_addresses_of_its_name(layers, monkeypatch, address, expected):
    monkeypatch.setattr(findings, "_resolve", lambda *_: [ip_address(address)])
    assert layers("https://me@apt.example.com/") == ("credentials", expected)
