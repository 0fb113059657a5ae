"""Getting the prober into a cluster: beside an executor, in a short-lived pod that stands in for one, or in a server.

It runs from the guard's image, so the executor's needs no shell or Python. An ephemeral container can never be taken
out of a pod's spec. So the one beside an executor stays, asleep, and each run starts its prober in it.
"""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from ipaddress import ip_address
from itertools import chain

from netpolicy.cluster.api import STREAM_ERRORS, Cluster, ClusterError, wait_for
from netpolicy.cluster.dry_runs import dry_run, fitting_resources
from netpolicy.cluster.pod_state import container_state, has_ended, last_words, why_stuck
from netpolicy.core.errors import GuardError
from netpolicy.core.ranges import Address
from netpolicy.render.admission.validation import admission_name
from netpolicy.render.facts import Options
from netpolicy.render.guard import Guard
from netpolicy.render.layout import FIREWALL, GATE, NAME, STAND_IN, Manifest, labels, manifest
from netpolicy.render.manifests.servers import mounted_config
from netpolicy.render.pod.containers import unprivileged_in
from netpolicy.render.pod.spec import protect, with_pull_secrets
from netpolicy.verify.report import Check, Layer, Status
from netpolicy.verify.session import PYTHON_ARGUMENTS, ProberError, Session

PODS_AT_ONCE = 8
MOST_PROBERS = 10  # in one pod's spec. Another is added only when the last has been killed
_LIFETIME = 600  # seconds; ends what we started, should we be killed
_SECONDS_AT_THE_GATE, _SECONDS_TO_BE_ADMITTED = 30, 20
_PROBER = "prober"
_NAME_PREFIX = "netpolicy-prober-"
_FOREIGN_FIELDS = ("args", "env", "envFrom", "targetContainerName", "volumeMounts")


class HeldAtTheGate(ClusterError):
    """A pod without a firewall has not seen its NetworkPolicy enforced."""


def addresses_of(pod: Manifest) -> list[Address]:
    return [ip_address(entry["ip"]) for entry in pod["status"]["podIPs"]]


def families_of(pod: Manifest) -> set[int]:
    return {address.version for address in addresses_of(pod)}


@contextmanager
def temporary_pod(cluster: Cluster, options: Options, namespace: str, role: str, spec: Manifest) -> Iterator[Manifest]:
    """It runs the guard's image where the servers may. It first clears away those that a killed run left behind."""
    placement = options.servers.placement
    if namespace == options.namespace:  # which may have rules of its own for nodes and priorities
        placement = {"tolerations": placement.get("tolerations", [])}
    spec = with_pull_secrets(spec | placement, options.pull_secrets)
    for left in cluster.list("Pod", namespace, labels(role)):
        if has_ended(left):
            cluster.delete(left)
    spec = {**spec, "restartPolicy": "Never", "activeDeadlineSeconds": _LIFETIME, "automountServiceAccountToken": False}
    wanted = manifest("Pod", f"{role}-{secrets.token_hex(3)}", namespace, labels(role), spec=spec)
    cluster.delete(wanted)  # whoever may not do this is refused now, and so leaves no pod behind
    pod = cluster.create(wanted)
    try:
        yield pod
    finally:
        cluster.delete(pod)


@contextmanager
def stand_in(
    cluster: Cluster, guard: Guard, namespace: str, files: Mapping[str, str] | None = None
) -> Iterator[tuple[Manifest, Session]]:
    """A guarded pod, and the prober in it. Given `files`, it has those in place of the namespace's ConfigMap."""
    options, prober = guard.options, _container(_PROBER, guard.options.image, {})
    sizes = fitting_resources(cluster, guard, namespace)
    specs = (protect({"containers": [prober | {"resources": each}]}, guard) for each in sizes)
    usual, metadata = next(specs), {"labels": labels(STAND_IN)}
    spec = next((each for each in chain([usual], specs) if dry_run(cluster, namespace, each, metadata).stored), usual)
    own_config = f"{NAME}-{STAND_IN}-{secrets.token_hex(3)}"
    if files:
        mounted_config(spec)["name"] = own_config
    with temporary_pod(cluster, options, namespace, STAND_IN, spec) as pod:
        if files:
            config = manifest("ConfigMap", own_config, namespace, data=files)
            owner = {"apiVersion": "v1", "kind": "Pod", **{key: pod["metadata"][key] for key in ("name", "uid")}}
            config["metadata"]["ownerReferences"] = [owner]  # so it goes when the pod does
            cluster.create(config)
        running = _once_running(cluster, pod, _PROBER)
        with prober_in(cluster, running, _PROBER) as session:
            yield running, session


def has_no_room(error: ClusterError) -> bool:
    """Whether a stand-in was refused by a full quota, or by another rule of the cluster's own."""
    return error.status is not None and not error.is_for_want_of_rights and f"{NAME}." not in str(error)


@contextmanager
def stand_in_once_admitted(
    cluster: Cluster, guard: Guard, namespace: str, files: Mapping[str, str] | None = None
) -> Iterator[Session]:
    """For a namespace whose admission policy has just changed, or that is so new that it has no ServiceAccount."""
    ours = f"'{admission_name(guard.options.namespace, '')}"

    def admitted() -> Session | None:
        try:
            return temporary.enter_context(stand_in(cluster, guard, namespace, files))[1]
        except ClusterError as error:
            if ours in str(error) or "serviceaccount" in str(error):
                return None
            raise

    with ExitStack() as temporary:
        yield wait_for(f"namespace {namespace} to admit a guarded pod", admitted, _SECONDS_TO_BE_ADMITTED)


