"""The API server guards a pod exactly as `protect()` does."""

import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from netpolicy.cluster.objects import differences
from netpolicy.render.layout import FIREWALL, NAME, STAND_IN, labels
from netpolicy.render.manifests.objects import manifests
from netpolicy.render.pod.containers import MOUNT
from netpolicy.render.pod.refusals import refusals
from tests.integration.cluster.admitting import GUARDS, admitted, pod, protected, refusal
from tests.lab import release
from tests.unit.render.pod_cases import APP, BARE, firewall_container

LOCAL_PROFILE = {"seccompProfile": {"type": "Localhost", "localhostProfile": "mine.json"}}
FROM_SECRET = {"valueFrom": {"secretKeyRef": {"name": "proxy", "key": "url"}}}
VOLUMES = [{"name": "token", "projected": {"sources": []}}, {"name": "tmp", "emptyDir": {}}]
OLD_FIREWALL = firewall_container("guard:0") | {"env": [{"name": "NETPOLICY_DIGEST", "value": "abc"}]}
ALTERED_FIREWALL = OLD_FIREWALL | {
    "command": ["true"],
    "args": ["x"],
    "imagePullPolicy": "Always",
    "resources": {"limits": {"memory": "128Mi"}},
    "securityContext": {"privileged": True},
    "env": [{"name": "LD_PRELOAD", "value": "/x"}, {"name": "TZ", "value": "UTC"}],
    "volumeMounts": [
        {"name": "token", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"},
        {"name": "tmp", "mountPath": "/usr/sbin"},
    ],
}

# Values for each field of a container, and of a pod. Any of them go together.
CONTAINER_FIELDS = {
    "env": [
        None,
        [],
        [{"name": "NETPOLICY_FILE", "value": "/mine"}, {"name": "COPY", "value": "$(NETPOLICY_FILE)"}],
        [{"name": "HTTPS_PROXY", **FROM_SECRET}, {"name": "NETPOLICY_FILE", **FROM_SECRET}, {"name": "EMPTY"}],
        [{"name": "A", "value": "é'\"\\"}, {"name": "NO_PROXY", **FROM_SECRET}, {"name": "no_proxy", **FROM_SECRET}],
        [{"name": "NO_PROXY", "value": "db,.corp, x,,localhost"}, {"name": "https_proxy", "value": "http://old"}],
        [{"name": "NO_PROXY", "value": "a"}, {"name": "NO_PROXY", **FROM_SECRET}, {"name": "NETPOLICY_FILE"}],
        [{"name": "NO_PROXY"}, {"name": "no_proxy", "value": "*"}, {"name": "A"}, {"name": "A", "value": "twice"}],
    ],
    "securityContext": [
        None,
        {},
        LOCAL_PROFILE,
        {"runAsNonRoot": False},
        {"runAsUser": 1000680000, "readOnlyRootFilesystem": True, "privileged": False, "capabilities": None},
        {"capabilities": {"drop": ["NET_RAW"], "add": ["NET_BIND_SERVICE"]}},
        {"capabilities": {"drop": ["ALL", "CHOWN"], "add": None}, "runAsNonRoot": True},
    ],
    "volumeMounts": [
        None,
        [{"name": "tmp", "mountPath": "/etc"}, {"name": "tmp", "mountPath": "/etc/netpolicy-mine"}],
        [MOUNT, {"name": NAME, "mountPath": "/policy"}],
        [{"name": "token", "mountPath": "/etc/app.conf", "subPath": "a"}, {"name": "tmp", "mountPath": "/netpolicy"}],
    ],
    "envFrom": [[{"secretRef": {"name": "settings"}}]],
    "resources": [
        {"limits": {"cpu": 2, "memory": "32Mi"}},
        {"limits": {"cpu": 0.5}, "requests": {"cpu": "500m"}},
        {"limits": {"cpu": 1}, "requests": {"cpu": "100m"}},
        {"limits": {"memory": "1e9", "ephemeral-storage": "1Gi", "example.com/device": 1}},
    ],
    "ports": [[{"containerPort": 8080}]],
}
POD_FIELDS = {
    "initContainers": [
        None,
        [APP | {"name": "migrate"}, APP | {"name": "sidecar", "restartPolicy": "Always"}],
        [OLD_FIREWALL],
        [APP | {"name": "first", "securityContext": {"runAsUser": 2147483647}}, OLD_FIREWALL],
        [ALTERED_FIREWALL, APP | {"name": "second"}],
        [{"name": FIREWALL, "image": "other:1"}],
    ],
    "securityContext": [None, LOCAL_PROFILE, {"seccompProfile": {"type": "RuntimeDefault"}, "fsGroup": 2}],
    "dnsConfig": [
        None,
        {"options": [{"name": "ndots", "value": "2"}, {"name": "edns0"}]},
        {"nameservers": ["8.8.8.8"], "searches": ["svc.cluster.local"], "options": None},
    ],
    "dnsPolicy": ["Default"],
    "hostAliases": [
        None,
        [{"ip": "10.0.0.5", "hostnames": ["z", "db", "a"]}, {"ip": "127.0.0.1", "hostnames": ["me"]}],
        [{"ip": "10.0.0.99", "hostnames": ["cache"]}, {"ip": "10.0.0.6"}, {"ip": "10.0.0.6", "hostnames": ["again"]}],
    ],
    "imagePullSecrets": [None, [{"name": "registry"}, {"name": "mine"}], [{}]],
    "resources": [{}, {"limits": {"cpu": "5m", "memory": "1Gi"}, "requests": {"cpu": "5m", "memory": "200Mi"}}],
    "os": [{"name": "linux"}],
}
SPECS = [
    BARE,
    BARE | {"volumes": None},
    *({"containers": [APP | {k: v}], "volumes": VOLUMES} for k, values in CONTAINER_FIELDS.items() for v in values),
    *(BARE | {k: v, "volumes": VOLUMES} for k, values in POD_FIELDS.items() for v in values),
]


def assert_same_as_protect(cluster, namespace, spec):
    assert refusals(spec, GUARDS[namespace]) == []
    wanted = admitted(cluster, "default", protected(namespace, spec))
    assert admitted(cluster, namespace, spec) == wanted
    assert admitted(cluster, namespace, wanted) == wanted
    assert protected(namespace, wanted)["containers"] == wanted["containers"]


@pytest.mark.parametrize("namespace", ["simple", "proxied", "gated", "rooted"])
@pytest.mark.parametrize("spec", SPECS)
def test_each_field_alone(cluster, namespace, spec):
    assert_same_as_protect(cluster, namespace, spec)


def mixtures(fields):
    return st.fixed_dictionaries({}, optional={key: st.sampled_from(values) for key, values in fields.items()})


@settings(max_examples=25)
@given(mixtures(POD_FIELDS), st.lists(mixtures(CONTAINER_FIELDS), min_size=2, max_size=4))
def test_fields_together(cluster, fields, containers):
    early, *rest = (APP | each | {"name": f"c{n}"} for n, each in enumerate(containers))
    spec = fields | {"initContainers": [*(fields.get("initContainers") or []), early], "containers": rest}
    assume(not spec.get("resources"))  # its containers would ask for more than it has
    assert_same_as_protect(cluster, "proxied", spec | {"volumes": VOLUMES})


def test_a_large_pod_stays_within_the_cost_limit(cluster):
    variables = [{"name": f"V{n}", "value": "x"} for n in range(150)] + [{"name": "NO_PROXY", "value": ".corp"}]
    mounts = [{"name": f"v{n}", "mountPath": f"/data/{n}"} for n in range(30)]
    spec = {
        "containers": [APP | {"name": f"c{n}", "env": variables, "volumeMounts": mounts} for n in range(20)],
        "volumes": [{"name": mount["name"], "emptyDir": {}} for mount in mounts],
        "hostAliases": [{"ip": f"10.1.0.{n}", "hostnames": [f"a{n}", f"b{n}"]} for n in range(250)],
    }
    assert_same_as_protect(cluster, "large", spec)


def test_an_older_firewall_is_brought_up_to_date_and_keeps_its_mark(cluster):
    firewall, other = admitted(cluster, "simple", BARE | {"initContainers": [APP | {"name": "x"}, OLD_FIREWALL]})[
        "initContainers"
    ]
    assert (firewall["image"], firewall["env"], other["name"]) == ("guard:1", OLD_FIREWALL["env"], "x")


def test_a_guaranteed_pod_stays_so(cluster):
    spec = {"containers": [APP | {"resources": {"limits": {"cpu": "250m", "memory": "1Gi"}}}]}
    assert cluster.create(pod("simple", spec), dry_run=True)["status"]["qosClass"] == "Guaranteed"


@pytest.mark.parametrize("namespace", ["validated", "simple", "proxied"])
def test_what_the_release_patched_is_admitted(cluster, namespace):
    script = (
        "import json, sys, netpolicy.render.pod as pod\n"
        "settings, spec = json.load(sys.stdin)\n"
        "print(json.dumps(pod.protect(spec, pod.Policy.parse(settings), 'guard:0', 'mark')))"
    )
    given = [GUARDS[namespace].policy.settings(), BARE | {"initContainers": [APP | {"name": "migrate"}]}]
    spec = json.loads(release.python("-c", script, input=json.dumps(given)))
    firewall = admitted(cluster, namespace, spec)["initContainers"][0]
    assert firewall["env"] == spec["initContainers"][0]["env"]
    if GUARDS[namespace].found.injection:
        assert_same_as_protect(cluster, namespace, spec)


def test_a_stand_in_is_judged_as_it_comes(cluster):
    assert "the first init container must be" in refusal(cluster, "simple", BARE, labels=labels(STAND_IN))
    for key, value in labels(STAND_IN).items():
        assert admitted(cluster, "simple", BARE, labels={key: value})["initContainers"][0]["name"] == FIREWALL


def test_pods_are_left_alone_until_the_guard_is_enforced(cluster):
    assert admitted(cluster, "staged", BARE) == admitted(cluster, "default", BARE)


def test_an_invalid_pod_gets_the_api_servers_own_answer(cluster):
    assert "spec.containers: Required value" in refusal(cluster, "proxied", {})
    assert "spec.containers[0].name: Required value" in refusal(cluster, "proxied", {"containers": [{"image": "x"}]})


def test_the_stored_policy_counts_as_the_rendered_one_until_it_is_changed(cluster):
    rendered = manifests(GUARDS["staged"])
    assert list(differences(cluster, rendered.admission)) == []
    cluster.change(rendered.injection.policy, {"spec": {"failurePolicy": "Ignore"}})
    assert list(differences(cluster, rendered.admission)) == [
        "MutatingAdmissionPolicy callback-guard.staged.injection was changed"
    ]
