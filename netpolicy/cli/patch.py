"""`netpolicy patch`."""

from typing import Annotated

import typer

from netpolicy.cli.options import Context, Json, Kubeconfig, show
from netpolicy.core.errors import GuardError
from netpolicy.render.everything import as_yaml
from netpolicy.render.pod import protect

_KINDS = {"deployment": "Deployment", "statefulset": "StatefulSet", "daemonset": "DaemonSet", "job": "Job"}


def patch(
    workload: Annotated[str, typer.Argument(metavar="KIND/NAME", help=f"KIND is one of {', '.join(_KINDS)}.")],
    containers: Annotated[list[str], typer.Option("--container", "-c", metavar="NAME", help="Once for each.")],
    init_containers: Annotated[
        list[str] | None, typer.Option("--init-container", metavar="NAME", help="Once for each.")
    ] = None,
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="The guarded namespace.")] = "agents",
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Print the strategic merge patch that guards a workload from Helm or Kustomize.

    It reads the deployed guard, and stays valid until the guard's exceptions or proxy change. After an update of
    the guard's image it is still admitted.

    \b
    Example: netpolicy patch deployment/my-agent --container agent > guard-patch.yaml
    """
    from netpolicy.cluster.api import Cluster
    from netpolicy.cluster.deployed import read_deployed

    kind, _, name = workload.partition("/")
    if not name or not (kind := _KINDS.get(kind.lower(), "")):
        raise GuardError(f"{workload!r} is not KIND/NAME with one of {', '.join(_KINDS)}")
    deployed = read_deployed(Cluster(kubeconfig, context), namespace)
    named = {"containers": containers, "initContainers": init_containers or []}
    spec = protect(
        {key: [{"name": n} for n in names] for key, names in named.items()}, deployed.policy, deployed.facts.image
    )
    manifest = {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"template": {"spec": spec}},
    }
    show(as_json, manifest, as_yaml(manifest).rstrip())
