"""A survey from start to end."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from netpolicy.advice.flow import Denial, Flow
from netpolicy.advice.judge import Judge
from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.dependencies import with_dependencies
from netpolicy.cluster.discovery import control_plane, with_cluster_addresses
from netpolicy.cluster.planning import gvisor_classes
from netpolicy.cluster.workloads import workloads_of
from netpolicy.core.document import PolicyError
from netpolicy.core.policy import Policy
from netpolicy.render.facts import PLACEHOLDERS
from netpolicy.render.guard import CLUSTER_DOMAIN, Guard
from netpolicy.render.layout import RESOLVER
from netpolicy.render.pod.modes import mode_of, what_is_left_open
from netpolicy.survey import obstacles
from netpolicy.survey.report import Survey
from netpolicy.survey.users import users_in_status
from netpolicy.survey.watch import Watched, watch

_TRY_THE_LIST = "A sample shows no names. Set enforce_partners: false at first, and `netpolicy denials` will list them."


def survey_namespace(cluster: Cluster, asked: Guard, seconds: int) -> Survey:
    namespace, intent = asked.options.namespace, asked.intent
    if not cluster.get("Namespace", namespace):
        raise ClusterError(f"there is no namespace {namespace}")
    guard, notes = _guard(cluster, asked)
    workloads = workloads_of(cluster, namespace)
    placeholders = {role: PLACEHOLDERS[role] for role in (RESOLVER, mode_of(guard).name_server)}
    refused = obstacles.of_namespace(cluster, guard.with_found(**placeholders), workloads)
    notes += [*obstacles.untried(cluster, guard), *what_is_left_open(guard)]

    pods = watch(cluster, workloads, seconds, guard.options.image or None)
    users = dict(entry for each in workloads for pod in reversed(each.pods) for entry in users_in_status(pod))
    users |= {image: user for each in reversed(pods) for image, user in each.users.items()}
    starts = obstacles.which_images_start(cluster, guard, workloads, users)
    refused |= {each.name: reasons for each in workloads if (reasons := obstacles.of_workload(each, guard, starts))}

    domain = next((each.cluster_domain for each in pods if each.cluster_domain), CLUSTER_DOMAIN)
    denied, public = _judged(Judge(cluster, guard, domain), pods)
    watched = {each.workload.name for each in pods if each.samples}
    unwatched = {each.workload.name: each.problem for each in reversed(pods) if each.problem}
    not_watched = {name: why for name, why in sorted(unwatched.items()) if name not in watched}
    notes += obstacles.doubts(workloads, guard, starts)
    notes += (
        f"pod {each.pod['metadata']['name']} was not watched throughout: {each.problem}"
        for each in pods
        if each.problem and each.workload.name in watched
    )
    notes += _about_public_hosts(intent) if public else ()
    if public and intent.partner_set.restricts and intent.partner_set.open_ranges is None:
        users_of_any = sorted({workload for workloads in public.values() for workload in workloads})
        denied.append(Denial("whichever public hosts partners and egress_hosts lack", _TRY_THE_LIST, [], users_of_any))
    not_running = [each.name for each in workloads if each.name not in {*watched, *not_watched}]
    return Survey(namespace, refused, denied, public, sorted(watched), not_watched, not_running, notes)


def _guard(cluster: Cluster, guard: Guard) -> tuple[Guard, list[str]]:
    """The guard that `pulumi up` would plan, and what it would ask for first."""
    notes = []
    try:
        guard = with_cluster_addresses(guard, cluster)
    except PolicyError as error:
        notes.append(f"`pulumi up` will stop at {error}")
        guard = guard.with_found(control_plane_cidrs=control_plane(cluster, guard.options))
    return with_dependencies(guard, cluster).with_found(gvisor_classes=gvisor_classes(cluster)), notes


def _judged(judge: Judge, pods: Sequence[Watched]) -> tuple[list[Denial], dict[str, list[str]]]:
    """One denial for each destination, and the public HTTPS hosts that are not denied."""
    users: dict[Flow, set[str]] = defaultdict(set)
    for each in pods:
        for flow in each.flows:
            users[flow].add(each.workload.name)
    denied: dict[str, Denial] = {}
    public = {}
    for flow in sorted(users, key=str):
        if denial := judge.denial(flow):
            whole = denied.setdefault(denial.destination, denial)
            whole.exceptions += [entry for entry in denial.exceptions if entry not in whole.exceptions]
            whole.workloads = sorted({*whole.workloads, *users[flow]})
        elif judge.is_public_https(flow):
            public[str(flow.address)] = sorted(users[flow])
    return [denied[destination] for destination in sorted(denied)], public


def _about_public_hosts(intent: Policy) -> Iterator[str]:
    if intent.proxy:
        yield "public HTTPS works only for clients that use HTTPS_PROXY"
    if not intent.enforce_partners:
        yield "the partner list is on trial: once it is deployed, `netpolicy denials` tells which hosts it lacks"
    elif intent.partners is None:
        yield "public HTTPS is open. If you set partners, learn your egress_hosts with enforce_partners: false"
