"""The pods' ConfigMap across versions. The other side of each test is the released code itself."""

import json

import pytest

from netpolicy import Policy, PolicyError
from netpolicy.cluster.carry_over import with_restarts_decided
from netpolicy.cluster.running_pods import RunningPods
from netpolicy.core.version import VERSION
from netpolicy.render.manifests.objects import manifests
from netpolicy.render.manifests.pod_config import compact, pod_files, read_pod_files
from netpolicy.render.text import checksum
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
ON_TRIAL = guard_of(Policy(**EVERY_KEY, enforce_partners=False))


def test_these_guards_use_every_key():
    """A new key belongs in the record, or the deployment could not be read back."""
    assert {
        key for guard in (*GUARDS.values(), ON_TRIAL) for key in guard.policy.settings()
    } == Policy.model_fields.keys()


def test_a_list_on_trial_is_read_back_and_the_released_client_enforces_none_of_it():
    files = pod_files(ON_TRIAL)
    assert Policy.parse(json.loads(compact(ON_TRIAL.intent.settings()))) == ON_TRIAL.intent
    assert read_pod_files(files, "agents").guard.intent == ON_TRIAL.intent
    script = "import json, sys, netpolicy; print(netpolicy.Policy.parse(json.load(sys.stdin)).partners)"
    assert release.python("-c", script, input=files["policy.json"]) == "None\n"


@pytest.mark.parametrize("name", GUARDS)
def test_the_released_client_reads_what_it_enforces_and_nothing_else(name, tmp_path):
    (tmp_path / "policy.json").write_text(pod_files(GUARDS[name])["policy.json"])
    script = "import json, sys, netpolicy; print(json.dumps(netpolicy.Policy.load(sys.argv[1]).settings()))"
    read, whole = json.loads(release.python("-c", script, tmp_path / "policy.json")), GUARDS[name].policy.settings()
    assert read.items() <= whole.items()
    assert whole.keys() - read.keys() == {"exceptions", "egress_hosts", "upstreams", "canary"}


@pytest.mark.parametrize("name", GUARDS)
def test_the_record_renders_the_same_objects_again(name):
    guard = GUARDS[name].with_found(node_cidrs=["35.1.2.3"])
    read = read_pod_files(pod_files(guard), "agents").guard
    assert read.intent == guard.intent
    assert manifests(read) == manifests(guard)


@pytest.mark.parametrize("name", GUARDS)
def test_what_the_last_release_deployed_is_read_whole_and_its_pods_may_stay(name):
    guard = GUARDS[name].with_carried(restart_mark="theirs")
    script = (
        "import json, sys\n"
        "from netpolicy.render.pod_config import Facts, Guard, Policy, pod_files\n"
        "intent, facts = json.load(sys.stdin)\n"
        "print(json.dumps(pod_files(Guard(Policy.parse(intent), Facts(**facts)))))"
    )
    files = json.loads(release.python("-c", script, input=json.dumps([guard.intent.settings(), guard.facts()])))
    deployed = read_pod_files(files, "agents")
    assert deployed.version == "0.2.0" != VERSION
    assert manifests(deployed.guard) == manifests(guard)

    carried = with_restarts_decided(guard, deployed, RunningPods()).carried
    assert (carried.restart_mark, carried.equivalent_rules) == ("theirs", (checksum(files["firewall.nft"]),))
    mended = deployed._replace(rules_revision=deployed.rules_revision - 1)
    assert with_restarts_decided(guard, mended, RunningPods()).carried.equivalent_rules == ()


def test_what_the_first_release_deployed_is_read_whole():
    policy = GUARDS["gateway"].policy
    script = (
        "import json, sys, netpolicy.render.pod as pod\n"
        "print(json.dumps(pod.pod_files(pod.Policy.parse(json.load(sys.stdin)), 'guard:1')))"
    )
    files = json.loads(release.python("-c", script, commit=release.FIRST, input=json.dumps(policy.settings())))
    deployed = read_pod_files(files, "agents")
    assert (deployed.guard.policy, deployed.guard.options.image, deployed.version) == (policy, "guard:1", "0.1.0")


@pytest.mark.parametrize("record", ["", "[]", "{}", '{"facts": {"egress": "pigeon"}, "declared": {}}'])
def test_a_damaged_record_is_named(record):
    with pytest.raises(PolicyError, match=r"deployment\.json is damaged"):
        read_pod_files(pod_files(guard_of()) | {"deployment.json": record}, "agents")
