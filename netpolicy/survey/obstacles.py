"""What admission would refuse, and what would not start once it is guarded."""

from collections.abc import Iterator, Mapping, Sequence

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.dry_runs import dry_run, plain_spec
from netpolicy.cluster.obstacles import among_admission_rules, among_network_policies
from netpolicy.cluster.planning import injection_version
from netpolicy.cluster.workloads import Workload, declared_ports
from netpolicy.render.guard import Guard
from netpolicy.render.layout import NAME, Manifest, some_of
from netpolicy.render.pod.modes import first_container_of, mode_of
from netpolicy.render.pod.refusals import refusals
from netpolicy.render.pod.security import WHY_NO_ROOT
from netpolicy.survey.trial_pods import starts_without_root
from netpolicy.survey.users import User, left_to_the_image

Starts = dict[str, bool | None]
"""By image: whether it starts under runAsNonRoot, if that could be found out."""


def of_namespace(cluster: Cluster, guard: Guard, workloads: Sequence[Workload]) -> dict[str, list[str]]:
    """The reasons, by object."""
    name = guard.options.namespace
    obstacles = among_network_policies(cluster, name) | among_admission_rules(cluster, guard, workloads)
    found = {subject: [reason] for subject, reason in obstacles.items()}
    bare = [each.name for each in workloads if not first_container_of(each.template["spec"])]
    if bare and not injection_version(cluster):
        found.setdefault(f"Namespace {name}", []).append(
            "this cluster serves no MutatingAdmissionPolicy, so no pod is guarded as it is made. "
            f"Pass the manifests of these through `netpolicy inject`: {some_of(bare)}"
        )
    return found


def untried(cluster: Cluster, guard: Guard) -> Iterator[str]:
    if (answer := dry_run(cluster, guard.options.namespace, plain_spec(NAME, {}))).is_for_want_of_rights:
        yield f"Pod Security, LimitRanges, quotas and webhooks were not tried, for want of a dry run: {answer.refusal}"


def of_workload(workload: Workload, guard: Guard, starts: Starts) -> list[str]:
    """Its newest pod's spec is judged too, since a webhook may add what the template does not show."""
    template = workload.template
    metadata = template.get("metadata", {})
    if template.get("kind") == "Pod":  # the guard itself labels the pods that ran before it
        metadata = metadata | {"labels": {}}
    reasons = _reasons(template["spec"], guard, metadata, starts)
    for pod in workload.running[:1]:
        added = [why for why in _reasons(pod["spec"], guard, None, starts) if why not in reasons]
        reasons += [f"in pod {pod['metadata']['name']}: {why}" for why in added]
    return reasons


def which_images_start(
    cluster: Cluster, guard: Guard, workloads: Sequence[Workload], users: Mapping[str, User]
) -> Starts:
    """Of those that decide their own user. What running pods do not tell, a trial pod does."""
    starts: Starts = {}
    for spec in (pod["spec"] for each in workloads for pod in (*each.running[:1], each.template)):
        for container in () if guard.options.allow_root else left_to_the_image(spec):
            if (user := users.get(image := container["image"])) and (user.uid == 0 or user.numeric):
                starts[image] = user.uid != 0
            elif image not in starts:
                starts[image] = starts_without_root(cluster, guard.options.namespace, spec, container)
    return starts


def doubts(workloads: Sequence[Workload], guard: Guard, starts: Starts) -> Iterator[str]:
    """What may break, and cannot be told for sure."""
    if unknown := sorted(image for image, verdict in starts.items() if verdict is None):
        yield f"no pod could try these images: {some_of(unknown)}. {WHY_NO_ROOT}"
    for each in workloads if mode_of(guard).has_firewalls else ():
        if others := [str(port) for protocol, port in declared_ports(each.template["spec"]) if protocol != "TCP"]:
            yield f"{each.name} could not answer on port {some_of(others)}: a guarded pod replies over TCP alone"


def _reasons(spec: Manifest, guard: Guard, metadata: Manifest | None, starts: Starts) -> list[str]:
    refused = (each for each in left_to_the_image(spec) if starts.get(each["image"]) is False)
    return [*refusals(spec, guard, metadata), *(f"container {each['name']}: {WHY_NO_ROOT}" for each in refused)]
