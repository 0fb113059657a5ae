"""What admission would refuse, and what would not start once it is guarded."""

from collections.abc import Iterator, Mapping, Sequence

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.controllers import Workload, declared_ports
from netpolicy.cluster.dry_runs import dry_run, plain_spec
from netpolicy.cluster.obstacles import among_admission_rules, among_network_policies
from netpolicy.cluster.planning import injection_version
from netpolicy.render.guard import Guard
from netpolicy.render.layout import NAME, Manifest, some_of
from netpolicy.render.pod.refusals import refusals
from netpolicy.render.pod.spec import firewall_of
from netpolicy.survey.users import User, left_to_the_image


def of_namespace(cluster: Cluster, guard: Guard, workloads: Sequence[Workload]) -> dict[str, list[str]]:
    """The reasons, by object."""
    name = guard.options.namespace
    obstacles = among_network_policies(cluster, name) | among_admission_rules(cluster, guard)
    found = {subject: [reason] for subject, reason in obstacles.items()}
    bare = [each.name for each in workloads if not firewall_of(each.template["spec"])]
    if bare and not injection_version(cluster):
        found.setdefault(f"Namespace {name}", []).append(
            "this cluster serves no MutatingAdmissionPolicy, so no pod is guarded as it is made. "
            f"Pass the manifests of these through `netpolicy inject`: {some_of(bare)}"
        )
    return found


def untried(cluster: Cluster, guard: Guard) -> Iterator[str]:
    if (answer := dry_run(cluster, guard.options.namespace, plain_spec(NAME, {}))).is_for_want_of_rights:
        yield f"Pod Security, LimitRanges, quotas and webhooks were not tried, for want of a dry run: {answer.refusal}"


def of_workload(workload: Workload, users: Mapping[str, User]) -> list[str]:
    """Its newest pod's spec is judged too, since a webhook may add what the template does not show."""
    template = workload.template
    metadata = template.get("metadata", {})
    if template.get("kind") == "Pod":  # the guard itself labels the pods that ran before it
        metadata = metadata | {"labels": {}}
    reasons = _reasons(template["spec"], metadata, users)
    for pod in workload.running[:1]:
        added = [why for why in _reasons(pod["spec"], None, users) if why not in reasons]
        reasons += [f"in pod {pod['metadata']['name']}: {why}" for why in added]
    return reasons


def doubts(workloads: Sequence[Workload], users: Mapping[str, User]) -> Iterator[str]:
    """What may break, and cannot be told for sure."""
    images = {container["image"] for each in workloads for container in left_to_the_image(each.template["spec"])}
    for image in sorted(images & users.keys()):
        if (user := users[image]).uid and not user.numeric:
            yield f"image {image} will not start if its USER is a name, not a number: set runAsUser: {user.uid}"
    if unknown := sorted(images - users.keys()):
        yield f"these images will start only with a numeric USER other than 0, or with runAsUser: {some_of(unknown)}"
    for each in workloads:
        if others := [str(port) for protocol, port in declared_ports(each.template["spec"]) if protocol != "TCP"]:
            yield f"{each.name} could not answer on port {some_of(others)}: a guarded pod replies over TCP alone"


def _reasons(spec: Manifest, metadata: Manifest | None, users: Mapping[str, User]) -> list[str]:
    as_root = [
        f"container {container['name']} runs as root, so it would not start: set runAsUser to another user"
        for container in left_to_the_image(spec)
        if (user := users.get(container["image"])) and user.uid == 0
    ]
    return [*refusals(spec, metadata), *as_root]
