"""`netpolicy render`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from netpolicy.cli.inputs import load_policy
from netpolicy.cli.options import AllowRoot, Context, DenyApiHost, Firewall, Json, Kubeconfig, PolicyFile
from netpolicy.cli.output import show
from netpolicy.core.errors import GuardError
from netpolicy.render.facts import PLACEHOLDERS
from netpolicy.render.guard import Guard, egress_of, services_for
from netpolicy.render.layout import CANARY, DEFAULT_NAMESPACE, GATEWAY, RESOLVER, SERVICES, STEERING, checked_namespace
from netpolicy.render.manifests.files import every_file
from netpolicy.render.pod.modes import mode_of


def _address_of(role: str) -> Any:
    return typer.Option(f"--{role}", metavar="ADDRESS", help=f"A free address for the Service {role}. One a family.")


def render(
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write.")] = Path("rendered"),
    policy: PolicyFile = None,
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="The guarded namespace.")] = DEFAULT_NAMESPACE,
    image: Annotated[str, typer.Option(help="The guard's image.")] = "callback-guard",
    direct_egress: Annotated[bool, typer.Option("--direct-egress", help="As for a stack with direct_egress.")] = False,
    create_namespace: Annotated[bool, typer.Option(help="Also write the guarded namespace itself.")] = True,
    resolver: Annotated[list[str] | None, _address_of(RESOLVER)] = None,
    gateway: Annotated[list[str] | None, _address_of(GATEWAY)] = None,
    canary: Annotated[list[str] | None, _address_of(CANARY)] = None,
    steering: Annotated[list[str] | None, _address_of(STEERING)] = None,
    firewall: Firewall = True,
    allow_root: AllowRoot = False,
    discover: Annotated[
        bool, typer.Option("--discover", help="Read the cluster's ranges, Services and images, as Pulumi does.")
    ] = False,
    socket_balancing: Annotated[
        bool | None,
        typer.Option(
            help="Whether the CNI balances Services inside pods' sockets. Default: no, or with --discover as deployed."
        ),
    ] = None,
    deny_api_host: DenyApiHost = True,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Write everything that Pulumi would deploy, to review or to apply with kubectl.

    The manifests are at the top of the folder, and each layer's config is below. Without the Services' addresses,
    from these options or from the policy, addresses from the documentation ranges stand in for them.

    \b
    Example: netpolicy render --policy policy.yaml --out review/
    """
    loaded = load_policy(policy)
    named = {RESOLVER: resolver, GATEWAY: gateway, CANARY: canary, STEERING: steering}
    given = {role: addresses for role, addresses in named.items() if addresses}
    needed = [*services_for(egress_of(loaded, direct=direct_egress)), *([] if firewall else [STEERING])]
    if given and list(given) != needed:
        raise GuardError(f"this way out needs the addresses {', '.join(f'--{role}' for role in needed)}")
    loaded = loaded.model_copy(update={role: given[role] for role in SERVICES if role in given})
    guard = Guard.for_review(loaded, checked_namespace(namespace), image, direct=direct_egress).with_options(
        owns_namespace=create_namespace,
        firewall=firewall,
        allow_root=allow_root,
        socket_balancing=socket_balancing,
        deny_api_host=deny_api_host,
    )
    for role in mode_of(guard).services:
        guard = guard.with_found(**{role: given.get(role) or getattr(guard.found, role) or PLACEHOLDERS[role]})
    if discover:
        guard = _as_in_the_cluster(guard, kubeconfig, context)
    else:
        guard = guard.with_found(socket_balancing=socket_balancing)
    files = {out / name: text for name, text in every_file(guard).items()}
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    show(as_json, {"files": list(map(str, files))}, *map(str, files))


def _as_in_the_cluster(guard: Guard, kubeconfig: str | None, context: str | None) -> Guard:
    from netpolicy.cluster.api import Cluster
    from netpolicy.cluster.carry_over import with_restarts_decided
    from netpolicy.cluster.deployed import find_deployed
    from netpolicy.cluster.planning import planned_guard
    from netpolicy.cluster.running_pods import running_pods

    cluster, namespace = Cluster(kubeconfig, context), guard.options.namespace
    previous, running = find_deployed(cluster, namespace), running_pods(cluster, namespace)
    if previous and guard.options.socket_balancing is None:
        guard = guard.with_options(socket_balancing=previous.guard.options.socket_balancing)
    return with_restarts_decided(planned_guard(cluster, guard, previous, running), previous, running)
