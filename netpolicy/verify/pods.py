"""Verifying a guarded namespace of a cluster, from inside its pods and its servers."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from http import HTTPStatus

from netpolicy.cluster.admission_ready import why_no_new_pod
from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.deployed import read_deployed
from netpolicy.cluster.pod_state import first_container_state, live_pods
from netpolicy.cluster.running_pods import RunningPods, has_egress, is_stand_in, newest_ready, running_pods
from netpolicy.core.policy import Policy
from netpolicy.core.verdict import CallbackUrl
from netpolicy.render.layout import GATEWAY, Manifest, some_of
from netpolicy.render.manifests.pod_config import Deployed
from netpolicy.render.manifests.servers import SERVERS
from netpolicy.render.pod.modes import WITH_A_GATE, first_container_of, mode_of, mode_of_pod
from netpolicy.verify.canary import canary_checks, canary_pod
from netpolicy.verify.client import client_checks
from netpolicy.verify.drift import drift_checks
from netpolicy.verify.firewall import firewall_checks
from netpolicy.verify.gate import around_the_gateway, unprobed_controls
from netpolicy.verify.notes import notes_on, notes_on_policies, notes_on_services, notes_on_stuck_pods
from netpolicy.verify.path import approved_url, path_checks
from netpolicy.verify.probers import (
    PODS_AT_ONCE,
    HeldAtTheGate,
    families_of,
    prober_beside,
    stand_in,
    unless_it_goes,
    unproven,
)
from netpolicy.verify.replicas import probe_replicas
from netpolicy.verify.report import Check, Coverage, Layer, Status, Verification, check
from netpolicy.verify.resolver import resolver_answers
from netpolicy.verify.session import ProberError, Session

_Probes = Callable[[Session, Manifest], Iterator[Check]]
"""Given a pod, and the prober in it."""


def verify_cluster(
    cluster: Cluster,
    namespace: str,
    callback_url: str,
    pod_name: str | None = None,
    intended: Policy | None = None,
    *,
    all_pods: bool = False,
) -> Verification:
    """Probe from the named pod, else from the newest guarded one, else from a stand-in. Drift is sought in all.

    With `all_pods`, every other guarded pod is probed too, for the layers in which one pod can differ from another.
    """
    deployed = read_deployed(cluster, namespace)
    policy, options = deployed.guard.policy, deployed.guard.options
    approved = approved_url(callback_url, policy)
    notes = [*notes_on(deployed, _running_pods(cluster, namespace)), *notes_on_services(cluster, namespace)]
    notes += [*notes_on_policies(cluster, namespace), *notes_on_stuck_pods(cluster, namespace)]
    executors = _Executors(cluster, deployed, approved, notes)
    checks = list(drift_checks(cluster, deployed, intended))
    if options.in_force:
        problem = why_no_new_pod(cluster, deployed.guard)
        checks.append(check(Layer.ADMISSION, "a new pod is admitted and guarded", not problem, "yes", problem))
    pod = _named(cluster, namespace, pod_name) if pod_name else newest_ready(cluster, namespace)

    with canary_pod(cluster, options), ThreadPoolExecutor() as threads:
        roles = [role for role in SERVERS if role in deployed.guard.found.services]
        servers = {role: threads.submit(probe_replicas, cluster, deployed, approved, role) for role in roles}

        def whole_path(session: Session, pod: Manifest) -> Iterator[Check]:
            name_server = pod["spec"]["dnsConfig"]["nameservers"][0]
            yield from path_checks(
                session,
                policy,
                approved,
                families_of(pod),
                name_server,
                lambda: servers[GATEWAY].result().may_probe_the_service,
            )

        while pod and (found := executors.probe_unless_it_goes(pod, whole_path)) is None:
            pod = _named(cluster, namespace, pod_name) if pod_name else newest_ready(cluster, namespace)
        if pod:
            checks += found or ()
        else:
            try:
                with stand_in(cluster, deployed.guard, namespace) as (pod, session):
                    checks += executors.from_inside(session, pod, whole_path)
            except HeldAtTheGate as error:
                checks.append(Check(Layer.NETWORKPOLICY, "a new pod passes its gate", Status.FAIL, str(error)))
            except ClusterError as error:
                # What has failed already is the better answer, as when no pod is guarded yet or none can be made.
                if not error.status or all(each.status is not Status.FAIL for each in checks):
                    raise
                checks.append(Check(Layer.CALLBACK, "from a stand-in", Status.SKIP, str(error)))
            checks.append(Check(Layer.CLIENT, "is installed", Status.SKIP, "no guarded executor is running"))
        serving = [each for each in live_pods(cluster, namespace) if _is_executor(each)]
        if all_pods:
            others = [each for each in serving if not pod or each["metadata"]["uid"] != pod["metadata"]["uid"]]
            checks += executors.probe_each([each for each in others if first_container_of(each["spec"])])
        checks += (each for server in servers.values() for each in server.result().checks)

    checks += list(unprobed_controls(mode_of(deployed.guard), checks))
    checks.sort(key=lambda check: list(Layer).index(check.layer))
    total = len(executors.probed | {each["metadata"]["name"] for each in serving})
    coverage = Coverage(len(executors.probed), total)
    target = f"pod {namespace}/{pod['metadata']['name']}" if pod else f"namespace {namespace}"
    return Verification(target, checks, executors.notes, coverage, not policy.enforce_partners)


@dataclass
class _Executors:
    cluster: Cluster
    deployed: Deployed
    approved: CallbackUrl
    notes: list[str]
    probed: set[str] = field(default_factory=set)

    def probe_unless_it_goes(self, pod: Manifest, probes: _Probes) -> list[Check] | None:
        name = pod["metadata"]["name"]
        checks = unless_it_goes(self.cluster, pod, lambda: self._probe(pod, probes))
        if checks is None:
            self.probed.discard(name)
            self.notes.append(f"pod {name} ended while it was being probed")
        return checks

    def from_inside(self, session: Session, pod: Manifest, probes: _Probes) -> Iterator[Check]:
        """With what holds the pod in: its firewall, and the NetworkPolicy, which each node enforces by itself."""
        policy, families = self.deployed.guard.policy, families_of(pod)
        if mode_of_pod(pod["spec"]) is WITH_A_GATE:
            yield from around_the_gateway(session, policy, self.approved, families)
        else:
            yield from firewall_checks(session, policy, families)
        yield from probes(session, pod)
        yield from canary_checks(session, policy) if has_egress(pod) else ()

    def _probe(self, pod: Manifest, probes: _Probes) -> list[Check]:
        if first_container_state(pod):
            with prober_beside(self.cluster, pod) as session:
                checks = list(self.from_inside(session, pod, probes))
            self.probed.add(pod["metadata"]["name"])
        else:
            problem = "the pod is not guarded; nothing was probed"
            checks = [Check(Layer.NFTABLES, "probes cannot leave", Status.FAIL, problem)]
        return [*checks, *client_checks(self.cluster, pod, self.deployed.clients_policy)]

    def probe_each(self, pods: list[Manifest]) -> list[Check]:
        """One check for each pod and layer. No callback is sent."""
        with ThreadPoolExecutor(PODS_AT_ONCE) as threads:
            return [each for checks in threads.map(self._probe_own_layers, pods) for each in checks]

    def _probe_own_layers(self, pod: Manifest) -> list[Check]:
        policy, name = self.deployed.guard.policy, pod["metadata"]["name"]

        def own_layers(session: Session, pod: Manifest) -> Iterator[Check]:
            if has_egress(pod):
                yield resolver_answers(session, policy)

        try:
            checks = self.probe_unless_it_goes(pod, own_layers)
        except (ClusterError, ProberError) as error:
            checks = [unproven(Layer.NFTABLES, error)]
        by_layer = ([each for each in checks or () if each.layer is layer] for layer in Layer)
        return [_summed_up(f"pod {name}", of_a_layer) for of_a_layer in by_layer if of_a_layer]


def _summed_up(name: str, checks: list[Check]) -> Check:
    failures = some_of((f"{each.name}: {each.detail}" for each in checks if each.status is Status.FAIL), "; ")
    passed = sum(each.status is Status.PASS for each in checks)
    if not failures and not passed:
        return replace(checks[0], name=name)
    return check(checks[0].layer, name, not failures, f"{passed} of {len(checks)} checks passed", failures)


def _is_executor(pod: Manifest) -> bool:
    return pod["status"]["phase"] == "Running" and not is_stand_in(pod)


def _running_pods(cluster: Cluster, namespace: str) -> RunningPods:
    """Whoever verifies may have the right to list pods alone."""
    try:
        return running_pods(cluster, namespace)
    except ClusterError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return running_pods(cluster, namespace, workloads=False)


def _named(cluster: Cluster, namespace: str, name: str) -> Manifest:
    pod = cluster.get("Pod", name, namespace)
    if not pod or pod["status"]["phase"] != "Running" or "deletionTimestamp" in pod["metadata"]:
        raise ClusterError(f"namespace {namespace} has no running pod {name}")
    if not has_egress(pod):
        raise ClusterError(f"pod {name} has opted into no egress, so it can send no callback; name another")
    return pod
