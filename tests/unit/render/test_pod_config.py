"""The pods' ConfigMap across versions. The other side of each test is the released code itself."""

import json

import pytest

from netpolicy import Policy, PolicyError
from netpolicy.cluster.running_pods import RunningPods
from netpolicy.cluster.carry_over import with_restarts_decided
from netpolicy.core.version import VERSION
from netpolicy.render.guard import Guard
from netpolicy.render.manifests.objects import manifests
from netpolicy.render.pod.spec import checksum
from netpolicy.render.manifests.pod_config import pod_files, read_pod_files
from tests.lab import REPOSITORY, release
from tests.unit.cluster.fake import guard_of

BEHIND = {"namespace": "data", "labels": {"app": "db"}, "port": 6432}
EVERY_KEY = Policy.load(REPOSITORY / "examples/policy.yaml").settings() | {
    "nat64_prefixes": ["2600:64::/32"],
    "partners": [{"host": "a.example", "cidrs": ["93.184.216.34", "2606:2800::/32"]}, {"cidrs": ["8.8.4.4"]}],
    "exceptions": [{"host": "db.internal", "address": "10.0.0.5", "port": 5432, "reason": "🐘 1/32", "pods": BEHIND}],
    "upstreams": [{"address": "9.9.9.9", "tls_name": "dns.example"}],
}
PROXY = {"address": "10.0.0.8", "port": 3128, "pods": BEHIND}
GUARDS = {
    "gateway": guard_of(Policy(**EVERY_KEY), earlier_images=["guard:0"]),
    "proxy": guard_of(Policy(**EVERY_KEY, proxy=PROXY), egress="proxy", earlier_paths=[{"egress": "gateway"}]),
}


def test_these_guards_use_every_key():
    """A new key belongs in the record, or the deployment could not be read back."""
    assert {key for guard in GUARDS.values() for key in guard.policy.settings()} == Policy.model_fields.keys()


@pytest.mark.parametrize("name", GUARDS)
def test_the_released_client_reads_the_same_policy(name, tmp_path):
    (tmp_path / "policy.json").write_text(pod_files(GUARDS[name])["policy.json"])
    script = "import sys, netpolicy; print(netpolicy.__file__, netpolicy.Policy.load(sys.argv[1]).digest)"
    where, digest = release.python("-c", script, tmp_path / "policy.json").split()
    assert (where.startswith(str(release.source())), digest) == (True, GUARDS[name].policy.digest)


def test_a_key_that_released_clients_do_not_know_stays_out_of_their_file():
    class Later(Policy):
        frobnicate: bool = False

    guard = guard_of()
    vars(guard)["policy"] = Later(**guard.policy.settings(), frobnicate=True)
    assert "frobnicate" in guard.policy.settings()
    assert "frobnicate" not in pod_files(guard)["policy.json"]


@pytest.mark.parametrize("name", GUARDS)
def test_the_record_renders_the_same_objects_again(name):
    guard = Guard(GUARDS[name].intent, GUARDS[name].facts.but(node_cidrs=["35.1.2.3"]))
    assert manifests(read_pod_files(pod_files(guard), "agents").guard) == manifests(guard)


def test_what_the_release_deployed_is_read_and_its_pods_may_stay():
    guard = GUARDS["gateway"]
    script = (
        "import json, sys, netpolicy.render.pod.spec as pod\n"
        "policy = pod.Policy.parse(json.load(sys.stdin))\n"
        "spec = pod.protect({'containers': []}, policy, 'guard:1', roll_on_change=True)\n"
        "print(json.dumps([pod.pod_files(policy, 'guard:1'), spec['initContainers'][0]['env'][0]['value']]))"
    )
    files, mark = json.loads(release.python("-c", script, input=json.dumps(guard.policy.settings())))
    deployed = read_pod_files(files, "agents")
    assert (deployed.policy, deployed.facts.image) == (guard.policy, "guard:1")
    assert deployed.facts.version == "0.1.0" != VERSION

    facts = with_restarts_decided(guard, deployed, RunningPods(), lambda: False).facts
    assert (facts.restart_mark, facts.equivalent_rules) == (mark, (checksum(files["firewall.nft"]),))
    # Their firewall lists deny_cidrs, and would go on refusing a range that is taken out.
    opened = Guard(guard.intent.model_copy(update={"deny_cidrs": []}), guard.facts)
    assert with_restarts_decided(opened, deployed, RunningPods(), lambda: True).facts.restart_mark != mark


@pytest.mark.parametrize("record", ["", "[]", "{}", '{"facts": {"egress": "pigeon"}, "declared": {}}'])
def test_a_damaged_record_is_named(record):
    with pytest.raises(PolicyError, match=r"deployment\.json is damaged"):
        read_pod_files(pod_files(guard_of()) | {"deployment.json": record}, "agents")
