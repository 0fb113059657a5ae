"""Whether the API server has taken up the guard's admission policies, and a team can still create pods."""

import time
from collections.abc import Callable

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.dry_runs import Answer, dry_run, ordinary_pods, plain_spec
from netpolicy.cluster.obstacles import explained
from netpolicy.render.admission.validation import admission_name
from netpolicy.render.guard import Guard
from netpolicy.render.layout import STAND_IN, Manifest, labels
from netpolicy.render.pod.modes import first_container_of
from netpolicy.render.pod.spec import protect

PATIENCE_SECONDS = 30
BLIND_SECONDS = 5  # how long to wait where a rule of the cluster's own refuses the dry run, so that it tells nothing
SETTLE_SECONDS = 1  # for the other replicas of the API server, which reload their policies that often

_NOT_INJECTED = {"labels": labels(STAND_IN)}


def why_no_new_pod(cluster: Cluster, guard: Guard) -> str:
    """Empty if an ordinary pod is admitted, and comes back guarded. Without injection it carries the guard itself."""
    namespace = guard.options.namespace
    for pod in ordinary_pods(cluster, guard, namespace):
        spec = pod["spec"] if guard.found.injection else protect(pod["spec"], guard)
        answer = dry_run(cluster, namespace, spec, pod.get("metadata"))
        if answer.passes:
            return (
                "an ordinary pod comes back unguarded"
                if answer.stored and not first_container_of(answer.stored)
                else ""
            )
        if answer.is_for_want_of_rights:
            raise ClusterError(f"cannot try a new pod: {answer.refusal}")
        if answer.is_ours:
            break
    return f"an ordinary pod is refused: {explained(cluster, guard, namespace, answer.refusal)}"


def wait_for_new_pods(cluster: Cluster, guard: Guard) -> None:
    _wait(f"namespace {guard.options.namespace} to admit pods", lambda: why_no_new_pod(cluster, guard))


def wait_for_validation(cluster: Cluster, guard: Guard) -> None:
    """Injection passes over a stand-in, so this sees the validating policy alone."""
    options, plain = guard.options, plain_spec(guard.options.image, {})

    def problem() -> str | None:
        unguarded = dry_run(cluster, options.namespace, plain, _NOT_INJECTED)
        if not unguarded.passes and not unguarded.is_ours:
            return None
        if unguarded.passes == options.in_force:
            return unguarded.refusal if unguarded.is_ours else "a pod without the guard is admitted"
        return _our_refusal(dry_run(cluster, options.namespace, protect(plain, guard), _NOT_INJECTED))

    _wait(f"the API server to take up the admission policy {admission_name(options.namespace, 'pods')}", problem)


def wait_for_injection(cluster: Cluster, guard: Guard) -> None:
    options, plain = guard.options, plain_spec(guard.options.image, {})
    wanted = _additions(protect(plain, guard))

    def problem() -> str | None:
        answer = dry_run(cluster, options.namespace, plain)
        if not answer.stored:
            return _our_refusal(answer) or None
        is_as_planned = (
            wanted <= _additions(answer.stored) if options.in_force else not first_container_of(answer.stored)
        )
        return "" if is_as_planned else "an ordinary pod does not come back as planned"

    _wait(f"the API server to take up the admission policy {admission_name(options.namespace, 'injection')}", problem)


def _our_refusal(answer: Answer) -> str:
    return f"an ordinary pod is refused: {answer.refusal}" if answer.is_ours else ""


def _wait(what: str, problem: Callable[[], str | None]) -> None:
    """Until there is no problem. None is a dry run that told nothing."""
    started, waited = time.monotonic(), False
    while (found := problem()) != "":
        seconds = time.monotonic() - started
        if found is None and seconds > BLIND_SECONDS:
            return
        if seconds > PATIENCE_SECONDS:
            raise ClusterError(f"gave up after {PATIENCE_SECONDS} s waiting for {what}: {found}")
        time.sleep(0.25)
        waited = True
    if waited:
        time.sleep(SETTLE_SECONDS)


def _additions(spec: Manifest) -> set[tuple[str, ...]]:
    """What an update can change in an injected pod."""
    return {
        *((each["name"], each["image"]) for each in spec.get("initContainers", [])),
        *((each["name"], each.get("value", "")) for app in spec["containers"] for each in app.get("env", [])),
        *((each["ip"], name) for each in spec.get("hostAliases", []) for name in each["hostnames"]),
        *((each["name"],) for each in spec.get("imagePullSecrets", [])),
    }
