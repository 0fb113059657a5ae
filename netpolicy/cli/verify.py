"""`netpolicy verify`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from netpolicy.cli.inputs import load_policy, open_namespace
from netpolicy.cli.options import Context, Json, Kubeconfig, Netns, Pid
from netpolicy.cli.output import show
from netpolicy.core.errors import GuardError
from netpolicy.core.policy import Policy
from netpolicy.render.layout import DEFAULT_NAMESPACE
from netpolicy.verify import CALLBACK_VARIABLE
from netpolicy.verify.local import verify_namespace
from netpolicy.verify.report import Status, Verification

_COLOURS = {Status.PASS: "green", Status.FAIL: "bold red", Status.SKIP: "yellow"}


def verify(
    callback_url: Annotated[
        str, typer.Option(metavar="URL", envvar=CALLBACK_VARIABLE, help="An approved receiver, which gets one POST.")
    ],
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="The guarded namespace of a cluster. Default: agents.")
    ] = None,
    pod: Annotated[str | None, typer.Option(metavar="NAME", help="Probe from this pod. Default: the newest.")] = None,
    all_pods: Annotated[bool, typer.Option("--all-pods", help="Probe from every other guarded pod too.")] = False,
    netns: Netns = None,
    pid: Pid = None,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The policy to expect. In a cluster, default: the deployed one.")
    ] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a JUnit report.")] = None,
    as_json: Json = False,
) -> None:
    """Prove that a public callback works and that every layer denies the rest.

    No packet goes to an internal service, even if every rule is missing. Exits with 0 if the guard holds, 1 if it
    does not, and 2 if verification could not run.

    \b
    Example: netpolicy verify --namespace agents --callback-url https://hooks.example.com/verify
    """
    if netns is None and pid is None:
        from netpolicy.cluster.api import Cluster
        from netpolicy.verify.pods import verify_cluster

        intended = Policy.load(policy) if policy else None
        cluster = Cluster(kubeconfig, context)
        report = verify_cluster(cluster, namespace or DEFAULT_NAMESPACE, callback_url, pod, intended, all_pods=all_pods)
    elif namespace or pod or all_pods:
        raise GuardError(
            "--all-pods, --namespace and --pod are for a cluster, --netns and --pid for this machine; give one kind"
        )
    else:
        with open_namespace(netns, pid) as local:
            report = verify_namespace(local, load_policy(policy), callback_url)

    lines = report.as_lines()
    if sys.stdout.isatty() and not as_json:
        Console().print(_table(report), Text("\n".join(lines[len(report.checks) :])))
    else:
        show(as_json, report.as_json(), *lines)
    if junit:
        junit.write_bytes(report.as_junit())
    raise typer.Exit(0 if report.ok else 1)


def _table(report: Verification) -> Table:
    table = Table("", "Layer", "How", "Check", "Result", box=None)
    for check in report.checks:
        table.add_row(
            Text(check.status, _COLOURS[check.status]), check.layer, check.how, Text(check.name), Text(check.detail)
        )
    return table
