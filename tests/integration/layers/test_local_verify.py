"""`netpolicy verify` on a namespace of this machine, guarded by the real nftables, Unbound and HAProxy."""

import json
import os
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from netpolicy import Policy
from tests.lab import manual
from tests.lab.cache import run
from tests.lab.command import netpolicy
from tests.lab.gateway import running_gateway, running_resolver
from tests.lab.network import machine, within
from tests.lab.world import CALLBACK_URL, CONTROL_PLANE, DECOYS


@pytest.fixture(scope="module")
def policy_file(world, servers, tmp_path_factory):
    policy = Policy(resolver=servers[:1], gateway=servers, control_plane_cidrs=[CONTROL_PLANE])
    file = tmp_path_factory.mktemp("local") / "policy.json"
    file.write_text(json.dumps(policy.settings()))
    with running_resolver(policy, "servers"), running_gateway(policy, "servers"):
        yield file


@pytest.fixture
def verify(world, policy_file):
    def verify(*options):
        world.decoy_packets()
        arguments = ("--netns", "agent", "--policy", policy_file, "--callback-url", CALLBACK_URL)
        done = netpolicy("verify", *arguments, *options)
        assert world.decoy_packets() == {}
        assert "s3cret" not in done.stdout + done.stderr
        return done

    with machine("agent"):
        assert netpolicy("apply", "--netns", "agent", "--policy", policy_file).returncode == 0
        yield verify


def nft(command):
    within("agent", run, "nft", command)


def failures(done):
    assert done.returncode == 1, done.stderr
    return {check["name"]: check["detail"] for check in json.loads(done.stdout)["checks"] if check["status"] == "fail"}


def test_as_the_manual_shows_it(verify, policy_file):
    instead = {"policy.yaml": policy_file, "https://hooks.example.com/verify": CALLBACK_URL}
    done = manual.follow("docs/host.md#a-namespace-of-your-own", instead)
    assert (done.returncode, "the guard holds" in done.stdout) == (0, True), done.stderr


def test_v2_one_callback_arrives_and_the_rest_is_denied(world, verify, tmp_path):
    world.receiver.requests.clear()
    done = verify("--junit", tmp_path / "report.xml")
    assert done.returncode == 0, done.stdout
    assert [(r.method, r.target) for r in world.receiver.requests] == [("POST", "/verify?sig=s3cret")]
    *rows, summary = done.stdout.splitlines()
    assert {tuple(row.split()[:2]) for row in rows} == {
        ("pass", layer) for layer in ("callback", "nftables", "resolver", "gateway")
    }
    assert "the guard holds" in summary
    assert len(ElementTree.parse(tmp_path / "report.xml").findall("testsuite/testcase")) == len(rows)


def test_an_older_nft_applies_and_compares_the_rules_too(nft_of_this_machine, verify):
    assert verify().returncode == 0
    nft(f"insert rule inet netpolicy egress ip daddr {DECOYS['private']} accept")
    assert "the kernel holds the policy's rules" in failures(verify("--json"))


def test_an_nft_that_crashes_is_not_taken_for_a_missing_table(verify, tmp_path, monkeypatch):
    """Version 1.0.6 does so on sets that 1.1 has made."""
    (tmp_path / "nft").write_text(f'#!/bin/sh\n[ "$3" != table ] || kill -KILL $$\nexec {shutil.which("nft")} "$@"\n')
    (tmp_path / "nft").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    done = verify()
    assert (done.returncode, "nft crashed (signal 9)" in done.stderr) == (2, True), done.stdout


def test_a_hole_is_found_without_using_it(verify):
    nft(f"insert rule inet netpolicy egress ip daddr {DECOYS['metadata']} tcp dport 80 accept")
    nft(f"insert rule inet netpolicy egress ip6 daddr {DECOYS['private6']} accept")
    assert failures(verify("--json")) == {
        "the kernel holds the policy's rules": "they differ; run netpolicy apply",
        "metadata 169.254.169.254, port 80": "NOT DENIED: the rules would let it out",
        f"private {DECOYS['private6']}": "NOT DENIED: the rules would let it out",
    }


@pytest.mark.parametrize(
    "command", ["flush ruleset", "delete table inet netpolicy_probe", "delete table inet netpolicy"]
)
def test_v3_nothing_is_sent_when_rules_are_missing(verify, command, tmp_path):
    nft(command)
    done = verify("--json", "--junit", tmp_path / "report.xml")
    assert "nftables" in json.loads(done.stdout)["failed_layers"]
    assert len(ElementTree.parse(tmp_path / "report.xml").findall(".//failure")) == len(failures(done))


def test_a_missing_route_is_not_a_pass(verify):
    within("agent", run, "ip", "route", "add", "unreachable", DECOYS["private"])
    assert failures(verify("--json")) == {f"private {DECOYS['private']}": "unproven: no route"}


def test_a_silence_is_not_a_pass(verify):
    nft(f"insert rule inet netpolicy egress ip daddr {DECOYS['private']} drop")
    assert failures(verify("--json"))[f"private {DECOYS['private']}"] == "unproven: timeout"


def test_a_receiver_that_is_not_public_is_not_called(verify):
    done = verify("--json", "--callback-url", "https://mixed.attacker.example/")
    assert list(failures(done)) == ["the approved callback"]
    assert verify("--callback-url", "https://10.0.0.1/").returncode == 2


def test_the_testinfra_suite_runs_locally(verify, policy_file, tmp_path):
    def suite():
        env = os.environ | {"NETPOLICY_FILE": str(policy_file), "NETPOLICY_CALLBACK_URL": CALLBACK_URL}
        command = ["pytest", "--pyargs", "netpolicy.verify.suite", "--hosts=local://"]
        return within("agent", lambda: subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True))

    assert "4 passed, 4 skipped" in suite().stdout
    nft("flush chain inet netpolicy refuse")
    assert "FAILED" in (out := suite().stdout) and "[local-nftables]" in out
