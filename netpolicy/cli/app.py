"""The command table, and errors as one line."""

import sys

import typer

from netpolicy.cli import apply, check, denials, init, inject, patch, render, run, survey, verify
from netpolicy.cli.output import explain, note
from netpolicy.core.errors import GuardError

app = typer.Typer(
    help="Keeps A2A callbacks out of private networks, at every layer, from one policy.",
    epilog="Example: netpolicy check --offline https://hooks.example.com/a2a 169.254.169.254",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    init.init,
    survey.survey,
    check.check,
    render.render,
    apply.apply,
    inject.inject,
    patch.patch,
    verify.verify,
    denials.denials,
):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(run.run)


def main() -> int:
    """0: all is well. 1: something is denied, or verification failed. 2: a bad policy or call."""
    try:
        return app(sys.argv[1:] or ["--help"], "netpolicy", standalone_mode=False) or 0
    except typer.TyperException as error:
        message = error.format_message()
    except (GuardError, OSError) as error:
        message = explain(error)
    note(message)
    return 2
