"""What the supervisor tells the user, on the standard error that it shares with the command."""

import os
from contextlib import suppress

from netpolicy.denials.lines import Denied
from netpolicy.render.text import printable


def say(message: str) -> None:
    """In one write, so that lines stay whole."""
    with suppress(OSError):  # the reader has gone
        os.write(2, f"netpolicy: {printable(message)}\n".encode())


def say_denied(denied: Denied, count: int = 1) -> None:
    times = f", {count:,} times" if count > 1 else ""
    say(f"denied by {denied.layer}: {denied.destination} ({denied.reason}){times}")
