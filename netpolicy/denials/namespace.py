"""Gathers the denials of one namespace from every place that tells of them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from threading import Lock

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.deployed import read_deployed
from netpolicy.cluster.workloads import is_running
from netpolicy.core.ranges import Address
from netpolicy.core.version import VERSION
from netpolicy.denials.advice import Adviser
from netpolicy.denials.lines import READERS, Denied, from_client, from_firewall, from_trial
from netpolicy.denials.owners import Owners, workload_of
from netpolicy.denials.readers import reader_in
from netpolicy.denials.report import Denials, Row
from netpolicy.denials.trial import Trial
from netpolicy.render.layout import GATEWAY, RESOLVER, Manifest, has_role, servers_namespace
from netpolicy.render.manifests.pod_config import Deployed
from netpolicy.render.pod.modes import WITH_A_FIREWALL, mode_of_pod, what_is_left_open
from netpolicy.verify.report import Layer

_AT_ONCE = 8


def recent_denials(cluster: Cluster, namespace: str, seconds: int, only: str | None = None) -> Denials:
    """`only` is the name of one pod."""
    deployed = read_deployed(cluster, namespace)
    pods, servers = (list(cluster.list("Pod", each)) for each in (namespace, servers_namespace(namespace)))
    chosen = [pod for pod in pods if only in (None, _name(pod))]
    if only is not None and not chosen:
        raise ClusterError(
            f"namespace {namespace} has no pod {only!r:.80}; without --pod, deleted pods show by address"
        )

    owners, trial = Owners([*pods, *servers]), Trial(deployed.guard.policy)
    reading = _Reading(cluster, deployed, owners, seconds, {_name(pod) for pod in chosen}, trial)
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        jobs = []
        for role in [RESOLVER, GATEWAY] if deployed.guard.options.egress == "gateway" else [RESOLVER]:
            replicas = [pod for pod in servers if has_role(pod, role)]
            jobs += [threads.submit(reading.server, pod, role) for pod in replicas]
            if not replicas:
                reading.missed(role, "it has no pod")
        jobs += [threads.submit(read, pod) for pod in chosen for read in (reading.client, reading.firewall)]
        for job in jobs:
            job.result()

    rows = [row for row in reading.rows() if only in (None, row.pod)]
    rows.sort(key=lambda row: (row.last, row.destination), reverse=True)
    rows.sort(key=lambda row: (row.pod is None, row.pod or row.pod_address or ""))
    not_read = {cause: sorted(names) for cause, names in sorted(reading.not_read.items())}
    tried = None if deployed.guard.policy.enforce_partners else trial
    return Denials(namespace, seconds, rows, not_read, tried, what_is_left_open(deployed.guard))


@dataclass
class _Reading:
    """What has been read so far. Several threads add to it."""

    cluster: Cluster
    deployed: Deployed
    owners: Owners
    seconds: int
    executors: set[str]
    trial: Trial
    not_read: dict[str, set[str]] = field(default_factory=dict)
    _seen: dict[tuple[str | Address, Denied], tuple[int, datetime]] = field(default_factory=dict)
    _lookup_times: dict[tuple[str | Address, Denied], list[datetime]] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)

    def server(self, pod: Manifest, role: str) -> None:
        for time, line in self._lines(pod, role, needed=True):
            if (found := READERS[role](line, self.deployed.guard.policy)) and (who := self._caller(found[0], time)):
                self._count(_name(who) if isinstance(who, dict) else who, found[1], time)
            elif (tried := from_trial(line)) and (who := self._caller(tried[0], time)):
                with self._lock:
                    self.trial.add(workload_of(who) if isinstance(who, dict) else "deleted pods", tried[1])

    def client(self, pod: Manifest) -> None:
        for container in pod["spec"]["containers"]:
            for time, line in self._lines(pod, container["name"]):
                if denied := from_client(line):
                    self._count(_name(pod), denied, time)

    def firewall(self, pod: Manifest) -> None:
        if mode_of_pod(pod["spec"]) is not WITH_A_FIREWALL or not is_running(pod):
            return
        if self.deployed.version != VERSION:
            self.missed(_name(pod), f"the firewall: version {self.deployed.version} deployed it")
            return
        with self._noting_failure(pod, "the firewall"):
            for logged, line in self.cluster.log(pod, reader_in(self.cluster, pod), self.seconds):
                found = from_firewall(line, self.deployed.guard.policy)
                if found and (time := logged - timedelta(seconds=found.seconds_ago)) > self._start:
                    self._count(_name(pod), found.denied, time, found.packets)

    def missed(self, name: str, cause: str) -> None:
        with self._lock:
            self.not_read.setdefault(cause, set()).add(name)

    def rows(self) -> Iterator[Row]:
        adviser = Adviser(self.cluster, self.deployed.guard)
        advice = {denied: adviser.on(denied) for denied in {denied for _, denied in self._seen}}
        for (who, denied), (count, last) in self._seen.items():
            yield Row(
                pod=who if isinstance(who, str) else None,
                pod_address=None if isinstance(who, str) else str(who),
                layer=denied.layer,
                host=denied.host,
                address=str(denied.address) if denied.address else None,
                protocol=denied.protocol,
                port=denied.port,
                callback=denied.is_callback,
                destination=denied.destination,
                reason=denied.reason,
                count=_count_lookups(self._lookup_times[who, denied]) if denied.layer is Layer.RESOLVER else count,
                last=f"{last.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}",
                advice=advice[denied].words,
                add_to_policy=advice[denied].add,
            )

    @property
    def _start(self) -> datetime:
        return datetime.now(UTC) - timedelta(seconds=self.seconds)

    def _caller(self, source: Address, time: datetime) -> Manifest | Address | None:
        """One of the chosen pods, or the address of one that has been deleted. None for our own."""
        if not (owner := self.owners.at(source, time)):
            return None if source.is_loopback else source
        is_executor = owner["metadata"]["namespace"] == self.deployed.guard.options.namespace
        return owner if is_executor and _name(owner) in self.executors else None

    def _count(self, who: str | Address, denied: Denied, time: datetime, more: int = 1) -> None:
        with self._lock:
            count, last = self._seen.get((who, denied), (0, time))
            self._seen[who, denied] = count + more, max(last, time)
            if denied.layer is Layer.RESOLVER:
                self._lookup_times.setdefault((who, denied), []).append(time)

    def _lines(self, pod: Manifest, container: str, needed: bool = False) -> Iterator[tuple[datetime, str]]:
        """Of its present run and the one before. A node keeps no more."""
        status: Manifest = next((s for s in pod["status"].get("containerStatuses", ()) if s["name"] == container), {})
        runs = {False: status.get("state", {}), True: status.get("lastState", {})}
        for previous in (previous for previous, state in runs.items() if state.keys() & {"running", "terminated"}):
            with self._noting_failure(pod, "the log", needed):
                yield from self.cluster.log(pod, container, self.seconds, previous)

    @contextmanager
    def _noting_failure(self, pod: Manifest, what: str, needed: bool = False) -> Iterator[None]:
        """One pod's trouble spoils no other's answer. Without the right to read the servers there is none to give."""
        try:
            yield
        except ClusterError as error:
            if needed and error.status in (401, 403):
                raise ClusterError(f"cannot read the servers' logs: {error}") from None
            cause = str(error).replace(f' "{_name(pod)}"', "").replace(f" in pod {_name(pod)}:", ":")  # alike for all
            self.missed(_name(pod), f"{what}: {cause}")


def _count_lookups(times: list[datetime]) -> int:
    """A client that is refused asks again at once, and may meet another replica. So a second's lines count as one."""
    firsts: list[datetime] = []
    for time in sorted(times):
        if not firsts or (time - firsts[-1]).total_seconds() >= 1:
            firsts.append(time)
    return len(firsts)


def _name(pod: Manifest) -> str:
    return str(pod["metadata"]["name"])
