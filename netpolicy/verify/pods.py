"""Verifying a guarded namespace of a cluster, from inside one of its pods."""

from collections.abc import Iterator
from contextlib import ExitStack
from http import HTTPStatus
from ipaddress import ip_address

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.deployed import read_deployed
from netpolicy.cluster.occupants import Occupants, newest_ready, occupants_of
from netpolicy.cluster.workloads import container_state
from netpolicy.core.policy import Policy
from netpolicy.core.verdict import CallbackUrl
from netpolicy.render.layout import FIREWALL, Manifest
from netpolicy.verify.canary import canary_checks, canary_pod
from netpolicy.verify.client import client_checks
from netpolicy.verify.drift import drift_checks
from netpolicy.verify.notes import notes_on
from netpolicy.verify.path import approved_url, path_checks
from netpolicy.verify.probers import prober_beside, stand_in
from netpolicy.verify.report import Check, Layer, Report, Status
from netpolicy.verify.session import Session


def verify_cluster(
    cluster: Cluster, namespace: str, callback_url: str, pod_name: str | None = None, intended: Policy | None = None
) -> Report:
    """Probe from the named pod, else from the newest guarded one, else from a stand-in. Drift is sought in all."""
    deployed = read_deployed(cluster, namespace)
    policy = deployed.policy
    approved = approved_url(callback_url, policy)
    checks = list(drift_checks(cluster, deployed, intended))
    notes = list(notes_on(deployed.facts, _occupants(cluster, namespace)))
    with ExitStack() as temporary:
        pod = _named(cluster, namespace, pod_name) if pod_name else newest_ready(cluster, namespace)
        temporary.enter_context(canary_pod(cluster, deployed.facts))
        if not pod:
            pod, session = temporary.enter_context(stand_in(cluster, deployed.facts, namespace, policy))
            checks += _from_inside(session, policy, pod, approved)
            checks.append(Check(Layer.CLIENT, "is installed", Status.SKIP, "no guarded executor is running"))
        else:
            if container_state(pod, FIREWALL):
                checks += _from_inside(temporary.enter_context(prober_beside(cluster, pod)), policy, pod, approved)
            else:
                problem = "the pod has no firewall; nothing was probed"
                checks.append(Check(Layer.NFTABLES, "probes cannot leave", Status.FAIL, problem))
            # Last, because adding the prober made the kubelet bring the pod's policy file up to date.
            checks += client_checks(cluster, pod, policy.as_clients_read_it, notes.append)
    checks.sort(key=lambda check: list(Layer).index(check.layer))
    return Report(f"pod {namespace}/{pod['metadata']['name']}", checks, notes)


def _occupants(cluster: Cluster, namespace: str) -> Occupants:
    """Whoever verifies may have the right to list pods alone."""
    try:
        return occupants_of(cluster, namespace)
    except ClusterError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return occupants_of(cluster, namespace, workloads=False)


def _named(cluster: Cluster, namespace: str, name: str) -> Manifest:
    pod = cluster.get("Pod", name, namespace)
    if not pod or pod["status"]["phase"] != "Running" or "deletionTimestamp" in pod["metadata"]:
        raise ClusterError(f"namespace {namespace} has no running pod {name}")
    return pod


def _from_inside(session: Session, policy: Policy, pod: Manifest, approved: CallbackUrl) -> Iterator[Check]:
    families: set[int] = {ip_address(entry["ip"]).version for entry in pod["status"]["podIPs"]}
    yield from path_checks(session, policy, approved, families)
    yield from canary_checks(session, policy)
