"""Whether the API server has taken up the guard's admission policies. Dry runs tell, so no pod is made."""

import time
from collections.abc import Callable
from contextlib import suppress

from netpolicy.cluster.api import Cluster, ClusterError, wait_for
from netpolicy.core.document import PolicyError
from netpolicy.render.admission.validation import admission_name
from netpolicy.render.guard import Guard
from netpolicy.render.layout import FIREWALL, NAME, POD_SECURITY_LABEL, STAND_IN, Manifest, labels, manifest
from netpolicy.render.pod.spec import firewall_of, protect, resources, unprivileged

PATIENCE_SECONDS = 60
BLIND_SECONDS = 5  # how long to wait where a rule of the cluster's own refuses the dry run, so that it tells nothing
SETTLE_SECONDS = 1  # for the other replicas of the API server, which reload their policies that often


def require_room_for_the_firewall(cluster: Cluster, guard: Guard) -> None:
    """A cluster may enforce Pod Security where no label says so. The guard labels its own namespace alone."""
    try:
        _dry_run(cluster, guard, _guarded(guard), labels(STAND_IN))
    except ClusterError as error:
        if "violates PodSecurity" in str(error) and not guard.facts.owns_namespace:
            raise PolicyError(
                f"Pod Security refuses the firewall container in namespace {guard.facts.namespace}. The guard's "
                f"admission rules take its place: kubectl label --overwrite namespace {guard.facts.namespace} "
                f"{POD_SECURITY_LABEL}=privileged"
            ) from None
        require_net_admin(cluster, guard, guard.facts.namespace)


def require_net_admin(cluster: Cluster, guard: Guard, namespace: str) -> None:
    """It is the firewall's privileges that a cluster refuses if it admits the same pod without them."""
    privileged = _guarded(guard)
    firewall, *others = privileged["initContainers"]
    harmless = firewall | {"name": "without-privileges", "securityContext": unprivileged()}

    def refusal(spec: Manifest) -> str:
        try:
            cluster.create(manifest("Pod", f"{NAME}-dry-run", namespace, labels(STAND_IN), spec=spec), dry_run=True)
        except ClusterError as error:
            return str(error).partition(": ")[2]
        return ""

    # A new namespace gets its service account, and a new label takes effect, a moment after it is written.
    deadline = time.monotonic() + BLIND_SECONDS
    while (reason := refusal(privileged)) and time.monotonic() < deadline:
        time.sleep(0.25)
    if reason and not refusal(privileged | {"initContainers": [harmless, *others]}):
        raise PolicyError(
            f"this cluster refuses the firewall container in namespace {namespace}; it needs NET_ADMIN as root, "
            f"so exempt container {FIREWALL} from this rule: {reason}"
        )


def wait_for_validation(cluster: Cluster, guard: Guard) -> None:
    """Injection passes over a stand-in, so this sees the validating policy alone."""

    def taken_up() -> bool:
        if bool(_dry_run(cluster, guard, _plain(guard), labels(STAND_IN))) == guard.facts.in_force:
            return False
        with suppress(ClusterError):  # ours gave no refusal
            return bool(_dry_run(cluster, guard, _guarded(guard), labels(STAND_IN)))
        return True

    _wait(admission_name(guard.facts.namespace, "pods"), taken_up)


def wait_for_injection(cluster: Cluster, guard: Guard) -> None:
    wanted = _additions(_guarded(guard))

    def taken_up() -> bool:
        if not (spec := _dry_run(cluster, guard, _plain(guard))):
            return False
        return wanted <= _additions(spec) if guard.facts.in_force else not firewall_of(spec)

    _wait(admission_name(guard.facts.namespace, "injection"), taken_up)


def _wait(policy: str, taken_up: Callable[[], bool]) -> None:
    started, tries = time.monotonic(), 0

    def seen() -> bool:
        nonlocal tries
        tries += 1
        try:
            return taken_up()
        except ClusterError:
            return time.monotonic() - started > BLIND_SECONDS

    wait_for(f"the API server to take up the admission policy {policy}", seen, PATIENCE_SECONDS)
    if tries > 1:
        time.sleep(SETTLE_SECONDS)


def _dry_run(cluster: Cluster, guard: Guard, spec: Manifest, marks: dict[str, str] | None = None) -> Manifest | None:
    """The spec as it would be stored. None if the guard refuses it, and an error if anything else does."""
    namespace = guard.facts.namespace
    try:
        stored: Manifest = cluster.create(manifest("Pod", f"{NAME}-dry-run", namespace, marks, spec=spec), dry_run=True)
    except ClusterError as error:
        if f"'{admission_name(namespace, 'pods')}'" in str(error):
            return None
        raise
    return dict(stored["spec"])


def _plain(guard: Guard) -> Manifest:
    limited = {"securityContext": unprivileged(), "resources": resources("10m", "64Mi")}
    return {"containers": [{"name": "app", "image": guard.facts.image, **limited}]}


def _guarded(guard: Guard) -> Manifest:
    return protect(_plain(guard), guard.policy, guard.facts.image, pull_secrets=guard.facts.pull_secrets)


def _additions(spec: Manifest) -> set[tuple[str, ...]]:
    """What an update can change in an injected pod."""
    return {
        *((each["name"], each["image"]) for each in spec.get("initContainers", [])),
        *((each["name"], each.get("value", "")) for app in spec["containers"] for each in app.get("env", [])),
        *((each["ip"], name) for each in spec.get("hostAliases", []) for name in each["hostnames"]),
        *((each["name"],) for each in spec.get("imagePullSecrets", [])),
    }
