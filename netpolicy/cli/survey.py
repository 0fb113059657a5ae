"""`netpolicy survey`."""

import sys
from typing import Annotated

import typer

from netpolicy.cli.inputs import load_policy
from netpolicy.cli.options import AllowRoot, Context, DenyApiHost, Firewall, Json, Kubeconfig, PolicyFile
from netpolicy.cli.output import show
from netpolicy.render.facts import Options
from netpolicy.render.guard import Guard, egress_of
from netpolicy.render.layout import DEFAULT_NAMESPACE, checked_namespace


def survey(
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="The namespace to be guarded.")
    ] = DEFAULT_NAMESPACE,
    seconds: Annotated[int, typer.Option(min=0, max=86400, metavar="N", help="How long to watch.")] = 60,
    policy: PolicyFile = None,
    image: Annotated[
        str | None,
        typer.Option(
            "--image",
            metavar="IMAGE",
            help="The guard's image: tried against admission, and a shell for pods with none.",
        ),
    ] = None,
    firewall: Firewall = True,
    allow_root: AllowRoot = False,
    deny_api_host: DenyApiHost = True,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Tell what the guard would refuse and deny in a running namespace, and print the exceptions that it needs.

    No pod is restarted or given a privilege. Exits with 0 if nothing that it saw would be refused or denied, 1 if
    something would or a running workload could not be watched, and 2 if it could not run.

    \b
    Example: netpolicy survey --namespace agents --seconds 300
    """
    from netpolicy.cluster.api import Cluster
    from netpolicy.survey.namespace import survey_namespace

    intent, namespace = load_policy(policy), checked_namespace(namespace)
    cluster = Cluster(kubeconfig, context)
    if sys.stderr.isatty():
        print(f"Watching the pods of namespace {namespace} for {seconds} s", file=sys.stderr)
    options = Options(
        namespace=namespace,
        image=image or "",
        egress=egress_of(intent),
        owns_namespace=False,
        firewall=firewall,
        allow_root=allow_root,
        deny_api_host=deny_api_host,
    )
    report = survey_namespace(cluster, Guard(intent, options), seconds)
    show(as_json, report.as_json(), *report.as_lines())
    raise typer.Exit(0 if report.ok else 1)
