"""`netpolicy check`."""

from dataclasses import asdict
from typing import Annotated

import typer

from netpolicy.cli.findings import finding_on
from netpolicy.cli.inputs import load_policy
from netpolicy.cli.options import Json, PolicyFile
from netpolicy.cli.output import show


def check(
    targets: Annotated[list[str], typer.Argument(metavar="TARGET...", help="Callback URLs or addresses.")],
    policy: PolicyFile = None,
    offline: Annotated[bool, typer.Option("--offline", help="Judge the text alone, with no DNS.")] = False,
    as_json: Json = False,
) -> None:
    """Say whether a callback is allowed, by which rule, and which layers would stop it.

    Exits with 0 if all are allowed, 1 if any is denied, and 2 for a bad policy or call. A host in egress_hosts is
    "pod only": open to the pod's other clients, and denied as a callback.

    \b
    Example: netpolicy check --policy policy.yaml https://hooks.example.com/a2a 169.254.169.254
    """
    loaded = load_policy(policy)
    findings = [finding_on(target, loaded, offline) for target in targets]
    show(as_json, [asdict(finding) for finding in findings], *map(str, findings))
    raise typer.Exit(0 if all(finding.allowed for finding in findings) else 1)
