"""The commands that need no network."""

import json
from pathlib import Path

import pytest
import yaml

from tests.lab import REPOSITORY

EXAMPLE = REPOSITORY / "examples/policy.yaml"


@pytest.mark.parametrize("command", ["init", "survey", "check", "render", "apply", "patch", "verify", "denials"])
def test_help_has_an_example_and_json(netpolicy, command):
    code, out, _ = netpolicy(command, "--help")
    assert code == 0
    assert f"Example: netpolicy {command} " in out
    assert "--json" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chek"], "No such command"),
        (["check"], "Missing argument"),
        (["check", "--ofline", "8.8.8.8"], "--ofline"),
        (["check", "--policy", "gone.yaml", "8.8.8.8"], "gone.yaml: No such file"),
        (["check", "--policy", "", "8.8.8.8"], "directory"),
        (["apply"], "give one of --netns and --pid"),
        (["apply", "--netns", "../x"], "is a path"),
        (["apply", "--netns", "no-such-namespace"], "does not exist"),
        (["render", "--namespace", "Agents"], "lower-case"),
        (["render", "--policy", EXAMPLE, "--direct-egress"], "direct egress can enforce addresses alone"),
        (["render", "--resolver", "10.96.0.53"], "needs the addresses --resolver, --gateway, --canary"),
        (["render", "--direct-egress", "--resolver", "dns", "--canary", "::1"], "resolver[0]: 'dns' is not an address"),
        (["patch", "agent", "-c", "agent"], "is not KIND/NAME"),
        (["verify", "--callback-url", "https://a.example/", "--kubeconfig", "gone"], "kubeconfig"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_an_error_is_one_line(netpolicy, arguments, message):
    code, out, err = netpolicy(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_check_prints_a_line_a_target(netpolicy):
    assert netpolicy("check", "--offline", "https://hooks.example.com/a2a", "8.8.8.8")[0] == 0
    code, out, _ = netpolicy("check", "--offline", "8.8.8.8", "https://[fd00:ec2::254]/", "https://a.example/\nallowed")
    assert code == 1
    assert [line.split()[0] for line in out.splitlines()] == ["allowed", "denied", "denied"]
    assert "metadata: fd00:ec2::254 is in fd00:ec2::254/128 (AWS EC2)" in out


@pytest.mark.parametrize(
    ("target", "category", "layers"),
    [
        ("35.200.1.2", "control_plane", "client nftables networkpolicy gateway"),
        ("https://127.0.0.1/", "loopback", "client nftables gateway"),
        ("https://wiki.corp.example.com/", "internal_name", "client resolver"),
        ("https://stranger.example/", "not_partner", "client resolver gateway"),
        ("https://api.model.example/", "not_partner", "client gateway"),
        ("https://me@hooks.partner.example/", "credentials", "client"),
        ("https://hooks.partner.example/", None, ""),
    ],
)
def test_check_names_the_layers(netpolicy, target, category, layers):
    [finding] = json.loads(netpolicy("check", "--policy", EXAMPLE, "--offline", "--json", target)[1])
    assert (finding["allowed"], finding["category"], finding["layers"]) == (not category, category, layers.split())


@pytest.mark.parametrize(
    ("way_out", "layers"),
    [
        ({"gateway": ["10.96.0.44"]}, "client nftables networkpolicy gateway"),
        ({"proxy": {"address": "10.0.0.8", "port": 3128}}, "client nftables networkpolicy"),
        ({}, "client nftables networkpolicy"),
    ],
    ids=["gateway", "proxy", "direct"],
)
def test_check_names_no_layer_that_a_deployment_lacks(netpolicy, way_out, layers):
    Path("deployed.json").write_text(json.dumps({"resolver": ["10.96.0.53"], **way_out}))
    [finding] = json.loads(netpolicy("check", "--policy", "deployed.json", "--json", "10.0.0.1")[1])
    assert finding["layers"] == layers.split()


def test_render_leaves_the_users_own_namespace_out(netpolicy):
    netpolicy("render", "--no-create-namespace")
    namespaces = yaml.safe_load_all(Path("rendered/namespaces.yaml").read_text())
    assert [each["metadata"]["name"] for each in namespaces] == ["agents-guard"]


def test_render_for_socket_balancing_needs_the_pod_ranges(netpolicy):
    code, _, err = netpolicy("render", "--socket-balancing")
    assert (code, "list them in cluster_cidrs" in err) == (2, True)
    Path("policy.yaml").write_text("cluster_cidrs: [10.244.0.0/16]")
    assert netpolicy("render", "--socket-balancing", "--policy", "policy.yaml")[0] == 0
    assert "ip daddr @pods4 tcp dport { 61243, 61244 } accept" in Path("rendered/executor/firewall.nft").read_text()


def test_render_writes_every_layer(netpolicy):
    files = json.loads(netpolicy("render", "--policy", EXAMPLE, "--json")[1])["files"]
    layers = ("executor/policy.json", "networkpolicies.yaml", "resolver/forbidden.conf", "gateway/forbidden4.map")
    for name in layers:
        assert f"rendered/{name}" in files
        assert "161.26.0.0/16" in Path("rendered", name).read_text()


def test_init_overwrites_nothing(netpolicy):
    Path("Containerfile").write_text("mine")
    code, _, err = netpolicy("init")
    assert (code, "Containerfile exists already" in err) == (2, True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"Containerfile": "mine"}
