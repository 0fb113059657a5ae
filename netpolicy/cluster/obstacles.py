"""What in a namespace stands in the guard's way. `netpolicy survey` and the first stage of an update both ask here.

Each obstacle is a reason with its way out, filed under the object that has to change. The cluster's own rules are not
restated: a pod is tried as it is and then guarded, and only the difference is held against the guard.
"""

import re
from collections.abc import Iterable
from contextlib import suppress

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.dry_runs import dry_run, ordinary_pods, plain_spec
from netpolicy.cluster.pod_security import command_to_lift
from netpolicy.cluster.pod_state import live_pods
from netpolicy.cluster.workloads import Workload
from netpolicy.core.document import PolicyError
from netpolicy.render.guard import Guard
from netpolicy.render.layout import NAME, NO_EGRESS, NO_EGRESS_LABEL, STAND_IN, Manifest, labels, some_of
from netpolicy.render.pod.modes import mode_of, mode_of_pod
from netpolicy.render.pod.refusals import broken, refusals
from netpolicy.render.pod.resources import forwarder_resources
from netpolicy.render.pod.spec import protect

MAY_WIDEN = f"{NAME}/may-widen"  # an annotation on a team's NetworkPolicy

Obstacles = dict[str, str]


def require_none(obstacles: Obstacles) -> None:
    if obstacles:
        raise PolicyError(some_of((f"{subject}: {reason}" for subject, reason in obstacles.items()), "\n"))


def among_network_policies(cluster: Cluster, namespace: str) -> Obstacles:
    """Policies add up. So one with egress rules widens the guard, and the guard widens one that allows no egress."""
    found = {}
    for policy in cluster.list("NetworkPolicy", namespace):
        name, spec = policy["metadata"]["name"], policy["spec"]
        if name in (NAME, NO_EGRESS) or "Egress" not in spec.get("policyTypes", ()):
            continue
        if spec.get("egress"):
            found[f"NetworkPolicy {name}"] = (
                "its egress rules would widen the guard: list their destinations under exceptions, and then take "
                "Egress and its rules out of this policy"
            )
        elif MAY_WIDEN not in policy["metadata"].get("annotations", {}) and not _needs_the_label(spec["podSelector"]):
            found[f"NetworkPolicy {name}"] = (
                "it allows its pods no egress, and the guard gives them public HTTPS. To keep them shut in, give "
                f"them and its podSelector the label {NO_EGRESS_LABEL}=true. To let them out, run: "
                f"kubectl annotate networkpolicy --namespace {namespace} {name} {MAY_WIDEN}=true"
            )
    return found


def among_admission_rules(cluster: Cluster, guard: Guard, workloads: Iterable[Workload]) -> Obstacles:
    """What would refuse a guarded pod, and takes the same pod today."""
    namespace = guard.options.namespace
    found = for_an_ordinary_pod(cluster, guard, namespace)
    for workload in workloads:
        pod = next(iter(workload.running), workload.template)
        if reasons := broken(mode_of(guard).bans(guard), pod, "its pod"):
            found[workload.name] = reasons[0]
        elif not refusals(pod["spec"], guard) and dry_run(cluster, namespace, pod["spec"], pod.get("metadata")).passes:
            found |= _for_pod(cluster, guard, namespace, pod)
    if guard.options.owns_namespace:  # the guard labels that one itself
        found.pop(f"Namespace {namespace}", None)
    return found | _for_the_forwarders(cluster, guard)


def for_an_ordinary_pod(cluster: Cluster, guard: Guard, namespace: str) -> Obstacles:
    for pod in ordinary_pods(cluster, guard, namespace):
        if dry_run(cluster, namespace, pod["spec"], pod.get("metadata")).passes:
            return _for_pod(cluster, guard, namespace, pod)
    return {}


def explained(cluster: Cluster, guard: Guard, namespace: str, refusal: str) -> str:
    """The API server's words, with the object that they come from and the way out."""
    return ": ".join(_obstacle(cluster, guard, namespace, refusal))


def _for_pod(cluster: Cluster, guard: Guard, namespace: str, pod: Manifest) -> Obstacles:
    """A survey may not know the guard's image, and then borrows the pod's."""
    image = guard.options.image
    spec = protect(pod["spec"], guard.with_options(image=image or pod["spec"]["containers"][0]["image"]))
    metadata = pod.get("metadata") or {}
    if guard.carried.other_mode:  # whose injection would turn it back. That passes over a stand-in
        metadata = metadata | {"labels": (metadata.get("labels") or {}) | labels(STAND_IN)}
    answer, name = dry_run(cluster, namespace, spec, metadata), mode_of(guard).container
    if not answer.passes:  # where that is ours, this update is about to replace it
        return {} if answer.is_ours else dict([_obstacle(cluster, guard, namespace, answer.refusal)])
    stored: Manifest = next((each for each in (answer.stored or spec)["initContainers"] if each["name"] == name), {})
    if image and stored.get("image", image) != image:
        reason = f"it turns the guard's image into {stored['image']}, which admission would refuse: set image to that"
        return {"A mutating webhook or policy": reason}
    return {}


def _obstacle(cluster: Cluster, guard: Guard, namespace: str, refusal: str) -> tuple[str, str]:
    mode = mode_of(guard)
    if "violates PodSecurity" in refusal and mode.has_firewalls:
        return f"Namespace {namespace}", (
            "its Pod Security level refuses the firewall container, and the guard's admission rules take its place. "
            f"To keep it, set firewall: false, which is weaker. "
            f"This lifts it until the guard is removed: {command_to_lift(cluster, namespace)}"
        )
    if re.search(r" per (Container|Pod) is ", refusal):
        names = []
        with suppress(ClusterError):
            names = [each["metadata"]["name"] for each in cluster.list("LimitRange", namespace)]
        return f"LimitRange {some_of(names)}".strip(), (
            f"{refusal}. Widen it, or declare the guard's container in your pods with resources that fit"
        )
    way_out = f"Exempt container {mode.container} from this rule"
    if mode.has_firewalls:
        way_out += ", since it needs NET_ADMIN as root. If you cannot, set firewall: false, which is weaker"
    return "An admission rule of the cluster's", f"{refusal}. {way_out}"


def _for_the_forwarders(cluster: Cluster, guard: Guard) -> Obstacles:
    """One pod that holds them all asks the quota whether the namespace has room."""
    namespace, image = guard.options.namespace, guard.options.image
    if not mode_of(guard).sidecar(guard):
        return {}
    wanted = [
        forwarder_resources(pod["spec"])
        for pod in live_pods(cluster, namespace)
        if mode_of_pod(pod["spec"]) is not mode_of(guard)
    ]
    spec = plain_spec(image, {})
    containers = [spec["containers"][0] | {"name": f"c{n}", "resources": each} for n, each in enumerate(wanted) if each]
    refusal = dry_run(cluster, namespace, spec | {"containers": containers}).refusal
    if not (full := re.match(r"exceeded quota: ([^,]+), (requested: .*(cpu|memory).*)", refusal)):
        return {}
    return {
        f"ResourceQuota {full[1]}": "under socket balancing each pod gains a forwarder, and the quota has no room "
        f"for them ({full[2]}). Raise it by what is requested"
    }


def _needs_the_label(selector: Manifest) -> bool:
    required = (each["key"] for each in selector.get("matchExpressions", ()) if each["operator"] in ("Exists", "In"))
    return NO_EGRESS_LABEL in (*selector.get("matchLabels", ()), *required)
