"""`netpolicy denials`."""

import re
from typing import Annotated

import typer

from netpolicy.cli.options import Context, Json, Kubeconfig
from netpolicy.cli.output import show
from netpolicy.core.errors import GuardError
from netpolicy.render.layout import DEFAULT_NAMESPACE, checked_namespace

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"([0-9]{1,6})([smhd])"
_LONGEST = 3650 * _SECONDS["d"]


def denials(
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="The guarded namespace.")] = DEFAULT_NAMESPACE,
    since: Annotated[str, typer.Option(metavar="TIME", help="How far back, such as 90s, 1h30m or 2d.")] = "1h",
    pod: Annotated[str | None, typer.Option(metavar="NAME", help="This pod alone.")] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Tell which calls were denied lately, by which layer and why, and what would allow them.

    It shows no callback's hostname. If it may, it gives each pod an ephemeral container that logs what the firewall
    refuses. Exits with 0 if it saw no denial, 1 if it saw one or one of a list on trial, and 2 if it could not run.

    \b
    Example: netpolicy denials --namespace agents --since 10m
    """
    from netpolicy.cluster.api import Cluster
    from netpolicy.denials.namespace import recent_denials

    namespace, seconds = checked_namespace(namespace), _seconds(since)
    report = recent_denials(Cluster(kubeconfig, context), namespace, seconds, pod)
    show(as_json, report.as_json(), *report.as_lines())
    raise typer.Exit(0 if report.ok else 1)


def _seconds(text: str) -> int:
    seconds = sum(int(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))
    if not seconds or not re.fullmatch(f"(?:{_PART})+", text.strip()):
        raise GuardError(f"--since: {text!r:.40} is no length of time, such as 90s, 10m, 1h30m or 2d")
    return min(seconds, _LONGEST)
