"""`netpolicy patch`."""

from copy import deepcopy
from pathlib import Path
from typing import Annotated

import typer

from netpolicy.cli.inputs import load_guard, naming, objects_of
from netpolicy.cli.options import Context, GuardFile, Json, Kubeconfig
from netpolicy.cli.output import note, show
from netpolicy.core.errors import GuardError
from netpolicy.render.layout import Manifest
from netpolicy.render.workloads.documents import write_document
from netpolicy.render.workloads.editing import container_names, guard_in_place, merge_patch
from netpolicy.render.workloads.templates import WORKLOADS, field, pod_specs

_KINDS = {kind.lower(): kind for kind in WORKLOADS}


def patch(
    workload: Annotated[str, typer.Argument(metavar="KIND/NAME", help=f"KIND is one of {', '.join(_KINDS)}.")],
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", metavar="FILE", help="The workload's manifest. Default: the live workload."),
    ] = None,
    containers: Annotated[
        list[str] | None,
        typer.Option("--container", "-c", metavar="NAME", help="Once for each. Default: those of the workload."),
    ] = None,
    init_containers: Annotated[
        list[str] | None, typer.Option("--init-container", metavar="NAME", help="Once for each, in their order.")
    ] = None,
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", help="The guarded namespace. Default: that of --guard, else agents."),
    ] = None,
    guard: GuardFile = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Print the strategic merge patch that guards one workload. `netpolicy inject` guards many at once.

    It reads the deployed guard, and stays valid until the guard's exceptions or proxy change. After an update of
    the guard's image it is still admitted.

    \b
    Example: netpolicy patch deployment/my-agent --file deployment.yaml > guard-patch.yaml
    """
    kind, _, name = workload.partition("/")
    if not name or not (kind := _KINDS.get(kind.lower(), "")):
        raise GuardError(f"{workload!r} is not KIND/NAME with one of {', '.join(_KINDS)}")
    if file and (containers or init_containers):
        raise GuardError("--file gives the containers: leave out --container and --init-container")
    deployed = load_guard(guard, namespace, kubeconfig, context)
    namespace, metadata = deployed.options.namespace, {"name": name}
    if file:
        with naming(file):
            original = _in_file(file, kind, name, namespace)
            for reason in guard_in_place(deepcopy(original), deployed):
                raise GuardError(reason)
        [known] = pod_specs(original)
        if own_namespace := original["metadata"].get("namespace"):  # Kustomize matches by it, as it is written
            metadata["namespace"] = own_namespace
    elif not guard and (live := _live(kind, name, namespace, kubeconfig, context)):
        for reason in guard_in_place(deepcopy(live), deployed):  # no error, since its manifest may be mended already
            note(f"as it is in the cluster, {reason}")
        [known] = pod_specs(live)
    else:
        known = {}

    names = container_names(known)
    if containers:
        names = {"containers": containers, "initContainers": init_containers or []}
    elif init_containers:
        names["initContainers"] = init_containers
    if not names["containers"]:
        raise GuardError(f"cannot read {kind} {namespace}/{name}: give its manifest with --file, or each --container")
    manifest = merge_patch(kind, metadata, names, known, deployed)
    show(as_json, manifest, _how_to_list(kind, name), write_document(manifest).rstrip())


def _in_file(file: Path, kind: str, name: str, namespace: str) -> Manifest:
    """A base may name any namespace, since a kustomization can replace it."""
    found = [
        each
        for each in objects_of(file)
        if (each.get("apiVersion"), each["kind"]) == (WORKLOADS[kind].version, kind)
        and field(each, "metadata", "name") == name
        and pod_specs(each)
    ]
    if not found:
        raise GuardError(f"it has no {kind} {name} with a pod template")
    return next((each for each in found if each["metadata"].get("namespace") == namespace), found[0])


def _live(kind: str, name: str, namespace: str, kubeconfig: str | None, context: str | None) -> Manifest | None:
    """None if there is none, or the caller may not read it."""
    from netpolicy.cluster.api import Cluster, ClusterError

    wanted = {"apiVersion": WORKLOADS[kind].version, "kind": kind, "metadata": {"name": name, "namespace": namespace}}
    try:
        return Cluster(kubeconfig, context).counterpart(wanted)
    except ClusterError as error:
        if error.status != 403:
            raise
        return None


def _how_to_list(kind: str, name: str) -> str:
    entry = write_document({"patches": [{"path": "guard-patch.yaml", "target": {"kind": kind, "name": name}}]})
    lines = ["In kustomization.yaml. With the target it applies whichever namespace the workload names.", ""]
    return "\n".join(f"# {line}".rstrip() for line in (*lines, *entry.splitlines()))
