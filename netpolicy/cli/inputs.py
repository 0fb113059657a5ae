"""What the shared options name: a policy, a guard, a file of manifests or a network namespace."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from netpolicy.core.errors import GuardError
from netpolicy.core.policy import Policy
from netpolicy.namespace import Namespace
from netpolicy.render.guard import Guard
from netpolicy.render.layout import DEFAULT_NAMESPACE, IMAGE_FILE, NAME, POLICY_FILE, RESOLVER, Manifest
from netpolicy.render.manifests.pod_config import read_pod_files
from netpolicy.render.workloads.documents import read_documents
from netpolicy.render.workloads.templates import field, objects_in


def load_policy(file: Path | None) -> Policy:
    return Policy.load(file) if file else Policy.from_environment()


def load_guard(file: Path | None, namespace: str | None, kubeconfig: str | None, context: str | None) -> Guard:
    if file:
        with naming(file):
            return _saved_guard(file, namespace)

    from netpolicy.cluster.api import Cluster
    from netpolicy.cluster.deployed import NotDeployed, read_deployed

    try:
        return read_deployed(Cluster(kubeconfig, context), namespace or DEFAULT_NAMESPACE).guard
    except NotDeployed as error:
        raise GuardError(
            f"{error}. Name the guarded namespace with --namespace, or run `pulumi up` first; "
            "with `enforce: false` it leaves unguarded pods alone"
        ) from None


def _saved_guard(file: Path, namespace: str | None) -> Guard:
    saved = {
        str(field(found, "metadata", "namespace") or namespace or DEFAULT_NAMESPACE): found["data"]
        for found in objects_of(file)
        if field(found, "metadata", "name") == NAME
        and all(isinstance(field(found, "data", key), str) for key in (POLICY_FILE, IMAGE_FILE))
    }
    namespace = namespace or (next(iter(saved)) if len(saved) == 1 else DEFAULT_NAMESPACE)
    if namespace not in saved:
        save = f"kubectl get configmap {NAME} -n {namespace} -o yaml"
        raise GuardError(f"it does not hold the guard of namespace {namespace}; save the output of `{save}`")
    guard = read_pod_files(saved[namespace], namespace).guard
    if not guard.found.has_address(RESOLVER):
        raise GuardError("its resolver's address is a placeholder; give `netpolicy render` the Services' addresses")
    return guard


def objects_of(file: Path) -> list[Manifest]:
    return [found for document in read_documents(file.read_bytes()) for found in objects_in(document)]


@contextmanager
def naming(file: Path) -> Iterator[None]:
    """Puts the file's name before an error."""
    try:
        yield
    except GuardError as error:
        raise GuardError(f"{file}: {error}") from None


def open_namespace(netns: str | None, pid: int | None) -> Namespace:
    if netns is not None and pid is None:
        return Namespace.named(netns)
    if pid is not None and netns is None:
        return Namespace.of_process(pid)
    raise GuardError("give one of --netns and --pid")
