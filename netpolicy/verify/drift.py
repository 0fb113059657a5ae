"""Whether what is live in the cluster is what the deployed policy renders.

Another version renders other objects from the same policy. Its deployment is held only to what is true of every
version: the objects exist, admission denies, nothing widens the NetworkPolicy, and pods loaded the deployed rules.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain

from netpolicy.cluster.adoption import command_to_restart, is_spared, spared_pods
from netpolicy.cluster.api import Cluster
from netpolicy.cluster.dependencies import stale_dependencies
from netpolicy.cluster.discovery import addresses_in_use, with_cluster_addresses
from netpolicy.cluster.objects import differences
from netpolicy.cluster.planning import injection_version
from netpolicy.cluster.pod_state import is_ready, live_pods, loaded_rules
from netpolicy.core.policy import Policy
from netpolicy.core.version import VERSION
from netpolicy.render import layout
from netpolicy.render.admission.validation import EXECUTOR_SUBJECTS, admission_name
from netpolicy.render.layout import Manifest, some_of
from netpolicy.render.manifests.archive import config_files
from netpolicy.render.manifests.objects import Manifests, manifests
from netpolicy.render.manifests.pod_config import Deployed
from netpolicy.render.manifests.schedule import is_the_jobs_own
from netpolicy.render.manifests.servers import SERVERS, ServerObjects, mounted_config
from netpolicy.render.pod.modes import first_container_of, mode_of
from netpolicy.render.text import checksum
from netpolicy.verify.report import Basis, Check, Layer, Status, check

_OBJECTS, _CONFIG = "objects match the policy", "pods run the current config"
ALL_UNDER_THE_GUARD = "holds every pod"


def drift_checks(cluster: Cluster, deployed: Deployed, intended: Policy | None) -> Iterator[Check]:
    return (replace(each, basis=Basis.INFERRED) for each in _compared(cluster, deployed, intended))


def _compared(cluster: Cluster, deployed: Deployed, intended: Policy | None) -> Iterator[Check]:
    if intended is not None:
        yield _findings(Layer.POLICY, "is the one in the file", _policy(cluster, deployed, intended))
    uncovered = (
        f"{owner} has {a}"
        for owner, a in addresses_in_use(cluster, deployed.guard.options)
        if not deployed.clients_policy.denial(a)
    )
    yield _findings(Layer.POLICY, "denies every address in the cluster", uncovered)
    if not deployed.guard.options.in_force:
        why = "the guard is being removed" if deployed.guard.options.removing else "enforce is false"
        yield Check(Layer.ADMISSION, "is in force", Status.FAIL, f"no: {why}")
    if deployed.guard.found.adopting:
        yield _adoption(cluster, deployed.guard.options.namespace)
    if deployed.guard.found.dependencies or deployed.guard.found.cluster_dns:
        yield _findings(
            Layer.POLICY, "its Services are as they were", iter(stale_dependencies(cluster, deployed.guard))
        )
    if deployed.version == VERSION:
        # An upgrade of the cluster changes the API version in which it serves the same injection.
        recorded = deployed.guard.found.injection
        guard = deployed.guard.with_found(injection=recorded and (injection_version(cluster) or recorded))
        yield from _against_the_manifests(cluster, deployed, manifests(guard))
    else:
        yield from _across_versions(cluster, deployed)


def _against_the_manifests(cluster: Cluster, deployed: Deployed, rendered: Manifests) -> Iterator[Check]:
    mode = mode_of(deployed.guard)
    genuine = deployed.rules == rendered.pod_config["data"][mode.settings_file]
    edited = [] if genuine else [f"the rules in ConfigMap {layout.NAME} are not the policy's"]
    yield _pods_are_current(deployed, chain(edited, _executors(cluster, deployed)))
    policies, namespace = rendered.network_policies.values(), deployed.guard.options.namespace
    wider = (_widening(cluster, each, policies) for each in (namespace, layout.servers_namespace(namespace)))
    yield _findings(Layer.NETWORKPOLICY, _OBJECTS, chain(differences(cluster, policies), *wider))
    for role, server in rendered.servers.items():
        services = (each for each in rendered.services.values() if each["spec"]["selector"] == layout.labels(role))
        found = chain(differences(cluster, services), _server(cluster, server))
        yield _findings(Layer(role), _CONFIG, found)
    yield _findings(Layer.ADMISSION, _OBJECTS, differences(cluster, rendered.admission))


def _across_versions(cluster: Cluster, deployed: Deployed) -> Iterator[Check]:
    namespace = deployed.guard.options.namespace
    yield _pods_are_current(deployed, _executors(cluster, deployed))
    ours = layout.manifest("NetworkPolicy", layout.NAME, namespace)
    missing = [] if cluster.counterpart(ours) else [f"{layout.describe(ours)} is missing"]
    yield _findings(Layer.NETWORKPOLICY, "is there, and alone", chain(missing, _widening(cluster, namespace, [ours])))
    yield _findings(Layer.ADMISSION, "is in force", _unenforced(cluster, namespace))
    servers = [(Layer(role), _CONFIG) for role in SERVERS if role in deployed.guard.found.services]
    for layer, name in ((Layer.NETWORKPOLICY, _OBJECTS), *servers, (Layer.ADMISSION, _OBJECTS)):
        yield Check(layer, name, Status.SKIP, f"not compared: version {deployed.version} rendered them")


def _pods_are_current(deployed: Deployed, found: Iterator[str]) -> Check:
    if mode_of(deployed.guard).has_firewalls:
        return _findings(Layer.NFTABLES, "every pod loaded the current rules", found)
    return _findings(Layer.ADMISSION, "every pod came through the current gate", found)


def _adoption(cluster: Cluster, namespace: str) -> Check:
    """A pod that is shutting down can still send, so it counts."""
    rest = some_of(pod["metadata"]["name"] for pod in spared_pods(cluster, namespace))
    problem = (
        f"these pods predate the guard, and are outside it until they are replaced: {rest}. "
        f"Run: {command_to_restart(namespace)}"
    )
    return check(Layer.NETWORKPOLICY, ALL_UNDER_THE_GUARD, not rest, "yes", problem)


def _findings(layer: Layer, name: str, found: Iterator[str]) -> Check:
    problems = some_of(found, "; ")
    return check(layer, name, not problems, "yes", problems)


def _policy(cluster: Cluster, deployed: Deployed, intended: Policy) -> Iterator[str]:
    intent = intended.model_copy(update=dict.fromkeys(layout.SERVICES, ()))
    if bool(intent.proxy) != bool(deployed.guard.policy.proxy):
        yield "proxy differs"
        return
    if set(intent.service_exceptions) != set(deployed.guard.intent.service_exceptions):
        yield "exceptions differs"
        return
    now = with_cluster_addresses(replace(deployed.guard, intent=intent), cluster)
    # The deployment may have reached the API server at an address that a pod, or another kubeconfig, does not use.
    control_plane = [*deployed.guard.found.control_plane_cidrs, *now.found.control_plane_cidrs]
    wanted = now.with_found(control_plane_cidrs=control_plane).policy
    yield from (
        f"{key} differs" for key in Policy.model_fields if getattr(wanted, key) != getattr(deployed.guard.policy, key)
    )


def _executors(cluster: Cluster, deployed: Deployed) -> Iterator[str]:
    current = deployed.current_checksums
    for pod in live_pods(cluster, deployed.guard.options.namespace):
        if deployed.guard.found.adopting and is_spared(pod):
            continue  # `_adoption` names it
        if not first_container_of(pod["spec"]):
            yield f"{pod['metadata']['name']} is not guarded"
        elif loaded_rules(pod) not in current:
            yield f"{pod['metadata']['name']} is on an older policy: restart it"


def _widening(cluster: Cluster, namespace: str, ours: Collection[Manifest]) -> Iterator[str]:
    """Policies add up. Executors may be given ingress rules, and the servers none."""
    names = {each["metadata"]["name"] for each in ours if each["metadata"]["namespace"] == namespace}
    directions = ("egress",) if layout.NAME in names else ("egress", "ingress")
    for live in cluster.list("NetworkPolicy", namespace):
        if layout.NAME not in names and is_the_jobs_own(live):
            continue
        if live["metadata"]["name"] not in names and any(map(live["spec"].get, directions)):
            yield f"{namespace}/{live['metadata']['name']} widens it"


def _unenforced(cluster: Cluster, namespace: str) -> Iterator[str]:
    for name in (admission_name(namespace, subject) for subject in EXECUTOR_SUBJECTS):
        binding = cluster.get("ValidatingAdmissionPolicyBinding", name)
        if not binding or not cluster.get("ValidatingAdmissionPolicy", name):
            yield f"{name} is missing"
        elif "Deny" not in binding["spec"]["validationActions"]:
            yield f"{name} does not deny"


def _server(cluster: Cluster, server: ServerObjects) -> Iterator[str]:
    namespace, template = server.deployment["metadata"]["namespace"], server.deployment["spec"]["template"]
    pods = list(live_pods(cluster, namespace, template["metadata"]["labels"]))
    if not any(map(is_ready, pods)):
        yield "no pod is ready"
    for pod in pods:
        name, spec = pod["metadata"]["name"], pod["spec"]
        if config_files(cluster.get("ConfigMap", mounted_config(spec)["name"], namespace) or {}) != server.files:
            yield f"{name} has another config"
        elif not _programs(template["spec"]).items() <= _programs(spec).items():
            yield f"{name} runs another image or command"
        elif layout.RULES_FILE in server.files and loaded_rules(pod) not in (
            None,
            checksum(server.files[layout.RULES_FILE]),
        ):
            yield f"{name} is on an older policy: restart it"


def _programs(spec: Manifest) -> dict[str, object]:
    containers = (*spec.get("initContainers", []), *spec["containers"])
    return {each["name"]: [each.get(key) for key in ("image", "command", "args", "workingDir")] for each in containers}
