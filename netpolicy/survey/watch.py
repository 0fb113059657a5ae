"""Watching the running pods, a bounded number at a time."""

import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address

from netpolicy.advice.flow import Flow
from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.workloads import Workload, declared_ports, is_running, running_containers
from netpolicy.core import ports
from netpolicy.render.layout import Manifest
from netpolicy.survey.shell import NoAnswer, Shell, shell_beside, shell_in
from netpolicy.survey.sockets import Sockets
from netpolicy.survey.users import User, left_to_the_image, own_user, uid_of

AT_ONCE = 64  # pods that are watched for the whole time
REPLICAS = 3  # of one workload among them; each further one is sampled once
_GLANCES_AT_ONCE = 8
_PAUSE = 0.5  # seconds between samples, and more in a pod whose tables take long to read


@dataclass
class Watched:
    workload: Workload
    pod: Manifest
    throughout: bool
    samples: int = 0
    flows: set[Flow] = field(default_factory=set)
    """Without those to its own name servers, whose place the guard's resolver takes."""
    users: dict[str, User] = field(default_factory=dict)
    """By image."""
    cluster_domain: str = ""
    problem: str = ""


def watch(cluster: Cluster, workloads: Sequence[Workload], seconds: int, image: str | None) -> list[Watched]:
    active = [(workload, running) for workload in workloads if (running := workload.running)]
    replicas = max(1, min(REPLICAS, AT_ONCE // max(1, len(active))))
    all_pods = [Watched(each, pod, rank < replicas) for each, running in active for rank, pod in enumerate(running)]
    watcher = _Watcher(cluster, seconds, image)
    with ThreadPoolExecutor(AT_ONCE) as long, ThreadPoolExecutor(_GLANCES_AT_ONCE) as short:
        try:
            for job in [(long if each.throughout else short).submit(watcher.watch, each) for each in all_pods]:
                job.result()
        finally:
            watcher.stopped.set()
    return all_pods


@dataclass
class _Watcher:
    cluster: Cluster
    seconds: int
    image: str | None
    stopped: threading.Event = field(default_factory=threading.Event)

    def watch(self, watched: Watched) -> None:
        if watched.pod["spec"].get("hostNetwork"):
            watched.problem = "its connections cannot be told from its node's"
        elif not self.stopped.is_set():
            try:
                if watched.throughout:
                    self._ask_for_users(watched)
                if not self._from_inside(watched):
                    self._from_beside(watched)
            except ClusterError as error:
                if self._still_runs(watched.pod):
                    watched.problem = _cause(error)

    def _still_runs(self, pod: Manifest) -> bool:
        now = self.cluster.get("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"])
        return bool(now and now["metadata"]["uid"] == pod["metadata"]["uid"] and is_running(now))

    def _ask_for_users(self, watched: Watched) -> None:
        running = running_containers(watched.pod)
        for container in (each for each in left_to_the_image(watched.pod["spec"]) if each in running):
            with suppress(ClusterError), shell_in(self.cluster, watched.pod, container["name"]) as shell:
                if user := own_user(shell):
                    watched.users[container["image"]] = user

    def _from_inside(self, watched: Watched) -> bool:
        """Whether some container has a shell."""
        refusals = []
        containers = running_containers(watched.pod)
        for container in containers:
            try:
                with shell_in(self.cluster, watched.pod, container["name"]) as shell:
                    self._sample(shell, watched)
                return True
            except NoAnswer:
                if watched.samples:
                    raise
            except ClusterError as error:  # such as for a container that has just ended
                refusals.append(error)
        if len(refusals) == len(containers):
            raise refusals[0]
        return False

    def _from_beside(self, watched: Watched) -> None:
        spec = watched.pod["spec"]
        if not self.image:
            raise ClusterError("it has no shell; give --image")
        if not watched.throughout:  # an ephemeral container stays in a pod's spec, so few pods get one
            return
        own_processes = not spec.get("shareProcessNamespace") and not spec.get("hostPID")
        running = running_containers(watched.pod)
        target = next((each for each in left_to_the_image(spec) if own_processes and each in running), None)
        name = target["name"] if target else None
        with shell_beside(self.cluster, watched.pod, self.image, self.seconds, name) as shell:
            if target and (uid := uid_of(shell, "1")) is not None:
                watched.users[target["image"]] = User(uid)
            self._sample(shell, watched)

    def _sample(self, shell: Shell, watched: Watched) -> None:
        resolv_conf = shell.read("/etc", "resolv.conf")
        watched.cluster_domain = "".join(re.findall(r"^search.*?\ssvc\.(\S+)", resolv_conf, re.MULTILINE)[:1])
        lookups = set()
        for server in re.findall(r"^nameserver\s+(\S+)", resolv_conf, re.MULTILINE):
            with suppress(ValueError):
                lookups |= {Flow(protocol, ip_address(server), ports.DNS) for protocol in ("TCP", "UDP")}
        sockets = Sockets(declared_ports(watched.pod["spec"]))
        deadline = time.monotonic() + (self.seconds if watched.throughout else 0)
        while True:
            began = time.monotonic()
            sockets.add(shell.read("/proc/net", "tcp", "tcp6", "udp", "udp6"))
            watched.flows, watched.samples = sockets.flows - lookups, watched.samples + 1
            now = time.monotonic()
            if began >= deadline or self.stopped.wait(min(max(_PAUSE, 5 * (now - began)), deadline - now)):
                return


def _cause(error: ClusterError) -> str:
    """A refused WebSocket's error holds the whole response."""
    if "403 Forbidden" in str(error):
        return "the cluster forbids you pods/exec or pods/attach"
    return str(error).partition(" -+-+- ")[0]
