"""`netpolicy apply`."""

from typing import Annotated

import typer

from netpolicy.cli.inputs import load_policy, open_namespace
from netpolicy.cli.options import Json, Netns, Pid, PolicyFile
from netpolicy.cli.output import show
from netpolicy.namespace import apply_rules


def apply(
    netns: Netns = None,
    pid: Pid = None,
    policy: PolicyFile = None,
    allow_host: Annotated[bool, typer.Option("--allow-host", help="Even if it is the host's own.")] = False,
    as_json: Json = False,
) -> None:
    """Load the firewall into a network namespace, without Kubernetes.

    The change is atomic, leaves other tables alone, and cuts flows that are now forbidden. It needs root.

    \b
    Example: netpolicy apply --netns agent --policy policy.yaml
    """
    loaded = load_policy(policy)
    with open_namespace(netns, pid) as namespace:
        apply_rules(loaded, namespace, allow_host=allow_host)
    warnings = [] if loaded.resolver else ["the policy names no resolver, so all DNS is denied there"]
    result = {"target": namespace.label, "policy": loaded.digest, "egress": loaded.egress, "warnings": warnings}
    show(as_json, result, f"{namespace.label} is guarded: policy {loaded.digest}, egress: {loaded.egress}", *warnings)
