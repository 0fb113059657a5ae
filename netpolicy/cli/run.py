"""`netpolicy run`."""

from typing import Annotated

import typer

from netpolicy.cli.inputs import load_policy
from netpolicy.cli.options import PolicyFile
from netpolicy.cli.output import explain, note
from netpolicy.core.errors import GuardError

# The exit codes of env(1).
_NOT_GUARDED, _CANNOT_RUN, _NOT_FOUND = 125, 126, 127


def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND...", show_default=False)],
    policy: PolicyFile = None,
    publish: Annotated[
        list[str] | None,
        typer.Option(metavar="[ADDRESS:][HOST_PORT:]PORT", help="A TCP port of the command. Default: on localhost."),
    ] = None,
    verify: Annotated[
        str | None, typer.Option(metavar="URL", help="First prove the guard, with one POST to this receiver.")
    ] = None,
) -> None:
    """Run a command on this host behind the firewall, the resolver and the gateway. It needs no root.

    It guards the network, and is no file sandbox. Each denial is a line on standard error. The exit code is the
    command's, or 125 if the guard could not be put up.

    \b
    Example: netpolicy run --policy policy.yaml --publish 8080 -- python agent.py
    """
    from netpolicy.host.relay import Published
    from netpolicy.host.run import GuardedProcess

    try:
        guarded = GuardedProcess(load_policy(policy), [Published.parse(each) for each in publish or ()])
        if verify is not None:
            report = guarded.verify(verify)
            for failure in report.failures:
                note(str(failure))
            if not report.ok:
                raise GuardError(report.summary)
            note(report.summary)
        guarded.enter()
    except (GuardError, OSError) as error:
        note(explain(error))
        raise typer.Exit(_NOT_GUARDED) from None
    try:
        guarded.become(command)
    except OSError as error:
        note(f"{command[0]}: {error.strerror}")
        raise typer.Exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN) from None
