"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from netpolicy.core.policy import POLICY_VARIABLE
from netpolicy.render.layout import NAME

PolicyFile = Annotated[
    Path | None,
    typer.Option("--policy", metavar="FILE", help=f"YAML or JSON. Default: ${POLICY_VARIABLE}, else built-in ranges."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Netns = Annotated[str | None, typer.Option(metavar="NAME", help="A namespace that `ip netns` lists.")]
Pid = Annotated[int | None, typer.Option(help="The network namespace of this process.")]
Kubeconfig = Annotated[str | None, typer.Option(metavar="FILE", help="Default: $KUBECONFIG, else ~/.kube/config.")]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="The kubeconfig's context.")]
GuardFile = Annotated[
    Path | None,
    typer.Option("--guard", metavar="FILE", help=f"The guard's ConfigMap {NAME}, saved. No cluster is then asked."),
]
DenyApiHost = Annotated[
    bool, typer.Option(help="Count the kubeconfig's server as the control plane. Not for a shared front end.")
]
Firewall = Annotated[bool, typer.Option(help="As the stack key. Without the firewall the guard is weaker.")]
AllowRoot = Annotated[bool, typer.Option("--allow-root", help="As for a stack with allow_root.")]
