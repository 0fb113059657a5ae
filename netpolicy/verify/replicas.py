"""Probing each replica of the resolver and the gateway, from inside its own pod.

A Service picks a replica by chance, and a pod's spec tells only what it should run. So the prober runs in each
server's own container. There it reads the server's files, asks that one replica, and tries the gateway's firewall.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.pod_state import is_ready, live_pods
from netpolicy.core.policy import PARTNER_KEYS, Policy
from netpolicy.core.verdict import CallbackUrl
from netpolicy.core.version import VERSION
from netpolicy.render.layout import GATEWAY, RESOLVER, RULES_FILE, Manifest, labels, servers_namespace, some_of
from netpolicy.render.manifests.pod_config import Deployed
from netpolicy.render.manifests.servers import SERVERS, ServerObjects
from netpolicy.render.text import checksum
from netpolicy.verify.firewall import firewall_checks
from netpolicy.verify.gateway import SINK_ANSWERS, gateway_checks
from netpolicy.verify.probers import PODS_AT_ONCE, addresses_of, families_of, prober_in, unless_it_goes, unproven
from netpolicy.verify.report import Check, Layer, Status, check
from netpolicy.verify.resolver import exception_checks, receiver_addresses, resolver_answers, resolver_checks
from netpolicy.verify.session import ProberError, Session

_FILES, _DENIES, _FIREWALL = "each replica read the rendered files", "each replica denies", "each replica's firewall"
_ROUNDS = 4  # a rollout brings new replicas while the first ones are probed

Findings = dict[str, list[Check]]
"""Of one replica, by the check that sums them up."""


@dataclass(frozen=True)
class Replicas:
    checks: list[Check]
    may_probe_the_service: bool
    """False if a forbidden pin might meet a gateway that would dial it."""


def probe_replicas(cluster: Cluster, deployed: Deployed, approved: CallbackUrl, role: str) -> Replicas:
    server = _Server(cluster, deployed, approved, role)
    if not server.is_of_this_version and role == GATEWAY:
        why = f"not probed one by one: version {deployed.version} deployed them"
        return Replicas([Check(Layer.GATEWAY, _DENIES, Status.SKIP, why)], may_probe_the_service=True)

    found: dict[str, Findings | None] = {}
    home = servers_namespace(deployed.guard.options.namespace)
    pods = list(live_pods(cluster, home, labels(role)))
    for _ in range(_ROUNDS):
        if not (new := {_name(pod): pod for pod in pods if is_ready(pod) and _name(pod) not in found}):
            break
        with ThreadPoolExecutor(PODS_AT_ONCE) as threads:
            found |= zip(new, threads.map(server.probe, new.values()), strict=True)
        pods = list(live_pods(cluster, home, labels(role)))

    probed = {name: findings for name, findings in found.items() if findings is not None}
    total = len(probed.keys() | map(_name, pods))
    names = dict.fromkeys(name for findings in probed.values() for name in findings)
    checks = [_summed_up(Layer(role), name, probed, total) for name in names]
    sinks = (
        any(each.name == SINK_ANSWERS and each.status is Status.PASS for each in findings[_DENIES])
        for findings in probed.values()
    )
    none = Check(Layer(role), _DENIES, Status.FAIL, "unproven: no replica is ready")
    return Replicas(checks or [none], may_probe_the_service=all(sinks))


def _summed_up(layer: Layer, name: str, probed: dict[str, Findings], total: int) -> Check:
    by_pod = {pod: findings.get(name, []) for pod, findings in probed.items()}
    failed = [(pod, each) for pod, checks in by_pod.items() for each in checks if each.status is Status.FAIL]
    if failed:
        return Check(layer, name, Status.FAIL, some_of((f"{pod}: {c.name}: {c.detail}" for pod, c in failed), "; "))
    proved = sum(any(each.status is Status.PASS for each in checks) for checks in by_pod.values())
    if not proved:
        return Check(layer, name, Status.SKIP, next(each.detail for checks in by_pod.values() for each in checks))
    return Check(layer, name, Status.PASS, f"yes, in {proved} of {total} pods")


def _name(pod: Manifest) -> str:
    return str(pod["metadata"]["name"])


@dataclass(frozen=True)
class _Server:
    cluster: Cluster
    deployed: Deployed
    approved: CallbackUrl
    role: str

    @property
    def is_of_this_version(self) -> bool:
        return self.deployed.version == VERSION

    @property
    def _policy(self) -> Policy:
        return self.deployed.guard.server_policy

    @cached_property
    def _rendered(self) -> ServerObjects:
        return SERVERS[self.role].objects(self.deployed.guard)

    def probe(self, pod: Manifest) -> Findings | None:
        """None for a replica that left meanwhile."""
        findings: Findings = {}

        def every_check() -> list[Check]:
            findings.update(self._findings(pod))
            return [each for checks in findings.values() for each in checks]

        try:
            return None if unless_it_goes(self.cluster, pod, every_check) is None else findings
        except (ClusterError, ProberError) as error:
            return {_DENIES: [unproven(Layer(self.role), error)]}

    def _findings(self, pod: Manifest) -> Findings:
        service = getattr(self._policy, self.role)[0]
        own = max(addresses_of(pod), key=lambda address: address.version == service.version)
        this_one = self._policy.model_copy(update={self.role: (own,)})
        with prober_in(self.cluster, pod, self.role) as session:
            found = {_FILES: list(self._files(session))} if self.is_of_this_version else {}
            if self.role == RESOLVER:
                return found | {_DENIES: list(_resolver(session, this_one))}
            found[_DENIES] = list(_gateway(session, this_one, self.approved))
            if RULES_FILE in self._rendered.files:
                found[_FIREWALL] = list(firewall_checks(session, _dialling_out(self._policy), families_of(pod)))
            return found

    def _files(self, session: Session) -> Iterator[Check]:
        layer, files = Layer(self.role), self._rendered.files
        containers = self._rendered.deployment["spec"]["template"]["spec"]["containers"]
        command = next(each["command"] for each in containers if each["name"] == self.role)
        read = session.one("files_of", command=command, names=list(files))
        yield check(layer, "its command", read is not None, "yes", f"no process runs {' '.join(command)}")
        for name, seen in (read or {}).items():
            problem = seen if " " in seen else "is not the rendered one"
            yield check(layer, name, seen == checksum(files[name]), "yes", problem)


def _resolver(session: Session, policy: Policy) -> Iterator[Check]:
    yield (answers := resolver_answers(session, policy))
    if answers.status is Status.PASS:
        yield from resolver_checks(session, policy)
        yield from exception_checks(session, policy)


def _gateway(session: Session, policy: Policy, approved: CallbackUrl) -> Iterator[Check]:
    if public := receiver_addresses(session, policy, approved):
        yield from gateway_checks(session, policy, approved, public[0])
    else:
        yield Check(Layer.GATEWAY, SINK_ANSWERS, Status.SKIP, "not probed: it finds no address for the receiver")


def _dialling_out(policy: Policy) -> Policy:
    """The gateway's firewall is that of a pod with direct egress and no exceptions, which knows no names."""
    dropped = {GATEWAY, "proxy", "exceptions"}
    if policy.partner_set.open_ranges is None:
        dropped |= PARTNER_KEYS
    return Policy.parse({key: value for key, value in policy.settings().items() if key not in dropped})