@contextmanager
def prober_beside(cluster: Cluster, pod: Manifest) -> Iterator[Session]:
    """From the image of the pod's first container, which never changes. It may lack the pull secret for another."""
    image = pod["spec"]["initContainers"][0]["image"]
    earlier = [each for each in pod["spec"].get("ephemeralContainers", []) if each["name"].startswith(_NAME_PREFIX)]
    name = next((each["name"] for each in earlier if _is_usable(each, pod, image)), None)
    if not name:
        if len(earlier) >= MOST_PROBERS:
            raise ClusterError(
                f"pod {pod['metadata']['name']} has {len(earlier)} containers {_NAME_PREFIX}N that ended or were "
                "altered, and gets no more; replace the pod"
            )
        name = f"{_NAME_PREFIX}{len(earlier) + 1}"  # two runs that add it at once add the same one
        cluster.change(
            pod, {"spec": {"ephemeralContainers": [_container(name, image, pod["spec"])]}}, "ephemeralcontainers"
        )
    with prober_in(cluster, _once_running(cluster, pod, name), name) as session:
        yield session


@contextmanager
def prober_in(cluster: Cluster, pod: Manifest, container: str) -> Iterator[Session]:
    """In a running container of the guard's image. It ends with its input."""
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    command = ["timeout", str(_LIFETIME), "python3", *PYTHON_ARGUMENTS]
    with closing(cluster.stream("exec", namespace, name, container, command=command, stdin=True)) as channel:
        try:
            yield Session(channel.write_stdin, lambda: channel.readline_stdout(timeout=90))
        except STREAM_ERRORS as error:
            raise ProberError(f"lost the prober in pod {namespace}/{name}: {error}") from None


def unless_it_goes(cluster: Cluster, pod: Manifest, probe: Callable[[], list[Check]]) -> list[Check] | None:
    """What `probe` finds in a pod. None if it fails and the pod is going away, as pods do in a rollout."""
    try:
        checks = probe()
    except (ClusterError, ProberError):
        if _stays(cluster, pod):
            raise
        return None
    return checks if all(each.status is not Status.FAIL for each in checks) or _stays(cluster, pod) else None


def unproven(layer: Layer, error: GuardError) -> Check:
    """For one pod of many that could not be probed. A missing right is no fault of that pod, and is raised."""
    if isinstance(error, ClusterError) and error.is_for_want_of_rights:
        raise error
    return Check(layer, "unproven", Status.FAIL, str(error))


def _stays(cluster: Cluster, pod: Manifest) -> bool:
    if not (now := cluster.counterpart(pod)) or now["metadata"]["uid"] != pod["metadata"]["uid"]:
        return False
    return not has_ended(now) and "deletionTimestamp" not in now["metadata"]


def _container(name: str, image: str, pod_spec: Manifest) -> Manifest:
    """`timeout 0` never ends it, and passes on the kubelet's SIGTERM, which `sleep` as process 1 would ignore."""
    command = ["timeout", "0", "sleep", "infinity"]
    return {"name": name, "image": image, "command": command, "securityContext": unprivileged_in(pod_spec)}


def _is_usable(container: Manifest, pod: Manifest, image: str) -> bool:
    """Whoever may debug the pod can add a container of any name, and must not get to answer in the prober's place."""
    is_ours = _container(container["name"], image, pod["spec"]).items() <= container.items()
    has_more = any(map(container.get, _FOREIGN_FIELDS))
    return is_ours and not has_more and "terminated" not in container_state(pod, container["name"])


def _once_running(cluster: Cluster, pod: Manifest, container: str) -> Manifest:
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    where = f"container {container} of pod {namespace}/{name}"
    not_held = time.monotonic()

    def running() -> Manifest | None:
        nonlocal pod, not_held
        pod = cluster.get("Pod", name, namespace) or {"status": {"phase": "Failed"}}
        if (firewall := container_state(pod, FIREWALL)).get("terminated", {}).get("exitCode"):
            raise ClusterError(f"the firewall rules do not load in pod {namespace}/{name}: {last_words(firewall)}")
        if "running" not in container_state(pod, GATE):
            not_held = time.monotonic()
        elif time.monotonic() - not_held > _SECONDS_AT_THE_GATE:
            raise HeldAtTheGate(f"pod {namespace}/{name} is held at its gate: {_why_held(cluster, pod)}")
        if "terminated" in container_state(pod, container) or pod["status"]["phase"] == "Failed":
            raise ClusterError(f"{where} ended before it could be used")
        return pod if "running" in container_state(pod, container) and pod["status"].get("podIPs") else None

    try:
        wait_for(where, running)
    except ClusterError as error:
        if cause := "metadata" in pod and why_stuck(pod):
            raise ClusterError(f"{error}: {cause}") from None
        raise
    return pod


def _why_held(cluster: Cluster, pod: Manifest) -> str:
    with suppress(ClusterError, ValueError):
        *_, (_, last) = cluster.log(pod, GATE, _LIFETIME)
        return last.partition("since ")[2]
    return "the NetworkPolicy is not enforced, or the gateway does not answer"
