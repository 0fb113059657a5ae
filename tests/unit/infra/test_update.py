"""The stages of `pulumi up`, on Pulumi's mocks and a cluster in memory."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pulumi
import pytest
from pulumi.runtime.settings import SETTINGS
from pulumi.runtime.stack import wait_for_rpcs
from pulumi_kubernetes import Provider

from infra import EgressGuard, update
from infra.revisions import REVISION, revision
from netpolicy import Policy
from netpolicy.cluster import admission_ready
from netpolicy.cluster.adoption import is_spared
from netpolicy.cluster.api import ClusterError
from netpolicy.cluster.deployed import read_deployed
from netpolicy.cluster.pod_security import LIFTED_LABEL
from netpolicy.render.layout import (
    INJECTION_VERSIONS,
    MATCHES_NOTHING,
    NO_EGRESS_LABEL,
    POD_SECURITY_LABEL,
    PREDATES_LABEL,
    describe,
    manifest,
)
from netpolicy.render.manifests.objects import manifests
from tests.unit.cluster.fake import SERVICES, FakeCluster, running


class Engine(pulumi.runtime.Mocks):
    """Applies each resource to the fake cluster, and keeps a list of all that happens."""

    def __init__(self):
        self.cluster, self.events, self.failing = FakeCluster(), [], None
        self.providers_cluster, self.rewrites, self.applies_nothing = self.cluster, False, False

    def trial(self, *_):
        self.step("trial")()
        return self.rewrites

    def step(self, name):
        def step(*_, **__):
            self.events.append(name)
            if name == self.failing:
                raise ClusterError(f"{name} failed")

        return step

    def new_resource(self, args):
        if not args.typ.startswith("kubernetes:"):
            return args.name, args.inputs
        if args.resource_id == "kube-system":
            return args.resource_id, self.providers_cluster.get("Namespace", "kube-system")
        new = {**args.inputs, "metadata": {"name": f"{args.name}-0", **args.inputs["metadata"]}}
        live = self.cluster.counterpart(new)
        if args.typ.endswith("Patch"):
            if not live["metadata"].get("managedFields"):  # or else another manager holds the label too
                live["metadata"]["labels"] = new["metadata"].get("labels", {})
            self.events.append(f"label {new['metadata']['name']}")
            return args.name, live
        if new["kind"] == "Service":
            new["spec"] |= {"clusterIP": (given := SERVICES[new["metadata"]["name"]])[0], "clusterIPs": given}
        ignored = live and (new["kind"] == "Namespace" or describe(new) == "ConfigMap agents/callback-guard")
        if self.applies_nothing:
            return args.name, live
        self.events.append(describe(new))
        return args.name, live if ignored else self.cluster.add(new)

    def call(self, args):
        return {}

    def up(self, preview=False, **arguments):
        """Gives the pod spec that `protect` resolved to, if it did."""
        protected = []

        async def program():
            SETTINGS.outputs.clear()  # of a program that failed
            pulumi.runtime.set_mocks(self, "project", "stack", preview=preview)
            late = {key: make() for key, make in arguments.items() if callable(make)}  # these need Pulumi's runtime
            guard = EgressGuard("guard", **{"image": "guard:1", **arguments, **late})
            (spec := guard.protect({"containers": [{"name": "app"}]})).apply(protected.append)
            try:
                await wait_for_rpcs()
                self.behind_the_spec = {type(each).__name__ for each in await spec.resources()}
            finally:
                await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

        self.events.clear()
        with ThreadPoolExecutor(1) as thread:  # Pulumi's runtime lives in context variables
            thread.submit(asyncio.run, program()).result()
        return protected[0] if protected else None

    def touched_the_executors_namespace(self):
        return [e for e in self.events if " agents/" in e or ".agents.pod" in e or e == "label agents"]


@pytest.fixture
def engine(monkeypatch):
    engine = Engine()
    monkeypatch.setattr(update, "Cluster", lambda *_: engine.cluster)
    for name in ("wait_for_rollout", "prove_beside_the_servers", "prove_in_the_namespace"):
        monkeypatch.setattr(update, name, engine.step(name))
    monkeypatch.setattr(update, "sees_socket_balancing", engine.trial)
    for name in ("wait_for_validation", "wait_for_injection", "wait_for_new_pods"):
        monkeypatch.setattr(admission_ready, name, engine.step(name))
    return engine


def test_it_checks_proves_and_then_switches(engine):
    assert engine.up()["dnsConfig"] == {"nameservers": SERVICES["resolver"]}
    order = [
        "Namespace agents-guard",
        "ValidatingAdmissionPolicyBinding callback-guard.agents.servers",
        "label agents-guard",
        "trial",
        "Service agents-guard/resolver",
        "NetworkPolicy agents-guard/resolver-next",
        "Deployment agents-guard/gateway",
        "wait_for_rollout",
        "prove_beside_the_servers",
        "NetworkPolicy agents-guard/resolver",
        "ValidatingAdmissionPolicyBinding callback-guard.agents.pods",
        "label agents",
        "prove_in_the_namespace",
    ]
    assert sorted(order, key=engine.events.index) == order
    rendered = manifests(read_deployed(engine.cluster, "agents").guard)
    auto_named = [server.config for server in rendered.servers.values()]
    assert {describe(each) for each in rendered if each not in auto_named} <= set(engine.events)


def test_a_workloads_spec_depends_on_nothing_that_pulumi_might_replace(engine):
    """Or Pulumi would delete the workload along with it. A component stands for all of its resources."""
    engine.up()
    assert engine.behind_the_spec == {"Namespace", "NamespacePatch"}


def test_an_update_that_changes_nothing_still_proves_the_way_out(engine):
    assert engine.up() == engine.up()
    assert [event for event in engine.events if event.startswith("prove")] == ["prove_in_the_namespace"]


@pytest.mark.parametrize("failing", ["wait_for_rollout", "prove_beside_the_servers"])
def test_a_failure_before_the_switch_leaves_the_executors_namespace_alone(engine, failing):
    engine.up()
    assert engine.touched_the_executors_namespace()
    engine.failing = failing
    with pytest.raises(pulumi.RunError, match=f"{failing} failed"):
        engine.up(image="guard:2")
    assert engine.touched_the_executors_namespace() == []
    assert read_deployed(engine.cluster, "agents").guard.images == ("guard:1",)


def test_the_pods_config_is_changed_in_place_and_remembers_images(engine):
    engine.up()
    assert engine.up(image="guard:2")["initContainers"][0]["image"] == "guard:2"
    assert read_deployed(engine.cluster, "agents").guard.images == ("guard:2", "guard:1")
    assert "DELETE" not in {method for method, _ in engine.cluster.requests}


def theirs(**rules):
    return manifest("NetworkPolicy", "theirs", "agents", spec={"podSelector": {}, "policyTypes": ["Egress"], **rules})


@pytest.mark.parametrize("preview", [False, True])
@pytest.mark.parametrize(
    ("there", "arguments", "message"),
    [
        ([manifest("Namespace", "agents")], {}, "set create_namespace to false"),
        ([manifest("Namespace", "agents-guard")], {}, "the guard's servers need that name"),
        ([manifest("Namespace", "agents"), theirs(egress=[{}])], {"create_namespace": False}, "would widen the guard"),
        ([manifest("Namespace", "agents"), theirs()], {"create_namespace": False}, "it allows its pods no egress"),
        (
            [manifest("Namespace", "agents"), manifest("ConfigMap", "callback-guard", "agents")],
            {"create_namespace": False},
            "ConfigMap agents/callback-guard exists, and this stack did not make it",
        ),
        ([], {"policy": Policy(upstreams=[{"address": "2620:fe::fe", "tls_name": "dns.example"}])}, "IPv4 alone"),
    ],
    ids=["namespace", "servers' namespace", "allows all", "denies all", "config map", "upstreams"],
)
def test_a_refusal_comes_before_any_change(engine, there, arguments, message, preview):
    for each in there:
        engine.cluster.add(each)
    with pytest.raises(pulumi.RunError, match=message):
        engine.up(preview, **arguments)
    assert engine.events == []


def unknown():
    return pulumi.Output.from_input(pulumi.UNKNOWN)


def on_a_cluster_yet_to_be_made():
    return pulumi.ResourceOptions(providers=[Provider("later", kubeconfig=unknown())])


@pytest.mark.parametrize(
    "arguments", [{"image": unknown}, {"opts": on_a_cluster_yet_to_be_made}], ids=["image", "cluster"]
)
def test_a_preview_shows_every_resource_and_no_placeholder_for_what_it_does_not_know(engine, arguments):
    assert engine.up(preview=True, **arguments) is None
    assert {"Deployment agents-guard/gateway", "ConfigMap agents/callback-guard", "label agents"} <= set(engine.events)
    assert '"image": "unknown"' not in json.dumps(engine.cluster.objects)
    assert "192.0.2.53" not in json.dumps(engine.cluster.objects)


def test_it_refuses_to_read_one_cluster_and_deploy_to_another(engine):
    engine.providers_cluster = FakeCluster()
    with pytest.raises(pulumi.RunError, match="Pulumi deploys to another cluster"):
        engine.up()
    assert engine.events == []


def test_a_removal_takes_the_label_off_first_and_needs_no_working_server(engine):
    engine.up()
    engine.failing = "wait_for_rollout"
    assert engine.up(removing=True) == {"containers": [{"name": "app"}]}
    assert engine.touched_the_executors_namespace()[0] == "label agents"
    assert engine.cluster.get("Namespace", "agents")["metadata"]["labels"] == {}


def test_a_removal_as_the_first_update_after_an_upgrade_takes_the_old_label_off(engine):
    owned = {"f:metadata": {"f:labels": {f"f:{POD_SECURITY_LABEL}": {}}}}
    for name in ("agents", "agents-guard"):
        stored = engine.cluster.add(manifest("Namespace", name, labels={POD_SECURITY_LABEL: "privileged"}))
        stored["metadata"]["managedFields"] = [{"manager": "pulumi-kubernetes-1a2b", "fieldsV1": owned}]
    engine.up(removing=True)
    metadata = engine.cluster.get("Namespace", "agents")["metadata"]
    assert (metadata["labels"], metadata["managedFields"]) == ({}, [])


@pytest.mark.parametrize("file", ["policy.json", "deployment.json"])
def test_a_damaged_pod_config_is_written_afresh_and_no_image_is_forgotten(engine, file):
    engine.up()
    engine.cluster.get("ConfigMap", "callback-guard", "agents")["data"][file] = "{"
    engine.up(image="guard:2")
    assert read_deployed(engine.cluster, "agents").guard.images == ("guard:2", "guard:1")


def in_order(engine, *events):
    return sorted(events, key=engine.events.index) == list(events)


@pytest.fixture
def live(engine, monkeypatch):
    """A namespace with a running pod, on a cluster that serves injection."""
    monkeypatch.setattr(engine.cluster, "serves", lambda kind, version: version == INJECTION_VERSIONS[0])
    engine.cluster.add(manifest("Namespace", "agents"))
    engine.cluster.add(running("old", "agents", {"containers": [{"name": "app"}]}))
    return lambda **arguments: engine.up(create_namespace=False, **arguments)


def lacking(*labels):
    return {"matchExpressions": [{"key": label, "operator": "DoesNotExist"} for label in labels]}


EVERY_POD = lacking(NO_EGRESS_LABEL)


def selector(engine):
    return engine.cluster.get("NetworkPolicy", "callback-guard", "agents")["spec"]["podSelector"]


def test_the_first_update_injects_before_it_refuses_and_spares_before_it_denies(engine, live):
    live()
    assert in_order(
        engine,
        "ConfigMap agents/callback-guard",
        "MutatingAdmissionPolicyBinding callback-guard.agents.injection",
        "wait_for_injection",
        "ValidatingAdmissionPolicyBinding callback-guard.agents.pods",
        "wait_for_validation",
        "NetworkPolicy agents/callback-guard",
    )
    assert is_spared(engine.cluster.get("Pod", "old", "agents"))
    assert selector(engine) == lacking(NO_EGRESS_LABEL, PREDATES_LABEL)

    engine.cluster.delete(manifest("Pod", "old", "agents"))
    live()
    assert selector(engine) == EVERY_POD


INJECTS_LAST = ("wait_for_validation", "MutatingAdmissionPolicy callback-guard.agents.injection", "wait_for_injection")


def test_a_later_update_admits_before_it_injects(engine, live):
    live()
    live(image="guard:2")
    assert in_order(engine, "NetworkPolicy agents/callback-guard", *INJECTS_LAST)


def test_a_removal_lets_traffic_out_and_admits_before_it_stops_injecting(engine, live):
    live()
    engine.failing = "wait_for_validation"
    with pytest.raises(pulumi.RunError):
        live(removing=True)
    assert engine.cluster.get("NetworkPolicy", "callback-guard", "agents") is None
    engine.failing = None
    live(removing=True)
    assert in_order(engine, *INJECTS_LAST)


def test_a_pod_that_starts_while_the_servers_do_is_spared_too(engine, live, monkeypatch):
    late = engine.cluster.objects.pop("/api/v1/namespaces/agents/pods/old")
    monkeypatch.setattr(update, "prove_beside_the_servers", lambda *_, **__: engine.cluster.add(late))
    live()
    assert is_spared(engine.cluster.get("Pod", "old", "agents"))
    assert selector(engine) != EVERY_POD
    assert read_deployed(engine.cluster, "agents").guard.found.adopting


@pytest.mark.parametrize("failing", ["wait_for_injection", "wait_for_validation"])
def test_a_first_update_that_fails_half_way_cuts_no_pod_off_and_can_be_repeated(engine, live, failing):
    engine.failing = failing
    with pytest.raises(pulumi.RunError):
        live()
    assert not engine.cluster.get("NetworkPolicy", "callback-guard", "agents")
    engine.failing = None
    live()
    assert is_spared(engine.cluster.get("Pod", "old", "agents"))


def test_a_pod_that_the_guard_holds_already_is_never_let_go(engine):
    engine.up()
    engine.cluster.add(running("unguarded", "agents", {"containers": [{"name": "app"}]}))
    engine.up()
    assert not is_spared(engine.cluster.get("Pod", "unguarded", "agents"))
    assert selector(engine) == EVERY_POD
    with pytest.raises(pulumi.RunError, match="the guard is enforced already"):
        engine.up(enforce=False)


def test_an_unenforced_guard_leaves_pods_alone(engine, live):
    live(enforce=False)
    assert not is_spared(engine.cluster.get("Pod", "old", "agents"))
    assert selector(engine) == {"matchLabels": MATCHES_NOTHING}


def secret(name, namespace, kind="kubernetes.io/dockerconfigjson"):
    return manifest("Secret", name, namespace, type=kind, data={".dockerconfigjson": "e30="})


def test_a_pull_secret_is_copied_where_it_is_lacking(engine, live):
    engine.cluster.add(secret("own", "agents"))
    engine.cluster.add(secret("shared", "default"))
    spec = live(image_pull_secrets=["own", "default/shared"])
    assert spec["imagePullSecrets"] == [{"name": "own"}, {"name": "shared"}]
    copies = [event for event in engine.events if event.startswith("Secret")]
    assert copies == ["Secret agents-guard/own", "Secret agents/shared", "Secret agents-guard/shared"]


@pytest.mark.parametrize("preview", [False, True])
@pytest.mark.parametrize(
    ("there", "message"),
    [
        ([secret("pull", "default", "Opaque")], "default/pull has the type Opaque"),
        ([secret("pull", "default"), secret("pull", "agents")], "Secret agents/pull exists, and this stack did not"),
    ],
)
def test_a_pull_secret_that_cannot_be_copied_is_named(engine, live, there, message, preview):
    for each in there:
        engine.cluster.add(each)
    with pytest.raises(pulumi.RunError, match=message):
        live(preview=preview, image_pull_secrets=["default/pull"])


def test_each_change_of_a_spec_has_a_revision_that_no_earlier_one_had():
    live, seen = None, []
    for spec in ("good", "good", "bad", "good", "bad", "good"):
        seen.append(revision(spec, live))
        live = {"metadata": {"annotations": {REVISION: seen[-1]}}}
    assert seen[0] == seen[1]
    assert len(set(seen)) == 5


@pytest.mark.parametrize("rewrites", [False, True])
def test_socket_balancing_is_seen_once_and_then_remembered(engine, rewrites):
    engine.rewrites = rewrites
    first = engine.up()
    assert len(first["initContainers"]) == 1 + rewrites
    assert ("@pods4" in read_deployed(engine.cluster, "agents").rules) == rewrites
    assert engine.up(preview=True) == engine.up() == first
    assert "trial" not in engine.events


def test_the_key_overrides_what_is_seen_for_as_long_as_it_is_set(engine):
    told = engine.up(socket_balancing=True)
    assert read_deployed(engine.cluster, "agents").guard.found.socket_balancing
    seen = engine.up()
    assert "trial" in engine.events
    assert read_deployed(engine.cluster, "agents").guard.found.socket_balancing is False
    assert seen["initContainers"][0]["env"] != told["initContainers"][0]["env"]  # so the pods are replaced


def test_a_trial_that_tells_nothing_asks_for_the_key(engine):
    engine.rewrites = None
    with pytest.raises(Exception, match="set socket_balancing"):
        engine.up()
    assert not engine.touched_the_executors_namespace()
    assert engine.up(socket_balancing=False)


def test_a_removal_deletes_the_executors_policy_and_can_be_taken_back(engine):
    engine.up()
    engine.up(removing=True)
    assert engine.cluster.get("NetworkPolicy", "callback-guard", "agents") is None
    engine.up()
    assert selector(engine) == EVERY_POD


def announced(engine):
    return engine.cluster.get("ConfigMap", "policy", "agents-guard")


def sidecars(*ports):
    return Policy(
        exceptions=[{"host": "localhost", "address": "127.0.0.1", "port": each, "reason": "x"} for each in ports]
    )


def test_every_change_of_policy_changes_a_resource_and_nothing_else_does(engine):
    engine.up(policy=sidecars(9090))
    first = announced(engine)
    engine.up(policy=sidecars(9090))
    assert announced(engine)["metadata"]["annotations"] == first["metadata"]["annotations"]
    engine.up(preview=True, policy=sidecars(9090, 9091))
    assert "9091" in announced(engine)["data"]["policy.json"]
    assert announced(engine)["metadata"]["annotations"] != first["metadata"]["annotations"]


@pytest.mark.parametrize("change", [{"policy": sidecars(9090)}, {"removing": True}, {"image": "guard:2"}], ids=str)
def test_where_pulumi_applies_nothing_neither_does_the_update(engine, change):
    """As under `pulumi refresh --run-program`, which is no dry run."""
    engine.up()
    engine.applies_nothing = True
    engine.cluster.requests.clear()
    engine.up(**change)
    assert {method for method, _ in engine.cluster.requests} == {"GET"}
    assert [event for event in engine.events if not event.startswith("label")] == []


def test_a_stack_that_is_deployed_is_updated_beside_a_policy_that_would_stop_a_new_one(engine):
    engine.up()
    engine.cluster.add(theirs())
    assert engine.up(image="guard:2")


def scope_of(engine, kind, subject):
    binding = engine.cluster.get(f"{kind}AdmissionPolicyBinding", f"callback-guard.agents.{subject}")
    return binding["spec"]["matchResources"]["namespaceSelector"]["matchLabels"].keys()


def test_admission_that_refuses_every_pod_is_turned_off_again_unless_it_was_in_force_before(engine, live):
    def is_off():
        return [
            MATCHES_NOTHING.keys() <= scope_of(engine, *it)
            for it in (("Mutating", "injection"), ("Validating", "pods"))
        ]

    engine.failing = "wait_for_new_pods"
    with pytest.raises(pulumi.RunError):
        live()
    assert is_off() == [True, True]
    engine.failing = None
    live()
    engine.cluster.delete(manifest("NetworkPolicy", "callback-guard", "agents"))
    engine.failing = "wait_for_new_pods"
    with pytest.raises(pulumi.RunError):
        live()
    assert is_off() == [False, False]


@pytest.mark.parametrize("level", ["restricted", ""])
def test_a_removal_puts_pod_security_back_once_no_manifest_carries_the_guard(engine, live, level):
    metadata = engine.cluster.get("Namespace", "agents")["metadata"]
    metadata["labels"] = {POD_SECURITY_LABEL: "privileged", LIFTED_LABEL: level}
    patched = engine.cluster.add(manifest("Deployment", "patched", "agents", spec={"template": {"spec": live()}}))
    live(removing=True)
    assert metadata["labels"][POD_SECURITY_LABEL] == "privileged"
    engine.cluster.delete(patched)
    live(removing=True)
    assert metadata["labels"] == ({POD_SECURITY_LABEL: level} if level else {})
